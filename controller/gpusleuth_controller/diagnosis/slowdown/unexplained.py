"""Decides whether a slowdown with no measured cause is worth a finding.

A shared machine slows any job for some seconds, in more ways than can be listed. So a slowdown
with no cause and no culprit must last. The bar for its size is high too, because the processor
itself gets slower for minutes: a busy sibling thread, a shared cache, the hypervisor.
"""

import math

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context
from gpusleuth_controller.diagnosis.slowdown.detect import Detector
from gpusleuth_controller.diagnosis.slowdown.explain import Verdict
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Shape, Slowdown
from gpusleuth_controller.diagnosis.thresholds import Sensitivity
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import scheduler, steps


def is_worth_a_finding(
    verdict: Verdict, slowdown: Slowdown, detector: Detector, bar: Sensitivity
) -> bool:
    """The verdict is on the last seconds of the slowdown."""
    context = verdict.context
    is_long = slowdown.seconds >= thresholds.UNPROVEN_SECONDS
    is_long = is_long and len(slowdown.samples) >= thresholds.UNPROVEN_SAMPLES
    if not is_long or slowdown.shape not in (Shape.STEP, Shape.DRIFT):
        return False
    if (
        not detector.is_beyond_noise(slowdown)
        or is_the_jobs_doing(context)
        or context.may_be_its_batches
    ):
        return False
    if slowdown.seconds < thresholds.STAY_GROWTH * detector.longest_stay(slowdown):
        return False
    is_large = slowdown.ratio >= bar.ratio_without_cause
    if is_waiting(context):
        return is_large or not bar.seconds
    is_the_processor = verdict.cause is not Cause.WORKLOAD_IMBALANCE and may_be_the_processor(
        context, bar
    )
    return slowdown.shape is Shape.STEP and is_large and not is_the_processor


def must_last_longer(verdict: Verdict, slowdown: Slowdown, detector: Detector) -> bool:
    """Not while ranks are unheard: it may have a cause and a culprit that are out of sight."""
    if detector.unheard_at >= slowdown.end:
        return False
    if verdict.hypothesis or slowdown.seconds >= thresholds.UNEXPLAINED_SECONDS:
        return False
    # A rank that the hypervisor has robbed stands out, but is no culprit.
    is_robbed = _stolen(verdict.context) >= verdict.context.slowdown.lost_per_step / 2
    return is_robbed or not verdict.culprit.node


def _stolen(context: Context) -> float:
    """Seconds per step, if the job's CPUs on this node were withheld one after the other."""
    return max(context.rise(scheduler.CPU_STEAL), 0) * context.slowdown.pace


def is_waiting(context: Context) -> bool:
    """A host sleeps or the GPUs wait for each other, so the processor's speed is not the reason."""
    gpus_wait = context.devices and context.devices.waiting_by and not context.stands_out
    return _is_asleep(context) or bool(gpus_wait and context.slowdown.is_unbroken)


def _is_asleep(context: Context) -> bool:
    """The others wait for a rank that neither runs nor wants to, which no processor explains."""
    before, during = context.before.own_time(), context.during.own_time()
    computing = context.extra_computing()
    if not (context.stands_out and context.others and before and during) or computing is None:
        return False
    asleep = during - before - computing - context.per_step(scheduler.RUN_DELAY)
    # A loader has its own rules, and checkpoints fall in only some steps.
    asleep -= max(context.rise(steps.DATA), 0)
    slowdown = context.slowdown
    return slowdown.is_unbroken and asleep >= max(
        thresholds.ASLEEP_SHARE * slowdown.lost_per_step,
        (thresholds.SMALLEST_RATIO - 1) * slowdown.usual,
    )


def is_the_jobs_doing(context: Context) -> bool:
    """All its ranks compute more on purpose, or a server spends longer between its requests."""
    lost = context.slowdown.lost_per_step
    # A server that polls never sleeps, so a lighter load looks like longer handling.
    if context.rise(steps.HANDLING) - context.per_step_waiting_for_device() > lost / 2:
        return True
    return context.work_growth / context.work_excess() >= math.pow(
        context.slowdown.ratio, thresholds.WORK_EXPONENT
    )


def may_be_the_processor(context: Context, bar: Sensitivity) -> bool:
    """The lost time was spent computing, or withheld by the hypervisor."""
    if context.slowdown.ratio >= bar.ratio_beyond_any_processor:
        return False
    if (computing := context.extra_computing()) is None:
        return not context.has_baseline
    # Loader workers that share the rank's CPU are slower on it too.
    computing += max(context.per_step(scheduler.CPU_TAKEN, scheduler.OWN_HELPERS), 0)
    return computing + _stolen(context) >= context.slowdown.lost_per_step / 2
