"""Notices that steps are slower than they should be. Whether that is a finding is decided later.

The job's mixture scores every sample, and CUSUM adds the scores up. Drift is the same test, from
the job's best level instead of its latest. A job with no past is compared with its peers.

The sums are not stored. They are taken over the samples that are not learned yet, and only when
the newest looks slow, so a healthy sample costs one score.
"""

import itertools
import math
from collections.abc import Sequence
from statistics import median

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown import cusum
from gpusleuth_controller.diagnosis.slowdown.model import Model, fit
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.slowdowns import (
    Reference,
    Shape,
    Slowdown,
    last_seconds,
    mean_pace,
)


class Detector(msgspec.Struct):
    """For one kind of step."""

    model: Model | None = None
    learned: list[Sample] = []
    recent: list[Sample] = []  # Not yet learned, or of an incident.
    usual: Reference = Reference(0)  # The latest healthy seconds.
    best: Reference = Reference(0)
    age: int = 0  # In samples learned.
    fitted_at: int = 0  # Its age then.
    suspect_at: float = 0.0  # The latest sample that looked slow.
    unheard_at: float = 0.0  # The latest sample that lacked some of the ranks.
    is_on_gpus: bool = False

    @property
    def is_ready(self) -> bool:
        return self.model is not None

    @property
    def is_young(self) -> bool:
        return self.age <= thresholds.YOUTH_SAMPLES

    @property
    def smallest_ratio(self) -> float:
        return thresholds.SMALLEST_ON_GPUS if self.is_on_gpus else thresholds.SMALLEST_RATIO

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        if self.model and (self._scores([sample], self.usual)[0] > 1 or self._is_high(sample)):
            self.suspect_at = sample.end

    def slowdowns(self, is_new_job: bool) -> list[Slowdown]:
        """The alarms that stand, the plainest first. What came before them is learned."""
        newest = self.recent[-1]
        alarms = self._alarms() if self.suspect_at == newest.end else []
        waited = newest.end - self.recent[0].end - thresholds.SETTLING_SECONDS
        if not (alarms or waited > thresholds.LEARNING_SECONDS or self.is_young):
            return []
        has_learned = self._learn()
        if is_fit_due := self._is_fit_due(is_alarmed=bool(alarms)):
            self.model, self.fitted_at = fit(self.learned, self.is_on_gpus), self.age
        if self.model and (has_learned or is_fit_due):
            self._renew_baseline()
            alarms = [*(alarms and self._alarms()), *self._drift()]
        return [*alarms, *self._beside_peers()] if is_new_job else alarms

    def set_aside(self, slowdown: Slowdown) -> None:
        """Makes the recent samples those of the incident, and unlearns any of them."""
        healthy = [sample for sample in self.learned if sample.start < slowdown.start]
        if thresholds.FIRST_FIT_SAMPLES <= len(healthy) < len(self.learned):
            self.learned = healthy
            self._renew_baseline()
        self.recent = list(slowdown.samples)

    def is_spike(self, sample: Sample) -> bool:
        return self._is_high(sample) and sum(self._scores([sample], self.usual)) > 1

    def is_beyond_noise(self, slowdown: Slowdown) -> bool:
        spread = self.model.modes[0].spread if self.model else 0.0
        return math.log(slowdown.ratio) >= thresholds.UNEXPLAINED_SPREADS * spread

    def longest_stay(self, slowdown: Slowdown) -> float:
        """For how many seconds on end the job has been seen to pause like this."""
        model, level = self.model, slowdown.reference.level
        return median(model.longest_stay(s, level) for s in slowdown.samples) if model else 0.0

    def _is_high(self, sample: Sample) -> bool:
        return sample.pace > thresholds.SPIKE_RATIO * self.usual.pace

    def _scores(self, samples: Sequence[Sample], reference: Reference) -> list[float]:
        model, smallest = self.model, math.log(self.smallest_ratio)
        return model.scores(samples, reference.level, smallest) if model else []

    def _tests(self) -> tuple[cusum.Rise, cusum.Rise]:
        scores = self._scores(self.recent, usual := self.usual)
        steady = cusum.steady(self.recent, scores, usual.pace)
        # Spikes count from the samples around them, or a slow spell would make old pauses new.
        latest = last_seconds(self.recent, thresholds.SPIKE_SECONDS)
        floor = max(usual.pace, sorted(sample.pace for sample in latest)[len(latest) // 4])
        if floor > usual.pace:
            level = usual.level + math.log(floor / usual.pace)
            scores = self._scores(latest, replace(usual, level=level))
        return steady, cusum.spikes(latest, scores[-len(latest) :], floor)

    def _alarms(self) -> list[Slowdown]:
        """Not those with which the job gets as much done as ever.

        Its usual pauses can fall differently in the samples, and so move a median.
        """
        (steady, spikes), usual, alarms = self._tests(), self.usual, []
        if not (steady.is_alarm or spikes.is_alarm):
            return []
        before = mean_pace(self.learned)
        habit = before / usual.pace
        if steady.is_alarm:
            step = Slowdown(Shape.STEP, steady.samples, usual)
            is_as_fast = mean_pace(step.samples) / before < min(habit, thresholds.SPIKE_RATIO)
            # The sum takes a few samples to fall after a burst.
            is_over = step.samples[-1].pace < usual.pace * step.ratio**thresholds.EDGE_SHARE
            if not (is_over or (is_as_fast and self.longest_stay(step))):
                alarms.append(step)
        # They begin and end with a spike, which is one more than their share.
        growth = mean_pace(spikes.samples[1:]) / before if spikes.is_alarm else 0
        if spikes.is_alarm and growth >= min(habit, thresholds.SMALLEST_RATIO):
            with_pauses = replace(usual, pace=max(usual.pace, before))
            alarms.append(Slowdown(Shape.SPIKES, spikes.samples, with_pauses))
        return alarms

    def _drift(self) -> list[Slowdown]:
        if self.usual.mean < (best := self.best).mean * thresholds.SMALLEST_RATIO:
            return []
        samples = self.learned + self.recent
        rise = cusum.steady(samples, self._scores(samples, best), best.pace)
        drift = Slowdown(Shape.DRIFT, rise.samples, best)
        if not rise.is_alarm or drift.seconds < thresholds.DRIFT_SECONDS:
            return []
        latest = drift.latest(thresholds.DRIFT_SECONDS)
        ratio = min(latest.ratio, mean_pace(drift.samples) / best.mean)
        return [drift] if latest.is_unbroken and ratio >= thresholds.DRIFT_RATIO else []

    def _beside_peers(self) -> list[Slowdown]:
        samples = last_seconds(self.learned + self.recent, 2 * thresholds.EVIDENCE_SECONDS)
        slowdown = Slowdown(Shape.FROM_BIRTH, samples, Reference(0))
        if slowdown.is_held_alike:
            return [slowdown] if slowdown.held > thresholds.STARVED_SHARE else []
        return [slowdown] if slowdown.wait_gap > thresholds.PEER_WAIT_SHARE else []

    def _learn(self) -> bool:
        """Returns whether there was anything that has settled and is not under suspicion."""
        until = min(self.recent[-1].end - thresholds.SETTLING_SECONDS, self._suspect_from())
        count = len([sample for sample in self.recent[:-1] if sample.end <= until])
        self.learned += self.recent[:count]
        self.age += count
        del self.learned[: -thresholds.LEARNED_SAMPLES], self.recent[:count]
        return count > 0

    def _suspect_from(self) -> float:
        if self.suspect_at < self.recent[0].end:
            return math.inf
        steady, spikes = self._tests()
        if steady.is_alarm:
            if Slowdown(Shape.STEP, steady.samples, self.usual).ratio < self.smallest_ratio:
                return math.inf
            suspects = [steady.samples, spikes.samples]
        else:  # A known pause may yet go on for longer than it ever has.
            pause = list(itertools.takewhile(self._is_high, reversed(self.recent)))[::-1]
            suspects = [steady.samples, spikes.samples, pause]
        held = max(suspects, key=len)
        is_new_normal = len(held) > thresholds.FIRST_FIT_SAMPLES and (
            held[-1].end - held[0].start > thresholds.NEW_NORMAL_SECONDS
        )
        return held[0].start - thresholds.GUARD_SECONDS if held and not is_new_normal else math.inf

    def _is_fit_due(self, is_alarmed: bool) -> bool:
        """Only a model that may be too narrow or too wide is refitted, and ever less often."""
        if self.model is None:
            return self.age >= thresholds.FIRST_FIT_SAMPLES and (
                self.recent[-1].end - self.learned[0].start >= thresholds.FIRST_FIT_SECONDS
            )
        turns = (self.age - self.fitted_at) / min(self.fitted_at, thresholds.REFIT_SAMPLES)
        if is_alarmed:
            return turns >= thresholds.EARLY_REFIT_SHARE
        return turns >= 1 and not self.model.is_narrowest

    def _renew_baseline(self) -> None:
        earlier, best = self.usual.earlier or self.usual, self.best
        self.usual = usual = Reference.of(self.learned, self.is_on_gpus)
        is_kept = 0 < usual.end - earlier.end < thresholds.UNHEARD_SECONDS
        if usual.start < self.unheard_at and is_kept:
            self.usual = replace(usual, earlier=earlier)
        # A job's first steps can be its fastest, while a loader has batches in hand.
        is_outdated = self.is_young or usual.end - best.end > thresholds.BEST_KEPT_SECONDS
        if usual.mean <= best.mean or is_outdated:
            self.best = self.usual
