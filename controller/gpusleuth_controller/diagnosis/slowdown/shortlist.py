"""Picks the few ranks of a job that are examined in full, from the rows that are kept of all.

Examining one rank takes a millisecond or two, and each is another chance to be wrong. So those that
stand out are examined. Where none does, a fault of the hosts must be on most of them, and a few
stand for the rest. Only a GPU or a link can delay a job from one rank unseen, and that moves its
indicator.
"""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple, TypeVar

import numpy as np

from gpusleuth_controller.diagnosis.history.ranks import RankHistory, Ranks
from gpusleuth_controller.diagnosis.history.time_ranges import TICK, TimeRange
from gpusleuth_controller.diagnosis.history.windows import WINDOW_SECONDS
from gpusleuth_controller.diagnosis.slowdown.devices import Devices
from gpusleuth_controller.diagnosis.slowdown.locate import (
    Times,
    growth_of,
    own_times,
    standing_out,
    usual_times,
)
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Shape, Slowdown
from gpusleuth_core.columns.indicators import CONGESTION
from gpusleuth_core.findings import Culprit
from gpusleuth_core.signals import network, scheduler

FEW_RANKS = 32  # Among more, some always have a trouble that delays nothing.
_MOST_SUSPECTS = 8
_MOST_LEADS = 16
_RUNNERS_UP, _SAMPLED, _PEERS = 3, 4, 8
_INDICATED_SECONDS = 12.0
# With the smallest excess over the other ranks. Among many, some always have one by chance.
_SERIES_OF_LEADS = {
    scheduler.NEIGHBOUR_DELAY: 0.06,
    network.QUEUE_PEAK: CONGESTION[network.QUEUE_PEAK],
}
_Item = TypeVar("_Item")


class Shortlist(NamedTuple):
    suspects: list[RankHistory]  # They stand out, the latest first.
    sampled: list[RankHistory]  # Where none does, these stand for all.
    leads: list[RankHistory]  # And these have an indicator against them.
    others: list[RankHistory]  # To compare with. The runners-up come first.
    peer: RankHistory | None  # Stands in for the past of a job that has never been healthy.


def spread(items: Sequence[_Item], count: int) -> list[_Item]:
    return list(items[:: max(math.ceil(len(items) / count), 1)])


def _largest(values: Times, count: int) -> list[int]:
    """The positions of so many that are known, the largest first."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) > count:
        known = np.sort(known[np.argpartition(-values[known], count)[:count]])
    positions: list[int] = known[np.argsort(-values[known], kind="stable")].tolist()
    return positions


def _typical(during: Times, devices: Devices | None) -> int:
    punctual = np.delete(np.arange(len(during)), list(devices.late) if devices else [])
    order = np.argsort(np.nan_to_num(during[punctual]), kind="stable")
    return int(punctual[order[(len(order) - 1) // 2]])


def _late(ranks: Ranks, during: Times, growth: Times, slowdown: Slowdown) -> list[int]:
    if len(ranks) == 1 and not ranks[0].communicates:
        return [0]
    if len(ranks) == 1 and ranks[0].is_stage:
        return []  # It may have time to spare, which only a stage that is out of sight could show.
    return standing_out(during, growth, slowdown.lost_per_step)


def shortlist(
    slowdown: Slowdown, kind: int, ranks: Ranks, blamed: Culprit | None, devices: Devices | None
) -> Shortlist:
    """`blamed` is the culprit of the open finding."""
    during, peer = own_times(ranks, kind, slowdown.spans, slowdown.pace), None
    if slowdown.shape is Shape.FROM_BIRTH and not slowdown.is_held_alike:
        peer = ranks[typical := _typical(during, devices)]
        growth = during - np.nan_to_num(during[typical])
    else:
        growth = growth_of(during, usual_times(ranks, kind, slowdown.reference))
    late = _late(ranks, during, growth, slowdown)
    late = devices.suspects(late) if devices and ranks[0].communicates else late
    if len(late) > _MOST_SUSPECTS:
        # From all over, or a fault of many nodes would seem to be of one.
        late = list(dict.fromkeys((late[0], *spread(sorted(late), _MOST_SUSPECTS))))
    peers = spread(range(len(ranks)), _PEERS)
    if late:
        slowest = [each for each in _largest(growth, _RUNNERS_UP + len(late)) if each not in late]
        others = dict.fromkeys(n for n in (*slowest[:_RUNNERS_UP], *peers) if n not in late)
        return Shortlist([ranks[n] for n in late], [], [], [ranks[n] for n in others], peer)
    middle = float(np.nanmedian(growth)) if np.isfinite(growth).any() else 0
    slowed = np.flatnonzero(growth >= min(middle, middle / 2)).tolist()
    is_all = len(ranks) <= _SAMPLED
    sampled = [ranks[n] for n in spread(peers if is_all else slowed or peers, _SAMPLED)]
    leads = list(ranks) if is_all else _leads(ranks, slowdown, kind, blamed)
    rest = [ranks[n] for n in peers if ranks[n] not in {*sampled, *leads}]
    return Shortlist([], sampled, leads, rest, peer)


def _leads(
    ranks: Ranks, slowdown: Slowdown, kind: int, blamed: Culprit | None
) -> list[RankHistory]:
    span = slowdown.start + WINDOW_SECONDS, math.inf
    indicators = ranks.excerpt([span], max(_INDICATED_SECONDS, 2 * slowdown.pace))["indicator"]
    strengths = np.fmax.reduce(indicators, axis=0, initial=0)
    leads = [ranks[n] for n in _largest(strengths, _MOST_LEADS) if strengths[n] >= 1]
    if blamed and blamed.node:  # In time its readings come to look usual.
        on_node = ranks.by_node.get(blamed.node, [])
        leads += [rank for rank in on_node if blamed.pid in (None, rank.pid)][:_MOST_LEADS]
    if len(ranks) <= FEW_RANKS:
        latest = [TimeRange(t, t.latest.start + TICK, t.latest.end, kind) for t in ranks]
        for signal, smallest in _SERIES_OF_LEADS.items():
            means = [each.mean(signal) or 0 for each in latest]
            bar = 2 * median_low(means) + smallest
            for rank in (rank for rank, mean in zip(ranks, means, strict=True) if mean >= bar):
                if (TimeRange(rank, slowdown.start, slowdown.end, kind).mean(signal) or 0) >= bar:
                    leads.append(rank)
    return list(dict.fromkeys(leads))
