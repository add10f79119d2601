"""Follows whether a job moves, and tells the watches of hangs when to look at its ranks."""

from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.watch import HangWatch
from gpusleuth_controller.diagnosis.history.membership import TOGETHER, Membership, cohort_key
from gpusleuth_controller.diagnosis.history.ranks import Node, gpus_of
from gpusleuth_controller.diagnosis.state import State
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import Finding, Severity


class Stops:
    def __init__(self, state: State, membership: Membership) -> None:
        self._state, self._membership = state, membership
        self.disruptions: Sequence[Disruption] = ()

    def follow_ends(self, node: Node) -> None:
        cohorts = self._state.cohorts
        together = cohorts.get(TOGETHER)
        if not (node.is_troubled or node.lone or (together and together.has_ended)):
            return
        for rank in node.ranks:
            if cohort := together if rank.has_peers else cohorts.get(cohort_key(rank)):
                cohort.has_ended = rank.has_exited or (cohort.has_ended and not rank.latest.kind)
                if rank.has_exited and rank.has_peers:
                    return

    def follow_movement(self, node: Node, now: float) -> list[Finding]:
        part, hang, together = node.latest, self._state.hang, node.communicates
        at = part.end if part.states.moved & together else 0.0
        if node.is_troubled:  # Then a rank may tell of a time before it was first heard.
            peers = [rank for rank in node.ranks if rank.has_peers]
            together = sum(1 << rank.position for rank in peers)
            at = max([at, *(rank.progress.moved_at for rank in peers)])
        if not together:
            return self._follow_hung_ranks(now) if hang.has_ranks_in(node) else []
        cohort, since = self._state.cohort(TOGETHER, now), node.followed_since
        cohort.heard_at = now
        if not since or (self._state.hardware.faults and self._stopping_fault()):
            since = now  # Neither a start-up nor a failed GPU is a pause in the job's rhythm.
        is_step, has_ended = bool(part.states.stepped & together), cohort.has_ended
        if resolved := hang.saw_movement(at, since, is_step=is_step, now=now, has_ended=has_ended):
            self._membership.departed.clear()
            cohort.resume(at)
        return resolved

    def _follow_hung_ranks(self, now: float) -> list[Finding]:
        """A new agent or worker has never seen them communicate, but does see that they exist."""
        self._state.cohort(TOGETHER, now).heard_at = now
        if self._membership.communicating():
            return []
        return self._state.hang.count_loss(now - self._state.hang.moved_at, now)

    def follow_lone_ranks(self, node: Node, now: float) -> list[Finding]:
        changed = self._state.lone.follow(self._state.hang.job, node, now)
        for rank in node.ranks if any(changed) else ():
            cohort = self._state.cohorts.get(cohort_key(rank))
            if cohort and any(each.status.culprit.pid == rank.pid for each in changed):
                cohort.resume(rank.progress.moved_at)
        return changed

    def look(self, now: float, *, is_over: bool = False) -> list[Finding]:
        state = self._state
        # A GPU that has failed has a finding of its own.
        faults = (fault.finding.status for fault in state.hardware.faults.values())
        failed = {
            (s.culprit.node, s.culprit.pid) for s in faults if s.severity is Severity.CRITICAL
        }
        ranks = (
            [t for t in self._membership.known() if (t.node, t.pid) not in failed]
            if state.lone.by_rank
            else []
        )
        lone = state.lone.look(ranks, state.cohorts, self.disruptions, now, is_over=is_over)
        changed = [*self._look_for_hang(now, is_over), *lone]
        cohort = state.cohorts.get(TOGETHER)
        if state.hang.finding and cohort and cohort.incident and cohort.incident.quiet_samples:
            changed += state.kernels.merge(
                cohort.close(now)
            )  # It had let up before the job stopped.
        return changed

    def _look_for_hang(self, now: float, is_over: bool) -> list[Finding]:
        if (cohort := self._state.cohorts.get(TOGETHER)) is None:
            return []
        hang, membership = self._state.hang, self._membership
        if not (
            membership.troubled
            or membership.departed
            or hang.may_have_stopped(self._membership.heard_until)
        ):
            return []
        ranks = membership.communicating()
        if ranks and (fault := self._stopping_fault()):
            seconds = hang.standstill(ranks, cohort.period)
            counted = self._state.hardware.count_loss(fault, seconds, gpus_of(ranks))
            return [counted] if counted else []
        ranks += self._membership.unheard() if ranks else ()
        return hang.look(ranks, cohort.period, now, self.disruptions, is_over=is_over)

    def _stopping_fault(self) -> str | None:
        """Of several, the first bears the whole loss, so that none of it is counted twice."""
        faults, follows_from = self._state.hardware.faults.items(), self._state.hang.follows_from
        return next((key for key, fault in faults if follows_from([fault.finding.status])), None)

    def look_for_loss(self, now: float) -> list[Finding]:
        state = self._state
        if not (state.loss or self.disruptions) or (state.hang.finding and not state.loss):
            return []
        watch = state.loss or HangWatch(self._state.hang.job, key="loss")
        ranks = [*self._membership.present(), *self._membership.unheard()]
        changed = watch.look_for_loss(ranks, self.disruptions, now)
        state.loss = watch if watch.finding else None
        return changed
