"""Finds the rank that the others wait for, in a job of any size.

In a synchronous job every rank slows down together, but only the culprit's own time grows: the
others' extra time is waiting. Each rank is compared with its own past, so ranks that do different
work can be compared, and only durations are used, so nodes' clocks need not agree.

That holds for hosts. A job on GPUs also has its `devices` compared, and they have the last word.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.ranks import Ranks
from gpusleuth_controller.diagnosis.history.windows import WINDOW_SECONDS, Spans, within
from gpusleuth_controller.diagnosis.slowdown.slowdowns import SIGMA_PER_DEVIATION, Reference

Times = NDArray[np.floating]  # By rank, and NaN where it is not known.

_ENOUGH_SECONDS, _ENOUGH_STEPS = 8.0, 3.5


def _later(spans: Spans, seconds: float) -> list[tuple[float, float]]:
    return [(start + seconds, end + seconds) for start, end in spans]


def own_times(ranks: Ranks, kind: int, spans: Spans, step: float) -> Times:
    """Seconds per step in which a rank waited neither for its peers nor for its device."""
    # A step is reported as it ends, which on one rank may be well after it does on most.
    reported = _later(spans, max(WINDOW_SECONDS, step / 2))
    measured = _later(spans, WINDOW_SECONDS)
    excerpt = ranks.excerpt(reported + measured, max(_ENOUGH_SECONDS, _ENOUGH_STEPS * step))
    has_steps = (excerpt["kind"] == kind) & within(excerpt.ends, reported)
    steps, period, wait = (
        excerpt[name].sum(axis=0, where=has_steps) for name in ("steps", "period", "wait")
    )
    counts = within(excerpt.ends, measured)
    blocked, seconds = (excerpt[name].sum(axis=0, where=counts) for name in ("blocked", "seconds"))
    with np.errstate(all="ignore"):
        own = np.maximum(period * (1 - blocked / seconds.clip(1e-9)) - wait, 0) / steps
    return np.where(np.isfinite(own), own, np.nan)


def usual_times(ranks: Ranks, kind: int, usual: Reference) -> Times:
    def of(healthy: Reference) -> Times:
        spans = healthy.spans or ((healthy.start, healthy.end),)
        return ranks.remembered((kind, spans), lambda: own_times(ranks, kind, spans, healthy.pace))

    times = of(usual)
    if usual.earlier and (is_missed := np.isnan(times)).any():
        # The same for all, or a pace that has moved would seem to have moved for one.
        earlier = of(usual.earlier)
        return earlier if np.isfinite(earlier[is_missed]).any() else times
    return times


def growth_of(during: Times, before: Times | None) -> Times:
    """Over its own past or, where most ranks have none, over the quickest rank."""
    is_known = np.isfinite(during)
    if before is not None and 2 * (is_known & np.isfinite(before)).sum() > is_known.sum():
        # One that has just joined, or whose agent was away, must not void the others' pasts.
        return during - np.where(np.isnan(before), np.nanmedian(before), before)
    if is_known.sum() > 1:
        return np.asarray(during - np.nanmin(during))
    return np.full_like(during, np.nan)


def _by_chance(growth: Times) -> float:
    """How far the unluckiest of so many healthy ranks may lie above the typical one."""
    typical = np.partition(growth, (middle := (len(growth) - 1) // 2))[middle]
    # From below, so that however many ranks are slowed, they do not count as noise.
    deviation = float(np.median(typical - growth[growth <= typical]))
    tail = math.sqrt(2 * math.log(len(growth) * thresholds.ODDS_AGAINST_CHANCE))
    return SIGMA_PER_DEVIATION * deviation * tail


def standing_out(during: Times, growth: Times, lost_per_step: float) -> list[int]:
    """The latest first. None does where all slowed alike."""
    if not (known := np.flatnonzero(np.isfinite(growth))).size:
        return []
    during, growth = during[known], growth[known]
    chance = _by_chance(growth)
    # A rank with time to spare delays nobody, however much slower it has become.
    growth = np.where(during >= thresholds.CRITICAL_PATH * during.max(), growth, 0)
    others = np.delete(growth, growth.argmax())
    typical = max(float(np.median(others)), 0) if others.size else 0
    lead = max(thresholds.HOST_LEAD * lost_per_step, chance, (float(growth.max()) - typical) / 2)
    late = np.flatnonzero(growth >= typical + lead)
    positions: list[int] = known[late[np.argsort(-growth[late], kind="stable")]].tolist()
    return positions
