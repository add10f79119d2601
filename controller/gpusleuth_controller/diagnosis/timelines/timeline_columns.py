"""A timeline's columns: those that it has, and those that history can add."""

import math
from collections.abc import Iterable, Mapping

from gpusleuth_controller.diagnosis.history.frames import Frame
from gpusleuth_core.timelines import MOST_COLUMNS, Timeline, Values

_LEAD_IN = 16  # Columns before the incident's start.
_LAST_COLUMNS = 24  # Of an incident that is too long to show whole.


class Columns:
    """Column n starts at n times the width, so that each update finds the same ones."""

    def __init__(
        self, earlier: Timeline | None, frames: Iterable[Frame], started: float, step: float
    ) -> None:
        self.width = earlier.width if earlier else float(max(round(step), 1))
        self._known = [round(time / self.width) for time in earlier.times] if earlier else []
        heard = {math.floor((frame.start + frame.end) / 2 / self.width) for frame in frames}
        last = max(heard)
        first = min(math.floor(started / self.width) - _LEAD_IN, last)
        self.fresh = range(max(first, last + 1 - MOST_COLUMNS), last + 1)
        self._kept = sorted(heard.intersection(self.fresh).union(self._known))
        if len(self._kept) > MOST_COLUMNS:
            del self._kept[MOST_COLUMNS - _LAST_COLUMNS : -_LAST_COLUMNS]

    @property
    def times(self) -> list[float]:
        return [column * self.width for column in self._kept]

    def joined(self, earlier: Values | None, fresh: Mapping[int, float | None]) -> Values:
        """What is known stays, but for its last column, which may have been incomplete."""
        pairs = zip(self._known, earlier or (), strict=False)
        known = {column: value for column, value in pairs if value is not None}
        if known and fresh.get(max(known)) is not None:
            del known[max(known)]
        values = (known.get(column, fresh.get(column)) for column in self._kept)
        return [None if value is None else float(f"{value:.3g}") for value in values]
