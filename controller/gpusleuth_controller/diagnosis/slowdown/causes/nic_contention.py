"""Other traffic filled a link that the job needs.

Convicts: the job lost its time waiting for communication, while a send queue on its path grew far
beyond its usual length, or an RDMA port began to wait for credit or to handle congestion notices.

Acquits: a burst of traffic during which the ranks wait no longer than before, and a link that the
job's late groups do not use.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.cases import Case, Change, Charge
from gpusleuth_controller.diagnosis.slowdown.links import on_the_jobs_path
from gpusleuth_core.columns.indicators import CONGESTION, GROWTH
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, rdma, steps

HAS_INDICATORS = True


def _congested(case: Case) -> list[Change]:
    changes = [
        change
        for signal, smallest in CONGESTION.items()
        for change in case.changes_by_subject(signal)
        if change.observed >= max(smallest, GROWTH * (change.baseline or 0))
    ]
    return on_the_jobs_path(case, changes)


def _busier(case: Case) -> list[Change]:
    """A slowed job sends less, so more traffic than before is not its own."""
    return [
        change
        for signal in (network.SENT, network.RECEIVED, rdma.SENT, rdma.RECEIVED)
        for change in case.changes_by_subject(signal)
        if change.baseline
        and change.observed > max(thresholds.TRAFFIC_GROWTH * change.baseline, 1e6)
    ]


def examine(case: Case) -> Charge | None:
    if not (congested := _congested(case)) or not case.trail.communicates:
        return None
    nic = congested[0].subject.removesuffix(network.INBOUND)
    return Charge(
        Cause.NIC_CONTENTION,
        explained=case.extra_waiting() / case.slowdown.lost_per_step,
        correlation=None,
        clause=f"the link of {case.where} ({nic}) is congested",
        chain=[
            f"packets queue on {congested[0].subject}",
            "each exchange between ranks takes longer",
        ],
        changes=[*congested[:3], *_busier(case)[:2], *case.changes(steps.COMMUNICATION_WAIT)],
        action=f"Find what else sends through {nic} on {case.trail.node} (iftop, ss -ti, or the "
        "switch's counters), and move or limit it.",
        nic=nic,
        strength=max(change.rise / CONGESTION[change.signal] for change in congested),
    )
