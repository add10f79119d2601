"""Decides when a job's silence is a hang, and keeps its findings until the job moves or ends.

Each independent culprit has one. The first bears the whole loss, so that none is counted twice.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis.hangs.culprits import (
    MOST_FINDINGS,
    culprit_of,
    independent,
    key_of,
)
from gpusleuth_controller.diagnosis.hangs.lost_node import disrupted
from gpusleuth_controller.diagnosis.hangs.reasons import Reason
from gpusleuth_controller.diagnosis.hangs.rules import STALE, Stop, reason_for
from gpusleuth_controller.diagnosis.history.ranks import Node, RankHistory, gpus_of
from gpusleuth_core.batches import JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import (
    RECOVERY,
    Cause,
    Ending,
    Evidence,
    Finding,
    Impact,
    Outcome,
    Phase,
    Severity,
    Status,
    Symptom,
    resource_name,
    seconds_of,
    timestamp,
)
from gpusleuth_core.signals import python, steps
from gpusleuth_core.stacks import Activity

ENDED = Ending(Outcome.JOB_ENDED, "It was still so when the job ended.")
UNWATCHED = Ending(Outcome.COVERAGE_LOST, "It was still so when its ranks stopped reporting.")
# A job stands up to three steps after its fault, once its queues are empty. With steps of under a
# second, that and the wait for a window must fit in ten seconds.
_SHORTEST_SILENCE, _STEPS_OF_SILENCE = 6.4, 6.4
_AS_IT_STOPPED = 8.0
_SILENCE_IN_A_START_UP, _SILENCE_BEFORE_ANY_RHYTHM = 60.0, 120.0
_PAUSE_IN_A_START_UP = 25.0  # After its work on imports or data, however long that took.
_SHORTEST_WATCH = 3.0  # To hear from every node, and to see whether a rank is busy.
_PLACES_KEPT = 64
_CERTAIN = 95  # Percent.
_REFRESH_SECONDS = 10.0
_SECOND_THOUGHT = 1.5  # As a hang dissolves, some nodes have told of it and others not yet.


def _place(rank: RankHistory) -> int:
    return zlib.crc32(rank.progress.functions.encode())


def _doubt(span: tuple[float, float], now: float) -> tuple[float, float]:
    """The first and the last of the looks in a row that gave another verdict."""
    since, last = span
    return since if now - last < _SECOND_THOUGHT else now, now


def _says_the_same(known: Status, reason: Reason) -> bool:
    """A worker's stack or the cluster's word may come a moment after the finding."""
    said = known.cause, known.culprit, known.confidence, len(known.chain) - 1
    return said == (reason.cause, culprit_of(reason), reason.confidence, len(reason.chain))


def _shortest_hang(period: float | None, ranks: Sequence[RankHistory]) -> float:
    """Agents call it a stall only beyond the job's rhythm, so their word can stand in for that."""
    stalls = [stall for rank in ranks if (stall := rank.progress.stall) and stall.history]
    activities = {stall.activity for stall in stalls}
    is_starting = (
        all(s.history == python.STARTING for s in stalls) and Activity.LOADER not in activities
    )
    if stalls and (is_starting or Activity.JOINING in activities):
        return _SILENCE_IN_A_START_UP
    if period is None and not stalls:
        return _SILENCE_BEFORE_ANY_RHYTHM
    return max(_STEPS_OF_SILENCE * (period or 0), _SHORTEST_SILENCE)


class HangWatch(msgspec.Struct):
    job: JobId
    finding: Finding | None = None
    moved_at: float = 0.0
    longest_pause: float = 0.0  # Of those that were no hang.
    published_at: float = 0.0
    opened_at: float = 0.0
    excused_at: float = 0.0  # When its start-up was last seen at work.
    doubted: tuple[float, float] = (0.0, 0.0)  # First and last look that gave another verdict.
    gpus: int = 0
    places: set[int] = set()  # Digests of the stacks that were seen in this pause.
    resting_places: list[int] = []  # Those of pauses that were no hang.
    pids: dict[str, set[int]] = {}  # Of the ranks that hang, by node.
    key: str = ""  # Of a rank that has no peers.
    is_busy: bool = False  # Its culprit.
    further: dict[str, Finding] = {}  # Of the other culprits, by their keys.
    changing: dict[str, tuple[float, float]] = {}  # As `doubted`, for one that came or went.

    @property
    def findings(self) -> list[Finding]:
        return [self.finding, *self.further.values()] if self.finding else []

    def has_ranks_in(self, node: Node) -> bool:
        return node.name in self.pids and not self.pids[node.name].isdisjoint(node.roster.pids)

    def may_have_stopped(self, heard_until: float) -> bool:
        return bool(self.finding) or heard_until - self.moved_at >= _SHORTEST_SILENCE

    def saw_movement(
        self,
        at: float,
        followed_since: float,
        *,
        is_step: bool,
        now: float,
        has_ended: bool = False,
    ) -> list[Finding]:
        if self.finding:
            # Starting up again takes collectives too, but only a step is recovery.
            if not is_step or at < self.opened_at:
                return []
            if self.is_busy and not has_ended:
                self._learn_pause(at)
            lost = Impact(gpu_seconds_lost=round((at - self.moved_at) * self.gpus))
            status = replace(
                self.finding.status, impact=lost if self.gpus else self.finding.status.impact
            )
            self.finding, self.moved_at = replace(self.finding, status=status), at
            resolved = self.close(
                now, Ending(Outcome.JOB_ENDED, "It has started again.") if has_ended else RECOVERY
            )
            self.moved_at = at
            return resolved
        if followed_since <= self.moved_at < at:
            self._learn_pause(at)
        if self.moved_at < at:
            self.places = set()
        self.moved_at = max(self.moved_at, at)
        return []

    def _learn_pause(self, until: float) -> None:
        self.longest_pause = max(self.longest_pause, until - self.moved_at)
        places = dict.fromkeys([*sorted(self.places), *self.resting_places])
        self.resting_places, self.places = list(places)[:_PLACES_KEPT], set()

    def follows_from(self, faults: Iterable[Status]) -> bool:
        """A GPU that failed as the job stopped has its own finding, which names the true cause."""
        return not self.finding and any(
            abs(seconds_of(fault.started_at) - self.moved_at) < _AS_IT_STOPPED
            for fault in faults
            if fault.started_at and fault.severity is Severity.CRITICAL
        )

    def standstill(self, ranks: Sequence[RankHistory], period: float | None) -> float:
        """For how long the job has been seen to stand, or 0 if that could be an ordinary pause."""
        silence = max((rank.heard_until for rank in ranks), default=0) - self.moved_at
        return silence if silence >= _shortest_hang(period, ranks) else 0.0

    def look(
        self,
        ranks: Sequence[RankHistory],
        period: float | None,
        now: float,
        disruptions: Sequence[Disruption] = (),
        *,
        is_over: bool = False,
    ) -> list[Finding]:
        """`ranks` need each other. Among them are those that have lately ended or fallen silent."""
        if not (ranks and self.moved_at):
            return []
        latest = max(rank.heard_until for rank in ranks)
        silence = latest - self.moved_at
        if len(self.places) < _PLACES_KEPT:
            self.places.update(_place(rank) for rank in ranks if rank.progress.stack)
        has_exit = any(rank.progress.exit for rank in ranks)
        if silence < _SHORTEST_SILENCE and not has_exit:
            return []
        shortest = _shortest_hang(period, ranks)
        is_new = latest - min(rank.heard_since for rank in ranks) < _SHORTEST_WATCH
        is_starting = shortest == _SILENCE_IN_A_START_UP and not (self.finding or has_exit)
        if (silence < shortest - is_starting * _PAUSE_IN_A_START_UP or is_new) and not has_exit:
            return []
        allowed = max(shortest, 1.5 * self.longest_pause)
        known = self.finding.status if self.finding else None
        times = self.moved_at, silence, allowed, period or 0, now
        reason = reason_for(Stop(ranks, *times, is_over, known, disruptions))
        if is_starting:
            self.excused_at = self.excused_at if reason and self.excused_at > self.moved_at else now
            if now - self.excused_at < _PAUSE_IN_A_START_UP:
                return []
        if reason and silence < allowed and not (has_exit or self._is_unlike_a_rest(reason)):
            return []
        changed: list[Finding] = []
        if reason:
            reasons = independent(reason, ranks)
            changed += self._hand_over(reasons, now)
            first = key_of(self.finding.status.culprit) if self.finding else ""
            reason = reasons.pop(first if first in reasons else next(iter(reasons)))
            if self._holds(reason, now):
                changed += self._publish(reason, ranks, silence, period, now)
                is_new_hang = known is None
                return changed + self._follow_further(reasons, silence, period, now, is_new_hang)
        is_held_up = any(not t.progress.exit and now - t.heard_at <= STALE for t in ranks)
        return changed + (self.count_loss(silence, now) if is_held_up else [])

    def look_for_loss(
        self, ranks: Sequence[RankHistory], disruptions: Sequence[Disruption], now: float
    ) -> list[Finding]:
        """For a job of which nothing is heard. Only the cluster can say that it is not at work."""
        living = [rank for rank in ranks if not rank.progress.exit]
        if any(now - rank.heard_at < _SHORTEST_SILENCE for rank in ranks):
            return self.close(now) if any(t.latest.kind for t in living) else []
        if not disruptions:
            return self.close(now, UNWATCHED)
        if self.finding or not (reason := disrupted(living, disruptions)):
            return self.count_loss(now - self.moved_at, now)
        self.moved_at = max(rank.heard_at for rank in living)
        return self._publish(reason, living, now - self.moved_at, None, now)

    def _holds(self, reason: Reason, now: float) -> bool:
        """Once a hang is reported, another verdict must last before it takes its place."""
        known = self.finding.status if self.finding else None
        if not known or reason.death or reason.symptom is Symptom.CRASH:
            return True
        if (known.cause, known.culprit) == (reason.cause, culprit_of(reason)):
            return True
        self.doubted = _doubt(self.doubted, now)
        return now - self.doubted[0] >= _SECOND_THOUGHT

    def _has_lasted(self, key: str, now: float) -> bool:
        self.changing = {k: v for k, v in self.changing.items() if now - v[1] < _SECOND_THOUGHT}
        self.changing[key] = _doubt(self.changing.get(key, (now, now)), now)
        return now - self.changing[key][0] >= _SECOND_THOUGHT

    def _hand_over(self, reasons: Mapping[str, Reason], now: float) -> list[Finding]:
        """The first culprit has gone on, and another still holds the job up."""
        first, heir = self.finding, next((key for key in self.further if key in reasons), None)
        if not (first and heir) or key_of(first.status.culprit) in reasons:
            return []
        self.doubted = _doubt(self.doubted, now)
        if now - self.doubted[0] < _SECOND_THOUGHT:
            return []
        self.finding = self.further.pop(heir)
        return [replace(first, status=replace(first.status, impact=Impact())).resolved(now)]

    def _follow_further(
        self,
        reasons: Mapping[str, Reason],
        silence: float,
        period: float | None,
        now: float,
        is_new_hang: bool,
    ) -> list[Finding]:
        gone = [key for key in self.further if key not in reasons and self._has_lasted(key, now)]
        changed = [self.further.pop(key).resolved(now) for key in gone]
        for key, reason in reasons.items():
            known = self.further[key].status if key in self.further else None
            has_room = len(self.further) < MOST_FINDINGS - 1
            if known and _says_the_same(known, reason):
                continue
            if (known or has_room) and (is_new_hang or self._has_lasted(key, now)):
                status = self._status(reason, known, silence, period, now)
                name = self.further[key].name if known else self._name(key)
                self.further[key] = Finding(name, self.job, status)
                changed.append(self.further[key])
        return changed

    def _is_unlike_a_rest(self, reason: Reason) -> bool:
        """Then there is no need to outwait the job's long checkpoints."""
        places = {_place(rank) for rank in reason.culprits if rank.progress.stack}
        is_elsewhere = places and self.resting_places and places.isdisjoint(self.resting_places)
        return reason.confidence >= _CERTAIN or bool(is_elsewhere)

    def _publish(
        self,
        reason: Reason,
        ranks: Sequence[RankHistory],
        silence: float,
        period: float | None,
        now: float,
    ) -> list[Finding]:
        known = self.finding.status if self.finding else None
        # The event that named a link is forgotten long before such a hang ends.
        is_vaguer = reason.cause is Cause.UNKNOWN or (
            known and known.culprit.node and not reason.culprits
        )
        if known and known.cause is Cause.RANK_EXITED:  # A successor has not seen the exit.
            is_vaguer = is_vaguer or any(t.pid in self.pids.get(t.node, ()) for t in ranks)
        if known and known.cause is not Cause.UNKNOWN and is_vaguer and not reason.death:
            return self.count_loss(silence, now)
        if known and _says_the_same(known, reason) and now - self.published_at < _REFRESH_SECONDS:
            return []
        impact = Impact(gpu_seconds_lost=round(max(silence, 0) * gpus_of(ranks)))
        status = replace(self._status(reason, known, silence, period, now), impact=impact)
        name = self.finding.name if self.finding else self._name()
        self.is_busy = reason.is_busy
        self.opened_at, self.gpus = self.opened_at if known else now, gpus_of(ranks)
        for rank in ranks:
            self.pids.setdefault(rank.node, set()).add(rank.pid)
        self.finding, self.published_at = Finding(name, self.job, status), now
        return [self.finding]

    def _name(self, culprit: str = "") -> str:
        kind = f"hang{self.key}{culprit}"
        return resource_name(self.job.name, self.job.uid, kind, round(self.moved_at))

    def _status(
        self, reason: Reason, known: Status | None, silence: float, period: float | None, now: float
    ) -> Status:
        is_same = known and _says_the_same(known, reason)
        diagnosed_at = known.diagnosed_at if known and is_same else timestamp(now)
        usual = period and float(f"{period:.4g}")
        return Status(
            phase=Phase.ACTIVE,
            symptom=reason.symptom,
            cause=reason.cause,
            reason=reason.death,
            severity=Severity.CRITICAL,
            confidence=reason.confidence,
            summary=f"The job has stopped because {reason.clause}.",
            culprit=culprit_of(reason),
            impact=Impact(),
            started_at=timestamp(min(self.moved_at, now)),
            detected_at=known.detected_at if known else timestamp(now),
            diagnosed_at=None if reason.cause is Cause.UNKNOWN else diagnosed_at,
            chain=[*reason.chain, "no step completes"],
            evidence=[
                *(change.evidence() for change in reason.changes),
                Evidence(
                    signal=steps.DURATION.name,
                    baseline=usual,
                    observed=round(max(silence, 0), 1),
                    unit="s",
                ),
            ],
            alternatives=[],
            action=reason.action,
        )

    def count_loss(self, silence: float, now: float) -> list[Finding]:
        if not (self.finding and self.gpus) or now - self.published_at < _REFRESH_SECONDS:
            return []
        impact = Impact(gpu_seconds_lost=round(silence * self.gpus))
        self.finding = replace(self.finding, status=replace(self.finding.status, impact=impact))
        self.published_at = now
        return [self.finding]

    def close(self, now: float, ending: Ending = RECOVERY) -> list[Finding]:
        findings = self.findings
        self.finding, self.further, self.changing, self.pids = None, {}, {}, {}
        if ending is not RECOVERY:
            self.moved_at = 0.0
        return [finding.resolved(max(now, self.published_at), ending) for finding in findings]
