"""One rank has more to compute than it had, or than its peers have, and they wait for it.

Convicts: its matrix products grew, beyond their usual scatter and beyond the other ranks', by
about as much as a step did. For other work there is only CPU time, which must have grown in some
phases and not in others, and is held to the high bar of a slowdown with no known cause.

Acquits: work that grew on every rank, and pipeline stages that were unequal from the start. A
slower processor does the same products, and lengthens every phase alike.
"""

from functools import partial

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Change, Context, Depth, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import scheduler, steps


def examine(context: Context) -> Hypothesis | None:
    if not context.rank.communicates or (context.peer and context.rank.is_stage):
        return None
    hypothesis = partial(
        Hypothesis,
        Cause.WORKLOAD_IMBALANCE,
        correlation=None,
        clause=f"{context.where} has more to compute than the other ranks",
        action=f"Look for work that only {context.name} does, or for larger inputs in its shard, "
        "and spread it over the ranks. The node is not to blame.",
    )
    if (excess := context.work_excess()) >= thresholds.WORK_EXCESS:
        return hypothesis(
            explained=(excess - 1) / (context.slowdown.ratio - 1),
            chain=[f"{context.name} multiplies {excess:.1f} times as much as it should"],
            changes=context.changes(steps.WORK),
        )
    if (extra := context.extra_computing()) and (phase := _only_phase_that_grew(context)):
        return hypothesis(
            explained=extra / context.slowdown.lost_per_step,
            chain=[f"{context.name} computes for {extra * 1000:.3g} ms more in each step"],
            changes=[*context.changes(scheduler.CPU_TIME), phase],
            depth=Depth.INFERRED,
        )
    return None


def _only_phase_that_grew(context: Context) -> Change | None:
    before, during = context.before.own_time(), context.during.own_time()
    if not (context.stands_out and before and during):
        return None
    phases = context.changes(steps.FORWARD, steps.BACKWARD, steps.OPTIMIZER)
    growths = [
        c.observed / c.baseline
        for c in phases
        if c.baseline and c.baseline > thresholds.TELLING_PHASE * before
    ]
    if not growths or min(growths) > (during / before) ** 0.35:
        return None
    return max(phases, key=lambda change: change.rise)
