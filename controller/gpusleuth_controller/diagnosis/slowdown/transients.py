"""A page cache that refills slows a job for some seconds. It is a finding only if it lasts."""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Context
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Shape
from gpusleuth_core.signals import host


def _faults_more_than(context: Context, earlier: TimeRange) -> bool:
    now, usual = (
        time_range.mean(host.MAJOR_FAULTS) or 0 for time_range in (context.during, earlier)
    )
    return now >= max(
        context.while_busy(thresholds.PAGING_FAULTS), thresholds.PAGING_GROWTH * usual
    )


def is_paging_in(context: Context) -> bool:
    """It reads far more of its mapped files from disk than it did."""
    return _faults_more_than(context, context.before)


def is_refilling_its_cache(context: Context) -> bool:
    """At its start, after an eviction or in a new shard. That ends as the pages come in."""
    if context.slowdown.ratio >= thresholds.GRAVE_PAGING_RATIO:
        return False
    then = context.slowdown.end - thresholds.PASSING_SECONDS
    earlier = TimeRange(context.rank, then - thresholds.EVIDENCE_SECONDS, then, context.kind)
    is_cold = context.slowdown.shape is Shape.FROM_BIRTH  # Its peers are filling theirs too.
    return _faults_more_than(context, earlier if earlier.frames or is_cold else context.before)
