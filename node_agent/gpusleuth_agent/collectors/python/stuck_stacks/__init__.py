"""Reports on a rank that has stopped making steps and collectives: where it is, and what it does.

It costs nothing until then. A look is one run of py-spy, about 20 ms of the agent's CPU and none of
the job's. The report is repeated every few seconds and needs no history, so a job that hung before
the agent or the controller started is diagnosed too. A stack is evidence and not a verdict: a
checkpoint gets one as well. It cannot see native frames.

Collectors run in order of name, and this one must come after those that report progress.
"""

import time
from contextlib import ExitStack
from functools import partial

from gpusleuth_agent.collectors.python.stuck_stacks.effort import written_back
from gpusleuth_agent.collectors.python.stuck_stacks.families import Families
from gpusleuth_agent.collectors.python.stuck_stacks.requests import Requests, waiting_requests
from gpusleuth_agent.collectors.python.stuck_stacks.rhythm import Rhythm
from gpusleuth_agent.collectors.python.stuck_stacks.stall import Stall
from gpusleuth_agent.collectors.python.stuck_stacks.training import has_trained
from gpusleuth_agent.cpython.dumps import Dump, listens, parse_dump
from gpusleuth_agent.cpython.runtime import runs_python
from gpusleuth_agent.cpython.spy import Spy
from gpusleuth_agent.cpython.waits import Wait, Waits
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.background_work import BackgroundWork
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import SECOND_NS, Step
from gpusleuth_core.signals import Signal
from gpusleuth_core.signals import python as signals
from gpusleuth_core.signals.cuda import GRAPH_LAUNCHES
from gpusleuth_core.signals.gloo import COLLECTIVES_ENTERED
from gpusleuth_core.signals.host import BYTES_MOVED, HELPER_CPU_TIME
from gpusleuth_core.stacks import Activity

_DEADLINE_SECONDS = 3
_CORE_SHARE = 0.005
# Of CPU time: enough for every rank of a node, with its workers, to hang at once. Processes that
# have yet to make a step may use only half.
_BURST_SECONDS = 8.0
_REPEAT_SECONDS = 2.0
_MOST_WORKERS, _MOST_HELPERS = 16, 64
_YOUNG_SECONDS = 10.0  # A process that was found so young has been seen from its start.


def _sample(
    pids: list[int], dump: Dump | None, stalled: float, serves: bool
) -> tuple[Requests, list[Wait]]:
    waits = Waits(pids[0])
    is_listening = dump is None or listens(dump.handles, waits)
    requests = waiting_requests(pids, stalled, is_listening=is_listening) if serves else Requests()
    return requests, waits.all


class StuckStacksCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._processes = node.processes
        self._spy = Spy(("dump", "--json"), parse_dump, _DEADLINE_SECONDS, resources)
        self._sockets = BackgroundWork[tuple[Requests, list[Wait]]]("requests", resources)
        self._rhythms: dict[Process, Rhythm] = {}
        self._histories: dict[Process, str] = {}
        self._stalls: dict[Process, Stall] = {}
        self._entered: dict[Process, float | None] = {}
        self._allowance, self._spent = _BURST_SECONDS, 0.0

    def watch(self, process: Process) -> None:
        self._rhythms[process] = Rhythm(time.monotonic(), has_progressed=False)
        is_young = process.age_when_found < _YOUNG_SECONDS
        self._histories[process] = signals.STARTING if is_young else signals.UNSEEN

    def forget(self, process: Process) -> None:
        for known in (self._rhythms, self._histories, self._stalls, self._entered):
            known.pop(process, None)
        self._spy.forget(process)
        self._sockets.forget(process)

    def collect(self, window: Window) -> None:
        now = window.end_ns / SECOND_NS
        for process in window.ranks:
            if process in self._rhythms and self._progressed(process, window):
                self._note_progress(process, window)
        self._take_results(now)
        silent = self._silent(now)
        self._earn(window.seconds)
        families = Families(self._processes.by_pid if silent else {})
        flushed = written_back() if any(process.is_rank for process in silent) else 0
        for process in silent:
            stall, rhythm = self._stalls.setdefault(process, Stall()), self._rhythms[process]
            if stall.has_come_to_rest(process.stat.cpu_seconds):
                rhythm.look_again(now)
            history = self._history(process, families)
            reserve = _BURST_SECONDS / 2 * (history == signals.STARTING)
            if self._allowance > reserve and rhythm.is_due(now) and runs_python(process):
                rhythm.looked(now)
                may_idle = history != signals.TRAINING
                self._spy.start(
                    process, partial(parse_dump, waits=Waits(process.pid), may_idle=may_idle)
                )
                for worker in self._workers(process, families):
                    self._spy.start(worker)
            if history == signals.SERVING or (stall.dump and stall.dump.held_in):
                self._ask(process, families, now)
            shows_a_rank = stall.shows_a_rank(process, families.may_be_launcher(process))
            process.presume_rank(shows_a_rank or history == signals.TRAINING)
            if process.is_rank:
                self._report(process, families, flushed, window)

    def _silent(self, now: float) -> list[Process]:
        """Without a launcher whose ranks all move on."""
        stalled = [p for p, r in self._rhythms.items() if r.is_stalled(now) and not p.helper_of]
        content = {p.stat.parent for p in self._rhythms if p.is_rank}
        content -= {p.stat.parent for p in stalled}
        return [p for p in stalled if p.is_rank or p.pid not in content]

    def _history(self, process: Process, families: Families) -> str:
        stall = self._stalls[process]
        is_open = self._histories[process] == signals.UNSEEN and not stall.is_examined
        if is_open and stall.is_in_own_work:
            stall.is_examined = True
            if has_trained(process.pid, families.children(process)):
                self._histories[process] = signals.TRAINING
        return self._histories[process]

    def _note_progress(self, process: Process, window: Window) -> None:
        self._spy.errands.forget(process)  # That stack may be from after it moved on.
        self._sockets.forget(process)
        self._stalls.pop(process, None)
        self._rhythms[process].saw_progress(window.end_ns / SECOND_NS)
        if steps := window.rank(process).steps:
            # A job that feeds itself from a loader has no reason to idle, whether it trains or not.
            trains = steps[-1].kind != Step.INFERENCE or steps[-1].data_ns
            trains = trains or self._histories[process] == signals.TRAINING
            self._histories[process] = signals.TRAINING if trains else signals.SERVING

    def _workers(self, process: Process, families: Families) -> list[Process]:
        dump = self._stalls[process].dump
        is_starved = dump is not None and dump.activity is Activity.LOADER
        return families.helpers[process][:_MOST_WORKERS] if is_starved else []

    def _take_results(self, now: float) -> None:
        for process, dump in self._spy.finished():
            if stall := self._stalls.get(process.helper_of or process):
                self._note_dump(process, dump, stall, now)
        for process, (requests, waits) in self._sockets.finished():
            if (stall := self._stalls.get(process)) and stall.sampled(requests, waits, now):
                self._rhythms[process].look_again(now)

    def _ask(self, process: Process, families: Families, now: float) -> None:
        """Whether requests wait, and whether its threads are where they were."""
        if now - (stall := self._stalls[process]).asked_at >= _REPEAT_SECONDS:
            family = (
                process,
                *families.helpers[process][:_MOST_HELPERS],
                *families.ancestors(process),
            )
            stalled = now - self._rhythms[process].progressed_at
            serves = self._histories[process] == signals.SERVING
            pids, stall.asked_at = [each.pid for each in family], now
            self._sockets.start(process, partial(_sample, pids, stall.dump, stalled, serves))

    def _note_dump(self, process: Process, dump: Dump, stall: Stall, now: float) -> None:
        if not process.helper_of:
            if dump.activity is Activity.LOADER and stall.dump is None:
                self._rhythms[process].look_again(now)  # With its workers.
            stall.saw(dump, process.stat.resident_bytes)
        elif dump.activity is Activity.FETCHING and not stall.worker:
            stall.worker, stall.reported_at = (process.pid, dump), 0.0

    def _report(self, process: Process, families: Families, flushed: int, window: Window) -> None:
        now, sink, stall = window.end_ns / SECOND_NS, window.rank(process), self._stalls[process]
        helpers, history = families.helpers[process][:_MOST_HELPERS], self._histories[process]
        stalled = now - self._rhythms[process].progressed_at
        if effort := stall.effort.measure(process, helpers, flushed):
            sink.reading(BYTES_MOVED, effort[0])
            sink.reading(HELPER_CPU_TIME, effort[1])
        is_looking = stall.dump is None and self._spy.errands.has(process)
        if now - stall.reported_at >= _REPEAT_SECONDS and not is_looking:
            stall.reported_at = now
            details = {"history": history, "stalled_seconds": round(stalled, 1), **stall.details()}
            sink.event(signals.STUCK_STACK, window.end_ns, **details)

    def _progressed(self, process: Process, window: Window) -> bool:
        sink, groups = window.rank(process), process.group_activity
        if sink.steps:
            self._entered[process] = None  # It moves on meanwhile.
            return True
        readings = sink.measurements.readings

        def total(signal: Signal) -> float:
            return sum(r.value for r in readings if r.signal == signal.name)

        # A busy rank is silent while its probes rest, and while it replays CUDA graphs.
        before = self._entered.get(process, 0)
        self._entered[process] = entered = total(COLLECTIVES_ENTERED) or before
        return bool(
            any(collective.HasField("waited_ns") for collective in sink.collectives)
            or (before is not None and entered != before)
            or (groups and groups.moved_ns == window.end_ns)
            or total(GRAPH_LAUNCHES)
        )

    def _earn(self, elapsed: float) -> None:
        spent, self._spent = self._spent, self._spy.cpu_seconds
        earned = _CORE_SHARE * elapsed - (self._spent - spent)
        self._allowance = min(self._allowance + earned, _BURST_SECONDS)

    def health(self) -> Health:
        return self._spy.health()

    def helper_cpu_seconds(self) -> float:
        return self._spy.cpu_seconds + self._sockets.cpu_seconds


COLLECTOR = StuckStacksCollector
