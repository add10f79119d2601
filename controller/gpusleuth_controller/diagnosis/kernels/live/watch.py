"""Reports kernels that are blocked or slowed, from the ranks' kernel windows, as one finding.

A rank is guilty once two windows in a row convict the same cause, and until two in a row do not.
The slowdown that step times show at the same moment is the same incident, so the two are merged.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis.history.membership import Membership
from gpusleuth_controller.diagnosis.history.ranks import RankHistory, gpus_of
from gpusleuth_controller.diagnosis.kernels.live.baselines import KERNEL_CAUSES, Baseline, Verdict
from gpusleuth_controller.diagnosis.kernels.live.gauges import Gauges, read_gauges
from gpusleuth_controller.diagnosis.kernels.live.speeds import KernelSpeeds
from gpusleuth_controller.diagnosis.kernels.live.status import kernel_status
from gpusleuth_controller.diagnosis.kernels.live.windows import Records, is_sound
from gpusleuth_core.batches import JobId
from gpusleuth_core.findings import (
    RECOVERY,
    Cause,
    Ending,
    Finding,
    Outcome,
    Phase,
    Status,
    resource_name,
    timestamp,
)

_WINDOWS_TO_DECIDE = 2
_MOST_BASELINES = 4
_MOST_ASKED = 8  # Ranks at once, where a slowdown has no culprit.
_REFRESH_SECONDS = 60.0
_STALE_SECONDS, _ABSENT_SECONDS = 600.0, 60.0
_STALE = Ending(Outcome.COVERAGE_LOST, "No more kernel windows of this work have come.")
_RECOVERY_SECONDS = 30.0  # Step times may take longer than windows to show that it is over.
# From outside, a rank with an extra kernel looks like one with a slow GPU or with more work.
_SAME_INCIDENT = (Cause.UNKNOWN, Cause.GPU_SLOW, Cause.WORKLOAD_IMBALANCE, *KERNEL_CAUSES)


class _Suspect(msgspec.Struct):
    node: str
    pid: int
    cause: Cause
    since: float
    seen_at: float
    convictions: int = 0
    acquittals: int = 0


def _key(rank: RankHistory) -> str:
    return f"{rank.node}/{rank.pid}"


class KernelWatch(msgspec.Struct):
    job: JobId
    baselines: list[Baseline] = []
    suspects: dict[str, _Suspect] = {}
    looked_at: dict[str, float] = {}  # When each rank's latest window began.
    finding: Finding | None = None
    published_at: float = 0.0
    gpu_seconds_lost: float = 0.0
    counted_until: float = 0.0
    # The slowdown's own finding, which is held back while this one speaks for it.
    merged: Finding | None = None
    speeds: KernelSpeeds = msgspec.field(default_factory=KernelSpeeds)
    knows_origin: bool = False  # The finding comes from a window with operators and lines.

    def look(
        self,
        rank: RankHistory,
        ranks: Sequence[RankHistory],
        slowdowns: Sequence[Finding],
        now: float,
    ) -> list[Finding]:
        """At the window in the rank's latest frame."""
        window, key = rank.latest.kernels, _key(rank)
        start = min(rank.latest.time(window.start_ns), now)
        self.looked_at[key] = start
        if len(self.looked_at) > len(ranks):
            present = set(map(_key, ranks))
            self.looked_at = {k: at for k, at in self.looked_at.items() if k in present}
        if not is_sound(window):
            return []
        records = Records(window)
        self._follow_slow_gpus(slowdowns)
        compared = list(self.speeds.look(rank, records, start, slowdowns))
        changed = self._judge(rank, records, ranks, slowdowns, start, now)
        return changed + [self.speeds.told(each) for each in compared if not self.speaks_for(each)]

    def _follow_slow_gpus(self, slowdowns: Sequence[Finding]) -> None:
        if slowdowns or self.speeds.comparisons:
            present = self.looked_at.keys()
            alike = [sorted(present & baseline.habits.keys()) for baseline in self.baselines]
            self.speeds.follow(slowdowns, [*alike, present])

    def _judge(
        self,
        rank: RankHistory,
        records: Records,
        ranks: Sequence[RankHistory],
        slowdowns: Sequence[Finding],
        start: float,
        now: float,
    ) -> list[Finding]:
        window, key = rank.latest.kernels, _key(rank)
        gauges = read_gauges(rank, start, start + records.seconds)
        for baseline in self.baselines:
            if steps := baseline.fitting_steps(records):
                baseline.used_at = now
                if verdict := baseline.judge(steps, key):
                    return self._convict(rank, verdict, gauges, ranks, slowdowns, start, now)
                if not (slowdowns or self.suspects):
                    baseline.learn(window, steps, gauges, key, now)
                return self._acquit(key, now)
        if (anchor := records.find_anchor()) and (steps := records.steps(anchor)):
            self.baselines.sort(key=lambda baseline: -baseline.used_at)
            fresh = Baseline.of(window, anchor, steps, gauges, key, now)
            self.baselines[_MOST_BASELINES - 1 :] = [fresh]
        return []

    def wanted(self, slowdowns: Sequence[Finding]) -> Iterator[tuple[str, int]]:
        """The node and pid of each rank of which another window would settle something."""
        yield from ((suspect.node, suspect.pid) for suspect in self.suspects.values())
        self._follow_slow_gpus(slowdowns)
        for node, _, pid in (key.rpartition("/") for key in self.speeds.wanted()):
            yield node, int(pid)
        for status in (finding.status for finding in slowdowns):
            culprit = f"{status.culprit.node}/{status.culprit.pid}"
            for key in [culprit] if status.culprit.pid else list(self.looked_at)[:_MOST_ASKED]:
                looked_at = self.looked_at.get(key)
                if looked_at and timestamp(looked_at) < (status.detected_at or ""):
                    node, _, pid = key.rpartition("/")
                    yield node, int(pid)

    def speaks_for(self, slowdown: Finding) -> bool:
        return self.merged is not None and self.merged.name == slowdown.name

    def merge(self, change: Finding | None, *, is_new: bool = False) -> list[Finding]:
        """A slowdown's change, unless this watch's finding speaks for it."""
        change = change and self.speeds.told(change)
        if not (change and self.finding):
            return [change] if change else []
        if self.speaks_for(change):
            if change.status.cause in _SAME_INCIDENT:
                self.merged = change if change.status.phase is Phase.ACTIVE else None
                return []
            # It has another cause now. The next kernel window opens a finding beside it.
            self.merged = None
            self.finding = None if change.name == self.finding.name else self.finding
        elif is_new and not self.merged and _is_same_incident(change, self.finding.status):
            self.merged = change
            return []
        return [change]

    def resolve_stale(self, membership: Membership, now: float) -> list[Finding]:
        if not (self.suspects or self.finding):
            return []
        # A restored diagnosis has no ranks until their batches arrive, so absence needs time too.
        present = set(map(_key, membership.present()))
        before, self.suspects = self.suspects, {}
        for key, suspect in before.items():
            if now - suspect.seen_at < (_STALE_SECONDS if key in present else _ABSENT_SECONDS):
                self.suspects[key] = suspect
        return self._settle(now, _STALE if len(self.suspects) < len(before) else RECOVERY)

    def close(self, now: float, ending: Ending) -> list[Finding]:
        self.suspects = {}
        return self._settle(now, ending)

    def _guilty(self) -> dict[str, _Suspect]:
        return {k: s for k, s in self.suspects.items() if s.convictions >= _WINDOWS_TO_DECIDE}

    def _acquit(self, key: str, now: float) -> list[Finding]:
        if suspect := self.suspects.get(key):
            suspect.acquittals += 1
            if key not in self._guilty() or suspect.acquittals >= _WINDOWS_TO_DECIDE:
                del self.suspects[key]
        return self._settle(now)

    def _settle(self, now: float, ending: Ending = RECOVERY) -> list[Finding]:
        if not self.finding or self._guilty():
            return []
        if self.merged and now - self.counted_until < _RECOVERY_SECONDS:
            return []
        finding, merged, self.finding, self.merged = self.finding, self.merged, None, None
        resolved = finding.resolved(max(now, self.published_at), ending)
        if merged and merged.name == finding.name:
            return [merged]  # The job is still slow, for a reason that is no longer known.
        return [resolved, merged] if merged else [resolved]

    def _convict(
        self,
        history: RankHistory,
        verdict: Verdict,
        gauges: Gauges,
        ranks: Sequence[RankHistory],
        slowdowns: Sequence[Finding],
        start: float,
        now: float,
    ) -> list[Finding]:
        key, cause = _key(history), verdict.problem.key[0]
        if key not in self._guilty() and (
            key not in self.suspects or self.suspects[key].cause != cause
        ):
            self.suspects[key] = _Suspect(history.node, history.pid, cause, start, now)
        suspect = self.suspects[key]
        suspect.convictions, suspect.acquittals, suspect.seen_at = suspect.convictions + 1, 0, now
        if key not in (guilty := self._guilty()):
            return []
        status = kernel_status(
            self.job, verdict, gauges, [rank for rank in ranks if _key(rank) in guilty], history
        )
        if not self.finding:
            self._open(status, slowdowns, suspect.since, now)
        assert self.finding
        lost_share = 1 - verdict.usual_pace / verdict.pace
        gpus = gpus_of([history, *(rank for rank in ranks if rank is not history)])
        self.gpu_seconds_lost += lost_share * max(now - self.counted_until, 0) * gpus
        self.counted_until, known = now, self.finding.status
        has_origins = bool(history.latest.kernels.origins)
        is_news = status.culprit != known.culprit or has_origins > self.knows_origin
        if not is_news and now - self.published_at < _REFRESH_SECONDS:
            return []
        self.knows_origin = has_origins
        status = replace(
            status,
            impact=replace(status.impact, gpu_seconds_lost=round(self.gpu_seconds_lost)),
            started_at=known.started_at,
            detected_at=known.detected_at,
            diagnosed_at=known.diagnosed_at if cause is known.cause else timestamp(now),
        )
        self.finding, self.published_at = replace(self.finding, status=status), now
        return [self.finding]

    def _open(self, status: Status, slowdowns: Sequence[Finding], since: float, now: float) -> None:
        at = timestamp(now)
        status = replace(status, started_at=timestamp(since), detected_at=at, diagnosed_at=at)
        name = resource_name(self.job.name, self.job.uid, "kernels", at)
        self.merged = next((f for f in slowdowns if _is_same_incident(f, status)), None)
        if self.merged:
            name, known = self.merged.name, self.merged.status
            status = replace(status, started_at=known.started_at, detected_at=known.detected_at)
        self.finding = Finding(name, self.job, status)
        self.published_at, self.gpu_seconds_lost, self.counted_until = 0.0, 0.0, since


def _is_same_incident(slowdown: Finding, kernels: Status) -> bool:
    theirs, ours = slowdown.status.culprit, kernels.culprit
    is_apart = theirs.pid and ours.pid and (theirs.node, theirs.pid) != (ours.node, ours.pid)
    return slowdown.status.cause in _SAME_INCIDENT and not is_apart
