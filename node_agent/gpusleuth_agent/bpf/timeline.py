"""Reads a `struct timeline` (timeline.h)."""

import ctypes
from array import array

from gpusleuth_core.batches import TICK_NS

SLOTS = 512
# Further back than this, a slot may already hold a later tick.
_REACH = SLOTS // 2

Timeline = ctypes.c_uint32 * SLOTS


class TimelineReader:
    """Remembers one timeline's slots from read to read.

    Create it when the timeline is still empty. An amount that the kernel adds to a tick after that
    tick was read is dropped.
    """

    def __init__(self, since_ns: int) -> None:
        self._seen = array("I", bytes(ctypes.sizeof(Timeline)))
        self._next_tick = since_ns // TICK_NS

    def read(self, timeline: "ctypes.Array[ctypes.c_uint32]", end_ns: int) -> tuple[int, list[int]]:
        """When the first unread tick starts, and the amount in each tick from there to end_ns."""
        slots = array("I", bytes(timeline))
        first, end = self._next_tick, end_ns // TICK_NS
        self._next_tick = max(first, end)
        if end - first > _REACH:  # The agent was held up: leave a gap rather than guess.
            self._seen = slots
            return end_ns, []
        seen = self._seen
        if slots == seen:
            return first * TICK_NS, [0] * (end - first)
        amounts = [(slots[t % SLOTS] - seen[t % SLOTS]) & 0xFFFFFFFF for t in range(first, end)]
        # Ticks after end_ns are still filling, and keep their old values for the next read.
        start, stop = end % SLOTS, end % SLOTS + SLOTS // 4
        for filling in (slice(start, stop), slice(max(stop - SLOTS, 0))):
            slots[filling] = seen[filling]
        self._seen = slots
        return first * TICK_NS, amounts


def shares(nanoseconds: list[int]) -> list[float]:
    # Rounded, because noise in the low bits would not compress.
    return [amount and min(round(amount / TICK_NS * 128) / 128, 1.0) for amount in nanoseconds]
