"""How much a young job's ranks are all kept from their CPUs. It needs no healthy past or peer."""

from collections.abc import Sequence
from statistics import median_low

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_core.signals import host, scheduler

_RANKS_ASKED = 5
_WORTH_ASKING_ON, _MOST = 0.05, 0.95


def held_share(sample: Sample, kind: int, ranks: Sequence[RankHistory]) -> float:
    """Of a step, by a neighbour or by the job's CPU limit."""

    def of(rank: RankHistory) -> float:
        time_range = TimeRange(rank, sample.start, sample.end, kind)
        ready = time_range.mean(scheduler.RUN_DELAY) or 0
        by_neighbours = time_range.mean(scheduler.NEIGHBOUR_DELAY) or 0
        by_limit = time_range.mean(host.THROTTLED) or 0
        # A thread that only waits for its GPU loses nothing by waiting for a CPU too.
        held = min(ready, max(by_neighbours, by_limit)) - time_range.device_wait_share()
        return held * sample.period / sample.pace

    first, *others = ranks[:: len(ranks) // _RANKS_ASKED + 1]
    held = of(first)
    if held >= _WORTH_ASKING_ON:  # Only what all ranks suffer counts.
        held = median_low([held, *map(of, others)])
    return min(max(held, 0), _MOST)
