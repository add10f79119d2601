"""The hypervisor gave the node's processor to another machine.

Convicts: it withheld a CPU of the job's for at least half of the time that was lost, and the
slowdown has outlasted the bursts that any shared machine has.

Acquits: time that was lost waiting for the device. Steal is known per CPU and not per rank, so it
also yields to any cause that is measured on the rank, and has the high bar of a slower processor.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Context, Depth, Hypothesis
from gpusleuth_core.findings import Cause


def examine(context: Context) -> Hypothesis | None:
    slowdown, steal = context.slowdown, context.worst_steal
    if (
        steal is None
        or slowdown.age < thresholds.PASSING_SECONDS
        or slowdown.ratio < thresholds.STEAL_RATIO
    ):
        return None
    lately = TimeRange(
        context.rank, slowdown.end - thresholds.PASSING_SECONDS, slowdown.end, context.kind
    )
    lasting = (lately.mean(steal.signal, steal.subject) or 0) - (steal.baseline or 0)
    explained = min(steal.rise, lasting) / slowdown.lost_share
    if explained < 0.5 or context.per_step_waiting_for_device() > slowdown.lost_per_step / 2:
        return None
    node = context.rank.node
    return Hypothesis(
        Cause.CPU_INTERFERENCE,
        explained=explained,
        correlation=None,
        clause=f"{context.where} is losing its CPU to the hypervisor",
        chain=[f"the hypervisor withholds a CPU of {node} for {steal.observed:.0%} of the time"],
        changes=[steal],
        action=f"Nothing on {node} is to blame: its host is overcommitted, or its CPU credits are "
        "spent. Move the job, or use a machine type with dedicated cores.",
        depth=Depth.INFERRED,
    )
