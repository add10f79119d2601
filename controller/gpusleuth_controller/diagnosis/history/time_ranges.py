"""Reads a rank's signals over a time range. What was not measured is None, never zero."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from math import inf
from operator import attrgetter
from statistics import fmean, median

from gpusleuth_controller.diagnosis.history.frames import Frame, TimedStep
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.batches import SECOND_NS, TICK_NS, Step
from gpusleuth_core.columns.readings import Run
from gpusleuth_core.signals import Form, Signal, gpu, scheduler, steps

TICK = TICK_NS / SECOND_NS
_HOLD = 1.2 * gpu.REFRESH_SECONDS


def busy_ns(step: Step) -> int:
    """A step's duration, less the time in which a server had no request."""
    if step.kind != Step.INFERENCE:
        return step.duration_ns
    return max(step.data_ns + step.forward_ns + step.communication_wait_ns + step.handling_ns, 0)


def _ticks(frame: Frame, run: Run) -> int:
    return len(run.shape) or round((frame.end - frame.start) / TICK)


_Means = dict[str | None, float]  # By subject, and under None of all of them.


class TimeRange:
    def __init__(
        self,
        rank: RankHistory,
        start: float,
        end: float,
        kind: int,
        spans: Sequence[tuple[float, float]] = (),
    ) -> None:
        """With `spans`, only those parts of it count."""
        self._trail, self._kind, self.start, self.end = rank, kind, start, end
        self._spans = spans
        frames = self._frames(start, end)
        self.frames = [frame for frame in frames if self._counts(frame.start, frame.end)] or frames
        self.seconds = sum(frame.end - frame.start for frame in self.frames)
        self._means: dict[str, _Means] = {}

    def _counts(self, first: float, last: float) -> bool:
        middle = (first + last) / 2
        for start, end in self._spans:
            if start <= middle <= end:
                return True
        return not self._spans

    def _frames(self, start: float, end: float) -> list[Frame]:
        return [frame for frame in self._trail.frames if frame.end > start and frame.start < end]

    @cached_property
    def steps(self) -> list[TimedStep]:
        # A step arrives in the frame in which it ends, or in the one before.
        return [
            (first, last, step)
            for frame in self._frames(self.start - 1, self.end + 1)
            for first, last, step in frame.steps
            if step.kind == self._kind and self.start <= (first + last) / 2 <= self.end
            if self._counts(first, last)
        ]

    @cached_property
    def works(self) -> list[int]:
        """Without the odd long step, which may hold a short evaluation."""
        longest = 3 * median([busy_ns(step) for _, _, step in self.steps] or [0])
        return [step.work for _, _, step in self.steps if step.work and busy_ns(step) <= longest]

    def mean(self, signal: Signal, subject: str | None = None) -> float | None:
        """Seconds per step, an amount per second, or else the mean. By default, of all subjects."""
        return self._by_subject(signal).get(subject)

    def subjects(self, signal: Signal) -> list[str]:
        return sorted(subject for subject in self._by_subject(signal) if subject is not None)

    def _by_subject(self, signal: Signal) -> _Means:
        if (means := self._means.get(signal.name)) is None:
            totals, counts = (
                defaultdict[str | None, float](float),
                defaultdict[str | None, int](int),
            )
            for subject, total, count in self._sums(signal):
                totals[subject] += total
                counts[subject] += count
            if signal.form is Form.AMOUNT:
                seconds = self._seconds_measured(signal) if totals else 0
                means = {
                    subject: total / seconds for subject, total in totals.items() if seconds > 0
                }
            else:
                means = {subject: totals[subject] / n for subject, n in counts.items() if n}
            self._means[signal.name] = means
        return means

    def _sums(self, signal: Signal) -> Iterator[tuple[str | None, float, int]]:
        """Subjects, each with a total of so many values."""
        if signal is steps.WORK:
            yield None, sum(self.works), len(self.works)
        elif signal.form is Form.STEP:
            field = attrgetter(f"{signal.name.removeprefix('step.')}_ns")
            yield None, sum([field(step) for *_, step in self.steps]) / SECOND_NS, len(self.steps)
        elif signal.form is Form.AMOUNT:
            totals = defaultdict[str, float](float)
            for frame in self.frames:
                for subject, value in frame.readings(signal.name):
                    totals[subject] += value
            yield from ((each, total, 1) for s, total in totals.items() for each in (s, None))
        elif signal.form is Form.LEVEL:
            yield from self._held_levels(signal)
        else:
            yield from self._series(signal)

    def _seconds_measured(self, signal: Signal) -> float:
        """A wait is sent even when it is zero, so where it is sampled, none means not looked at."""
        if not signal.blocks_rank:
            return self.seconds
        seen = [frame for frame in self.frames if frame.readings(signal.name)]
        if len(seen) < len(self.frames) and any(f.signals.is_estimate(signal.name) for f in seen):
            return sum(frame.end - frame.start for frame in seen)
        return self.seconds

    def _series(self, signal: Signal) -> Iterator[tuple[str | None, float, int]]:
        for frame in self.frames:
            for run in frame.runs(signal.name):
                start, count = frame.start + run.first_tick * TICK, _ticks(frame, run)
                total = run.mean * count
                if start < self.start or start + count * TICK > self.end:
                    values = self._part(frame, run)[1]
                    total, count = sum(values), len(values)
                yield from ((run.subject, total, count), (None, total, count))

    @cached_property
    def _with_earlier(self) -> list[tuple[Frame, bool]]:
        """Those whose levels may still hold too, each with whether it counts."""
        frames = self._frames(self.start - _HOLD, self.end)
        return [(f, self.start < f.end and self._counts(f.start, f.end)) for f in frames]

    def _held_levels(self, signal: Signal) -> Iterator[tuple[str | None, float, int]]:
        """A level is sent when it moves, and holds for a while when it does not."""
        sent = defaultdict[str | None, list[tuple[float, float]]](list)
        for frame, _ in self._with_earlier:
            if readings := frame.readings(signal.name):
                sent[None].append((frame.end, fmean([value for _, value in readings])))
                for subject, value in readings:
                    sent[subject].append((frame.end, value))
        ends = [frame.end for frame, counts in self._with_earlier if counts] if sent else []
        for its, levels in sent.items():
            total, count = 0.0, 0
            for (at, value), (until, _) in pairwise([*levels, (inf, 0)]):
                held = bisect_left(ends, min(until, at + _HOLD)) - bisect_left(ends, at)
                total, count = total + held * value, count + held
            yield its, total, count

    def runs(
        self, signal: Signal, subject: str | None = None
    ) -> Iterator[tuple[float, list[float]]]:
        """The parts of a 100 Hz signal that lie within the range, each with its start."""
        for frame in self.frames:
            for run in frame.runs(signal.name):
                if subject in (None, run.subject):
                    yield self._part(frame, run)

    def _part(self, frame: Frame, run: Run) -> tuple[float, list[float]]:
        start = frame.start + run.first_tick * TICK
        first, last = (max(round((at - start) / TICK), 0) for at in (self.start, self.end))
        return start + first * TICK, run.values(_ticks(frame, run))[first:last]

    def own_rate(self, signal: Signal) -> float:
        """An amount per second, without the node's readings of the same signal."""
        readings = (r for frame in self.frames for r in frame.signals.readings(signal.name))
        return sum(value for _, value in readings) / (self.seconds or 1)

    @cached_property
    def _blocked(self) -> float:
        return sum(seconds for frame in self.frames if (seconds := frame.row.blocked) > 0)

    def device_wait_share(self) -> float:
        return self._blocked / (self.seconds or 1)

    def computing_share(self) -> float | None:
        """Of one CPU. A thread that spins for its GPU or its network is not computing."""
        if (cpu := self.mean(scheduler.CPU_TIME)) is None:
            return None
        spinning = self.mean(scheduler.SPIN_TIME)
        return max(cpu - (self.device_wait_share() if spinning is None else spinning), 0)

    def own_time(self) -> float | None:
        """Seconds per step in which the rank waited neither for its peers nor for its device."""
        duration, wait = self.mean(steps.DURATION), self.mean(steps.COMMUNICATION_WAIT)
        if duration is None or wait is None:
            return None
        return max(duration * (1 - self.device_wait_share()) - wait, 0)
