"""The network lost or damaged the job's packets.

Convicts: the job lost its time waiting for communication, while its own sockets sent segments again
or a link or RDMA port on its path went down or counted errors, or a firewall dropped packets on it.

Acquits: a link that the job's late groups do not use, other workloads' retransmits, and errors that
were counted at the same rate before. Losses from a full queue are contention. TCP also sends again
when its peer is merely slow to get a CPU, so retransmits alone yield to any cause that is measured
in time.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Change, Context, Depth, Hypothesis
from gpusleuth_controller.diagnosis.slowdown.links import on_the_jobs_path
from gpusleuth_core.columns.indicators import ERROR_GROWTH, LINK_ERRORS
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, rdma, steps

_STATES = (rdma.PORT_ACTIVE, network.LINK_UP, rdma.PORT_SPEED, network.LINK_SPEED)
_RESENDS = rdma.ACK_TIMEOUTS, rdma.SEQUENCE_ERRORS, rdma.RETRANSMITS, network.RETRANSMITS
HAS_INDICATORS = True


def faults(context: Context) -> list[Change]:
    links = [
        change
        for signal in _STATES
        for change in context.changes_by_subject(signal)
        if change.baseline and change.observed < 0.95 * change.baseline
    ]
    errors = [
        change
        for signal, smallest in LINK_ERRORS.items()
        for change in context.changes_by_subject(signal)
        if change.observed >= max(smallest, ERROR_GROWTH * (change.baseline or 0))
        if signal is not network.FILTER_DROPS or _is_resending(context)
    ]
    return on_the_jobs_path(context, links + errors)


def _is_resending(context: Context) -> bool:
    """A firewall also drops packets that nobody misses."""
    return any(each.rise(network.RETRANSMITS) > 0 for each in (context, *context.others))


def examine(context: Context) -> Hypothesis | None:
    if not (found := faults(context)) or not context.rank.communicates:
        return None
    nic = found[0].subject
    trouble = f"{nic} is failing" if nic else "packets are lost and sent again"
    action = (
        f"Check the cable, transceiver and switch port of {nic or 'the NIC'} on "
        f"{context.rank.node} (ethtool -S, ibstat), and those of its peers."
    )
    if found[0].signal is network.FILTER_DROPS:
        trouble = f"a firewall or filter drops packets on {nic}"
        action = (
            f"Check the network policies, firewall rules and conntrack table on "
            f"{context.rank.node} (nft list ruleset, tc filter show, conntrack -S)."
        )
    return Hypothesis(
        Cause.NETWORK_FAULT,
        explained=context.extra_waiting() / context.slowdown.lost_per_step,
        correlation=None,
        clause=f"at {context.where}, {trouble}",
        chain=[f"at {context.name}, {trouble}", "each exchange between ranks takes longer"],
        changes=[*found[:3], *context.changes(steps.COMMUNICATION_WAIT)],
        action=action,
        # A link that has lost its speed fills up too.
        depth=Depth.ROOT if found[0].signal in _STATES else Depth.MEASURED if nic else Depth.PHASE,
        nic=nic or None,
        # Retransmits alone do not say at which end the packets vanish.
        is_local=bool(nic),
        strength=thresholds.RESEND_STRENGTH
        if all(each.signal in _RESENDS for each in found)
        else 1.0,
    )
