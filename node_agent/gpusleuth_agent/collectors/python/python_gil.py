"""Measures how long a rank's threads wait for Python's global interpreter lock.

`take_gil` is far too hot to probe, but a thread that has to wait sleeps in the kernel, where its
saved registers say on what. That costs a read of them whenever one of a rank's threads goes to
sleep, and works on stripped builds. It cannot see which thread held the lock, nor subinterpreters.
"""

import ctypes
import time
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass

from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader
from gpusleuth_agent.cpython.runtime import Runtime, RuntimeSearch
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import python as signals


class _Rank(ctypes.Structure):
    _fields_ = (
        ("main_waits", Timeline),
        ("runtime_address", c_uint64),
        ("runtime_size", c_uint64),
        ("main_ns", c_uint64),
        ("others_ns", c_uint64),
    )


@dataclass
class _Reader:
    timeline: TimelineReader
    before: _Rank

    def report(self, rank: _Rank, sink: Sink, end_ns: int) -> None:
        before, self.before = self.before, rank
        self.timeline.report(rank.main_waits, end_ns, sink, signals.GIL_WAIT, most=1)
        for thread, waited_ns in (
            (signals.MAIN_THREAD, rank.main_ns - before.main_ns),
            (signals.OTHER_THREADS, rank.others_ns - before.others_ns),
        ):
            sink.reading(signals.GIL_WAIT_TIME, waited_ns / SECOND_NS, thread)


class GilCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._ranks = node.threads.part("python_gil").map("gils", c_uint32, _Rank)
        self._search = RuntimeSearch[Runtime](lambda runtime: runtime, resources)
        self._readers: dict[Process, _Reader] = {}

    def forget(self, process: Process) -> None:
        self._ranks.discard(process.pid)
        self._readers.pop(process, None)
        self._search.forget(process)

    def collect(self, window: Window) -> None:
        for process, reader in self._readers.items():
            if (rank := self._ranks.get(process.pid)) is not None:
                reader.report(rank, window.rank(process), window.end_ns)
        for process, runtime in self._search.found_in(window.ranks):
            rank = _Rank(runtime_address=runtime.address, runtime_size=runtime.size)
            self._readers[process] = _Reader(TimelineReader(time.monotonic_ns()), rank)
            self._ranks.put(process.pid, rank)

    def health(self) -> Health:
        if self._search.failed:
            reason = "A job's interpreter does not export _PyRuntime, so its GIL cannot be found"
            return Health(State.DEGRADED, reason, "use a standard build of CPython 3.9 or later")
        return Health()

    def helper_cpu_seconds(self) -> float:
        return self._search.errands.cpu_seconds


COLLECTOR = GilCollector
