"""Decides when a rank has been quiet for long enough that its stack is worth reading."""

from collections import deque

_SHORTEST_STALL = 3.0
_LONGEST_REPEAT = 300.0
_START_UP, _STARTING_REPEAT = 600.0, 20.0
_PAUSES_REMEMBERED = 64


class Rhythm:
    """Times are in seconds."""

    def __init__(self, now: float, *, has_progressed: bool = True) -> None:
        self.progressed_at, self._has_progressed = now, has_progressed
        self._pauses: deque[float] = deque(maxlen=_PAUSES_REMEMBERED)
        self._stall = self._next_look = _SHORTEST_STALL

    def saw_progress(self, now: float) -> None:
        if self._has_progressed:  # A start-up is no pause.
            self._pauses.append(now - self.progressed_at)
        self.progressed_at, self._has_progressed = now, True
        # The second longest, so that one checkpoint does not delay the look at a later hang.
        usual = sorted(self._pauses)[-2:][0] if self._pauses else 0
        self._stall = self._next_look = max(_SHORTEST_STALL, 2 * usual)

    def is_stalled(self, now: float) -> bool:
        return now - self.progressed_at >= self._stall

    def is_due(self, now: float) -> bool:
        return now - self.progressed_at >= self._next_look

    def looked(self, now: float) -> None:
        quiet = now - self.progressed_at
        # A process that is starting goes through many places, and may stick in any of them.
        longest = _LONGEST_REPEAT if self._has_progressed or quiet > _START_UP else _STARTING_REPEAT
        self._next_look = quiet + min(quiet, longest)

    def look_again(self, now: float) -> None:
        self._next_look = now - self.progressed_at
