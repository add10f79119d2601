"""The rank lacks memory, so it frees pages and reads them back.

Convicts: it or its helpers spent more time than usual reclaiming memory, or ran into their limit
and read pages back far more often, and the waits that follow cover what the job lost.

Acquits: reclaim that was there before, as in any job whose page cache has filled its limit.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Depth, Hypothesis
from gpusleuth_controller.diagnosis.slowdown.causes.disk_io import blocked_share
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, scheduler, steps


def examine(context: Context) -> Hypothesis | None:
    at_limit, on_node = context.rise(host.CGROUP_RECLAIM), context.rise(host.DIRECT_RECLAIM)
    usual = context.before.mean(host.CGROUP_RECLAIM) or 0
    # Clean pages are freed in no time, and cost only when they are missed.
    is_thrashing = all(
        (change := context.change(signal))
        and change.rise > max(context.while_busy(thresholds.THRASHING_EVENTS), change.baseline or 0)
        for signal in (host.MEMORY_LIMIT_HITS, host.MAJOR_FAULTS)
    )
    if not is_thrashing and at_limit + on_node < max(
        context.while_busy(thresholds.RECLAIM_RISE), usual
    ):
        return None
    # Helpers that fault and reclaim take the rank's CPU as they do so.
    crowded_out = max(
        context.rise(scheduler.RUN_DELAY) - context.rise(scheduler.NEIGHBOUR_DELAY), 0
    )
    fetching = context.share_of_time(steps.DATA) + context.share_of_time(steps.HANDLING)
    lost = at_limit + on_node + crowded_out + max(blocked_share(context), fetching)
    is_limited = is_thrashing or at_limit >= on_node
    signal = host.CGROUP_RECLAIM if is_limited else host.DIRECT_RECLAIM
    shortage = "has reached its memory limit" if is_limited else "is on a node that lacks memory"
    return Hypothesis(
        Cause.MEMORY_PRESSURE,
        explained=lost / context.slowdown.lost_share,
        correlation=None,  # Pages are freed in bursts, and missed for long after.
        clause=f"{context.where} {shortage}",
        chain=[f"{context.name} {shortage}", "it frees pages that it needs, and reads them again"],
        changes=context.changes(signal, host.MAJOR_FAULTS, host.MEMORY_LIMIT_HITS),
        action="Raise the container's memory limit, or use fewer loader workers and less prefetch."
        if is_limited
        else f"Free memory on {context.rank.node}, and give its pods memory requests that fit.",
        depth=Depth.ROOT,
    )
