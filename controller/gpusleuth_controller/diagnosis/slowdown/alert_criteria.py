"""Decides whether steps that look slow are worth a finding yet. Better evidence needs less time."""

from dataclasses import replace
from statistics import fmean

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.ranks import Ranks
from gpusleuth_controller.diagnosis.hypotheses import Depth
from gpusleuth_controller.diagnosis.slowdown import unexplained
from gpusleuth_controller.diagnosis.slowdown.detect import Detector
from gpusleuth_controller.diagnosis.slowdown.explain import (
    Verdict,
    judge_slowdown,
    rests_on_one_sample,
)
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Shape, Slowdown, last_seconds
from gpusleuth_controller.diagnosis.slowdown.transients import is_refilling_its_cache
from gpusleuth_controller.diagnosis.thresholds import Sensitivity
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import steps


def evidence_seconds(shape: Shape) -> float:
    return thresholds.SPIKE_SECONDS if shape is Shape.SPIKES else thresholds.EVIDENCE_SECONDS


def _is_stark(slowdown: Slowdown, bar: Sensitivity) -> bool:
    """Three clearly slow samples, which at full height would last longer than a passing burst."""
    ratios = [sample.pace / slowdown.usual for sample in slowdown.samples]
    if slowdown.shape is not Shape.STEP or len(ratios) < 3 or min(ratios) < bar.ratio**1.5:
        return False
    return (
        slowdown.seconds * (fmean(ratios) - 1) / (max(ratios) - 1) > thresholds.STARK_BURST_SECONDS
    )


def _has_lasted(slowdown: Slowdown, detector: Detector, bar: Sensitivity) -> bool:
    if not bar.seconds or slowdown.shape is Shape.SPIKES:
        return True
    samples = last_seconds(detector.learned + detector.recent, bar.seconds)
    if slowdown.shape is Shape.FROM_BIRTH:  # In a young job, a step up looks like this too.
        first = replace(slowdown, samples=samples[:2])
        return slowdown.end - first.start >= bar.seconds - 1 and first.ratio >= bar.ratio**0.5
    return replace(slowdown, samples=samples).is_unbroken


def _is_plain(verdict: Verdict) -> bool:
    hypothesis = verdict.hypothesis
    return bool(
        hypothesis
        and hypothesis.depth > Depth.PHASE
        and hypothesis.explained >= thresholds.PLAIN_SHARE
    )


def verdict_to_open(
    slowdown: Slowdown, detector: Detector, kind: int, ranks: Ranks, bar: Sensitivity
) -> Verdict | None:
    verdict = _verdict_above_the_bar(slowdown, detector, kind, ranks, bar)
    return None if verdict and (_will_pass(verdict) or rests_on_one_sample(verdict)) else verdict


def _will_pass(verdict: Verdict) -> bool:
    is_reading = verdict.cause in (Cause.DISK_IO, Cause.DATA_LOADER_STALL)
    return is_reading and is_refilling_its_cache(verdict.context)


def _verdict_above_the_bar(
    slowdown: Slowdown, detector: Detector, kind: int, ranks: Ranks, bar: Sensitivity
) -> Verdict | None:
    shape = slowdown.shape
    # The first sample may have begun healthy.
    is_mixed = shape is Shape.STEP and len(slowdown.samples) > 2
    latest = replace(slowdown, samples=slowdown.samples[is_mixed:]).latest(evidence_seconds(shape))
    shortest = (
        thresholds.UNPROVEN_SECONDS if shape is Shape.FROM_BIRTH else thresholds.BURST_SECONDS
    )
    is_brief = slowdown.lasting_seconds < shortest
    is_one_long_step = len(slowdown.samples) == 1 and slowdown.usual >= thresholds.LONG_STEP_SECONDS
    is_stark = _is_stark(slowdown, bar)
    smallest = bar.ratio_of_a_device if detector.is_on_gpus else bar.ratio
    if (is_brief and not (is_one_long_step or is_stark)) or latest.ratio < smallest:
        return None
    if not _has_lasted(slowdown, detector, bar):
        return None
    verdict = judge_slowdown(latest, kind, ranks)
    hypothesis, context = verdict.hypothesis, verdict.context
    if latest.ratio < bar.ratio and not (hypothesis and (hypothesis.gpu or hypothesis.nic)):
        return None
    if is_brief and is_stark:
        return verdict if _is_plain(verdict) else None
    if is_brief:  # A checkpoint could show any other cause.
        return verdict if hypothesis and hypothesis.is_by_outsider else None
    if not (hypothesis and hypothesis.is_measured):
        return verdict if unexplained.is_worth_a_finding(verdict, slowdown, detector, bar) else None
    if hypothesis.depth is Depth.PHASE and slowdown.lasting_seconds < thresholds.PHASE_SECONDS:
        return None
    is_fading = latest.ratio < slowdown.ratio**0.5
    if is_fading and not hypothesis.is_local and detector.unheard_at > latest.start:
        return None  # Stray retransmits can account for the little that is left.
    if shape in (Shape.STEP, Shape.SPIKES):
        return verdict
    if (
        shape is Shape.FROM_BIRTH
        and hypothesis.depth is Depth.PHASE
        and not context.before.mean(steps.DATA)
    ):
        return None  # Only a pipeline's first stage has a loader.
    # These can be there for other reasons, so the cause must have been there all along too.
    samples = last_seconds(slowdown.samples, 2 * evidence_seconds(shape))
    earlier = replace(slowdown, samples=samples[: max(len(samples) // 3, 2)])
    is_lasting = judge_slowdown(earlier, kind, ranks).cause is verdict.cause
    is_costly = verdict.stands_out or shape is Shape.DRIFT or slowdown.is_held_alike
    return verdict if is_lasting and is_costly else None
