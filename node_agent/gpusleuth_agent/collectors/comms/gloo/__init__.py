"""Reports every Gloo collective, send and receive of a PyTorch job, and finds ranks' numbers.

A call costs four probe hits. A rank that calls so often that they would pass 0.5% of its time is
measured in stretches. Collectives carry Gloo's own numbers, so a gap skips some and shifts none.

A call that stays open is reported without `waited_ns`, and again if it completes. A send or receive
completes when the job has waited for it. It cannot see programs that use Gloo without PyTorch.
"""

from contextlib import ExitStack

from gpusleuth_agent.collectors.comms.gloo import calls
from gpusleuth_agent.collectors.comms.gloo.groups import Groups
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.background_work import BackgroundWork
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.groups import ProbeGroup
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import gloo as signals

_PATIENCE_NS = SECOND_NS // 2  # Most calls complete within this, and so are reported only once.


class GlooCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._uprobes = node.uprobes
        bpf = node.kernel.load(calls.__file__, resources)
        self._calls = bpf.ring("calls", calls.Call)
        self._open_calls = bpf.map("open_calls", calls.Work, calls.Call)
        self._reported_open: set[tuple[int, int]] = set()
        self._groups: dict[Process, Groups] = {}
        self._counters = BackgroundWork[dict[str, int]]("gloo", resources)
        self._probes = node.uprobes.add(
            ProbeGroup(
                "gloo",
                bpf,
                r"libtorch_cpu[-.]",
                calls.PROBES,
                budget=0.005,
                # Long enough to hold whole calls, and for members' stretches to overlap often.
                shortest_exposure=0.2,
            )
        )

    def watch(self, process: Process) -> None:
        self._groups[process] = Groups(process)

    def forget(self, process: Process) -> None:
        self._groups.pop(process, None)
        self._counters.forget(process)

    def collect(self, window: Window) -> None:
        seen = [*self._calls.drain(), *self._newly_stuck(window)]
        for call in sorted(seen, key=lambda call: call.arrival):
            if (process := window.processes.get(call.pid)) is None:
                continue
            if call.operation == calls.CREATION:
                self._groups[process].saw_creation(call)
            else:
                window.rank(process).collectives.append(self._groups[process].message(call))
        self._collect_gaps(window)

    def _newly_stuck(self, window: Window) -> list[calls.Call]:
        stuck = {}
        for work, call in self._open_calls.items():
            process = window.processes.get(call.pid)
            if process is None or call.generation < self._uprobes.generation(self._probes, process):
                self._open_calls.discard(work)  # It may have completed unseen.
            elif call.generation == self._uprobes.generation(self._probes, process) and (
                call.arrival < window.end_ns - _PATIENCE_NS or procfs.stat(call.pid) is None
            ):
                stuck[work.address, call.arrival] = call
        reported, self._reported_open = self._reported_open, set(stuck)
        return [call for key, call in stuck.items() if key not in reported]

    def _collect_gaps(self, window: Window) -> None:
        """A job can hang while the probes are off, and then only its counters say where."""
        for process, counters in self._counters.finished():
            for communicator, count in counters.items():
                window.rank(process).reading(signals.COLLECTIVES_ENTERED, count, communicator)
        for process, groups in self._groups.items():
            exposure = self._uprobes.take_exposure(self._probes, process)
            if groups.are_in_use and (exposure is None or exposure.sampled):
                window.rank(process).reading(signals.COVERAGE, exposure.share if exposure else 0)
                if reader := groups.counter_reader():
                    self._counters.start(process, reader)

    def health(self) -> Health:
        for process, groups in list(self._groups.items()):
            found = self._uprobes.found(self._probes, process)
            if not groups.all_plausible or (
                calls.ARRIVAL in found and found.isdisjoint(calls.COLLECTIVES)
            ):
                return Health(
                    State.DEGRADED,
                    "A job's PyTorch release has Gloo groups of a shape that is not known",
                    "update gpusleuth",
                )
        return self._uprobes.health(self._probes)

    def helper_cpu_seconds(self) -> float:
        return self._counters.cpu_seconds


COLLECTOR = GlooCollector
