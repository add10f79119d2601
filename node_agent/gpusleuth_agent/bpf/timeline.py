"""Reads a `struct timeline` (timeline.h)."""

import ctypes
import math
from array import array
from operator import sub

from gpusleuth_agent.runtime.window import Sink
from gpusleuth_core.batches import TICK_NS
from gpusleuth_core.signals import Signal

SLOTS = 512
# Further back than this, a slot may already hold a later tick.
_REACH = SLOTS // 2
_FILLING = SLOTS // 4
# Values are rounded to 128ths, because noise in the low bits would not compress.
_STEPS = 128
_STEP_NS = TICK_NS // _STEPS
_HALF_STEP_NS = _STEP_NS // 2

Timeline = ctypes.c_uint32 * SLOTS


class TimelineReader:
    """Remembers one timeline's slots from read to read.

    Create it when the timeline is still empty. An amount that the kernel adds to a tick after that
    tick was read is dropped.
    """

    def __init__(self, since_ns: int) -> None:
        self._seen = bytes(ctypes.sizeof(Timeline))
        self._next_tick = since_ns // TICK_NS

    def report(
        self,
        timeline: "ctypes.Array[ctypes.c_uint32]",
        end_ns: int,
        sink: Sink,
        signal: Signal,
        *,
        most: float = math.inf,
    ) -> None:
        """Sends the mean number of threads or CPUs in the state, for each tick up to end_ns."""
        if bytes(timeline) == self._seen:
            sink.zeros(signal, *self.skip(end_ns))
        else:
            start_ns, amounts = self.read(timeline, end_ns)
            sink.series(signal, start_ns, mean_counts(amounts, most))

    def skip(self, end_ns: int) -> tuple[int, int]:
        """For a timeline that has not changed: when the first unread tick starts, and how many."""
        first = self._next_tick
        count = max(end_ns // TICK_NS - first, 0)
        self._next_tick = first + count
        return first * TICK_NS, count if count <= _REACH else 0

    def read(self, timeline: "ctypes.Array[ctypes.c_uint32]", end_ns: int) -> tuple[int, list[int]]:
        """When the first unread tick starts, and the amount in each tick from there to end_ns."""
        slots, seen, first = bytes(timeline), self._seen, self._next_tick
        count = max(end_ns // TICK_NS - first, 0)
        self._next_tick = first + count
        if count > _REACH:  # The agent was held up: leave a gap rather than guess.
            self._seen = slots
            return end_ns, []
        if slots == seen:
            return first * TICK_NS, [0] * count
        # Twice over, so that no stretch wraps.
        new, old = slots * 2, seen * 2
        start = 4 * (first % SLOTS)
        end = start + 4 * count
        amounts = list(map(sub, array("I", new[start:end]), array("I", old[start:end])))
        if min(amounts, default=0) < 0:
            amounts = [amount & 0xFFFFFFFF for amount in amounts]
        # Ticks after end_ns are still filling, and keep their old values for the next read.
        filled = end + 4 * _FILLING
        kept = new[:end] + old[end:filled] + new[filled:]
        self._seen = kept[len(slots) : len(slots) + start] + kept[start : len(slots)]
        return first * TICK_NS, amounts


def add_from(offset_ns: int, amounts: list[int]) -> None:
    """Adds a stretch that began at that offset and has yet to end."""
    for tick in range(max(offset_ns // TICK_NS, 0), len(amounts)):
        amounts[tick] += min((tick + 1) * TICK_NS - offset_ns, TICK_NS)


def mean_counts(nanoseconds: list[int], most: float = math.inf) -> list[float]:
    """How many threads or CPUs were in the state, for each tick."""
    counts = [amount and (amount + _HALF_STEP_NS) // _STEP_NS / _STEPS for amount in nanoseconds]
    if max(nanoseconds, default=0) > most * TICK_NS:
        return [min(count, most) for count in counts]
    return counts


def shares(nanoseconds: list[int]) -> list[float]:
    return mean_counts(nanoseconds, 1)
