"""Some seconds of a job's sampled ranks, as arrays by rank and step.

The lead rank's steps are the columns. Another rank's step goes to the column of the same iteration,
and a cell that has no step is NaN. Pauses, such as checkpoints, are set apart from the others.

A GPU job's hosts are not in step, so their waits go to the column in whose time they fell.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis.efficiency.rows import WINDOW_FIELDS, RankRows, StepRow
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.tables.timings import Floats, Integers
from gpusleuth_core.batches import Step

Mask = NDArray[np.bool_]

_LONG_STEP = 1.5  # Times the usual.
_CHECKPOINT_BYTES = 1 << 20
_IN_USE = 0.02  # A GPU that is used less only holds a context.
_EXIT_LAG = 0.1
_SHIFTS_TRIED = 3


def _columns(rows: Floats, names: tuple[str, ...]) -> dict[str, Floats]:
    return dict(zip(names, rows.T, strict=True))


def _steps_of(rows: RankRows, kind: int, until: float = np.inf) -> dict[str, Floats]:
    every = _columns(rows.steps, StepRow._fields)
    return _columns(rows.steps[(every["kind"] == kind) & (every["end"] <= until)], StepRow._fields)


def mean(values: Floats) -> float:
    """Of those that are known, or else 0."""
    known = values[np.isfinite(values)]
    return float(known.mean()) if known.size else 0.0


def _gc_between(rows: RankRows, steps: Mapping[str, Floats]) -> Floats:
    if not rows.gc:
        return np.zeros(len(steps["end"]))
    times, paused = np.array([(0, 0), *rows.gc]).T
    total = np.concatenate([[0], np.cumsum(paused)])
    first, last = (total[np.searchsorted(times, steps[edge])] for edge in ("start", "end"))
    return np.asarray(np.minimum(last - first, steps["busy"]))


def _partners(lead: Mapping[str, Floats], steps: Mapping[str, Floats]) -> Integers:
    """For each of the lead's steps, the position of the same iteration in `steps`, or -1.

    A rank that pauses after the collective ends its step nearer to its peers' next one. But ranks
    keep count with each other, and only at the right count do all their steps overlap.
    """
    ends, columns = steps["end"], np.arange(len(lead["end"]))
    nearest = np.searchsorted((ends[1:] + ends[:-1]) / 2, lead["end"])

    def overlaps(shift: int) -> Mask:
        at = (columns + shift).clip(0, len(ends) - 1)
        is_there = at == columns + shift
        return np.asarray(
            is_there & (steps["start"][at] < lead["end"]) & (ends[at] > lead["start"])
        )

    shifts = Counter((nearest - columns).tolist()).most_common(_SHIFTS_TRIED)
    shift = max((shift for shift, _ in shifts), key=lambda shift: overlaps(shift).sum())
    # The count is lost where a fast job's steps went unmeasured.
    is_near = np.abs(ends[nearest] - lead["end"]) <= lead["end"] - lead["start"]
    return np.where(overlaps(shift), columns + shift, np.where(is_near, nearest, -1))


def _as_the_gpu_ran(lengths: Floats, usual: float) -> Floats:
    """A GPU works off its queue while the host pauses, and the host's next steps refill it."""
    levelled, pause = lengths.copy(), None
    for step, length in enumerate(lengths):
        if length >= usual:
            pause = step if length > _LONG_STEP * usual else None
        elif pause is not None:
            credit = min(usual - length, levelled[pause] - usual)
            levelled[pause] -= credit
            levelled[step] += credit
    return levelled


def _saves(windows: Mapping[str, Floats]) -> Mask:
    """Sockets and FUSE show only among all writes, of which collectives make some each step."""
    extra, steps = windows["written"], windows["steps"]
    if extra.max(initial=0) >= _CHECKPOINT_BYTES and steps.any():
        extra = extra - 1.2 * np.median(extra[steps > 0] / steps[steps > 0]) * (steps + 1)
    return np.asarray(np.maximum(windows["stored"], extra) >= _CHECKPOINT_BYTES)


class Period:
    def __init__(
        self,
        rows: Mapping[RankHistory, RankRows],
        kind: int,
        start: float,
        end: float,
        usual: float,
    ) -> None:
        """The lead comes first. `usual` is the job's median step, where that is known."""
        self.ranks, self.rows, self.kind = list(rows), list(rows.values()), kind
        self.start, self.end, self.seconds = start, end, end - start
        self.lead_steps = self.rows[0].steps_until(end)
        self._lead = _steps_of(self.rows[0], kind, end)
        self.lengths = self._lead["busy"]
        is_enough = len(self.lengths) >= (8 if usual else 1)
        self.usual = float(np.median(self.lengths)) if is_enough else usual
        self._windows = [
            _columns(own.windows[own.windows[:, 0] < end], WINDOW_FIELDS) for own in self.rows
        ]
        aligned = np.array([self._aligned(own) for own in self.rows]).transpose(1, 0, 2)
        *phases, self.gc = aligned
        self.busy, self.data, self.forward, self.backward, self.optimizer, self.wait = phases
        if self.is_on_gpus:
            self.lengths = _as_the_gpu_ran(self.lengths, self.usual)
            self.busy = self.busy + self.lengths - self._lead["busy"]
            self.data = np.array([self._data_by_time(own) for own in self.rows])
            self.gc = np.array([_gc_between(own, self._lead) for own in self.rows])

    def _data_by_time(self, rows: RankRows) -> Floats:
        steps = _steps_of(rows, self.kind)
        if not len(starts := steps["start"]):
            return np.full(len(self.lengths), np.nan)
        lengths = steps["data"]
        times = np.maximum.accumulate(np.column_stack([starts, starts + lengths]).ravel())
        totals = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
        first, last = (np.interp(self._lead[edge], times, totals) for edge in ("start", "end"))
        return np.asarray(last - first)

    def _aligned(self, rows: RankRows) -> Floats:
        steps = _steps_of(rows, self.kind)
        ends, wanted = steps["end"], self._lead["end"]
        if not (len(ends) and len(wanted)):
            return np.full((7, len(wanted)), np.nan)
        table = np.array([*list(steps.values())[3:], _gc_between(rows, steps)])
        partners = _partners(self._lead, steps)
        return np.where(partners >= 0, table[:, partners], np.nan)

    def rate(self, name: str) -> float:
        """An amount per second, on a typical rank."""
        spans = sum(float((each["end"] - each["start"]).sum()) for each in self._windows)
        return sum(float(each[name].sum()) for each in self._windows) / (spans or 1)

    def level(self, name: str) -> float | None:
        """None unless most windows have it."""
        values = np.concatenate([each[name] for each in self._windows])
        return mean(values) if 2 * np.isfinite(values).sum() > len(values) else None

    def levels(self, name: str) -> Floats:
        """By rank, and 0 where it was not measured."""
        return np.array([mean(windows[name]) for windows in self._windows])

    @cached_property
    def utilization(self) -> float | None:
        """None for a job that is not seen to compute on GPUs."""
        level = self.level("utilization")
        return min(level, 1) if level and level >= _IN_USE else None

    @cached_property
    def utilizations(self) -> Floats:
        """By rank. One that was not measured counts as typical."""
        levels = self.levels("utilization")
        return np.array([min(level, 1) or self.utilization or 0 for level in levels])

    @cached_property
    def is_on_gpus(self) -> bool:
        """Then its hosts' times say little, because they run ahead and spin."""
        has_groups = any(rank.latest.rest.groups for rank in self.ranks[:1])
        return self.utilization is not None or has_groups or self.rate("blocked") > _IN_USE

    @cached_property
    def gaps(self) -> list[tuple[float, float]]:
        """Between the lead's steps. A job that steps very fast is measured only in stretches."""
        ends = [self.start, *(step.end for step in self.lead_steps)]
        pairs = zip(ends, (step.start for step in self.lead_steps), strict=False)
        return [(end, start) for end, start in pairs if start - end > self.usual / 2]

    def _overlap(self, is_marked: Sequence[Mask], first: Floats, last: Floats) -> Mask:
        """Which of these spans meet a marked window of any rank."""
        met = np.zeros(len(first), bool)
        for windows, marks in zip(self._windows, is_marked, strict=True):
            if marks.any():
                starts, ends = windows["start"][marks], windows["end"][marks]
                met |= np.searchsorted(starts, last) > np.searchsorted(ends, first, "right")
        return met

    @cached_property
    def _is_saving(self) -> list[Mask]:
        return list(map(_saves, self._windows))

    @cached_property
    def _excess(self) -> Floats:
        return np.maximum(self.lengths - self.usual, 0)

    @cached_property
    def restarts(self) -> Floats:
        """By step, the seconds lost where a loader's workers ended and new ones began."""
        has_exits = [windows["exits"] > 0 for windows in self._windows]
        is_after = self._overlap(has_exits, self._lead["start"] - _EXIT_LAG, self._lead["end"])
        data = np.nan_to_num(np.fmax.reduce(self.data, axis=0))
        is_waiting = data - (np.median(data) if data.size else 0) > self._excess / 5
        is_long = self.lengths > _LONG_STEP * self.usual
        return np.where(is_after & is_long & is_waiting, self._excess, 0)

    @cached_property
    def checkpoints(self) -> Floats:
        """By step, the seconds in which the job stood still while a rank wrote."""
        is_saving = self._overlap(self._is_saving, self._lead["start"], self._lead["end"])
        is_saving &= self.restarts == 0
        if not is_saving.any():
            return np.zeros(len(is_saving))
        known = np.nan_to_num(np.fmax.reduce(self.data + self.gc, axis=0))
        rest = self.lengths - known
        quickest = float(np.quantile(rest, 0.25)) if len(rest) >= 8 else self.usual
        lost = np.where(rest > _LONG_STEP * quickest, rest - quickest, 0)
        if is_saving.all() and not lost.any() and not self.is_on_gpus:  # It saves in every step.
            named = self.data + self.forward + self.backward + self.optimizer + self.wait
            lost = np.nan_to_num(np.fmax.reduce(self.busy - named - self.gc, axis=0)).clip(0)
        return np.where(is_saving, lost, 0)

    @cached_property
    def checkpoint_seconds(self) -> float:
        """One that follows an evaluation lies in its last step, or between two steps."""
        others = [(s.start, s.end) for s in self.lead_steps if s.kind != self.kind]
        usual = float(np.median([end - start for start, end in others] or [0]))
        spans = [(a + usual, b) for a, b in others if b - a > 3 * usual]
        spans += self.gaps if others else []
        first, last = np.array(spans).reshape(-1, 2).T
        between = (last - first)[self._overlap(self._is_saving, first, last)]
        return float(self.checkpoints.sum() + between.sum())

    @cached_property
    def evaluation_seconds(self) -> float:
        others = [step for step in self.lead_steps if step.kind == Step.INFERENCE != self.kind]
        if not others:
            return 0.0
        spans = [*((step.start, step.end) for step in others), *self.gaps]
        saving = self.checkpoint_seconds - float(self.checkpoints.sum())
        return max(sum(end - start for start, end in spans) - saving, 0)

    @cached_property
    def idle_seconds(self) -> float:
        """In which a server waited for requests."""
        if self.kind != Step.INFERENCE:
            return 0.0
        return mean(self._lead["end"] - self._lead["start"] - self._lead["busy"]) * self.steps

    @cached_property
    def is_plain(self) -> Mask:
        """By step, whether it has no checkpoint and no restart of workers."""
        return np.asarray((self.checkpoints == 0) & (self.restarts == 0))

    @cached_property
    def steps(self) -> float:
        """How many there were, with those that went unmeasured."""
        spans = self._lead["end"] - self._lead["start"]
        if self.evaluation_seconds or not len(spans):
            return float(len(spans))
        return len(spans) + sum(end - start for start, end in self.gaps) / mean(spans)

    @cached_property
    def weight(self) -> float:
        """What turns the seconds of a mean plain step into a share of the period."""
        return self.steps * mean(self.is_plain.astype(float)) / self.seconds
