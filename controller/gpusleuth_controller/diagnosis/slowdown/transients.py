"""A page cache that refills slows a job for some seconds. It is a finding only if it lasts."""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.cases import Case
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Shape
from gpusleuth_core.signals import host


def _faults_more_than(case: Case, earlier: TimeRange) -> bool:
    now, usual = (stretch.mean(host.MAJOR_FAULTS) or 0 for stretch in (case.during, earlier))
    return now >= max(case.while_busy(thresholds.PAGING_FAULTS), thresholds.PAGING_GROWTH * usual)


def is_paging_in(case: Case) -> bool:
    """It reads far more of its mapped files from disk than it did."""
    return _faults_more_than(case, case.before)


def is_refilling_its_cache(case: Case) -> bool:
    """At its start, after an eviction or in a new shard. That ends as the pages come in."""
    if case.slowdown.ratio >= thresholds.GRAVE_PAGING_RATIO:
        return False
    then = case.slowdown.end - thresholds.PASSING_SECONDS
    earlier = TimeRange(case.trail, then - thresholds.EVIDENCE_SECONDS, then, case.kind)
    is_cold = case.slowdown.shape is Shape.FROM_BIRTH  # Its peers are filling theirs too.
    return _faults_more_than(case, earlier if earlier.frames or is_cold else case.before)
