"""One rank has more to compute than it had, or than its peers have, and they wait for it.

Convicts: its matrix products grew, beyond their usual scatter and beyond the other ranks', by
about as much as a step did. For other work there is only CPU time, which must have grown in some
phases and not in others, and is held to the high bar of a slowdown with no known cause.

Acquits: work that grew on every rank, and pipeline stages that were unequal from the start. A
slower processor does the same products, and lengthens every phase alike.
"""

from functools import partial

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.cases import Case, Change, Charge, Depth
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import scheduler, steps


def examine(case: Case) -> Charge | None:
    if not case.trail.communicates or (case.peer and case.trail.is_stage):
        return None
    charge = partial(
        Charge,
        Cause.WORKLOAD_IMBALANCE,
        correlation=None,
        clause=f"{case.where} has more to compute than the other ranks",
        action=f"Look for work that only {case.name} does, or for larger inputs in its shard, and "
        "spread it over the ranks. The node is not to blame.",
    )
    if (excess := case.work_excess()) >= thresholds.WORK_EXCESS:
        return charge(
            explained=(excess - 1) / (case.slowdown.ratio - 1),
            chain=[f"{case.name} multiplies {excess:.1f} times as much as it should"],
            changes=case.changes(steps.WORK),
        )
    if (extra := case.extra_computing()) and (phase := _only_phase_that_grew(case)):
        return charge(
            explained=extra / case.slowdown.lost_per_step,
            chain=[f"{case.name} computes for {extra * 1000:.3g} ms more in each step"],
            changes=[*case.changes(scheduler.CPU_TIME), phase],
            depth=Depth.INFERRED,
        )
    return None


def _only_phase_that_grew(case: Case) -> Change | None:
    before, during = case.before.own_time(), case.during.own_time()
    if not (case.stands_out and before and during):
        return None
    phases = case.changes(steps.FORWARD, steps.BACKWARD, steps.OPTIMIZER)
    growths = [
        c.observed / c.baseline
        for c in phases
        if c.baseline and c.baseline > thresholds.TELLING_PHASE * before
    ]
    if not growths or min(growths) > (during / before) ** 0.35:
        return None
    return max(phases, key=lambda change: change.rise)
