"""Warns that a container's or a GPU's memory keeps growing, and will reach its limit.

Convicts: the floor of its use has risen steadily, and no more slowly of late, for twelve intervals
of some length; it is near the limit; and at that rate it gets there within twice that time. Floors
ignore what is freed again, and the intervals' lengths cover leaks of minutes to days.

Acquits: growth in a rank's first minute of steps, growth that slows down or comes in a few steps,
and a level from which it has come down by itself before.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import inf
from typing import NamedTuple

import msgspec

from gpusleuth_controller.diagnosis.hangs.watch import ENDED, UNWATCHED
from gpusleuth_controller.diagnosis.history.ranks import Node
from gpusleuth_core.batches import JobId, MemoryUse
from gpusleuth_core.findings import (
    RECOVERY,
    Cause,
    Culprit,
    Ending,
    Evidence,
    Finding,
    Impact,
    Phase,
    Severity,
    Status,
    Symptom,
    resource_name,
    timestamp,
)
from gpusleuth_core.signals import gpu, host

_INTERVALS = (10.0, 60.0, 360.0, 2160.0)
_FLOORS, _LEAST_RISES = 12, 9
_LARGEST_STEP = 0.3  # Of the whole rise.
_LEAST_LATE_RISE = 0.85  # Of the early one.
_FOLLOWED_FROM, _NEAR = 0.25, 0.8  # These and the next two are shares of the limit.
_FALL, _MARGIN = 0.1, 0.02
_HORIZON = 2.0
_FAR_SOONER = 4  # Times, for another leak to take over a warning.
_GROWING_PACE, _LEVEL_PACE = 0.6, 0.2
_START_UP_SECONDS = 60.0
_SILENCE_SECONDS = 3.5 * gpu.REFRESH_SECONDS
_MIB = 1 << 20
_ACTIONS = {
    Cause.MEMORY_PRESSURE: "Save a checkpoint. Look for a list or a cache that grows with every "
    "step, in the ranks and their loader workers. A higher limit only buys time.",
    Cause.GPU_MEMORY: "Save a checkpoint. Look for tensors that are kept across steps, such as a "
    "loss that is summed without .item(), and with nvidia-smi for another process on that GPU.",
}


class _Reading(NamedTuple):
    cause: Cause
    place: Culprit
    used: float
    limit: float
    name: str  # On its node. A pod may have several containers.


class _Trend(NamedTuple):
    scale: int
    rate: float  # Bytes a second.
    first: float
    level: float  # The most that the floor can be by now. Use above it is a passing peak.


class _Gauge(msgspec.Struct, array_like=True):
    since: float
    seen_at: float
    floors: list[list[int]]  # In MiB, for each length of interval. The last is still open.
    crest: float = 0.0  # The highest that steady growth has reached.
    survived: float = 0.0  # A crest from which it came down.

    def add(self, used: float, now: float) -> bool:
        """Says whether an interval has ended."""
        level, has_ended = round(used / _MIB), False
        for floors, seconds in zip(self.floors, _INTERVALS, strict=True):
            if floors and (now - self.since) // seconds == (self.seen_at - self.since) // seconds:
                floors[-1] = min(floors[-1], level)
            else:
                floors[:], has_ended = [*floors[-_FLOORS:], level], True
        self.seen_at = now
        return has_ended

    def trends(self) -> Iterator[_Trend]:
        for scale, (*floors, _) in enumerate(self.floors):
            if len(floors) < _FLOORS or floors[-1] <= min(floors):
                continue
            # An interval's only reading may be a passing peak.
            floors = [floors[0], *map(min, pairwise(floors[1:])), floors[-1]]
            if (rise := floors[-1] - floors[0]) <= 0:
                continue
            steps, half = [b - a for a, b in pairwise(floors)], (_FLOORS - 1) // 2
            is_even = (
                sum(s > 0 for s in steps) >= _LEAST_RISES and max(steps) <= _LARGEST_STEP * rise
            )
            if is_even and sum(steps[-half:]) >= _LEAST_LATE_RISE * sum(steps[:half]):
                step = rise * _MIB / len(steps)
                level = floors[-1] * _MIB + 2 * step
                yield _Trend(scale, step / _INTERVALS[scale], floors[0] * _MIB, level)

    def pace(self, trend: _Trend) -> float:
        """Its latest growth, as a share of the trend's. One high floor does not change it."""
        floors, count = self.floors[trend.scale], _FLOORS // 4
        rise = min(floors[-count:]) - min(floors[-2 * count : -count])
        return rise * _MIB / (trend.rate * _INTERVALS[trend.scale] * count)


class _Warning(msgspec.Struct):
    key: str
    finding: Finding
    trend: _Trend
    seconds_left: float


def _span(seconds: float) -> str:
    if seconds < 100:
        return f"{max(round(seconds, -1), 10):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.0f} hours"


def _size(size: float) -> str:
    return f"{size / _MIB:.0f} MiB" if size < 1024 * _MIB else f"{size / _MIB / 1024:.1f} GiB"


def _reading(use: MemoryUse, node: Node) -> _Reading:
    if use.gpu:
        place = Culprit(node=node.name, gpu=use.gpu)
        return _Reading(Cause.GPU_MEMORY, place, use.used, use.limit, use.gpu)
    place = next((t.culprit for t in node.ranks if t.pid == use.pid), Culprit(node=node.name))
    place = Culprit(pod=place.pod, node=node.name) if use.is_shared else place
    return _Reading(Cause.MEMORY_PRESSURE, place, use.used, use.limit, str(use.pid))


class MemoryWatch(msgspec.Struct):
    gauges: dict[str, _Gauge] = {}
    # One for each cause: where all ranks leak alike, the first to get near stands for them.
    warnings: dict[Cause, _Warning] = {}
    look_at: dict[str, float] = {}  # By node, when its ranks' start-up is over.

    @property
    def findings(self) -> list[Finding]:
        return [warning.finding for warning in self.warnings.values()]

    def look(self, job: JobId, node: Node, uses: Iterable[MemoryUse], now: float) -> list[Finding]:
        if node.latest.states.exited:
            return self._end(node.name, now)
        if node.has_stepped:
            self.look_at.setdefault(node.name, now + _START_UP_SECONDS)
        if now < self.look_at.get(node.name, inf):
            return []
        return [found for use in uses if (found := self._follow(job, _reading(use, node), now))]

    def _follow(self, job: JobId, reading: _Reading, now: float) -> Finding | None:
        cause, place, used, limit, name = reading
        if not (0 <= used < 1e18 and 0 < limit < 1e18):
            return None
        key = f"{place.node}/{name}"
        if (gauge := self.gauges.get(key)) is None:
            if used < _FOLLOWED_FROM * limit:
                return None
            gauge = self.gauges[key] = _Gauge(now, now, [[] for _ in _INTERVALS])
        if not gauge.add(used, now):
            return None
        if used < gauge.crest - _FALL * limit:
            gauge.survived, gauge.crest = max(gauge.survived, gauge.crest), 0.0
        trends = list(gauge.trends())
        gauge.crest = max([gauge.crest, *(min(used, trend.level) for trend in trends)])
        warning = self.warnings.get(cause)
        own = warning if warning and warning.key == key else None
        if own and (used < (_NEAR - _FALL) * limit or gauge.pace(own.trend) < _LEVEL_PACE):
            return self._resolve(cause, now, RECOVERY)
        for trend in reversed(trends):
            level = min(used, trend.level)
            left = max(limit - level, 0) / trend.rate
            is_near = level >= max(_NEAR * limit, gauge.survived + _MARGIN * limit)
            is_soon = left <= _HORIZON * _FLOORS * _INTERVALS[trend.scale]
            is_news = not warning or left < warning.seconds_left / (2 if own else _FAR_SOONER)
            if is_near and is_soon and is_news and gauge.pace(trend) > _GROWING_PACE:
                earlier = warning.finding if warning else None
                finding = _finding(job, reading, trend, left, now, earlier)
                self.warnings[cause] = _Warning(key, finding, own.trend if own else trend, left)
                return finding
        return None

    def _resolve(self, cause: Cause, now: float, ending: Ending) -> Finding:
        return self.warnings.pop(cause).finding.resolved(now, ending)

    def _end(self, node: str, now: float) -> list[Finding]:
        """Whatever runs there next starts up anew."""
        self.look_at.pop(node, None)
        self.gauges = {k: gauge for k, gauge in self.gauges.items() if not k.startswith(f"{node}/")}
        over = [cause for cause, each in self.warnings.items() if each.key not in self.gauges]
        return [self._resolve(cause, now, ENDED) for cause in over]

    def resolve_unheard(self, now: float) -> list[Finding]:
        for key in [
            k for k, gauge in self.gauges.items() if now - gauge.seen_at > _SILENCE_SECONDS
        ]:
            del self.gauges[key]
        lost = [cause for cause, each in self.warnings.items() if each.key not in self.gauges]
        return [self._resolve(cause, now, UNWATCHED) for cause in lost]

    def close(self, now: float, ending: Ending) -> list[Finding]:
        return [self._resolve(cause, now, ending) for cause in list(self.warnings)]


def _finding(
    job: JobId, reading: _Reading, trend: _Trend, left: float, now: float, earlier: Finding | None
) -> Finding:
    cause, place, used, limit, _ = reading
    whose = f"pod {place.pod}" if place.pod else "the job's container"
    whose = f"{place.gpu or whose} on {place.node}"
    seconds, signal = (
        _FLOORS * _INTERVALS[trend.scale],
        gpu.MEMORY_USED if place.gpu else host.MEMORY_HELD,
    )
    status = Status(
        phase=Phase.ACTIVE,
        symptom=Symptom.MEMORY_GROWTH,
        cause=cause,
        severity=Severity.WARNING,
        confidence=80,
        summary=f"The memory of {whose} keeps growing, and will be full in about {_span(left)}.",
        culprit=place,
        impact=Impact(),
        started_at=earlier.status.started_at if earlier else timestamp(now - seconds),
        detected_at=earlier.status.detected_at if earlier else timestamp(now),
        diagnosed_at=earlier.status.diagnosed_at if earlier else timestamp(now),
        chain=[
            f"it has grown steadily for {_span(seconds)}, by {_size(trend.rate * 3600)} an hour",
            f"{_size(used)} of {_size(limit)} are in use"
            + ", without page cache" * (not place.gpu),
        ],
        evidence=[
            Evidence(signal=signal.name, baseline=trend.first, observed=used, unit=signal.unit)
        ],
        alternatives=[],
        action=_ACTIONS[cause],
    )
    name = earlier.name if earlier else resource_name(job.name, job.uid, cause, place, round(now))
    return Finding(name, job, status)
