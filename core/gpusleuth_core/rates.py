"""A limit on how fast something may be done."""

import time
from collections.abc import Callable


class TokenBucket:
    def __init__(
        self, per_second: float, burst: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._per_second, self._burst, self._clock = per_second, burst, clock
        self._tokens, self._counted_at = burst, clock()

    def spend(self, tokens: float = 1) -> float:
        """Returns the seconds to wait before going on."""
        now = self._clock()
        earned = (now - self._counted_at) * self._per_second
        self._tokens, self._counted_at = min(self._tokens + earned, self._burst) - tokens, now
        return max(-self._tokens, 0) / self._per_second
