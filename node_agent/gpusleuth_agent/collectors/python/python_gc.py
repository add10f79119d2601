"""Measures Python's garbage-collection pauses, with no probe in the job.

Whenever a timer interrupts a rank, a tracepoint reads the interpreter's own counters and its
`collecting` flag. So the cost does not grow with the number of collections, thousands of young ones
cannot hide a long one, and stripped builds work. Counts are exact. A pause's length is right to
within a scheduler tick (1 to 10 ms), and shorter pauses add up to the right total on average.
Only time on a CPU counts, so a busy neighbour does not make collections look longer.

It cannot see subinterpreters, free-threaded builds, or ranks on CPUs that have no tick.
"""

import ctypes
import os
import time
from contextlib import ExitStack, suppress
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass
from pathlib import Path

from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader
from gpusleuth_agent.cpython.garbage import find_statistics
from gpusleuth_agent.cpython.runtime import RuntimeSearch
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import python as signals


class _Rank(ctypes.Structure):
    _fields_ = (
        ("paused", Timeline),
        ("statistics_address", c_uint64),
        ("collections", c_uint64 * 3),
        ("paused_ns", c_uint64),
        ("sampled_at", c_uint64),
        ("pause_so_far", c_uint64),
        ("pause_number", c_uint64),
    )


@dataclass
class _Reader:
    timeline: TimelineReader
    before: _Rank

    def report(self, rank: _Rank, sink: Sink, end_ns: int) -> None:
        before, self.before = self.before, rank
        self.timeline.report(rank.paused, end_ns, sink, signals.GC_PAUSED, most=1)
        sink.reading(signals.GC_PAUSE_TIME, (rank.paused_ns - before.paused_ns) / SECOND_NS)
        if before.sampled_at:  # The first counts are those of the process's whole life.
            for generation, count in enumerate(rank.collections):
                if (ended := count - before.collections[generation]) > 0:
                    sink.reading(signals.GC_COLLECTIONS, ended, str(generation))


def _tickless_cpus() -> set[int]:
    cpus: set[int] = set()
    with suppress(OSError, ValueError):  # Where there are none, it is absent, empty or "(null)".
        for span in Path("/sys/devices/system/cpu/nohz_full").read_text().split(","):
            first, _, last = span.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus


class GarbageCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        bpf = node.threads.part("python_gc")
        self._ranks = bpf.map("garbage", c_uint32, _Rank)
        self._longest_pauses = bpf.map("longest_pauses", c_uint32, c_uint64)
        self._search = RuntimeSearch(find_statistics, resources)
        self._readers: dict[Process, _Reader] = {}
        self._tickless = _tickless_cpus()

    def forget(self, process: Process) -> None:
        self._ranks.discard(process.pid)
        self._longest_pauses.discard(process.pid)
        self._readers.pop(process, None)
        self._search.forget(process)

    def collect(self, window: Window) -> None:
        for process, reader in self._readers.items():
            if (rank := self._ranks.get(process.pid)) is None or self._has_no_tick(process):
                continue
            reader.report(rank, window.rank(process), window.end_ns)
            if longest := self._longest_pauses.get(process.pid):
                self._longest_pauses.discard(process.pid)
                window.rank(process).reading(signals.GC_LONGEST_PAUSE, longest.value / SECOND_NS)
        for process, address in self._search.found_in(window.ranks):
            rank = _Rank(statistics_address=address)
            self._readers[process] = _Reader(TimelineReader(time.monotonic_ns()), rank)
            self._ranks.put(process.pid, rank)

    def _has_no_tick(self, process: Process) -> bool:
        with suppress(ProcessLookupError):
            return bool(self._tickless and self._tickless & os.sched_getaffinity(process.pid))
        return False

    def health(self) -> Health:
        if self._search.failed:
            return Health(
                State.DEGRADED,
                "The garbage collector's state was not recognised in a job's interpreter",
                "use CPython 3.9 to 3.14 with the GIL, or update gpusleuth",
            )
        if any(map(self._has_no_tick, list(self._readers))):
            return Health(
                State.DEGRADED,
                "A rank may run on CPUs that have no timer tick, so its pauses cannot be sampled",
                "keep it off the CPUs that the kernel's nohz_full option lists",
            )
        return Health()

    def helper_cpu_seconds(self) -> float:
        return self._search.errands.cpu_seconds


COLLECTOR = GarbageCollector
