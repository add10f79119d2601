"""Turns what stalls.h sums into a 100 Hz series per rank and kind."""

import ctypes
import time
from ctypes import c_uint32, c_uint64
from functools import lru_cache

from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader
from gpusleuth_agent.collector import Collector
from gpusleuth_agent.processes import Process
from gpusleuth_agent.window import Window
from gpusleuth_core.batches import TICK_NS, Measurements, Series
from gpusleuth_core.signals import Signal


class QuietTimelineReader:
    """A TimelineReader that costs next to nothing while its timeline stands still, as most do."""

    def __init__(self, since_ns: int) -> None:
        self._next_ns = since_ns // TICK_NS * TICK_NS
        self._bytes = bytes(ctypes.sizeof(Timeline))
        self._reader: TimelineReader | None = None

    def read(self, timeline: "ctypes.Array[c_uint32]", end_ns: int) -> tuple[int, list[int]]:
        start_ns, self._next_ns = self._next_ns, max(self._next_ns, end_ns)
        before, self._bytes = self._bytes, bytes(timeline)
        is_still = before == self._bytes
        if self._reader is None:
            if is_still:
                return start_ns, [0] * ((end_ns - start_ns) // TICK_NS)
            self._reader = TimelineReader(0)
            self._reader.read(Timeline.from_buffer_copy(before), start_ns)  # Only to catch up.
        # One more read after the last change takes the ticks that were still filling then.
        reader, self._reader = self._reader, None if is_still else self._reader
        return reader.read(timeline, end_ns)


def mean_counts(nanoseconds: list[int]) -> list[float]:
    """How many threads or CPUs were in the state, for each tick. Rounded, so that it compresses."""
    return [amount and round(amount * 128 / TICK_NS) / 128 for amount in nanoseconds]


@lru_cache(maxsize=16)
def _calm(signal: str, start_ns: int, ticks: int) -> bytes:
    """Most series are all zeros. Copying one that is encoded is far cheaper than building it."""
    series = [Series(signal=signal, start_ns=start_ns, values=[0] * ticks)] if ticks else []
    return Measurements(series=series).SerializeToString()


class _Stall(ctypes.Structure):
    _fields_ = (("since", c_uint64), ("owner", c_uint32), ("kind", c_uint32))


class StallCollector(Collector):
    def __init__(self, bpf: BpfObject, *kinds: Signal, longest_ns: int | None = None) -> None:
        """An unfinished stall older than `longest_ns` is taken for one whose end was missed."""
        self._kinds, self._longest_ns = kinds, longest_ns
        self._empty = (Timeline * len(kinds))()
        self._stalls = bpf.map("stalls", c_uint32, type(self._empty))
        self._ongoing = bpf.map("ongoing", c_uint32, _Stall)
        self._readers: dict[Process, list[QuietTimelineReader]] = {}

    def watch(self, process: Process) -> None:
        self._stalls.put(process.pid, self._empty)
        now = time.monotonic_ns()
        self._readers[process] = [QuietTimelineReader(now) for _ in self._kinds]

    def forget(self, process: Process) -> None:
        self._stalls.discard(process.pid)
        self._readers.pop(process, None)
        for thread, stall in self._ongoing.items():
            if stall.owner == process.pid:  # Or the next rank with its pid would inherit them.
                self._ongoing.discard(thread)

    def collect(self, window: Window) -> None:
        # A candidate's timelines are read too, so that its first window as a rank is whole.
        ongoing = self._ongoing_in(window) if self._readers else []
        timelines = {process: self._stalls.get(process.pid) for process in self._readers}
        unfinished = [stall for thread, stall in ongoing if self._still_holds(thread, stall)]
        if len(unfinished) < len(ongoing):  # One ended just now, before the read or after it.
            timelines = {process: self._stalls.get(process.pid) for process in self._readers}
        for process, kinds in timelines.items():
            if kinds is None:
                continue
            sink = window.rank(process)
            for kind, reader in enumerate(self._readers[process]):
                start_ns, amounts = reader.read(kinds[kind], window.end_ns)
                for stall in unfinished:
                    if stall.owner == process.pid and stall.kind == kind:
                        _add_from(stall.since - start_ns, amounts)
                if any(amounts):
                    sink.series(self._kinds[kind], start_ns, mean_counts(amounts))
                else:
                    calm = _calm(self._kinds[kind].name, start_ns, len(amounts))
                    sink.measurements.MergeFromString(calm)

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


def _add_from(offset_ns: int, amounts: list[int]) -> None:
    for tick in range(max(offset_ns // TICK_NS, 0), len(amounts)):
        amounts[tick] += min((tick + 1) * TICK_NS - offset_ns, TICK_NS)
