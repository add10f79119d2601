"""A job's course: whole steps of one recording, spliced to any length, with faults at set times."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusleuth_core.batches import SECOND_NS, Step
from scale_rig.footage import Fault, Recording, nearest

_LEAD_IN, _RECOVERY = 0.3, 2.0


class Planted(NamedTuple):
    start: float
    fault: Fault
    rank: int  # The culprit, or a rank of the node that is.


class Cut(NamedTuple):
    at: float  # In the run. The next two are in the recording.
    start: float
    end: float
    counts: tuple[int, ...]  # Added to each process group's, so that they go on rising.
    planted: Planted | None

    def recorded(self, at: float) -> float:
        return min(at - self.at + self.start, self.end + 0.25 * (not self.is_final))

    @property
    def is_final(self) -> bool:
        return bool(self.planted and self.planted.fault.is_final)


class Timeline:
    def __init__(
        self,
        recording: Recording,
        seconds: float,
        wanted: Sequence[Planted],
        dice: np.random.Generator,
    ) -> None:
        """Each fault starts up to a step earlier than was wanted. `planted` has the true times."""
        self.recording, self._dice = recording, dice
        self.cuts: list[Cut] = []
        self.planted: list[Planted] = []
        self._at, self._steps = -1.0, dict[tuple[int, ...], list[tuple[float, float, Step]]]()
        for each in wanted:
            self._add_fault(each)
        if not (self.cuts and self.cuts[-1].is_final):
            self._fill(seconds + 3)
        self._times = [cut.at for cut in self.cuts]

    def _add_fault(self, wanted: Planted) -> None:
        fault, starts = wanted.fault, self.recording.starts[0]
        start = starts[bisect(starts, fault.start - _LEAD_IN) - 1]
        self._fill(wanted.start - (fault.start - start))
        self.planted.append(wanted._replace(start=self._at + fault.start - start))
        if fault.is_final:
            self._add(start, fault.end - 1, self.planted[-1])
        else:
            self._add(start, starts[bisect(starts, fault.end + _RECOVERY)], self.planted[-1])

    def _fill(self, until: float) -> None:
        stretches = self.recording.stretches
        while True:
            starts = stretches[self._dice.integers(len(stretches))]
            starts = starts[self._dice.integers(len(starts) // 2) :]
            fitting = [at for at in starts if at - starts[0] <= until - self._at]
            if len(fitting) > 1:
                self._add(fitting[0], fitting[-1], None)
            if len(fitting) < len(starts):
                return

    def _add(self, start: float, end: float, planted: Planted | None) -> None:
        counts = np.zeros_like(self._completed(start))
        if self.cuts:
            last = self.cuts[-1]
            counts = last.counts + self._completed(last.end) - self._completed(start)
        self.cuts.append(Cut(self._at, start, end, tuple(map(round, counts)), planted))
        self._at += end - start

    def _completed(self, at: float) -> np.ndarray:
        windows = [window for window in self.recording.sides[0] if window.ranks[0].groups]
        after = min(bisect([window.end for window in windows], at), len(windows) - 1)
        pair = windows[after - 1 : after + 1]
        first, second = (np.array([g.completed for g in w.ranks[0].groups], float) for w in pair)
        return first + (second - first) * (at - pair[0].end) / (pair[1].end - pair[0].end)

    def index_at(self, at: float) -> int:
        return bisect(self._times, at) - 1

    def steps(self, roles: tuple[int, ...]) -> list[tuple[float, float, Step]]:
        """Each after its start and end, for a rank that plays these recorded ranks, one a cut."""
        if roles not in self._steps:
            steps: list[tuple[float, float, Step]] = []
            for cut, role in zip(self.cuts, roles, strict=True):
                starts, recorded = self.recording.starts[role], self.recording.steps[role]
                first = nearest(starts, cut.start)
                last = bisect(starts, cut.end) - 1 if cut.is_final else nearest(starts, cut.end)
                for number in range(first, last):
                    at, step = starts[number] - cut.start + cut.at, recorded[number]
                    if steps and number == first:
                        steps[-1] = steps[-1][0], at, steps[-1][2]
                    steps.append((at, at + step.duration_ns / SECOND_NS, step))
            self._steps[roles] = steps
        return self._steps[roles]
