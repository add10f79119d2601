"""Asks each process's reader for its groups at the end of every window."""

import threading
import time
from concurrent import futures
from contextlib import ExitStack
from queue import Empty, SimpleQueue

from gpusleuth_agent.collectors.torch.process_groups.allowance import Allowance, MeteredMemory
from gpusleuth_agent.collectors.torch.process_groups.reader import (
    NO_SYMBOLS,
    SWITCHED_OFF,
    Reader,
    Result,
)
from gpusleuth_agent.collectors.torch.process_groups.symbols import CUDA_LIBRARY, Symbols
from gpusleuth_agent.discovery.processes import RECORDER_VARIABLES, GroupActivity, Process
from gpusleuth_agent.discovery.targets import Member
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import SECOND_NS

_PATIENCE_SECONDS = 0.1
_CROWDED_INTERVAL_SECONDS = 0.25
_FORK_LEEWAY_SECONDS = 0.1


def _forked_ns(process: Process) -> int:
    """A Unix time just after it was forked, or 0 if it has executed a program since."""
    if not process.stat.is_fork:
        return 0
    return int((time.time() - process.stat.age + _FORK_LEEWAY_SECONDS) * SECOND_NS)


def _health_of(process: Process, result: Result) -> Health:
    # A launcher loads the same libraries, and a job of one process has no use for groups.
    is_distributed = process.is_rank and process.world_size is not None
    if result.health == NO_SYMBOLS:
        return NO_SYMBOLS if is_distributed else Health()
    # From 2.15, a recorder that is switched off is not even made.
    sizes = (process.environment.get(name) for name in RECORDER_VARIABLES)
    if is_distributed and not result.groups and next(filter(None, sizes), None) == "0":
        return SWITCHED_OFF
    return result.health


class _Follower:
    """A thread for one process, because one that is stuck in its driver can block a read."""

    def __init__(self, process: Process, symbols: Symbols, allowance: Allowance) -> None:
        self._process, self._symbols, self._allowance = process, symbols, allowance
        self._requests: SimpleQueue[tuple[futures.Future[Result], bool] | None] = SimpleQueue()
        self._answer: futures.Future[Result] | None = None
        self._is_ready = False
        self.cpu_seconds = 0.0
        self.health = Health()
        self.reported_at_ns = 0
        self.totals: tuple[int, int] | None = None  # Enqueued and completed, in all its groups.
        threading.Thread(target=self._run, name="process-groups", daemon=True).start()

    def ask(self, window: Window) -> futures.Future[Result] | None:
        is_busy = not self._is_ready or (self._answer and not self._answer.done())
        if is_busy or self._allowance.is_spent:
            return None
        self._answer = futures.Future()
        self._requests.put((self._answer, self.reported_at_ns == window.start_ns))
        return self._answer

    def stop(self) -> None:
        self._requests.put(None)

    def _run(self) -> None:
        process = self._process
        with self._allowance.searching:
            variables = self._symbols.variables(process.files)
        memory = MeteredMemory(process.pid, self._allowance)
        reader = Reader(memory, variables, _forked_ns(process))
        self._is_ready, extra_reads = True, 0
        while True:
            self.cpu_seconds = time.thread_time()
            try:
                wait = _CROWDED_INTERVAL_SECONDS if extra_reads and reader.is_crowded else None
                request = self._requests.get(timeout=wait)
            except Empty:
                reader.keep_up()
                extra_reads -= 1
                continue
            if request is None:
                return
            (answer, follows_last), extra_reads = request, 1
            try:
                result = reader.read(follows_last)
                # Else its pid may have been another process's.
                answer.set_result(result if process.is_running() else Result([], Health()))
            except Exception as error:
                answer.set_exception(error)


class ProcessGroupCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._symbols = Symbols()
        self._followers: dict[Process, _Follower] = {}
        self._allowances: dict[Member, Allowance] = {}
        self._cpu_seconds = 0.0  # Of the followers that have gone.
        resources.callback(self._forget_all)

    def watch(self, process: Process) -> None:
        if process not in self._followers and process.has_loaded(CUDA_LIBRARY):
            allowance = self._allowances.setdefault(process.member, Allowance())
            self._followers[process] = _Follower(process, self._symbols, allowance)

    def forget(self, process: Process) -> None:
        if follower := self._followers.pop(process, None):
            follower.stop()
            self._cpu_seconds += follower.cpu_seconds
            process.group_activity = None

    def _forget_all(self) -> None:
        for process in list(self._followers):
            self.forget(process)

    def collect(self, window: Window) -> None:
        for process in window.processes.values():
            self.watch(process)
        pods = {process.member for process in window.processes.values()}
        self._allowances = {pod: each for pod, each in self._allowances.items() if pod in pods}
        for allowance in self._allowances.values():
            allowance.earn(window.seconds)
        answers = {
            process: answer
            for process, follower in self._followers.items()
            if not (process.stat.is_fork and process.helper_of) and (answer := follower.ask(window))
        }
        futures.wait(answers.values(), _PATIENCE_SECONDS)
        for process, answer in answers.items():
            if answer.done():
                self._report(process, answer.result(), window)

    def _report(self, process: Process, result: Result, window: Window) -> None:
        follower = self._followers[process]
        follower.health, follower.reported_at_ns = _health_of(process, result), window.end_ns
        if not result.groups:
            process.group_activity = None
            return
        process.saw_work()
        window.rank(process).groups = result.groups
        totals = sum(g.enqueued for g in result.groups), sum(g.completed for g in result.groups)
        before, follower.totals = follower.totals or totals, totals
        known = process.group_activity or GroupActivity(0, 0)
        moved_ns = window.end_ns if totals != before else known.moved_ns
        process.group_activity = GroupActivity(max(totals[0] - before[0], 0), moved_ns)

    def health(self) -> Health:
        for follower in self._followers.values():
            if follower.health.state is not State.WORKING:
                return follower.health
        if any(allowance.is_spent for allowance in self._allowances.values()):
            reason = "A pod's process groups cost too much to read in every window"
            return Health(State.DEGRADED, reason, "give its job a shorter Flight Recorder buffer")
        return Health()

    def blindness_to(self, rank: Process) -> Health | None:
        follower = self._followers.get(rank)
        if follower and follower.health.state is not State.WORKING and not rank.group_activity:
            return follower.health
        return None

    def helper_cpu_seconds(self) -> float:
        return self._cpu_seconds + sum(each.cpu_seconds for each in self._followers.values())
