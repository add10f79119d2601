"""Compares a slowed job's GPUs with their own past: which is late, and which were kept busy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.groups.lateness import (
    Parts,
    Shifts,
    Values,
    all_wait,
    arriving_last,
    computing_parts,
    even_parts,
    parts_outside,
)
from gpusleuth_controller.diagnosis.history.ranks import Ranks
from gpusleuth_controller.diagnosis.history.windows import Excerpt, Floats, Spans
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.slowdowns import SIGMA_PER_DEVIATION, Shape, Slowdown
from gpusleuth_core.signals import Signal, gpu, nccl, steps

_LONGEST_LOOK = 6.0
_FEWEST_HEALTHY = 4
_BREAK, _WINDOWS_AVERAGED = 1.0, 4
_ENOUGH_SECONDS, _MOST_MEDIANS = 24.0, 1024
_Counts = NDArray[np.intp]


class Gauge(NamedTuple):
    signal: Signal
    of: Callable[[Excerpt], Floats]
    # A window that ends this long after the onset has nothing from before it. Nodes read at
    # different moments, so a reading that is partly old would set its node apart.
    lag: float
    parts: Callable[[Shifts, float], Parts | None]
    fewest_windows: int = 2


def _forward_share(excerpt: Excerpt) -> Floats:
    period = excerpt["period"]
    period[period <= 0] = np.nan
    return excerpt["forward"] / period


TIMING = Gauge(nccl.DEVICE_TIME, lambda each: each["collective_share"], 0.7, parts_outside)
ACTIVITY = Gauge(gpu.SM_ACTIVITY, lambda each: each["sm_activity"], 0.8, computing_parts)
POWER = Gauge(gpu.POWER, lambda each: each["power"], 1.3, computing_parts)
DRAIN = Gauge(steps.FORWARD, _forward_share, 0.7, even_parts, fewest_windows=7)  # Hosts are noisy.
_USE = Gauge(gpu.UTILIZATION, lambda each: each["utilization"], 1.0, parts_outside)


class Shift(NamedTuple):
    before: float
    during: float


class Late(NamedTuple):
    gauge: Gauge
    share: float  # Of the lost time, that this GPU did not spend waiting.
    own: Shift
    others: Shift  # Of a typical one.


_Reading = tuple[Gauge, Shifts, Parts]


def _late_by(gauge: Gauge, shifts: Shifts, parts: Parts) -> dict[int, Late]:
    if not (last := arriving_last(parts)):
        return {}
    typical = Shift(*(float(np.median(np.delete(each, last))) for each in shifts[:2]))
    owns = (Shift(shifts.before.item(n), shifts.during.item(n)) for n in last)
    return {
        n: Late(gauge, parts.share.item(n), own, typical) for n, own in zip(last, owns, strict=True)
    }


def _means(values: Floats) -> tuple[Values, _Counts]:
    """Of each rank's known values, and how many those are."""
    is_known = np.isfinite(values)
    counts = is_known.sum(axis=0)
    return values.sum(axis=0, where=is_known) / np.where(counts > 0, counts, np.nan), counts


def _medians(values: Values, counts: _Counts) -> Values:
    """Of [rank, window], in which each rank has so many that are known."""
    ordered, ranks = np.sort(values, axis=1), np.arange(len(values))
    return np.asarray((ordered[ranks, (counts - 1).clip(0) // 2] + ordered[ranks, counts // 2]) / 2)


def _running_means(values: Floats, lengths: _Counts) -> tuple[Values, _Counts]:
    """By [rank, window], over so many of each rank's known values. And how many each has."""
    is_known = np.isfinite(values.T)
    counts = is_known.sum(axis=1)
    sums = np.full((len(counts), len(values) + 2), np.nan, np.float32)
    sums[:, 1:][np.arange(len(values) + 1) < counts[:, None]] = values.T[is_known]
    sums[:, 0] = 0
    sums, lengths = sums.cumsum(axis=1), np.minimum(lengths, counts // 2).clip(1)
    means = np.full(sums.shape, np.nan, np.float32)
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        own = sums[some := lengths == length]
        means[some, :-length] = (own[:, length:] - own[:, :-length]) / length
    return means, (counts - lengths + 1).clip(0)


class _Past:
    """A gauge's healthy windows. A step's phases beat against them, and their edges are unclean."""

    def __init__(self, values: Floats) -> None:
        self._values = values
        self._means, self.counts = _means(values)

    def shifts(self, during: Values, lengths: _Counts) -> Shifts:
        """Of means over so many windows. Among many ranks, only the odd get their own medians."""
        some = np.arange(len(during))
        if len(some) > _MOST_MEDIANS:
            order = np.argsort(np.nan_to_num(during - self._means))
            ends = order[: _MOST_MEDIANS // 4], order[-_MOST_MEDIANS // 4 :]
            some = np.concatenate([some[:: 2 * len(some) // _MOST_MEDIANS], *ends])
        values = self._values[:, some]
        usual = _medians(*_running_means(values, np.full(len(some), _WINDOWS_AVERAGED)))
        means, counts = _running_means(values, lengths[some])
        deviations = _medians(abs(means - usual[:, None]), counts)
        own = np.maximum(SIGMA_PER_DEVIATION * deviations, thresholds.GAUGE_RESOLUTION * usual)
        if len(during) <= _MOST_MEDIANS:
            return Shifts(usual, during, own)
        before, noise = self._means.copy(), np.full(len(during), np.median(np.nan_to_num(own)))
        before[some], noise[some] = usual, own
        return Shifts(before, during, noise)


@dataclass
class Devices:
    """Ranks are known by their positions."""

    slowdown: Slowdown
    ranks: Ranks
    doubts_stages: bool = False  # A stage's GPU may be busy with a receive that was posted early.

    def _healthy_spans(self, gauge: Gauge) -> Spans:
        healthy = self.slowdown.reference
        spans = healthy.spans or ((healthy.start, healthy.end),)
        ends = 0.0, *(end for _, end in spans)  # After a break, readings hold what came before.
        pairs = zip(spans, ends, strict=False)
        return tuple((a + gauge.lag * (a - end > _BREAK), b) for (a, b), end in pairs)

    def _values(self, gauge: Gauge, spans: Spans) -> Floats:
        return gauge.of(self.ranks.excerpt(spans, max(_ENOUGH_SECONDS, 3 * self.slowdown.pace)))

    def _shifts(self, gauge: Gauge, *, of_all: bool) -> Shifts | None:
        """NaN for a rank that has too few readings."""
        slowdown = self.slowdown
        onset = min(slowdown.since, slowdown.start)
        longest = max(_LONGEST_LOOK, 2 * slowdown.pace, slowdown.seconds)
        now = self._values(
            gauge, [(max(onset + gauge.lag, slowdown.end - longest), slowdown.end + 1)]
        )
        during, counts = _means(now)
        is_known = counts >= gauge.fewest_windows
        if not (is_known.all() if of_all else is_known.any()):
            return None
        if self._has_no_past:
            past = _Past(now)
        else:
            spans = self._healthy_spans(gauge)
            past = self.ranks.remembered((gauge, spans), lambda: _Past(self._values(gauge, spans)))
        is_known &= past.counts >= _FEWEST_HEALTHY
        if not (is_known.all() if of_all else is_known.any()):
            return None
        shifts = past.shifts(np.where(is_known, during, np.nan), counts)
        return self._beside_peers(gauge, shifts) if self._has_no_past else shifts

    @property
    def _has_no_past(self) -> bool:
        return self.slowdown.shape is Shape.FROM_BIRTH

    def _beside_peers(self, gauge: Gauge, shifts: Shifts) -> Shifts | None:
        """With nobody to wait for, every GPU would be as busy as the busiest."""
        if gauge in (POWER, DRAIN) or self.ranks.has_stages:
            return None
        best = (np.nanmin if gauge is TIMING else np.nanmax)(shifts.during)
        return shifts._replace(before=np.full_like(shifts.during, best))

    def _read(self, *gauges: Gauge) -> list[_Reading]:
        """Those that every GPU has: one that is not measured may be the late one."""
        if len(self.ranks) < max(self.ranks.gpus, 2):
            return []
        return [
            (gauge, shifts, parts)
            for gauge in gauges
            if (shifts := self._shifts(gauge, of_all=True))
            if (parts := gauge.parts(shifts, self.slowdown.ratio))
        ]

    @cached_property
    def _readings(self) -> list[_Reading]:
        return self._read(TIMING, ACTIVITY, POWER)

    @cached_property
    def late(self) -> dict[int, Late]:
        """None, where two gauges single out different GPUs. The hosts' word is the last resort."""
        named = [late for reading in self._readings if (late := _late_by(*reading))]
        if named:
            return {} if any(named[0].keys().isdisjoint(each) for each in named) else named[0]
        if self.waiting_by is not POWER or self.ranks.has_stages:
            return {}
        return next((late for r in self._read(DRAIN) if len(late := _late_by(*r)) == 1), {})

    @cached_property
    def waiting_by(self) -> Gauge | None:
        """The best gauge, if it says that the GPUs spent the lost time waiting."""
        return next((gauge for gauge, _, parts in self._readings[:1] if all_wait(parts)), None)

    @cached_property
    def _use(self) -> Shifts:
        unknown = np.full(len(self.ranks), np.nan)
        return self._shifts(_USE, of_all=False) or Shifts(unknown, unknown, unknown)

    @cached_property
    def _idle(self) -> Parts:
        return parts_outside(self._use, self.slowdown.ratio)

    def was_starved(self, position: int) -> bool:
        """Its GPU had nothing to run for some of the lost time. A slow one is never less busy."""
        share, noise = self._idle
        return bool(share[position] > max(thresholds.STARVED_GPU, 2 * noise[position]))

    def awaits_use(self, position: int) -> bool:
        """Its use is measured, but lags, and has yet to show the slowdown."""
        load = self.ranks[position].latest.load
        return bool(load and load.utilization is not None and np.isnan(self._use.during[position]))

    def idle_share(self, position: int) -> float:
        """Of all the time, and not only the lost."""
        return float(np.nan_to_num(1 - self._use.during[position]))

    def was_kept_busy(self, position: int) -> bool:
        """Then its host delays nobody."""
        share, noise = self._idle
        is_doubted = self.doubts_stages and self.ranks[position].is_stage
        return not is_doubted and bool(share[position] + 2 * noise[position] < thresholds.KEPT_BUSY)

    def suspects(self, slower_hosts: Sequence[int]) -> list[int]:
        """Given the ranks whose own time on the host stands out."""
        return list(self.late) or [n for n in slower_hosts if not self.was_kept_busy(n)]


def devices_of(slowdown: Slowdown, ranks: Ranks) -> Devices | None:
    return Devices(slowdown, ranks) if ranks.is_on_gpus and slowdown.ratio > 1 else None


def wait_gap(sample: Sample, ranks: Ranks) -> float:
    """By what share of a step the other GPUs waited longer than one. It needs no healthy past."""
    if len(ranks) < 2 or not ranks.is_on_gpus or ranks.has_stages:
        return 0.0
    excerpt = ranks.excerpt([(max(sample.start, sample.end - _LONGEST_LOOK), sample.end + 1)])

    def means(gauge: Gauge) -> Values | None:
        levels, counts = _means(gauge.of(excerpt))
        return levels if counts.all() else None

    def others(levels: Values, position: np.intp) -> float:
        return float(np.median(np.delete(levels, position)))

    def lead(levels: Values | None, position: np.intp) -> float:
        if levels is None or not levels[position]:
            return 0.0
        return 1 - others(levels, position) / levels.item(position)

    waits, use, activity = means(TIMING), means(_USE), means(ACTIVITY)
    starved = 0.0 if use is None else others(use, use.argmin()) - float(use.min())
    if waits is None:
        return max(starved, 0.0 if activity is None else lead(activity, activity.argmax()))
    # Overlapped collectives each wait out the same small lag, while the GPU goes on computing.
    last = waits.argmin()
    unused = (
        lead(means(POWER), last) / thresholds.POWER_SAVED
        if activity is None
        else lead(activity, last)
    )
    return min(others(waits, last) - float(waits[last]), max(starved, unused, 0), 0.99)
