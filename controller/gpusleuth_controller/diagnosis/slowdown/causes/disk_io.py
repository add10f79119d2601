"""Storage kept the rank waiting.

Convicts: the rank was blocked on I/O for longer than usual, or its loader workers were while it
waited for their data, by about as much as the job lost.

Acquits: a busy disk on which the rank does not wait. A checkpoint is one long step, and so no
lasting slowdown. Of several ranks that wait for storage, none is singled out.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_controller.diagnosis.slowdown.transients import is_paging_in
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, steps


def blocked_share(context: Context) -> float:
    """The extra share of the rank's time that went to waiting for storage, itself or by proxy."""
    starved = max(context.share_of_time(steps.DATA), 0)
    return max(context.rise(host.IO_WAIT), 0) + min(
        max(context.rise(host.HELPER_IO_WAIT), 0), starved
    )


def examine(context: Context) -> Hypothesis | None:
    blocked = blocked_share(context)
    if blocked < context.while_busy(thresholds.IO_WAIT_RISE):
        return None
    signal = max(host.IO_WAIT, host.HELPER_IO_WAIT, key=context.rise)
    busiest = context.most_risen(host.DISK_BUSY)
    storage = f"disk {busiest}" if busiest else "storage"
    who = context.name if signal is host.IO_WAIT else f"the loader of {context.name}"
    reason, faults = f"requests to {storage} take longer, or there are more", []
    action = (
        f"Find what else uses {storage} on {context.rank.node} (iostat, iotop), or move the job's "
        "data to faster or separate storage."
    )
    if is_paging_in(context):
        reason = f"{context.name} has far more page faults that need requests to {storage}"
        action = f"Check that its mapped files still fit in the page cache. {action}"
        faults = context.changes(host.MAJOR_FAULTS)
    return Hypothesis(
        Cause.DISK_IO,
        explained=blocked / context.slowdown.lost_share,
        correlation=context.correlation(signal),
        clause=f"{context.where} is waiting for {storage}",
        chain=[reason, f"{who} is blocked on them"],
        changes=[
            *context.changes(signal),
            *(
                context.changes(host.DISK_LATENCY, host.DISK_BUSY, subject=busiest)
                if busiest
                else ()
            ),
            *faults,
        ],
        action=action,
        fellows=[other.rank for other in context.others if blocked_share(other) > blocked / 2],
    )
