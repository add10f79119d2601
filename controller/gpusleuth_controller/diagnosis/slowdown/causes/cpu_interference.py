"""Another process took the rank's CPU.

Convicts: the rank spent more time than usual ready to run while a process outside the job held its
CPU, and its run-queue delay grew by about as much as the job lost.

Acquits: the CPU went to the job's own threads and loader workers, or the rank was held back by its
own CPU limit. A busy process on another CPU delays nothing, and so never appears here. Nor does
gpusleuth count itself: fitting a model is a burst of 0.1 s, which can fall in any slow spell.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, scheduler


def examine(context: Context) -> Hypothesis | None:
    neighbours, delay = (
        context.change(scheduler.NEIGHBOUR_DELAY),
        context.change(scheduler.RUN_DELAY),
    )
    if neighbours is None or delay is None:
        return None
    own = context.change(scheduler.CPU_TAKEN, scheduler.AGENT)
    by_others = neighbours.rise - (max(own.rise, 0) if own else 0)
    extra = by_others - max(context.rise(host.THROTTLED), 0)
    excused = neighbours.rise - extra
    if extra < max(
        context.while_busy(thresholds.NEIGHBOUR_RISE),
        thresholds.NEIGHBOUR_PART_OF_DELAY * delay.rise,
    ):
        if by_others < context.while_busy(thresholds.NEIGHBOUR_CROWDING):
            return None
        extra = (
            thresholds.NEIGHBOUR_MENTION * context.slowdown.lost_share
        )  # It will hurt once the limit is gone.
    elif extra >= context.while_busy(thresholds.NEIGHBOUR_CROWDING):
        # Per step: a rank's threads also wait for each other, and that share shrinks as it slows.
        extra = max(
            extra, delay.observed - (delay.baseline or 0) / context.slowdown.ratio - excused
        )
    takers = [change.subject for change in context.changes_by_subject(scheduler.CPU_TAKEN)]
    taker = next((name for name in takers if not name.startswith("(")), "another process")
    remedy = f"Stop or move {taker} on {context.rank.node}"
    if not taker.startswith("pid "):
        remedy = f"Have an administrator find it on {context.rank.node} (top) and move it"
    return Hypothesis(
        Cause.CPU_INTERFERENCE,
        explained=extra / context.slowdown.lost_share,
        correlation=context.correlation(scheduler.NEIGHBOUR_DELAY),
        clause=f"{context.where} is losing its CPU to {taker}",
        chain=[
            f"{taker} runs on a CPU that {context.name} needs",
            f"{context.name} is ready but has no CPU for {delay.observed:.0%} of the time",
        ],
        is_by_outsider=True,
        changes=[neighbours, delay],
        action=f"{remedy}, or give the job CPUs of its own "
        "(in Kubernetes: Guaranteed pods with whole CPUs, under the static CPU manager policy).",
    )
