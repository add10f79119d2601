"""When one rank's next window is due. It bounds what the job pays, whatever diagnosis asks for."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

_STEPS_PER_WINDOW = 6


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    window: float = 3.0  # It ends sooner once it is full.
    longest_window: float = 20.0  # For a job with long steps.
    first: float = 5.0  # The wait doubles from this, so that a baseline soon follows the warm-up,
    period: float = 60.0  # up to this,
    period_per_rank: float = 1.0  # or more in a large job, which one worker must diagnose.
    demand_period: float = 30.0  # Windows on demand are earned at this rate,
    demand_burst: int = 6  # and so many can be saved up.
    patience: float = 45.0  # For an answer.


class Schedule:
    def __init__(self, pace: Pace, now: float) -> None:
        self._pace = pace
        self._wait, self._last = pace.first, now
        self._repaid_at = now
        self._steps: deque[float] = deque(maxlen=_STEPS_PER_WINDOW)

    def saw_steps(self, durations: Iterable[float]) -> None:
        self._steps.extend(durations)

    @property
    def window(self) -> float:
        """Long enough for several steps. Its cost follows its records, which are bounded."""
        needed = _STEPS_PER_WINDOW * sorted(self._steps or [0])[(len(self._steps) - 1) // 2]
        return min(max(self._pace.window, needed), self._pace.longest_window)

    def take(self, now: float, world_size: int, *, demanded: bool) -> bool:
        """Whether to open a window now."""
        pace = self._pace
        if now >= self._last + self._wait:
            longest = max(pace.period, pace.period_per_rank * world_size)
            self._wait = min(self._wait * (2 if longest == pace.period else 8), longest)
        elif demanded and self._repaid_at - now <= (pace.demand_burst - 1) * pace.demand_period:
            self._repaid_at = max(self._repaid_at, now) + pace.demand_period
        else:
            return False
        self._last = now
        return True
