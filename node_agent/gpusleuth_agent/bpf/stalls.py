"""Turns what stalls.h sums into a 100 Hz series per rank and kind."""

import ctypes
import time
from ctypes import c_uint32, c_uint64

from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader, add_from, mean_counts
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals import Signal


class _Stall(ctypes.Structure):
    _fields_ = (("since", c_uint64), ("owner", c_uint32), ("kind", c_uint32))


class StallCollector(Collector):
    def __init__(
        self, bpf: BpfObject, maps: str, *kinds: Signal, longest_ns: int | None = None
    ) -> None:
        """An unfinished stall older than `longest_ns` is taken for one whose end was missed."""
        self._kinds, self._longest_ns = kinds, longest_ns
        self._empty = (Timeline * len(kinds))()
        self._stalls = bpf.map(f"{maps}_stalls", c_uint32, type(self._empty))
        self._ongoing = bpf.map(f"{maps}_ongoing", c_uint32, _Stall)
        self._changes = bpf.map(f"{maps}_changes", c_uint32, c_uint64)
        self._changes_read: int | None = None  # While nothing is left to read.
        self._last_changes = 0
        self._readers: dict[Process, list[TimelineReader]] = {}

    def watch(self, process: Process) -> None:
        self._stalls.put(process.pid, self._empty)
        now = time.monotonic_ns()
        self._readers[process] = [TimelineReader(now) for _ in self._kinds]

    def forget(self, process: Process) -> None:
        self._stalls.discard(process.pid)
        self._readers.pop(process, None)
        for thread, stall in self._ongoing.items():
            if stall.owner == process.pid:  # Or the next rank with its pid would inherit them.
                self._ongoing.discard(thread)

    def collect(self, window: Window) -> None:
        # A candidate's timelines are read too, so that its first window as a rank is whole.
        if not self._readers:
            return
        changes = (self._changes.get(0) or c_uint64()).value
        if changes == self._changes_read:
            for process, readers in self._readers.items():
                sink = window.rank(process)
                for signal, reader in zip(self._kinds, readers, strict=True):
                    sink.zeros(signal, *reader.skip(window.end_ns))
            return
        ongoing = self._ongoing_in(window)
        # A change that came after a window's end is read with the next, so it takes two to settle.
        is_settled = changes == self._last_changes and not ongoing
        self._changes_read, self._last_changes = changes if is_settled else None, changes
        timelines = {process: self._stalls.get(process.pid) for process in self._readers}
        unfinished = [stall for thread, stall in ongoing if self._still_holds(thread, stall)]
        if len(unfinished) < len(ongoing):  # One ended just now, before the read or after it.
            timelines = {process: self._stalls.get(process.pid) for process in self._readers}
        for process, kinds in timelines.items():
            if kinds is None:
                continue
            sink = window.rank(process)
            own = [stall for stall in unfinished if stall.owner == process.pid]
            for kind, reader in enumerate(self._readers[process]):
                if not own:
                    reader.report(kinds[kind], window.end_ns, sink, self._kinds[kind])
                    continue
                start_ns, amounts = reader.read(kinds[kind], window.end_ns)
                for stall in own:
                    if stall.kind == kind:
                        add_from(stall.since - start_ns, amounts)
                sink.series(self._kinds[kind], start_ns, mean_counts(amounts))

    def _ongoing_in(self, window: Window) -> list[tuple[c_uint32, _Stall]]:
        ongoing = []
        for thread, stall in self._ongoing.items():
            if self._longest_ns and window.end_ns - stall.since > self._longest_ns:
                self._ongoing.discard(thread)
            elif stall.since < window.end_ns:
                ongoing.append((thread, stall))
        return ongoing

    def _still_holds(self, thread: c_uint32, stall: _Stall) -> bool:
        current = self._ongoing.get(thread)
        return current is not None and current.since == stall.since
