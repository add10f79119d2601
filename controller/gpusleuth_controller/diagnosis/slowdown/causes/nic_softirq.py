"""Received packets took the rank's CPU.

Convicts: the NET_RX softirq ran in the rank's time, by about as much as the job lost. The kernel
charges that time to the rank, so it looks like computing. Under a heavier flood the work moves to
ksoftirqd, and the rank queues behind kernel threads.

Acquits: softirqs on other CPUs, and on one whose rank only waits for its GPU or its peers.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Depth, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, scheduler


def examine(context: Context) -> Hypothesis | None:
    on_node = context.rise(network.NET_RX)
    queued = context.change(scheduler.CPU_TAKEN, scheduler.KERNEL)
    interrupted, deferred = (
        context.rise(network.NET_RX_ON_RANK),
        max(queued.rise, 0) if queued else 0,
    )
    if (taken := min(interrupted + deferred, on_node)) < context.while_busy(
        thresholds.SOFTIRQ_RISE
    ):
        return None
    busiest = context.changes_by_subject(network.RECEIVED)[:1]
    link = next((change.subject for change in busiest if change.rise > 0), "its interfaces")
    return Hypothesis(
        Cause.NIC_CONTENTION,
        explained=min(taken / context.slowdown.lost_share, context.host_part()),
        correlation=context.correlation(network.NET_RX),
        clause=f"{context.where} is losing its CPU to packets that its node receives",
        chain=[
            f"the kernel handles packets on the CPU of {context.name} for {taken:.0%} of the time"
        ],
        changes=[*context.changes(network.NET_RX_ON_RANK, network.NET_RX), *busiest],
        action=f"Find what sends to {link} on {context.rank.node}, or steer its interrupts "
        "away from the job's CPUs (/proc/irq/*/smp_affinity, rps_cpus).",
        depth=Depth.ROOT if deferred > interrupted else Depth.MEASURED,
    )
