"""A run of samples that are slower than they should be, and what they are slower than."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from statistics import fmean, median, median_high, median_low

import msgspec

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown.samples import Sample

SIGMA_PER_DEVIATION = 1.4826
_SEAM = 0.2  # Seconds between samples that still follow each other.


class Shape(StrEnum):
    STEP = "step"  # It began just now, and has not let up.
    SPIKES = "spikes"  # Short and repeated.
    DRIFT = "drift"  # It crept in so slowly that the baseline followed it.
    FROM_BIRTH = "from birth"  # There is no healthy past, but the job could plainly go faster.


class Reference(msgspec.Struct, frozen=True):
    """The pace of a healthy job, and when it had it."""

    pace: float
    start: float = 0.0
    end: float = 0.0
    # Mean log pace of the second quartile, from which the mixture counts. A median would jump about
    # in a job that pauses in every other sample.
    level: float = 0.0
    mean: float = 0.0  # Of all steps, with the pauses.
    # Between start and end, without incidents, checkpoints and other kinds of step.
    spans: tuple[tuple[float, float], ...] = ()
    earlier: "Reference | None" = None  # For the ranks whose agent was away during this one.

    @classmethod
    def of(cls, healthy: Sequence[Sample], is_on_gpus: bool) -> "Reference":
        """Of the latest samples. From medians, so that a checkpoint among them changes nothing."""
        # A processor's speed wanders, and a GPU's does not.
        samples = (_at_full_speed(healthy) if is_on_gpus else healthy)[
            -thresholds.BASELINE_SAMPLES :
        ]
        paces = sorted([sample.pace for sample in samples])
        pace, count = median(paces), len(paces)
        middle = paces[count // 4 : count // 2 + 1]
        level = sum(map(math.log, middle)) / len(middle)
        three_sigma = (pace / middle[0]) ** (3 * SIGMA_PER_DEVIATION)
        ordinary = pace * max(thresholds.PAUSE_RATIO, three_sigma)
        spans: list[tuple[float, float]] = []
        for sample in samples:
            if sample.pace < ordinary:
                joins = spans and sample.start - spans[-1][1] < _SEAM
                spans.append((spans.pop()[0] if joins else sample.start, sample.end))
        mean = mean_pace(healthy[-thresholds.BASELINE_SAMPLES :])
        return cls(pace, samples[0].start, samples[-1].end, level, mean, tuple(spans))


def jitter(paces: Sequence[float]) -> float:
    """The standard deviation of log pace, without outliers and changes of level."""
    changes = [b / a if b > a else a / b for a, b in itertools.pairwise(paces)]
    return SIGMA_PER_DEVIATION * math.log(median(changes)) / math.sqrt(2) if changes else 0.0


def _at_full_speed(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Without the slower spells, unless they have become the rule."""
    paces = [sample.pace for sample in samples]
    ordered, count = sorted(paces), len(paces)
    # A few steps are faster than any GPU's, while the hosts run ahead to fill their queues.
    full = ordered[min(max(count // 4, thresholds.FIRST_FIT_SAMPLES), count // 2)]
    most = full * math.exp(thresholds.NARROWEST_PACE)
    if ordered[-1] <= most:
        return samples
    most = max(most, full * math.exp(3 * jitter(paces)))
    return [sample for sample in samples if sample.pace <= most]


def last_seconds(samples: Sequence[Sample], seconds: float) -> list[Sample]:
    """The latest samples that span this long, and at least two."""
    count, since = 0, samples[-1].end - seconds if samples else 0
    for sample in reversed(samples):
        if sample.end <= since:
            break
        count += 1
    return list(samples[-max(count, 2) :])


def _steps_in(sample: Sample) -> float:
    return max(sample.end - sample.start, sample.period) / sample.period


def mean_pace(samples: Sequence[Sample]) -> float:
    return fmean([sample.pace for sample in samples], list(map(_steps_in, samples)))


@dataclass(frozen=True)
class Slowdown:
    shape: Shape
    samples: Sequence[Sample]
    reference: Reference
    since: float = math.inf  # When it began, if that was before the first of these samples.
    left_out: Sample | None = None  # Its signals are not taken as evidence.

    @property
    def start(self) -> float:
        return self.samples[0].start

    @property
    def end(self) -> float:
        return self.samples[-1].end

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def age(self) -> float:
        return self.end - min(self.since, self.start)

    @property
    def lasting_seconds(self) -> float:
        """Without its longest sample, which may be no more than a checkpoint."""
        lengths = [sample.end - sample.start for sample in self.samples]
        pauses = (later.start - one.end for one, later in itertools.pairwise(self.samples))
        return (
            sum(lengths)
            - max(lengths)
            + sum(
                min(p, thresholds.SAMPLING_GAP_SECONDS)
                for p in pauses
                if p < 3 * thresholds.SAMPLING_GAP_SECONDS
            )
        )

    @cached_property
    def wait_gap(self) -> float:
        return median(sample.wait_gap for sample in self.samples)

    @cached_property
    def held(self) -> float:
        return median(sample.held for sample in self.samples)

    @property
    def is_held_alike(self) -> bool:
        """No rank is healthy enough to stand in for the past."""
        return self.shape is Shape.FROM_BIRTH and self.held > self.wait_gap

    @cached_property
    def spans(self) -> list[tuple[float, float]]:
        """Without the samples that stand far out: a pause there explains none of the rest."""
        most = self.pace + max(self.lost_per_step, 0.2 * self.pace)
        is_steady = self.shape is not Shape.SPIKES and self.samples[2:]
        gaps = [sample for sample in self.samples if sample.pace > most] if is_steady else []
        gaps += [self.left_out] if self.left_out and self.left_out not in gaps else []
        edges = sorted(edge for gap in gaps for edge in (gap.start, gap.end))
        return list(zip([self.start, *edges[1::2]], [*edges[::2], self.end], strict=True))

    @cached_property
    def usual(self) -> float:
        if self.shape is Shape.FROM_BIRTH:
            return self.pace * max(1 - max(self.wait_gap, self.held), 0.01)
        return self.reference.pace

    @cached_property
    def pace(self) -> float:
        if self.shape is Shape.SPIKES:
            return mean_pace(self.samples)
        # The first may have begun healthy. Of just two, the slower may be a checkpoint.
        middle = median_high if self.samples[2:] else median_low
        return middle(sample.pace for sample in self.samples)

    @property
    def ratio(self) -> float:
        return self.pace / self.usual

    @property
    def is_unbroken(self) -> bool:
        return min(sample.pace for sample in self.samples) > self.usual * math.sqrt(
            thresholds.SMALLEST_RATIO
        )

    @property
    def lost_per_step(self) -> float:
        return self.pace - self.usual

    @cached_property
    def busy_share(self) -> float:
        """All of the time, except in a server that waits for requests."""
        return sum(s.pace * _steps_in(s) for s in self.samples) / sum(
            s.period * _steps_in(s) for s in self.samples
        )

    @cached_property
    def lost_share(self) -> float:
        """Seconds lost per second."""
        return self.busy_share * self.lost_per_step / self.pace

    def latest(self, seconds: float) -> "Slowdown":
        return replace(
            self, samples=last_seconds(self.samples, seconds), since=min(self.since, self.start)
        )
