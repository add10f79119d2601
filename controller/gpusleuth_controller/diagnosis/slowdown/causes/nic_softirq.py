"""Received packets took the rank's CPU.

Convicts: the NET_RX softirq ran in the rank's time, by about as much as the job lost. The kernel
charges that time to the rank, so it looks like computing. Under a heavier flood the work moves to
ksoftirqd, and the rank queues behind kernel threads.

Acquits: softirqs on other CPUs, and on one whose rank only waits for its GPU or its peers.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.cases import Case, Charge, Depth
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, scheduler


def examine(case: Case) -> Charge | None:
    on_node = case.rise(network.NET_RX)
    queued = case.change(scheduler.CPU_TAKEN, scheduler.KERNEL)
    interrupted, deferred = case.rise(network.NET_RX_ON_RANK), max(queued.rise, 0) if queued else 0
    if (taken := min(interrupted + deferred, on_node)) < case.while_busy(thresholds.SOFTIRQ_RISE):
        return None
    busiest = case.changes_by_subject(network.RECEIVED)[:1]
    link = next((change.subject for change in busiest if change.rise > 0), "its interfaces")
    return Charge(
        Cause.NIC_CONTENTION,
        explained=min(taken / case.slowdown.lost_share, case.host_part()),
        correlation=case.correlation(network.NET_RX),
        clause=f"{case.where} is losing its CPU to packets that its node receives",
        chain=[f"the kernel handles packets on the CPU of {case.name} for {taken:.0%} of the time"],
        changes=[*case.changes(network.NET_RX_ON_RANK, network.NET_RX), *busiest],
        action=f"Find what sends to {link} on {case.trail.node}, or steer its interrupts away from "
        "the job's CPUs (/proc/irq/*/smp_affinity, rps_cpus).",
        depth=Depth.ROOT if deferred > interrupted else Depth.MEASURED,
    )
