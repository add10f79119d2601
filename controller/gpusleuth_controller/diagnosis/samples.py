"""Sums up the steps of ranks that move together into one sample every half second or every step.

The mixture learns these samples, so its cost does not grow with the number of ranks.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

import msgspec

from gpusleuth_controller.diagnosis.trails import Frame, Trail
from gpusleuth_core.batches import SECOND_NS, Step

_SHORTEST_INTERVAL = 0.45
_STALE_AFTER = 10.0


class Sample(msgspec.Struct, frozen=True, array_like=True):
    start: float
    end: float
    period: float  # Seconds from one step to the next.
    pace: float  # The same, less the time in which a server had no request.
    # How the rank that waited least spent its own time: data, forward, backward, optimizer, other.
    # A checkpoint changes this, and a rank that merely runs slower does not.
    make_up: tuple[float, ...]
    # By what share of a step the other ranks waited longer than that one.
    wait_gap: float
    held: float = 0.0  # The share of a step in which most ranks had no CPU. Only in a young job.


def busy_ns(step: Step) -> int:
    """A step's duration, less the time in which a server had no request."""
    if step.kind != Step.INFERENCE:
        return step.duration_ns
    return max(step.data_ns + step.forward_ns + step.communication_wait_ns + step.handling_ns, 0)


@dataclass
class _Sums:
    start: float
    end: float
    count: int = 0
    period: int = 0
    wait: int = 0
    own: list[int] = field(default_factory=lambda: [0] * 5)

    def add(self, step: Step, end: float) -> None:
        phases = [step.data_ns, step.forward_ns, step.backward_ns, step.optimizer_ns]
        phases.append(busy_ns(step) - step.communication_wait_ns - sum(phases))
        self.own = [total + max(spent, 0) for total, spent in zip(self.own, phases, strict=True)]
        self.wait += max(step.communication_wait_ns, 0)
        self.period += step.duration_ns
        self.count, self.end = self.count + 1, end

    @property
    def wait_share(self) -> float:
        return self.wait / self.period


class Sampler:
    def __init__(self) -> None:
        self._pending: defaultdict[int, dict[Trail, _Sums]] = defaultdict(dict)
        self._half_since: dict[int, float] = {}
        self._taken_at = 0.0

    def add(self, trail: Trail, frame: Frame) -> None:
        for start, end, step in frame.steps:
            ranks = self._pending[step.kind]
            if trail not in ranks or start - ranks[trail].end > _STALE_AFTER:
                ranks[trail] = _Sums(start, end)
            ranks[trail].add(step, end)

    def take(self, at: float, ranks: int) -> list[tuple[int, Sample]]:
        """A sample for each kind of step that all ranks have made, or half of them a while ago."""
        if abs(at - self._taken_at) < _SHORTEST_INTERVAL:
            return []
        ready = []
        for kind, sums in self._pending.items():
            if 2 * len(sums) >= ranks:
                waited = abs(at - self._half_since.setdefault(kind, at))
                if len(sums) >= ranks or waited > 2 * _SHORTEST_INTERVAL:
                    ready.append(kind)
                    self._taken_at = at
                    del self._half_since[kind]
        return [(kind, _sample(list(self._pending.pop(kind).values()))) for kind in ready]


def _sample(ranks: list[_Sums]) -> Sample:
    least, *others = sorted(ranks, key=lambda rank: rank.wait_share)
    own = sum(least.own) or 1
    return Sample(
        start=median(rank.start for rank in ranks),
        end=median(rank.end for rank in ranks),
        period=median(rank.period / rank.count for rank in ranks) / SECOND_NS,
        pace=median(max(sum(rank.own) + rank.wait, 1) / rank.count for rank in ranks) / SECOND_NS,
        make_up=tuple(round(spent / own, 3) for spent in least.own),
        wait_gap=median(rank.wait_share for rank in others) - least.wait_share if others else 0.0,
    )
