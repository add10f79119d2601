"""Every rank waits, so the fault lies between them or under them.

A link that went down or a connection that keeps sending again convicts the network. Without either
it is a deadlock or unknown, and a transfer that is merely long is no hang while its bytes flow.
"""

from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.deadlock import deadlock
from gpusleuth_controller.diagnosis.hangs.reasons import (
    Reason,
    is_waiting,
    lately,
    may_be_waiting,
    names,
)
from gpusleuth_controller.diagnosis.screening import spread
from gpusleuth_controller.diagnosis.trails import Trail
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, rdma

_MOST_EXAMINED = 128  # Ranks, for bytes that flow in a known hang.
_FLOWING = 100_000  # Bytes per second.
_PATIENCE_WITHOUT_CAUSE = 3  # Times the silence that makes a hang.


def _downed_link(trail: Trail, since: float) -> str | None:
    changes = sorted(
        (at, event.subject, event.details.get("state"))
        for signal in (rdma.PORT_CHANGE, network.LINK_CHANGE)
        for at, event in trail.events(signal)
        if at > since - 2
    )
    return next((link for _, link, state in changes if state == "down"), None)


def _retransmits(trail: Trail, since: float) -> bool:
    names = network.RETRANSMITS.name, rdma.ACK_TIMEOUTS.name
    return trail.clues.has_counted(names, since) or trail.node_clues.has_counted(names, since)


def _is_flowing(trail: Trail) -> bool:
    stretch = lately(trail)
    return stretch.own_rate(network.SENT) + (stretch.mean(rdma.SENT) or 0) > _FLOWING


def blockage(
    ranks: Sequence[Trail], since: float, overdue: float, *, is_known: bool = False
) -> Reason | None:
    """`overdue` is the silence, in units of what makes a hang. `is_known`: it has a finding."""
    if len(ranks) < 2 or not any(map(is_waiting, ranks)):
        return None
    if not all(may_be_waiting(trail, since) for trail in ranks):
        return None
    stuck = "every rank waits in a collective that cannot complete"
    if links := {trail: link for trail in ranks if (link := _downed_link(trail, since))}:
        nic = next(iter(links.values()))
        clause = f"the link of {names(list(links))} ({nic}) went down"
        action = f"Check the cable, transceiver and switch port of {nic}, then restart the job."
        return Reason(Cause.NETWORK_FAULT, list(links), 95, clause, [clause, stuck], action, nic)
    senders = [trail for trail in ranks if _retransmits(trail, since)]
    if unheard := [trail for trail in ranks if not is_waiting(trail)]:
        senders, stuck = [], "the others wait in a collective that cannot complete"
    cycle = None if senders or unheard else deadlock(ranks, is_known=is_known)
    if not (senders or cycle) and overdue < _PATIENCE_WITHOUT_CAUSE:
        return None
    # Reading every rank is slow, but one pair's long transfer must not be called a hang.
    likeliest = [*senders[:_MOST_EXAMINED], *spread(ranks, _MOST_EXAMINED)]
    if any(map(_is_flowing, dict.fromkeys(likeliest if is_known else [*likeliest, *ranks]))):
        return None
    if cycle:
        return cycle
    if senders:
        clause = f"packets from {names(senders)} are not getting through"
        action = "Check the switches, routes and network policies between the job's nodes."
        return Reason(Cause.NETWORK_FAULT, [], 80, clause, [clause, stuck], action)
    if unheard:
        clause = f"the others wait, and {names(unheard)} was not being watched as they began to"
        action = f"See where pid {unheard[0].pid} on {unheard[0].node} is (py-spy dump)."
        return Reason(Cause.UNKNOWN, [], 40, clause, [stuck], action)
    action = "Run ncclras or read PyTorch's flight recorder, and check each node's kernel log."
    return Reason(
        Cause.UNKNOWN, [], 40, "every rank waits, for no measured reason", [stuck], action
    )
