"""Whether a link can be what holds a job up.

A port's counters are the node's. They also count other tenants' errors, and those of a port that
nothing uses. So it must carry the job's traffic, and a group that is late must cross it.
"""

from collections.abc import Sequence
from statistics import fmean

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.groups.rows import Group, rows_of
from gpusleuth_controller.diagnosis.history.ranks import RankHistory, Ranks
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Change, Context
from gpusleuth_controller.diagnosis.slowdown.shortlist import spread
from gpusleuth_core.signals import Signal, network, rdma

# Seconds. By then GPUs' readings have followed, and every port's state and errors have been read.
SETTLED_SECONDS = 2.4
_MEMBERS_ASKED = 16


def _sent_signal(rank: RankHistory, of: Signal) -> Signal | None:
    """None for an interface of a job on CPUs, which has no other way to its peers."""
    if of.name.startswith("rdma."):
        return rdma.SENT
    return network.SENT if rank.latest.rest.groups else None


def had_traffic(rank: RankHistory, healthy: TimeRange, of: Signal, link: str) -> bool:
    """Where no link's traffic is measured, nothing acquits this one."""
    if not (sent := _sent_signal(rank, of)) or not healthy.subjects(sent):
        return True
    rates = {each: healthy.mean(sent, each) or 0 for each in healthy.subjects(sent)}
    # Collectives move gigabytes, and a port for storage or management is never quite silent.
    least = max(thresholds.LINK_TRAFFIC, thresholds.LINK_SHARE * max(rates.values()))
    return rates.get(link.removesuffix(network.INBOUND), 0) > least


def _follows_the_job(context: Context, change: Change) -> bool:
    """The job's bytes per step stay the same, so a steady flow is someone else's."""
    if not (sent := _sent_signal(context.rank, change.signal)):
        return True
    flow = context.change(sent, change.subject.removesuffix(network.INBOUND))
    if flow is None or not flow.baseline:
        return True
    return abs(flow.rise) / flow.baseline > thresholds.TRAFFIC_FOLLOWING * (
        1 - 1 / context.slowdown.ratio
    )


def _seconds_per_step(time_range: TimeRange, group: Group, pace: float) -> float | None:
    shares = [
        row.device_seconds / (frame.end - frame.start)
        for frame in time_range.frames
        for row in rows_of(frame.rest.groups)
        if row.device_seconds is not None and row.group.key == group.key
    ]
    return fmean(shares) * pace if shares else None


def _is_late(context: Context, group: Group, members: Sequence[RankHistory]) -> bool | None:
    """Even the member that comes last spends longer in it. None without PyTorch's timing."""
    slowdown, growths = context.slowdown, []
    for rank in members:
        member = Context(rank, slowdown, context.kind)
        before = _seconds_per_step(member.before, group, slowdown.usual)
        during = _seconds_per_step(member.during, group, slowdown.pace)
        if before is None or during is None:
            return None
        growths.append(during - before)
    return min(growths) > thresholds.LATE_GROUP * slowdown.lost_per_step


def held_groups(context: Context, *, crossing: bool = False) -> list[Group]:
    """The rank's groups that may be held up. With `crossing`, only those that leave its node."""
    by_number = (context.devices.ranks if context.devices else Ranks([context.rank])).by_number
    earlier = {
        row.group.key: row for f in context.during.frames[:1] for row in rows_of(f.rest.groups)
    }
    held = []
    for row in rows_of(context.rank.latest.rest.groups):
        asked = spread(row.group.members, _MEMBERS_ASKED)
        members = [by_number[rank] for rank in asked if rank in by_number]
        nearby = {history.number for history in context.rank.home.ranks}
        is_local = 0 < len(row.group.members) <= len(nearby) and nearby >= {*row.group.members}
        is_idle = row.group.key in earlier and earlier[row.group.key].enqueued == row.completed
        if is_idle or (crossing and is_local):
            continue
        if _is_late(context, row.group, members or [context.rank]) is not False:
            held.append(row.group)
    return held


def on_the_jobs_path(context: Context, changes: Sequence[Change]) -> list[Change]:
    """Those of a link's signals that can be held against it."""
    if context.devices and context.slowdown.age < SETTLED_SECONDS:
        return []
    kept = [
        change
        for change in changes
        if not change.subject
        or (
            had_traffic(context.rank, context.before, change.signal, change.subject)
            and _follows_the_job(context, change)
        )
    ]
    is_off_the_path = (
        kept and context.rank.latest.rest.groups and not held_groups(context, crossing=True)
    )
    return [] if is_off_the_path else kept
