"""What a cause is given to examine, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from statistics import fmean, median_low, stdev
from typing import NamedTuple

import numpy as np

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TICK, TimeRange, busy_ns
from gpusleuth_controller.diagnosis.slowdown.devices import Devices
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Reference, Slowdown
from gpusleuth_core.batches import SECOND_NS, Step
from gpusleuth_core.findings import Cause, Culprit, Evidence
from gpusleuth_core.signals import Form, Signal, scheduler, steps

_LAGS = (0.0, 0.05, 0.1, 0.2, 0.4)  # Seconds by which a signal may lead the delay.
_FEWEST_GROUPS, _GROUP_SECONDS = 6, 0.3
_LEAD_IN = 5.0
_MOST_STOLEN = 0.9
_OTHERS_COMPARED, _ENOUGH_WORKS = 15, 8
_STANDARD_ERRORS = 6  # Neighbouring batches are alike, and many ranks give many chances.
_BY_CHANCE = 4  # Standard errors.


class Change(NamedTuple):
    signal: Signal
    baseline: float | None
    observed: float
    subject: str = ""

    @property
    def rise(self) -> float:
        return self.observed - (self.baseline or 0)

    def evidence(self) -> Evidence:
        unit = self.signal.unit
        if self.signal.form is Form.AMOUNT:
            unit = "share" if unit == "s" else f"{unit}/s"
        baseline = None if self.baseline is None else float(f"{self.baseline:.4g}")
        observed = float(f"{self.observed:.4g}")
        return Evidence(signal=self.signal.name, baseline=baseline, observed=observed, unit=unit)


class Depth(IntEnum):
    """Of two causes that both convict, the deeper one has brought the other about."""

    INFERRED = 0  # From step times alone.
    PHASE = 1  # Where the time went, but not why.
    DEVICE = 2  # On which GPU, but not why.
    MEASURED = 3
    ROOT = 4


class Hypothesis(NamedTuple):
    """A cause's case against one rank."""

    cause: Cause
    explained: float  # The share of the lost time that it accounts for.
    correlation: float | None
    clause: str  # Completes "The job is 80% slower because …".
    chain: list[str]
    changes: list[Change]
    action: str
    depth: Depth = Depth.MEASURED
    gpu: str | None = None
    nic: str | None = None
    is_by_outsider: bool = False  # Nothing that the job does could look like it.
    is_local: bool = True  # The fault is at this rank, and not just seen from it.
    blames_nobody: bool = False  # It is the job's own doing, on all its ranks.
    # A link's trouble shows at its peers too, but more faintly. Comparable within one cause.
    strength: float = 1.0
    most_confidence: int = 100  # Where something that is not measured would look the same.
    fellows: Sequence[RankHistory] = ()  # They suffer it too, and this rank is only the worst off.

    @property
    def is_measured(self) -> bool:
        return self.depth is not Depth.INFERRED


def name_of(culprit: Culprit) -> str:
    return f"process {culprit.pid}" if culprit.rank is None else f"rank {culprit.rank}"


def culprit_in_common(ranks: Sequence[RankHistory]) -> Culprit:
    """What the ranks share: several that suffer on one node name that node, and no rank."""
    culprits = [rank.culprit for rank in ranks]
    if len(culprits) == 1:
        return culprits[0]
    nodes, pods = {c.node for c in culprits}, {c.pod for c in culprits}
    return Culprit(
        node=nodes.pop() if len(nodes) == 1 else None, pod=pods.pop() if len(pods) == 1 else None
    )


@dataclass
class Context:
    """One rank during a slowdown, beside the same rank when the job was last healthy."""

    rank: RankHistory
    slowdown: Slowdown
    kind: int
    peer: RankHistory | None = None  # Stands in for the past of a job that has never been healthy.
    stands_out: bool = False  # The other ranks wait for it.
    cohort: Sequence["Context"] = field(default=(), repr=False, compare=False)
    borrowed: TimeRange | None = None  # A peer's healthy past, if its own was never measured.
    devices: Devices | None = field(default=None, repr=False, compare=False)
    position: int = 0  # Among their ranks.

    @cached_property
    def others(self) -> list["Context"]:
        """A few, from all over the job."""
        some = self.cohort[:: len(self.cohort) // _OTHERS_COMPARED + 1]
        return [context for context in some if context is not self]

    @property
    def name(self) -> str:
        return name_of(self.rank.culprit)

    @property
    def where(self) -> str:
        return f"{self.name} on {self.rank.node}"

    @cached_property
    def gpu(self) -> str | None:
        return self.rank.gpu

    @cached_property
    def during(self) -> TimeRange:
        slowdown = self.slowdown
        return TimeRange(self.rank, slowdown.start, slowdown.end, self.kind, slowdown.spans)

    @cached_property
    def before(self) -> TimeRange:
        if self.peer:
            return TimeRange(self.peer, self.slowdown.start, self.slowdown.end, self.kind)
        return self.borrowed or self._time_range(self._healthy)

    def _time_range(self, healthy: Reference) -> TimeRange:
        return TimeRange(self.rank, healthy.start, healthy.end, self.kind, healthy.spans)

    @cached_property
    def _healthy(self) -> Reference:
        """The same for all ranks, or a pace that has moved would seem to have moved for one."""
        latest = self.slowdown.reference
        is_missed = latest.earlier and any(
            context._missed_the_latest for context in (self, *self.cohort)
        )
        return latest.earlier if latest.earlier and is_missed else latest

    @cached_property
    def _missed_the_latest(self) -> bool:
        latest = self.slowdown.reference
        has_earlier = latest.earlier and self._time_range(latest.earlier).steps
        return bool(has_earlier and not self._time_range(latest).steps)

    @property
    def has_baseline(self) -> bool:
        """A model outlives a restart of the job or of its controller, and raw signals do not."""
        return bool(self.before.steps)

    def change(self, signal: Signal, subject: str | None = None) -> Change | None:
        if (observed := self.during.mean(signal, subject)) is None:
            return None
        baseline = self.before.mean(signal, subject)
        if baseline and signal.form in (Form.AMOUNT, Form.SERIES):
            baseline *= self._load_growth
        return Change(signal, baseline, observed, subject or "")

    @cached_property
    def _load_growth(self) -> float:
        """A server with more requests a second does more of everything, and is no worse for it."""
        before, during = (
            time_range.mean(steps.DURATION) for time_range in (self.before, self.during)
        )
        return max(before / during, 1) if self.kind == Step.INFERENCE and before and during else 1

    def changes(self, *signals: Signal, subject: str | None = None) -> list[Change]:
        return [change for signal in signals if (change := self.change(signal, subject))]

    def changes_by_subject(self, signal: Signal) -> list[Change]:
        """The one that rose most comes first."""
        changes = (self.change(signal, subject) for subject in self.during.subjects(signal))
        return sorted(filter(None, changes), key=lambda change: -change.rise)

    def most_risen(self, signal: Signal) -> str | None:
        return next((c.subject for c in self.changes_by_subject(signal) if c.rise > 0.05), None)

    def rise(self, signal: Signal) -> float:
        change = self.change(signal)
        return change.rise if change else 0.0

    def while_busy(self, rate: float) -> float:
        """A threshold per second of work, as one per second: a server may be mostly idle."""
        return rate * self.slowdown.busy_share

    def share_of_time(self, phase: Signal) -> float:
        """A phase's growth, in seconds per second."""
        return self.rise(phase) / (self.during.mean(steps.DURATION) or self.slowdown.pace)

    def per_step(self, signal: Signal, subject: str | None = None) -> float:
        """The growth of an amount of time, in seconds per step."""
        before, during = (
            (time_range.mean(signal, subject) or 0) * (time_range.mean(steps.DURATION) or 0)
            for time_range in (self.before, self.during)
        )
        return during - before

    def per_step_waiting_for_device(self) -> float:
        before, during = (
            time_range.device_wait_share() * (time_range.mean(steps.DURATION) or 0)
            for time_range in (self.before, self.during)
        )
        return during - before

    def extra_waiting(self) -> float:
        """Seconds per step that the rank lost while waiting for its peers or its device."""
        before, during = self.before.own_time(), self.during.own_time()
        if before is None or during is None:
            return 0.0
        if self.devices and self.devices.was_kept_busy(self.position):
            return self.rise(steps.DURATION)
        return self.rise(steps.DURATION) - (during - before)

    def host_part(self) -> float:
        """The most of the lost time that can be its host's doing."""
        if self.devices and self.devices.was_kept_busy(self.position):
            return 0.0
        before, during = self.before.own_time(), self.during.own_time()
        if before is None or during is None:
            return 1.0
        return (during - before) / self.slowdown.lost_per_step

    @cached_property
    def is_crowded_out(self) -> bool:
        """It lost the time in queueing for a CPU, and so did another: it is only the worst off."""
        own = self.per_step(scheduler.RUN_DELAY)
        others = (other.per_step(scheduler.RUN_DELAY) for other in self.others)
        return own > self.slowdown.lost_per_step / 2 and any(each > own / 2 for each in others)

    def extra_computing(self) -> float | None:
        """In CPU seconds per step."""
        amounts = []
        for time_range in (self.before, self.during):
            computing, duration = time_range.computing_share(), time_range.mean(steps.DURATION)
            if computing is None or duration is None:
                return None
            amounts.append(computing * duration)
        return amounts[1] - amounts[0]

    @cached_property
    def worst_steal(self) -> Change | None:
        """Of the CPU of its node that the hypervisor has withheld most, if more than before."""
        return next((c for c in self.changes_by_subject(scheduler.CPU_STEAL) if c.rise > 0), None)

    @property
    def stolen_share(self) -> float:
        return min(self.worst_steal.rise, _MOST_STOLEN) if self.worst_steal else 0.0

    @cached_property
    def works(self) -> list[int]:
        """Of the slowed steps. A large model's are sampled so seldom that it takes older ones."""
        if len(self.during.works) >= _ENOUGH_WORKS:
            return self.during.works
        start = min(self.slowdown.since, self.slowdown.start)
        return TimeRange(self.rank, start, self.slowdown.end, self.kind).works

    @cached_property
    def work_growth(self) -> float:
        """How many times as much it computes in a step; 1 unless that is beyond chance."""
        before, during = self.before.works, self.works
        return fmean(during) / fmean(before) if _has_grown(before, during) else 1.0

    @cached_property
    def may_be_its_batches(self) -> bool:
        """They vary so much in size that so few steps can be this slow by chance."""
        if not (works := self.before.works)[1:]:
            return False
        slowdown = self.slowdown
        chance = stdev(works) / fmean(works) * math.sqrt(2 * slowdown.pace / slowdown.age)
        return slowdown.ratio - 1 < _BY_CHANCE * chance

    def work_excess(self) -> float:
        """The same, over and above the other ranks' growth."""
        if self.work_growth == 1:
            return 1.0
        pairs = [(other.before.works, other.works) for other in self.others]
        growths = [fmean(during) / fmean(before) for before, during in pairs if before and during]
        return self.work_growth / max(median_low(growths), 1) if growths else 1.0

    def correlation(self, signal: Signal) -> float | None:
        """How closely step times follow a 100 Hz signal, from healthy to slow, at the best lag."""
        healthy_until = min(self._healthy.end, self.slowdown.start)
        spans = self._healthy.spans
        lead_in = TimeRange(self.rank, healthy_until - _LEAD_IN, healthy_until, self.kind, spans)
        healthy = _in_groups(lead_in)
        groups = healthy + _in_groups(self.during)
        runs = [run for run in (*lead_in.runs(signal), *self.during.runs(signal)) if run[1]]
        if not healthy or len(groups) < _FEWEST_GROUPS or not runs:
            return None
        times = np.concatenate([start + TICK * np.arange(1, len(run) + 1) for start, run in runs])
        totals = np.cumsum(np.concatenate([run for _, run in runs]))
        starts, ends, paces = np.array(groups).T

        def at(lag: float) -> float:
            amounts = np.interp(ends - lag, times, totals) - np.interp(starts - lag, times, totals)
            shares = amounts / (ends - starts)
            if shares.std() < 1e-6 or paces.std() < 1e-6:
                return 0.0
            # A share of time lost lowers the rate of steps in proportion.
            return -float(np.corrcoef(shares, 1 / paces)[0, 1])

        return max(map(at, _LAGS))


def _has_grown(before: Sequence[int], during: Sequence[int]) -> bool:
    if not (before[1:] and during) or fmean(during) <= fmean(before):
        return False
    sizes = set(before)
    # A job with a few fixed sizes of batch needs no statistics to show a new one.
    new = sum(work not in sizes for work in during)
    if 3 * len(sizes) <= len(before) and new > max(len(during) / 2, 1):
        return True
    usual, now = (list(map(math.log, works)) for works in (before, during))
    chance = stdev(usual) * math.sqrt(1 / len(usual) + 1 / len(now))
    return fmean(now) - fmean(usual) > _STANDARD_ERRORS * (1 + 5 / len(usual)) * chance


def _in_groups(time_range: TimeRange) -> list[tuple[float, float, float]]:
    """Start, end and pace of a few steps at a time: a prefetching loader delays only some."""
    groups: list[tuple[float, float, float]] = []
    paces: list[float] = []
    previous = 0.0
    for first, last, step in time_range.steps:
        if not paces or first - previous > _GROUP_SECONDS:
            start, paces = first, []
        previous = last
        paces.append((busy_ns(step) or 1) / SECOND_NS)
        if last - start >= _GROUP_SECONDS:
            groups.append((start, last, fmean(paces)))
            paces = []
    return groups
