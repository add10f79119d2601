"""Every rank waits, so the fault lies between them or under them.

A link that went down or a connection that keeps sending again convicts the network, if the job used
it. Without either it is a deadlock, a stuck GPU or unknown, and a transfer that is merely long is
no hang while its bytes flow.
"""

from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.deadlock import deadlock
from gpusleuth_controller.diagnosis.hangs.errors import nccl_fault, ras_remarks
from gpusleuth_controller.diagnosis.hangs.reasons import (
    Reason,
    is_waiting,
    lately,
    may_be_waiting,
    names,
)
from gpusleuth_controller.diagnosis.hangs.stuck_gpu import odd_gpu
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.slowdown.links import had_traffic
from gpusleuth_controller.diagnosis.slowdown.shortlist import spread
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import network, rdma

_MOST_EXAMINED = 128  # Ranks, for bytes that flow in a known hang.
_FLOWING = 100_000  # Bytes per second.
PATIENCE_WITHOUT_CAUSE = 3.75  # Times the silence that makes a hang.
_LEAD = 2.0  # By which a link may fail before the job is seen to stop.
_RUN_AHEAD = 3.0  # And before a host has filled its GPU's queue.
_STUCK = "every rank waits in a collective that cannot complete"


def _before(rank: RankHistory, since: float) -> TimeRange:
    return TimeRange(rank, 0, since - _LEAD, kind=0)


def _downed_link(rank: RankHistory, since: float) -> str | None:
    first = since - _LEAD - _RUN_AHEAD * bool(rank.progress.groups)
    changes = sorted(
        (at, event.subject)
        for signal in (rdma.PORT_CHANGE, network.LINK_CHANGE)
        for at, event in rank.events(signal)
        if at > first and event.details.get("state") == "down"
        if had_traffic(rank, _before(rank, since), signal, event.subject)
    )
    return next((link for _, link in changes), None)


def _retransmits(rank: RankHistory, since: float) -> bool:
    def has_counted(name: str) -> bool:
        return rank.progress.resent_at.get(name, 0) > since

    if has_counted(network.RETRANSMITS.name):
        return True
    if not has_counted(rdma.ACK_TIMEOUTS.name):
        return False
    stopped = TimeRange(rank, since, rank.heard_until, kind=0)
    return any(
        stopped.mean(rdma.ACK_TIMEOUTS, port)
        and had_traffic(rank, _before(rank, since), rdma.ACK_TIMEOUTS, port)
        and (lately(rank).mean(rdma.SENT, port) or 0) < _FLOWING  # Or it is another tenant's.
        for port in stopped.subjects(rdma.ACK_TIMEOUTS)
    )


def is_flowing(rank: RankHistory, since: float) -> bool:
    """A port that sends as much as before the job stopped does so for someone else."""
    time_range, before = lately(rank), _before(rank, since)
    rates = (
        (time_range.mean(rdma.SENT, p), before.mean(rdma.SENT, p))
        for p in time_range.subjects(rdma.SENT)
    )
    changed = sum(now for now, then in rates if now and abs(now - (then or 0)) > now / 4)
    return time_range.own_rate(network.SENT) + changed > _FLOWING


def downed_link(ranks: Sequence[RankHistory], since: float) -> Reason | None:
    if not (links := {rank: link for rank in ranks if (link := _downed_link(rank, since))}):
        return None
    nic = next(iter(links.values()))
    clause = f"the link of {names(list(links))} ({nic}) went down"
    action = f"Check the cable, transceiver and switch port of {nic}, then restart the job."
    return Reason(Cause.NETWORK_FAULT, list(links), 95, clause, [clause, _STUCK], action, nic)


def _lost_packets(senders: Sequence[RankHistory]) -> Reason:
    clause = f"packets from {names(senders)} are not getting through"
    action = "Check the switches, routes and network policies between the job's nodes."
    return Reason(Cause.NETWORK_FAULT, [], 80, clause, [clause, _STUCK], action)


def lost_packets(ranks: Sequence[RankHistory], since: float) -> Reason | None:
    senders = [rank for rank in ranks if _retransmits(rank, since)]
    return _lost_packets(senders) if senders else nccl_fault(ranks)


def unexplained_wait(ranks: Sequence[RankHistory]) -> Reason:
    action = "Run ncclras or read PyTorch's flight recorder, and check each node's kernel log."
    chain = [_STUCK, *ras_remarks(ranks)]
    return Reason(Cause.UNKNOWN, [], 40, "every rank waits, for no measured reason", chain, action)


def blockage(
    ranks: Sequence[RankHistory], since: float, overdue: float, *, is_known: bool = False
) -> Reason | None:
    """`overdue` is the silence, in units of what makes a hang. `is_known`: it has a finding."""
    if len(ranks) < 2 or not any(map(is_waiting, ranks)):
        return None
    if not all(may_be_waiting(rank, since) for rank in ranks):
        return None
    if reason := downed_link(ranks, since) or nccl_fault(ranks):
        return reason
    if reason := odd_gpu(ranks, (), "the collective in which its peers wait"):
        return reason
    senders = [rank for rank in ranks if _retransmits(rank, since)]
    if unheard := [rank for rank in ranks if not is_waiting(rank)]:
        senders = []
    cycle = None if senders or unheard else deadlock(ranks, is_known=is_known)
    if not (senders or cycle) and overdue < PATIENCE_WITHOUT_CAUSE:
        return None
    # Reading every rank is slow, but one pair's long transfer must not be called a hang.
    likeliest = [*senders[:_MOST_EXAMINED], *spread(ranks, _MOST_EXAMINED)]
    examined = dict.fromkeys(likeliest if is_known else [*likeliest, *ranks])
    if any(is_flowing(rank, since) for rank in examined):
        return None
    if cycle:
        return cycle
    if senders:
        return _lost_packets(senders)
    if unheard:
        clause = f"the others wait, and {names(unheard)} was not being watched as they began to"
        action = f"See where pid {unheard[0].pid} on {unheard[0].node} is (py-spy dump)."
        chain = ["the others wait in a collective that cannot complete"]
        return Reason(Cause.UNKNOWN, [], 40, clause, chain, action)
    return unexplained_wait(ranks)
