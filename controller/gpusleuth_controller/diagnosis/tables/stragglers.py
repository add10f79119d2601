"""Finds who holds a job up, from nothing but each rank's own time in each step.

A table has no healthy past, so a rank is compared with the ranks that do the same work, and a
stage with the other stages. A rank is named only if it is late more often than chance allows.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpusleuth_controller.diagnosis.slowdown.locate import growth_of, standing_out
from gpusleuth_controller.diagnosis.tables.timings import Floats, Group, Timings, lower_median

_SLOW_RANK, _LONG_STAGE, _UNEVEN_STEPS = 1.08, 1.15, 1.2  # Times the usual own time.
_LEAST_COST = 0.01  # Of the whole table's time.
_LASTING = 0.8  # Of a rank's steps.
_ODDS_AGAINST_CHANCE = 1000
_FEW_STEPS, _SLOW_IN_FEW_STEPS = 8, 1.3


class Delay(NamedTuple):
    own: float  # Seconds in a step that it delays.
    usual: float
    steps: int
    lost: float  # Seconds, over the whole table.


class SlowRank(NamedTuple):
    position: int
    group: Group
    delay: Delay


class Stragglers(NamedTuple):
    ranks: list[SlowRank]  # The costliest first.
    stages: tuple[list[Group], Delay] | None
    taking_turns: Delay | None


def find_stragglers(timings: Timings) -> Stragglers:
    ranks = _slow_ranks(timings)
    return Stragglers(ranks, long_stages(timings), None if ranks else taking_turns(timings))


def _longest(values: Floats) -> Floats:
    return np.asarray(np.fmax.reduce(values, axis=0))


def _matters(lost: float, timings: Timings) -> bool:
    return lost > _LEAST_COST * float(timings.lengths.sum())


def _late_steps(timings: Timings) -> dict[int, list[int]]:
    """For each rank, the steps in which the others waited for it."""
    own, usual = timings.own, timings.usual
    unhindered = _longest(usual)
    ratio = _SLOW_RANK if own.shape[1] >= _FEW_STEPS else _SLOW_IN_FEW_STEPS
    is_slow = (own >= ratio * usual) & (own > unhindered)
    late = defaultdict(list)
    for step in np.flatnonzero(is_slow.any(axis=0)).tolist():
        during = own[:, step]
        lost = np.nanmax(during) - unhindered[step]
        for rank in standing_out(during, during - usual[:, step], lost):
            if is_slow[rank, step]:
                late[rank].append(step)
    return late


def _is_beyond_chance(times: int, others: int, ranks: int) -> bool:
    """Chernoff's bound on any rank of a group getting so many of its delays, if dealt fairly."""
    share = (times + others) / ranks
    surprise = times * math.log(times / share)
    if others:
        surprise += others * math.log(others / (share * (ranks - 1)))
    return times > share and surprise >= math.log(ranks * _ODDS_AGAINST_CHANCE)


def _avoidable(timings: Timings) -> Floats:
    """By step. A pipeline of typical ranks would still have to fill and to drain."""
    if timings.passes < 2 or len(timings.groups) < 2:
        return np.full(len(timings.lengths), np.inf)
    stages = np.nan_to_num(timings.usual[[group.members[0] for group in timings.groups]])
    shortest = (stages.sum(axis=0) + (timings.passes - 1) * stages.max(axis=0)) / timings.passes
    spare = timings.lengths - shortest
    return np.where(spare > 0, spare, np.inf)  # Else its stages do not follow each other.


def _slow_ranks(timings: Timings) -> list[SlowRank]:
    late, unhindered = _late_steps(timings), _longest(timings.usual)
    recorded = np.isfinite(timings.own).sum(axis=1)
    enough = _LASTING * np.maximum(recorded, np.median(recorded))
    lasting = {rank for rank, steps in late.items() if len(steps) >= enough[rank]}
    found, avoidable = [], _avoidable(timings)
    for group in timings.groups:
        members = [rank for rank in group.members.tolist() if rank in late]
        extra = {
            rank: timings.own[rank, late[rank]] - timings.usual[rank, late[rank]]
            for rank in members
        }
        passing = np.sort(np.concatenate([[], *(extra[r] for r in members if r not in lasting)]))
        for rank in members:
            steps = late[rank]
            own, usual = timings.own[rank, steps], timings.usual[rank, steps]
            lost = float(np.minimum(own - unhindered[steps], avoidable[steps]).sum())
            # Only delays of a like size are weighed, or the peers' jitter would excuse a stall.
            least = np.median(extra[rank]) / 2
            times = int((extra[rank] >= least).sum())
            others = len(passing) - int(np.searchsorted(passing, least)) - times
            if _matters(lost, timings) and (
                rank in lasting or _is_beyond_chance(times, others, len(group.members))
            ):
                delay = Delay(float(np.median(own)), float(np.median(usual)), len(steps), lost)
                found.append(SlowRank(rank, group, delay))
    return sorted(found, key=lambda slow: -slow.delay.lost)


def long_stages(timings: Timings) -> tuple[list[Group], Delay] | None:
    """A stage is as long as its typical rank, so one slow rank does not make it long."""
    by_step = timings.usual[[group.members[0] for group in timings.groups]]
    during = {i: own for i, own in enumerate(lower_median(by_step.T).tolist()) if own > 0}
    if len(during) < 2:
        return None
    even = float(np.mean(list(during.values())))
    longest = max(during.values())
    times = np.array([during.get(stage, np.nan) for stage in range(len(by_step))])
    long = standing_out(times, growth_of(times, None), longest - even)
    others = [own for i, own in during.items() if i not in long]
    if not long or not others or longest < _LONG_STAGE * np.median(others):
        return None
    steps = int(np.isfinite(by_step[long[0]]).sum())
    # The first micro-batch passes through every stage in turn, however the layers are shared out.
    paced = 1 - 1 / timings.passes if timings.passes > 1 else 1
    delay = Delay(longest, float(np.median(others)), steps, (longest - even) * paced * steps)
    groups = [timings.groups[i] for i in sorted(long)]
    return (groups, delay) if _matters(delay.lost, timings) else None


def taking_turns(timings: Timings, often: float = 0.5) -> Delay | None:
    """That share of the steps or more wait for a rank, but not for the same one."""
    own, known = _longest(timings.own), np.isfinite(timings.own)
    late = own > _UNEVEN_STEPS * _longest(timings.usual)
    if late.sum() < max(often * len(late), 3):
        return None
    latest = np.nan_to_num(timings.own[:, late]).argmax(axis=0)
    if np.bincount(latest).max() > _LASTING * len(latest):
        return None
    # Shared out evenly, the work of a step would take each rank of a group the group's mean.
    sums = [(np.nansum(timings.own[g.members], 0), known[g.members].sum(0)) for g in timings.groups]
    even = np.max([total / np.maximum(count, 1) for total, count in sums], axis=0)
    if not _matters(lost := float(np.nansum(own - even)), timings):
        return None
    return Delay(float(np.mean(own[late])), float(np.mean(even[late])), int(late.sum()), lost)
