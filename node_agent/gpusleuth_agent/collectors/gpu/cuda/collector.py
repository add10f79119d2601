"""Attaches the probes of functions.py, and turns their counters into readings."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64

from gpusleuth_agent.collectors.gpu.cuda import errors
from gpusleuth_agent.collectors.gpu.cuda.functions import FUNCTIONS, PARTS, Clock, Part, Tally
from gpusleuth_agent.collectors.gpu.cuda.readings import Counters, Reader, report_time
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.groups import At, Probe, ProbeGroup

# Other libraries hold runtimes of their own. Their calls are seen when they reach the driver.
_FILES = r"libcuda(rt)?[-.]"
# A wait counts only if the probes see all of it. A short look would end within a burst of quick
# calls, and miss the long wait after them that makes up the time.
_CALLS_PER_LOOK = 200
_LONGEST_LOOK_SECONDS = 0.5

_Starts = defaultdict[int, list[int]]  # When a process's unfinished calls began, by clock.


class _Wait(ctypes.Structure):
    _fields_ = (("start", c_uint64), ("pid", c_uint32), ("thread", c_uint32))


class _WaitState(ctypes.Structure):
    _fields_ = (("generation", c_uint32), ("clock", c_uint32))


def probes_of(part: Part, return_probes_safe: bool) -> Iterator[Probe]:
    sees_return = part.sees_returns and return_probes_safe
    for function in part.functions:
        # union tag in collector.bpf.c
        tag = FUNCTIONS.index(function) | function.tally << 8 | function.shape << 12
        tag |= PARTS.index(part) << 16 | part.clock << 19
        tag |= function.is_runtime << 21 | sees_return << 22
        # The return first: an entry whose return is not yet probed would be a wait without end.
        if part.sees_returns:
            yield Probe("on_return", function.symbol, At.RETURN, tag)
        program = "on_error_lookup" if function.tally is Tally.LOOKUP else "on_call"
        yield Probe(program, function.symbol, At.ENTRY, tag)


class CudaCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._uprobes = node.uprobes
        self._sees_returns = node.uprobes.trial.return_probes_safe
        bpf = node.kernel.load(__file__, resources)
        self._counters = bpf.map("processes", c_uint32, Counters)
        self._waits = bpf.map("waits", _Wait, _WaitState)
        self._errors = bpf.ring("errors", errors.Error)
        self._readers: dict[Process, Reader] = {}
        self._groups = [
            node.uprobes.add(
                ProbeGroup(
                    f"cuda.{part.name}",
                    bpf,
                    _FILES,
                    list(probes_of(part, self._sees_returns)),
                    part.budget,
                    part.shortest_exposure,
                    in_program=True,
                    cycle=part.cycle,
                    purpose=part.purpose,
                )
            )
            for part in PARTS
        ]
        self._timed_groups = {p.clock: g for p, g in zip(PARTS, self._groups, strict=True)}

    def watch(self, process: Process) -> None:
        self._counters.put(process.pid, Counters())
        self._readers[process] = Reader()

    def forget(self, process: Process) -> None:
        self._counters.discard(process.pid)
        self._readers.pop(process, None)

    def collect(self, window: Window) -> None:
        # Before the counters: a wait that ends in between is then in both, and never in neither.
        waiting = self._waits_in_progress(window)
        for process, reader in self._readers.items():
            if (counters := self._counters.get(process.pid)) is not None:
                self._collect_process(process, reader, counters, waiting[process.pid], window)
        errors.report(self._errors.drain(), window)

    def _collect_process(
        self, process: Process, reader: Reader, counters: Counters, waiting: _Starts, window: Window
    ) -> None:
        sink = window.rank(process)
        for part, group, called_in in zip(PARTS, self._groups, counters.generations, strict=True):
            if not called_in:
                continue
            exposure = self._uprobes.take_exposure(group, process)
            process.saw_work()
            calls = reader.report_counts(part, counters, exposure, sink) if exposure else 0
            if part.clock is Clock.NONE or not self._sees_returns:
                continue
            seconds = reader.seconds_inside(part.clock, counters, waiting[part.clock], window)
            if exposure is None:
                continue
            # With no call since the probes came, it may be in a wait that began before them.
            if seconds or called_in == self._uprobes.generation(group, process):
                report_time(part.clock, seconds, exposure, window, sink)
            if exposure.sampled and calls:
                look = _CALLS_PER_LOOK * window.seconds / exposure.scale(calls)
                look = min(max(look, part.shortest_exposure), _LONGEST_LOOK_SECONDS)
                self._uprobes.expose_for(group, process, look)

    def _waits_in_progress(self, window: Window) -> defaultdict[int, _Starts]:
        starts: defaultdict[int, _Starts] = defaultdict(lambda: defaultdict(list))
        for wait, state in self._waits.items():
            process, group = window.processes.get(wait.pid), self._timed_groups[state.clock]
            if process and self._uprobes.generation(group, process) == state.generation:
                starts[wait.pid][state.clock].append(wait.start)
            else:  # The probes have been away since, so it may have returned unseen.
                self._waits.discard(wait)
        return starts

    def health(self) -> Health:
        return self._uprobes.health(*self._groups)
