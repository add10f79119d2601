"""Other traffic filled a link that the job needs.

Convicts: the job lost its time waiting for communication, while a send queue on its path grew far
beyond its usual length, or an RDMA port began to wait for credit or to handle congestion notices.

Acquits: a burst of traffic during which the ranks wait no longer than before, and a link that the
job's late groups do not use.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Change, Context, Hypothesis
from gpusleuth_controller.diagnosis.slowdown.links import on_the_jobs_path
from gpusleuth_core.columns.indicators import CONGESTION, GROWTH
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, rdma, steps

HAS_INDICATORS = True


def _congested(context: Context) -> list[Change]:
    changes = [
        change
        for signal, smallest in CONGESTION.items()
        for change in context.changes_by_subject(signal)
        if change.observed >= max(smallest, GROWTH * (change.baseline or 0))
    ]
    return on_the_jobs_path(context, changes)


def _busier(context: Context) -> list[Change]:
    """A slowed job sends less, so more traffic than before is not its own."""
    return [
        change
        for signal in (network.SENT, network.RECEIVED, rdma.SENT, rdma.RECEIVED)
        for change in context.changes_by_subject(signal)
        if change.baseline
        and change.observed > max(thresholds.TRAFFIC_GROWTH * change.baseline, 1e6)
    ]


def examine(context: Context) -> Hypothesis | None:
    if not (congested := _congested(context)) or not context.rank.communicates:
        return None
    nic = congested[0].subject.removesuffix(network.INBOUND)
    return Hypothesis(
        Cause.NIC_CONTENTION,
        explained=context.extra_waiting() / context.slowdown.lost_per_step,
        correlation=None,
        clause=f"the link of {context.where} ({nic}) is congested",
        chain=[
            f"packets queue on {congested[0].subject}",
            "each exchange between ranks takes longer",
        ],
        changes=[*congested[:3], *_busier(context)[:2], *context.changes(steps.COMMUNICATION_WAIT)],
        action=f"Find what else sends through {nic} on {context.rank.node} (iftop, ss -ti, or the "
        "switch's counters), and move or limit it.",
        nic=nic,
        strength=max(change.rise / CONGESTION[change.signal] for change in congested),
    )
