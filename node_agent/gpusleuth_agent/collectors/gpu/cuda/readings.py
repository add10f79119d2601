"""Turns one process's ever-growing counters into a window's readings."""

import ctypes
from ctypes import c_uint32, c_uint64

from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader
from gpusleuth_agent.collectors.gpu.cuda.functions import PARTS, Clock, Part, Tally
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_agent.uprobes.attachment import Exposure
from gpusleuth_core.batches import SECOND_NS, TICK_NS
from gpusleuth_core.signals import Signal
from gpusleuth_core.signals import cuda as signals

_COPY = (signals.COPIES, signals.COPY_BYTES)
_ALLOCATION = (signals.ALLOCATIONS, signals.ALLOCATED_BYTES, signals.ALLOCATION_FAILURES)
# The part that counts it, its subject, and the signals for its calls, bytes and failures.
_TALLIES: dict[Tally, tuple[str, str, tuple[Signal, ...]]] = {
    Tally.KERNEL: ("launches", "", (signals.LAUNCHES,)),
    Tally.GRAPH: ("graphs", "", (signals.GRAPH_LAUNCHES,)),
    Tally.SYNC: ("waits", "", (signals.SYNCS,)),
    Tally.POLL: ("polls", "", (signals.POLLS,)),
    Tally.HOST_TO_HOST: ("copies", signals.HOST_TO_HOST, _COPY),
    Tally.HOST_TO_DEVICE: ("copies", signals.HOST_TO_DEVICE, _COPY),
    Tally.DEVICE_TO_HOST: ("copies", signals.DEVICE_TO_HOST, _COPY),
    Tally.DEVICE_TO_DEVICE: ("copies", signals.DEVICE_TO_DEVICE, _COPY),
    Tally.ANY_DIRECTION: ("copies", signals.UNSPECIFIED, _COPY),
    Tally.DEVICE: ("memory", signals.DEVICE, _ALLOCATION),
    Tally.PINNED: ("memory", signals.PINNED, _ALLOCATION),
    Tally.MANAGED: ("memory", signals.MANAGED, _ALLOCATION),
    Tally.FREE: ("memory", "", (signals.FREES,)),
    Tally.POOL: ("pools", signals.POOL, _ALLOCATION),
}
_TALLIES_OF = {
    part.name: [(tally, *row[1:]) for tally, row in _TALLIES.items() if row[0] == part.name]
    for part in PARTS
}
_CLOCKS = {
    Clock.SYNC: signals.SYNC_WAIT,
    Clock.COPY: signals.COPY_WAIT,
    Clock.ALLOCATION: signals.ALLOCATION_TIME,
}
# Their zeros say that a rank has stopped. The others' would only swell every batch.
_SENT_WHEN_ZERO = {
    signals.LAUNCHES.name,
    signals.GRAPH_LAUNCHES.name,
    signals.SYNCS.name,
    signals.SYNC_WAIT.name,
    signals.COPY_WAIT.name,
}
# A look this short says nothing about the rest of the window.
_LEAST_SHARE = 0.001


class Counters(ctypes.Structure):
    _fields_ = (
        ("tallies", c_uint64 * 3 * 16),
        ("generations", c_uint32 * len(PARTS)),
        ("clocks", Timeline * len(_CLOCKS)),
    )


class Reader:
    def __init__(self) -> None:
        self._seen = {tally: [0, 0, 0] for tally in _TALLIES}
        self._clocks: dict[Clock, TimelineReader] = {}

    def report_counts(self, part: Part, counters: Counters, exposure: Exposure, sink: Sink) -> int:
        """Returns how many calls were seen."""
        calls = 0
        for tally, subject, tally_signals in _TALLIES_OF[part.name]:
            before, counts = self._seen[tally], counters.tallies[tally][:]
            self._seen[tally] = counts
            calls += counts[0] - before[0]
            for signal, old, new in zip(tally_signals, before, counts, strict=False):
                if new > old or (new and signal.name in _SENT_WHEN_ZERO):
                    _send(sink, signal, subject, exposure.scale(new - old), exposure)
        return calls

    def seconds_inside(
        self, clock: Clock, counters: Counters, unfinished: list[int], window: Window
    ) -> float:
        """Call it for every window. `unfinished` has the starts of calls yet to return."""
        if clock not in self._clocks:
            self._clocks[clock] = TimelineReader(window.start_ns)
        start_ns, amounts = self._clocks[clock].read(counters.clocks[clock], window.end_ns)
        if not unfinished and max(amounts, default=0) <= TICK_NS:
            return sum(amounts) / SECOND_NS
        since, total = min(unfinished, default=window.end_ns), 0
        for amount in amounts:
            start_ns += TICK_NS
            # Threads that wait at once hold the rank up only once.
            total += min(amount + max(start_ns - since, 0), TICK_NS)
        return total / SECOND_NS


def report_time(
    clock: Clock, seconds: float, exposure: Exposure, window: Window, sink: Sink
) -> None:
    if seconds or _CLOCKS[clock].name in _SENT_WHEN_ZERO:
        _send(sink, _CLOCKS[clock], "", min(exposure.scale(seconds), window.seconds), exposure)


def _send(sink: Sink, signal: Signal, subject: str, value: float, exposure: Exposure) -> None:
    if exposure.share >= _LEAST_SHARE:
        sink.reading(signal, value, subject, estimated=exposure.sampled)
