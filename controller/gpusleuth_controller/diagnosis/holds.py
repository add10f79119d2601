"""How much a young job's ranks are all kept from their CPUs. It needs no healthy past or peer."""

from collections.abc import Sequence
from statistics import median_low

from gpusleuth_controller.diagnosis.samples import Sample
from gpusleuth_controller.diagnosis.stretches import Stretch
from gpusleuth_controller.diagnosis.trails import Trail
from gpusleuth_core.signals import host, scheduler

_RANKS_ASKED = 5
_MOST = 0.95


def held_share(sample: Sample, kind: int, ranks: Sequence[Trail]) -> float:
    """Of a step, by a neighbour or by the job's CPU limit."""

    def of(trail: Trail) -> float:
        stretch = Stretch(trail, sample.start, sample.end, kind)
        signals = (scheduler.RUN_DELAY, scheduler.NEIGHBOUR_DELAY, host.THROTTLED)
        ready, by_neighbours, by_limit = (stretch.mean(signal) or 0 for signal in signals)
        # A thread that only waits for its GPU loses nothing by waiting for a CPU too.
        held = min(ready, max(by_neighbours, by_limit)) - stretch.device_wait_share()
        return held * sample.period / sample.pace

    return min(max(median_low(map(of, ranks[:: len(ranks) // _RANKS_ASKED + 1])), 0), _MOST)
