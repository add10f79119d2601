"""One incident is one finding: it opens, is kept up to date without chatter, and resolves."""

from typing import Self

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown.explain import SLOW_THE_LOADER
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Reference, Shape, Slowdown
from gpusleuth_core.findings import RECOVERY, Cause, Culprit, Ending, Finding, Status, timestamp


def _doubts(status: Status) -> set[Cause]:
    return {alternative.cause for alternative in status.alternatives}


def _fills_a_blank(status: Status, known: Status) -> bool:
    """It gives a cause where there was none, or the link or the GPU that was not known."""
    if known.cause is status.cause is Cause.NETWORK_FAULT:
        return bool(status.culprit.nic and not known.culprit.node)
    if not known.culprit.node and status.culprit.gpu and known.cause in _doubts(status):
        return True  # All ports felt it, and a device's slow counters now show where it began.
    if known.cause is Cause.GPU_SLOW and known.culprit.pid is None:
        return status.culprit.pid is not None or status.culprit.nic is not None
    return known.cause is Cause.UNKNOWN and status.cause is not Cause.UNKNOWN


class Incident(msgspec.Struct):
    finding: Finding
    kind: int  # Of the steps that are slow.
    shape: Shape
    reference: Reference
    ratio: float
    published_at: float
    confirmed_at: float  # When the finding's cause and culprit last held.
    slow_until: float
    gpu_seconds_lost: float = 0.0
    quiet_samples: int = 0
    rival: tuple[Cause, Culprit] | None = None  # What the latest samples say instead.
    rival_since: float = 0.0
    comes_and_goes: bool = False
    usual: float = 0.0  # The pace that `ratio` is of. One from birth knows it only from its peers.

    @classmethod
    def open(cls, finding: Finding, slowdown: Slowdown, kind: int, gpus: int, now: float) -> Self:
        status = replace(
            finding.status,
            started_at=timestamp(min(slowdown.start, now)),
            detected_at=timestamp(now),
        )
        incident = cls(
            finding=replace(finding, status=status),
            kind=kind,
            shape=slowdown.shape,
            reference=slowdown.reference,
            ratio=slowdown.ratio,
            usual=slowdown.usual,
            published_at=now,
            confirmed_at=slowdown.end,
            slow_until=slowdown.end,
            gpu_seconds_lost=slowdown.lost_share * slowdown.seconds * gpus,
        )
        incident._publish(status, now)
        return incident

    def goes_on(self, slowdown: Slowdown, status: Status, gpus: int, now: float) -> Finding | None:
        """Returns the finding if it changed."""
        since = max(self.slow_until, slowdown.start)
        self.gpu_seconds_lost += slowdown.lost_share * max(slowdown.end - since, 0) * gpus
        self.slow_until, self.quiet_samples = slowdown.end, 0
        known = self.finding.status
        if (status.cause, status.culprit) == (known.cause, known.culprit):
            self.confirmed_at, self.rival = slowdown.end, None
            is_news = bool(_doubts(status) - _doubts(known))
            is_news = is_news or slowdown.ratio > thresholds.WORSE_RATIO * self.ratio
            interval = thresholds.REVISION_SECONDS if is_news else thresholds.REFRESH_SECONDS
            if now - self.published_at < interval or self._is_letting_up(slowdown):
                return None
        elif not self._gives_way(status, slowdown):
            return None
        self.ratio, self.usual, self.confirmed_at = slowdown.ratio, slowdown.usual, slowdown.end
        return self._publish(status, now)

    def _gives_way(self, status: Status, slowdown: Slowdown) -> bool:
        """To another cause or culprit. One sample never does it: it may straddle the recovery."""
        if self.rival != (status.cause, status.culprit):
            self.rival, self.rival_since = (status.cause, status.culprit), slowdown.end
            return False
        if _fills_a_blank(status, self.finding.status) and not self._is_letting_up(slowdown):
            return True
        patience = (
            thresholds.REFRESH_SECONDS
            if status.cause is Cause.UNKNOWN
            else thresholds.REVISION_SECONDS
        )
        is_outdated = slowdown.end - self.confirmed_at >= max(patience, 2 * slowdown.pace)
        return is_outdated and slowdown.end - self.rival_since >= patience / 2

    def _is_letting_up(self, slowdown: Slowdown) -> bool:
        """A window that reaches past the recovery would understate the incident."""
        first, last = slowdown.samples[0].pace, slowdown.samples[-1].pace
        if last < (slowdown.pace + slowdown.usual) / 2:
            return True
        is_short = len(slowdown.samples) <= 2 and slowdown.ratio**2 < self.ratio
        return self.shape is not Shape.SPIKES and (
            is_short or first > thresholds.WORSE_RATIO * slowdown.pace
        )

    def is_unchanged(self, slowdown: Slowdown) -> bool:
        """Spikes are given more room, since their number in a window varies."""
        return bool(
            slowdown.ratio
            > self.ratio ** (0.5 if self.shape is Shape.SPIKES else thresholds.UNCHANGED_EXPONENT)
        )

    def is_another(self, status: Status) -> bool:
        """Slowness that goes on without this cause, or returns with another, is a new incident."""
        known = self.finding.status
        if known.cause is Cause.UNKNOWN:
            return False
        has_returned = self.quiet_samples >= 2 * thresholds.RECOVERY_SAMPLES
        if status.cause is known.cause:
            pids = {known.culprit.pid, status.culprit.pid} - {None}
            is_mild = (status.impact.slowdown_percent or 0) < 100 * (thresholds.MILD_RATIO - 1)
            return has_returned and len(pids) > 1 and not (self.comes_and_goes and is_mild)
        is_explained = known.cause is Cause.DATA_LOADER_STALL and status.cause in SLOW_THE_LOADER
        is_deeper = is_explained and status.culprit.pid == known.culprit.pid
        is_gone = known.cause not in _doubts(status) and not is_deeper
        return has_returned or (is_gone and status.cause is not Cause.UNKNOWN)

    def has_recovered(self, until: float, *, is_superseded: bool, seen_since: float = 0.0) -> bool:
        """Counts one more sample without this trouble, which ended at `until`."""
        self.quiet_samples += 1
        patience = (
            thresholds.SPIKE_RECOVERY_SECONDS
            if self.shape is Shape.SPIKES
            else thresholds.RECOVERY_SECONDS
        )
        if self.comes_and_goes and not is_superseded and self.ratio < thresholds.MILD_RATIO:
            patience = thresholds.RELAPSE_SECONDS
        is_lasting = until - max(self.slow_until, seen_since) >= patience
        return is_lasting and self.quiet_samples >= thresholds.RECOVERY_SAMPLES

    def resolve(self, now: float, ending: Ending = RECOVERY) -> Finding:
        now = max(now, self.published_at)
        return self._publish(self.finding.status, now).resolved(now, ending)

    def _publish(self, status: Status, now: float) -> Finding:
        known = self.finding.status
        diagnosed_at = known.diagnosed_at if status.cause is known.cause else None
        if diagnosed_at is None and status.cause is not Cause.UNKNOWN:
            diagnosed_at = timestamp(now)
        status = replace(
            status,
            started_at=known.started_at,
            detected_at=known.detected_at,
            diagnosed_at=diagnosed_at,
            impact=replace(status.impact, gpu_seconds_lost=round(self.gpu_seconds_lost)),
        )
        self.finding, self.published_at = replace(self.finding, status=status), now
        return self.finding
