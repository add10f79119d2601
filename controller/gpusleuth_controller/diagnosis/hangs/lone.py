"""Watches the ranks that have no peers, each for itself, from when it stalls or fails."""

from collections.abc import Mapping, Sequence

import msgspec

from gpusleuth_controller.diagnosis.hangs.reasons import waits_for_device
from gpusleuth_controller.diagnosis.hangs.stall import has_nothing_to_do
from gpusleuth_controller.diagnosis.hangs.watch import ENDED, UNWATCHED, HangWatch
from gpusleuth_controller.diagnosis.history.membership import cohort_key
from gpusleuth_controller.diagnosis.history.ranks import Node, RankHistory
from gpusleuth_controller.diagnosis.slowdown.cohorts import Cohort
from gpusleuth_core.batches import JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import Finding
from gpusleuth_core.signals import python

_SILENCE = 30.0
_MOST_WATCHES = 1024


class _Lone(msgspec.Struct):
    watch: HangWatch
    heard_at: float
    has_ended: bool = False

    def close(self, now: float) -> list[Finding]:
        return self.watch.close(now, ENDED if self.has_ended else UNWATCHED)


def _is_server(rank: RankHistory) -> bool:
    return rank.progress.stall is not None and rank.progress.stall.history == python.SERVING


def _stalled_since(rank: RankHistory) -> float:
    """A server's silence counts only while it has something to do."""
    stall, end = rank.progress.stall, rank.heard_until
    if stall and stall.held_seconds and not stall.requests:
        return max(rank.progress.reported_at - stall.held_seconds, rank.progress.moved_at)
    if stall is None or not _is_server(rank) or waits_for_device(rank):
        return rank.progress.moved_at
    if stall.requests:
        return max(rank.progress.reported_at - stall.request_seconds, rank.progress.moved_at)
    return end if has_nothing_to_do(rank) else rank.progress.moved_at


class LoneWatches(msgspec.Struct):
    by_rank: dict[str, _Lone] = {}

    @property
    def findings(self) -> list[Finding]:
        return [each.watch.finding for each in self.by_rank.values() if each.watch.finding]

    def follow(self, job: JobId, node: Node, now: float) -> list[Finding]:
        changed = []
        for each in self.by_rank.values():
            if each.watch.has_ranks_in(node):  # A new agent has yet to see it work.
                each.heard_at = now
        for rank in node.ranks:
            progress = rank.progress
            if not (self.by_rank or progress.stall or progress.exit) or rank.has_peers:
                continue
            if (lone := self.by_rank.get(key := cohort_key(rank))) is None:
                if not (progress.stall or progress.exit) or len(self.by_rank) >= _MOST_WATCHES:
                    continue
                lone = self.by_rank[key] = _Lone(HangWatch(job, key=key), now)
            lone.heard_at, lone.has_ended = now, progress.exit is not None
            has_moved = progress.moved_at == rank.heard_until and not progress.exit
            if has_moved or not lone.watch.finding:
                at = _stalled_since(rank) or rank.heard_until
                changed += lone.watch.saw_movement(at, now, is_step=has_moved, now=now)
            if has_moved and not lone.watch.finding:
                del self.by_rank[key]
        return changed

    def look(
        self,
        ranks: Sequence[RankHistory],
        cohorts: Mapping[str, Cohort],
        disruptions: Sequence[Disruption],
        now: float,
        *,
        is_over: bool,
    ) -> list[Finding]:
        changed = []
        for rank in ranks if self.by_rank else ():
            if not rank.has_peers and (lone := self.by_rank.get(key := cohort_key(rank))):
                cohort = None if _is_server(rank) else cohorts.get(key)
                period = cohort.period if cohort else None
                changed += lone.watch.look([rank], period, now, disruptions, is_over=is_over)
        gone = [k for k, each in self.by_rank.items() if is_over or now - each.heard_at > _SILENCE]
        return changed + [each for key in gone for each in self.by_rank.pop(key).close(now)]
