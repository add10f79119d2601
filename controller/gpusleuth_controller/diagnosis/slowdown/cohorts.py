"""Follows ranks that move together from sample to finding: detect, locate, explain.

Ranks that communicate are one cohort. A rank that does not, such as one replica of a server, is a
cohort of its own.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.ranks import Ranks, is_heard
from gpusleuth_controller.diagnosis.incidents import Incident
from gpusleuth_controller.diagnosis.slowdown import unexplained
from gpusleuth_controller.diagnosis.slowdown.alert_criteria import evidence_seconds, verdict_to_open
from gpusleuth_controller.diagnosis.slowdown.cpu_starvation import held_share
from gpusleuth_controller.diagnosis.slowdown.detect import Detector
from gpusleuth_controller.diagnosis.slowdown.devices import wait_gap
from gpusleuth_controller.diagnosis.slowdown.explain import Verdict, judge_slowdown
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.slowdowns import (
    Reference,
    Shape,
    Slowdown,
    last_seconds,
)
from gpusleuth_controller.diagnosis.slowdown.wording import status_of
from gpusleuth_controller.diagnosis.thresholds import SENSITIVITIES, Sensitivity
from gpusleuth_core.batches import JobId, Step
from gpusleuth_core.findings import (
    RECOVERY,
    Cause,
    Ending,
    Finding,
    Outcome,
    Status,
    Symptom,
    resource_name,
)

_OTHER_WORK = Ending(Outcome.COVERAGE_LOST, "The job has gone on to other work.")


class Cohort(msgspec.Struct):
    job: JobId
    key: str
    detectors: dict[int, Detector] = {}
    incident: Incident | None = None
    heard_at: float = 0.0
    ignores_before: float = 0.0  # The step that spans a hang is no sample of the job's pace.
    mild_spells: list[tuple[float, Cause]] = []  # When the latest mild incidents opened.
    has_ended: bool = False  # A rank has, and there has been no step since.
    pending_ratio: float = 0.0  # Of a slowdown that will be a finding if it lasts.

    @property
    def ratio(self) -> float:
        """How slow it is, or 0 if it is healthy."""
        return self.incident.ratio if self.incident else self.pending_ratio

    @property
    def is_ready(self) -> bool:
        return any(detector.is_ready for detector in self.detectors.values())

    @property
    def period(self) -> float | None:
        """Seconds from step to step, for the slowest kind that is known."""
        known = [d.learned or (d.recent if self.incident else []) for d in self.detectors.values()]
        return max((samples[-1].period for samples in known if samples), default=None)

    def add(
        self,
        kind: int,
        sample: Sample,
        ranks: Ranks,
        now: float,
        bar: Sensitivity = SENSITIVITIES["normal"],
    ) -> Finding | None:
        """Returns the finding if this sample opened, changed or resolved it."""
        if sample.start < self.ignores_before - 1:
            return None
        detector = self.detectors.get(kind) or self.detectors.setdefault(kind, Detector())
        if detector.is_young:
            gap = max(sample.wait_gap, wait_gap(sample, ranks))
            sample = replace(sample, held=held_share(sample, kind, ranks), wait_gap=gap)
        detector.is_on_gpus = ranks.is_on_gpus
        detector.add(sample)
        if ranks.lacks_some(sample.end):
            detector.unheard_at = sample.end
        if self.incident is None:
            return self._look_for_incident(kind, ranks, now, bar)
        del detector.recent[: -thresholds.LEARNED_SAMPLES]
        if kind == self.incident.kind:
            return self._follow(self.incident, ranks, now, bar)
        patience = thresholds.EVALUATION_SECONDS if kind == Step.INFERENCE else 0
        if sample.start - self.incident.slow_until > max(patience, thresholds.OTHER_WORK_SECONDS):
            return self.close(now, _OTHER_WORK)
        return None

    def close(self, now: float, ending: Ending = RECOVERY) -> Finding | None:
        incident, self.incident, self.pending_ratio = self.incident, None, 0.0
        if incident is None:
            return None
        for detector in self.detectors.values():
            # Nothing from an incident is ever learned.
            detector.recent = [s for s in detector.recent if s.start >= incident.slow_until]
        return incident.resolve(now, ending)

    def resume(self, at: float) -> None:
        """After a hang."""
        self.ignores_before = at
        for detector in () if self.incident else self.detectors.values():
            detector.recent = []

    @property
    def seconds_needed(self) -> float:
        """Of the latest history. A server's wait for requests does not count."""
        paces = [sample.pace for each in self.detectors.values() for sample in each.recent[-3:]]
        return max(thresholds.HISTORY_SECONDS, thresholds.HISTORY_STEPS * max(paces, default=0))

    def spans_needed(self) -> Iterator[tuple[float, float]]:
        """Of its baselines, the incident's first. A few long steps of each are enough."""
        references = [self.incident.reference] if self.incident else []
        references += [r for d in self.detectors.values() if d.is_ready for r in (d.usual, d.best)]
        for each in (*references, *(each.earlier for each in references if each.earlier)):
            since = each.end - max(
                thresholds.BASELINE_SECONDS, thresholds.BASELINE_STEPS * each.pace
            )
            spans = each.spans or [(each.start, each.end)]
            yield from ((max(start, since), end) for start, end in reversed(spans) if end > since)

    def _status(self, verdict: Verdict, ranks: Ranks) -> Status:
        slowdown = verdict.context.slowdown
        is_uneven = slowdown.shape is Shape.SPIKES and not slowdown.is_unbroken
        is_server = self.detectors.keys() == {Step.INFERENCE}
        symptom = Symptom.TAIL_LATENCY if is_uneven or is_server else Symptom.SLOWDOWN
        return status_of(verdict, symptom, len(ranks))

    def _look_for_incident(
        self, kind: int, ranks: Ranks, now: float, bar: Sensitivity
    ) -> Finding | None:
        detector = self.detectors[kind]
        is_new_job = detector.is_young and not any(
            each.is_ready for each in self.detectors.values() if each is not detector
        )
        self.pending_ratio = 0.0
        for slowdown in detector.slowdowns(is_new_job):
            verdict = verdict_to_open(slowdown, detector, kind, ranks, bar)
            if verdict and unexplained.must_last_longer(verdict, slowdown, detector):
                self.pending_ratio = slowdown.ratio
            elif verdict:
                name = resource_name(self.job.name, self.job.uid, self.key, round(slowdown.start))
                finding = Finding(name, self.job, self._status(verdict, ranks))
                self.incident = Incident.open(finding, slowdown, kind, ranks.gpus, now)
                self.incident.comes_and_goes = self._is_relapse(verdict, now)
                if slowdown.shape is Shape.FROM_BIRTH:  # What it has learned so far was sick.
                    self.detectors[kind] = Detector(recent=list(slowdown.samples))
                else:
                    detector.set_aside(slowdown)
                return self.incident.finding
        return None

    def _is_relapse(self, verdict: Verdict, now: float) -> bool:
        if verdict.context.slowdown.ratio >= thresholds.MILD_RATIO:
            return False
        spells = [
            spell for spell in self.mild_spells if now - spell[0] < thresholds.FLAPPING_SECONDS
        ]
        self.mild_spells = [*spells, (now, verdict.cause)]
        return sum(cause is verdict.cause for _, cause in spells) >= 2

    def _follow(
        self, incident: Incident, ranks: Ranks, now: float, bar: Sensitivity
    ) -> Finding | None:
        detector = self.detectors[incident.kind]
        if incident.shape is Shape.SPIKES and _is_steadily_slow(detector):
            incident.shape = Shape.STEP
        shape = incident.shape
        slowdown = Slowdown(shape, detector.recent, incident.reference)
        slowdown = slowdown.latest(evidence_seconds(shape))
        if shape is not Shape.SPIKES and slowdown.latest(1).ratio < slowdown.ratio**0.5:
            slowdown = slowdown.latest(1)  # Evidence from before it let up says nothing of now.
        is_superseded = False
        if _is_still_slow(slowdown, detector):
            known = incident.finding.status
            verdict = judge_slowdown(slowdown, incident.kind, ranks, known.culprit)
            hypothesis = verdict.hypothesis
            is_explained = hypothesis and (
                hypothesis.is_measured or hypothesis.cause is known.cause
            )
            goes_on = is_explained or _still_slow_without_cause(incident, verdict, bar)
            status = (
                self._status(verdict, ranks)
                if hypothesis or verdict.context.has_baseline
                else known
            )
            is_elsewhere = False
            if detector.unheard_at == slowdown.end:
                status, is_elsewhere = _with_ranks_unheard(known, status, verdict, ranks)
                goes_on = goes_on or (incident.is_unchanged(slowdown) and not is_elsewhere)
            is_superseded = bool(goes_on) and (is_elsewhere or incident.is_another(status))
            if goes_on and not is_superseded:
                return incident.goes_on(slowdown, status, ranks.gpus, now)
        if not is_superseded and (unseen := _goes_on_without_peers(incident, detector)):
            return incident.goes_on(unseen, incident.finding.status, ranks.gpus, now)
        # Between two spikes a job looks healthy, so time in which nobody looked shows nothing.
        since = _seen_since(detector.recent, incident.slow_until) if shape is Shape.SPIKES else 0.0
        if not incident.has_recovered(slowdown.end, is_superseded=is_superseded, seen_since=since):
            return None
        return self.close(now)


def _is_steadily_slow(detector: Detector) -> bool:
    latest = last_seconds(detector.recent, thresholds.EVIDENCE_SECONDS)
    return len(latest) > 2 and all(map(detector.is_spike, latest))


def _seen_since(samples: Sequence[Sample], last_spike: float) -> float:
    """When the samples last came back after a gap, unless those between gaps are enough."""
    if sum(s.end - s.start for s in samples if s.start >= last_spike) >= thresholds.SPIKE_SECONDS:
        return 0.0
    pairs, gap = itertools.pairwise(reversed(samples)), 2 * thresholds.SAMPLING_GAP_SECONDS
    return next((one.start for one, earlier in pairs if one.start - earlier.end > gap), 0.0)


def _with_ranks_unheard(
    known: Status, status: Status, verdict: Verdict, ranks: Ranks
) -> tuple[Status, bool]:
    """What an open finding should say, and whether the slowness is now another incident's."""
    node, hypothesis = known.culprit.node, verdict.hypothesis
    its, end = ranks.by_node.get(node or ""), verdict.context.slowdown.end
    is_unheard = bool(node) and not (its and is_heard(its[0], end))
    is_of_another = verdict.context.rank.node != node  # The evidence may reach back to its own.
    is_proven = bool(hypothesis and hypothesis.is_measured and hypothesis.is_local)
    if known.cause is Cause.UNKNOWN:  # Its culprit stood out only beside its peers.
        is_hearsay = is_unheard and is_of_another and not is_proven
        is_news = (status.cause is not Cause.UNKNOWN and not is_hearsay) or not node
        return status if is_news else known, False
    if is_unheard:  # The other ranks cannot refute it.
        return known, is_of_another and is_proven
    if status.cause is not Cause.UNKNOWN:
        return status, False
    # If its cause has gone, the next may be out of sight. An imbalance shows only beside peers.
    lingers = known.cause in (Cause.WORKLOAD_IMBALANCE, *(a.cause for a in verdict.alternatives))
    return known, bool(node) and not lingers


def _goes_on_without_peers(incident: Incident, detector: Detector) -> Slowdown | None:
    """One from birth has no past either, so only its pace is left to go by."""
    if incident.shape is not Shape.FROM_BIRTH or not incident.usual:
        return None
    slowdown = Slowdown(Shape.STEP, detector.recent, Reference(incident.usual)).latest(1)
    is_unheard = detector.unheard_at > slowdown.start
    return slowdown if is_unheard and incident.is_unchanged(slowdown) else None


def _is_still_slow(slowdown: Slowdown, detector: Detector) -> bool:
    """Half the bar that opens an incident, so that a borderline one does not flap."""
    if slowdown.shape is Shape.SPIKES and not detector.is_spike(slowdown.samples[-1]):
        return False
    return min(slowdown.ratio, slowdown.latest(1).ratio) > math.sqrt(detector.smallest_ratio)


def _still_slow_without_cause(incident: Incident, verdict: Verdict, bar: Sensitivity) -> bool:
    ratio = verdict.context.slowdown.ratio
    is_cause_unseen = not verdict.context.has_baseline and incident.shape is not Shape.FROM_BIRTH
    if (
        is_cause_unseen and ratio > incident.ratio**thresholds.UNCHANGED_EXPONENT
    ):  # As after a restart of the controller.
        return True
    if incident.finding.status.cause is Cause.UNKNOWN and unexplained.is_waiting(verdict.context):
        return True
    if incident.shape is not Shape.STEP or unexplained.is_the_jobs_doing(verdict.context):
        return False
    if ratio < min(incident.ratio**0.5, bar.ratio_without_cause):
        return False
    if (
        incident.finding.status.cause is Cause.UNKNOWN
        and ratio > incident.ratio**thresholds.UNCHANGED_EXPONENT
    ):
        return True
    return not unexplained.may_be_the_processor(verdict.context, bar)
