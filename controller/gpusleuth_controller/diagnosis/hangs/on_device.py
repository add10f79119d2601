"""A job whose collectives run on GPUs has stopped: the reason lies where its waits end.

At a rank that has queued nothing, it is that rank's host or, if the host waits for its GPU, that
GPU. At a collective that every member has queued, it is calls that differ, a GPU that has not
reached it, or a link. In a circle, it is calls in different orders.

Waits may end in several places, each with its own culprit. But PyTorch does not record all of them:
not a graph's collectives, nor those of DeepEP, Transformer Engine or vLLM. So where every member of
a group seems to be behind, they are taken to wait for one of their own. Where the evidence ties, no
rank is named.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpusleuth_controller.diagnosis.groups.rows import Group, rows_of
from gpusleuth_controller.diagnosis.groups.stuck import is_idle
from gpusleuth_controller.diagnosis.groups.waits import Meeting, find_standstill, lone_dissenter
from gpusleuth_controller.diagnosis.hangs.blockage import downed_link, is_flowing, lost_packets
from gpusleuth_controller.diagnosis.hangs.errors import ras_remarks
from gpusleuth_controller.diagnosis.hangs.mismatch import ACTION as MISMATCH_ACTION
from gpusleuth_controller.diagnosis.hangs.reasons import (
    Reason,
    is_stopped,
    names,
    waits_for_device,
    whereabouts,
)
from gpusleuth_controller.diagnosis.hangs.stall import LONGEST_EXCUSE, is_excused, stalled
from gpusleuth_controller.diagnosis.hangs.stuck_gpu import load_of, odd_gpu, stuck_gpus
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.slowdown.shortlist import spread
from gpusleuth_core.findings import Cause

_MOST_EXAMINED = 128  # Ranks, for links and bytes that flow.
_STALE = 3.0
_SETTLE_IT = (
    "Run the job with TORCH_NCCL_ENABLE_TIMING=1, which tells a GPU that never reached the "
    "collective but can cost overlap, or attach cuda-gdb to these ranks (info cuda kernels)."
)


def _mismatch(
    sides: Sequence[tuple[Sequence[RankHistory], str]], culprits: Sequence[RankHistory]
) -> Reason:
    clauses = [f"{names(ranks)} is in {call}" for ranks, call in (sides[0], sides[-1])]
    return Reason(
        Cause.COLLECTIVE_MISMATCH,
        culprits,
        confidence=95,
        clause=", and ".join(clauses),
        chain=[
            *whereabouts(sides[0][0][0]),
            *(whereabouts(sides[-1][0][0]) if not culprits else ()),
            "calls that do not match can never complete",
        ],
        action=MISMATCH_ACTION,
    )


class _Job:
    def __init__(self, ranks: Sequence[RankHistory], since: float, *, is_patient: bool) -> None:
        self._since, self._is_patient = since, is_patient
        self._ranks = {history.number: history for history in ranks}
        self.standstill = find_standstill(
            {rank: rows_of(history.progress.groups) for rank, history in self._ranks.items()}
        )

    def _trails(self, numbers: Iterable[int]) -> list[RankHistory]:
        return [self._ranks[number] for number in numbers]

    def _hosts_behind(self, absent: Mapping[int, Meeting]) -> Reason | None:
        # One that waits in Gloo is held up by another.
        hosts = [t for t in self._trails(absent) if not t.progress.waits_on_host]
        if not hosts:
            return None
        awaited = str(absent[hosts[0].number])
        if away := [rank for rank in hosts if not waits_for_device(rank)]:
            has_time = self._is_patient and is_excused(away, 0, is_awaited=True)
            return None if has_time else stalled(away, awaited)
        return stuck_gpus(hosts, "does not finish the work that its host waits for", awaited)

    def _differing_calls(self, meeting: Meeting) -> Reason | None:
        if len(sides := meeting.sides()) < 2:
            return None
        calls = [(self._trails(s), f"{meeting.ranks[s[0]]} in {meeting.group}") for s in sides]
        return _mismatch(calls, self._trails(meeting.outvoted()))

    def _gpu_behind(self, meetings: Sequence[Meeting]) -> Reason | None:
        queued = {rank: each for meeting in meetings for rank, each in meeting.ranks.items()}
        awaited = str(meetings[0])
        marks = [each.started for m in self.standstill.meetings for each in m.queued]
        behind = [rank for rank, each in queued.items() if each.started is False]
        if behind and marks.count(True) >= len(behind):
            return stuck_gpus(self._trails(behind), "has not started it", awaited)
        if all(each.started for each in queued.values()):
            return None
        elsewhere = {
            r: q for m in self.standstill.meetings for r, q in m.ranks.items() if r not in queued
        }
        # The size of NCCL's kernel follows the operation.
        forms = {(each.operation, each.shape) for each in queued.values()}
        alike = [r for r, each in elsewhere.items() if (each.operation, each.shape) in forms]
        members, key = self._trails(queued), meetings[0].group.key
        rows = (row for t in members for row in rows_of(t.progress.groups) if row.group.key == key)
        counts = [row.enqueued for row in rows if not row.has_peer_to_peer]
        enqueued = counts if len(counts) == len(members) else ()
        return odd_gpu(members, self._trails(alike or elsewhere), awaited, enqueued)

    def _across_nodes(self, meetings: Sequence[Meeting]) -> list[RankHistory]:
        members = (self._trails(meeting.ranks) for meeting in meetings)
        return [rank for each in members if len({t.node for t in each}) > 1 for rank in each]

    def _circle(self, circle: Sequence[Meeting]) -> Reason | None:
        inside = {rank: meeting for meeting in circle for rank in meeting.ranks}
        if not all(meeting.is_certain for meeting in circle):
            return None
        sides = [
            (self._trails(m.ranks), str(m)) for m in sorted(circle, key=lambda m: len(m.ranks))
        ]
        # A receive that was queued early does not keep a host from going on.
        away = [rank for rank in inside if not waits_for_device(self._ranks[rank])]
        if len(away) == 1 and inside[away[0]].ranks[away[0]].peers:
            for meeting in (meeting for meeting in circle if away[0] in meeting.awaited):
                return self._hosts_behind({away[0]: meeting})
        dissenter = lone_dissenter(circle)
        return _mismatch(sides, [] if dissenter is None else self._trails([dissenter]))

    def _undecided(self, meetings: Sequence[Meeting]) -> Reason | None:
        members = self._trails(dict.fromkeys(r for meeting in meetings for r in meeting.ranks))
        examined = spread(members, _MOST_EXAMINED) if self._is_patient else []
        if any(is_flowing(rank, self._since) for rank in examined):
            return None
        where = f"{meetings[0]}, which has {names(members)}"
        chain = ["every member's host has queued it", *ras_remarks(members)]
        has_started = all(each.started for meeting in meetings for each in meeting.queued)
        if has_started or all(load_of(rank).sm_activity is not None for rank in members):
            clause = f"every GPU waits in {where}, for no measured reason"
            action = "Check the fabric between these ranks, and their logs with NCCL_DEBUG=WARN."
            return Reason(Cause.UNKNOWN, [], 40, clause, chain, action)
        clause = f"a GPU has not reached {where}, or their link is dead and counts no errors"
        chain.append("their GPUs' readings are alike, so none can be singled out")
        return Reason(Cause.GPU_STUCK, [], 55, clause, chain, _SETTLE_IT)

    def _named_ends(self) -> Iterator[Reason | None]:
        """Each end for itself. The rows of a stopped rank are out of date."""
        standstill = self.standstill
        stopped = {rank for rank, history in self._ranks.items() if is_stopped(history)}
        absent = {rank: m for rank, m in standstill.absent.items() if rank not in stopped}
        for waits in (False, True):
            some = {r: m for r, m in absent.items() if waits_for_device(self._ranks[r]) is waits}
            yield self._hosts_behind(some)
        places = Counter(rank for meeting in standstill.meetings for rank in meeting.ranks)
        for meeting in standstill.complete[:_MOST_EXAMINED]:
            if all(places[rank] == 1 and rank not in stopped for rank in meeting.ranks):
                yield (
                    self._differing_calls(meeting)
                    or downed_link(self._across_nodes([meeting]), self._since)
                    or self._gpu_behind([meeting])
                )

    def reason(self) -> Reason | None:
        first = self._first_reason()
        reasons = [first, *first.others] if first else []
        named = {rank for reason in reasons for rank in reason.culprits}
        for end in filter(None, self._named_ends()):
            is_same_fault = first and end.cause is first.cause is Cause.NETWORK_FAULT
            if end.culprits and named.isdisjoint(end.culprits) and not is_same_fault:
                reasons += [end, *end.others]
                named.update(end.culprits)
        reasons = self._without_unrecorded_waits(reasons)
        return reasons[0]._replace(others=reasons[1:]) if reasons else None

    def _groups_behind(self, stuck: set[int]) -> Iterator[Group]:
        """Those in which each member's GPU seems stuck, or its host is away. Smallest first."""
        behind = stuck | self.standstill.absent.keys()
        behind |= {rank for rank, history in self._ranks.items() if is_stopped(history)}
        rows = (row for history in self._trails(stuck) for row in rows_of(history.progress.groups))
        groups = {row.group.key: row.group for row in rows}
        for group in sorted(groups.values(), key=lambda group: (len(group.members), group.key)):
            if len(group.members) > 1 and behind.issuperset(group.members):
                behind.difference_update(group.members)
                yield group

    def _among(self, group: Group, stuck: set[int]) -> list[Reason]:
        """Nothing, if a host is away: that has a reason of its own, or an excuse."""
        if not stuck.issuperset(group.members):
            return []
        members = self._trails(group.members)
        if odd := odd_gpu(members, (), f"an exchange in {group} that PyTorch does not record"):
            return [odd, *odd.others]
        if all(is_idle(load_of(rank)) for rank in members):  # A GPU that waits runs a kernel.
            return [stuck_gpus(members, "runs no kernel")]
        clause = f"a GPU of {group}, which has {names(members)}, is stuck"
        chain = ["all are behind, and may wait for one of them where PyTorch keeps no record"]
        action = "Attach cuda-gdb to these ranks (info cuda kernels), and look for the odd one."
        return [Reason(Cause.GPU_STUCK, members, 55, clause, chain, action)]

    def _without_unrecorded_waits(self, reasons: list[Reason]) -> list[Reason]:
        stuck = {t.number for r in reasons if r.cause is Cause.GPU_STUCK for t in r.culprits}
        if not (groups := list(self._groups_behind(stuck)) if stuck else []):
            return reasons
        settled = {rank for group in groups for rank in group.members}
        kept = []
        for reason in reasons:
            rest = [history for history in reason.culprits if history.number not in settled]
            if reason.cause is not Cause.GPU_STUCK or len(rest) == len(reason.culprits):
                kept.append(reason)
            elif rest and reason.about:
                kept.append(reason.about(rest))
        return kept + [each for group in groups for each in self._among(group, stuck)]

    def _first_reason(self) -> Reason | None:
        standstill = self.standstill
        if stopped := [rank for rank in self._ranks.values() if is_stopped(rank)]:
            is_alone = len(stopped) < len(self._ranks)
            return stalled(stopped, str(standstill.meetings[0])) if is_alone else None
        for meeting in standstill.meetings:
            if reason := self._differing_calls(meeting):
                return reason
        if standstill.absent:
            return self._hosts_behind(standstill.absent)
        if standstill.circle and (reason := self._circle(standstill.circle)):
            return reason
        if not (ends := standstill.complete or standstill.circle):
            return None
        crossing = self._across_nodes(ends)
        if reason := downed_link(crossing, self._since):
            return reason
        for meetings in [[each] for each in standstill.complete] or [ends]:
            if reason := self._gpu_behind(meetings):
                return reason
        if reason := lost_packets(crossing, self._since):
            return reason
        for meeting in standstill.complete:
            # Of several that are left, as along a broadcast's ring, the others wait for the first.
            if len(meeting.ranks) == 1 and meeting.finished:
                sign = f"has not finished it, though {names(self._trails(meeting.finished))} did"
                return stuck_gpus(self._trails(meeting.ranks), sign, str(meeting))
        return None if standstill.unheard else self._undecided(ends)


def has_groups(ranks: Sequence[RankHistory]) -> bool:
    """Every rank's state is known, and some wait."""

    def is_known(rank: RankHistory) -> bool:
        progress = rank.progress
        is_final = progress.exit or progress.has_aborted
        is_fresh = is_final or rank.heard_until - progress.read_at < _STALE
        return bool(progress.groups and is_fresh and rank.member.rank is not None)

    return all(map(is_known, ranks)) and any(
        group.enqueued > group.completed for rank in ranks for group in rank.progress.groups
    )


def on_device(ranks: Sequence[RankHistory], since: float, silence: float) -> Reason | None:
    """Once a wait has timed out, a checkpoint or a long transfer is no excuse."""
    is_patient = silence < LONGEST_EXCUSE and not any(rank.progress.exit for rank in ranks)
    job = _Job(ranks, since, is_patient=is_patient)
    return job.reason() if job.standstill.meetings else None
