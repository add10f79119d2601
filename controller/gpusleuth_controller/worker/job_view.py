"""What is seen of a job now. The worker writes it, and the reporters read it in their threads."""

import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import Batch, CollectorStatus
from gpusleuth_core.columns import roster
from gpusleuth_core.paces import RankPace
from gpusleuth_core.summaries import Summary

_SILENCE_SECONDS, _SHED_SECONDS = 10.0, 60.0
_SUMMARY_PAUSES = 15.0, 300.0  # Each new one is a write to the API server.
_LONGEST_REASON = 500
_Rows = list[RankPace]


class Sight(NamedTuple):
    nodes: frozenset[str] = frozenset()  # Whose agents report the job.
    pods: frozenset[str] = frozenset()  # In which they see a rank.
    blind: Mapping[str, str] = {}  # By node: which collector that the job needs is, and why.
    has_steps: bool = True
    is_shed: bool = False  # Batches were lately dropped from its stream before they were read.


class Paces:
    """Most are replaced before anyone asks, so they may be given as a function."""

    def __init__(self, taken_at: float, ranks: _Rows | Callable[[], _Rows]) -> None:
        self.taken_at = taken_at  # Unix time.
        self._ranks = ranks

    @property
    def ranks(self) -> _Rows:
        ranks = self._ranks
        self._ranks = rows = ranks() if callable(ranks) else ranks
        return rows


def _blindness(collectors: Sequence[CollectorStatus]) -> str:
    first, *others = collectors
    also = f" So are {', '.join(each.name for each in others)}." if others else ""
    return f"{first.name} collector is blind. {first.reason}; {first.remedy}.{also}"[
        :_LONGEST_REASON
    ]


class JobView:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._heard: dict[str, tuple[float, roster.Roster]] = {}
        self._shed_until = -inf
        # Each is replaced whole, so that readers need no lock.
        self.sight = Sight()
        self.paces: Paces | None = None
        self.summary, self._summary_due = Summary(), 0.0

    def note(self, batch: Batch) -> None:
        self._heard[batch.node] = self._clock(), roster.decode(batch.roster)

    def note_shedding(self) -> None:
        self._shed_until = self._clock() + _SHED_SECONDS

    def update(self, diagnoser: Diagnoser) -> None:
        oldest = self._clock() - _SILENCE_SECONDS
        self._heard = {node: heard for node, heard in self._heard.items() if heard[0] > oldest}
        pods = frozenset[str]().union(*[its.pods for _, its in self._heard.values()])
        blind = {node: _blindness(its.blind) for node, (_, its) in self._heard.items() if its.blind}
        rows = diagnoser.paces_later()
        is_shed = self._clock() < self._shed_until
        self.sight = Sight(frozenset(self._heard), pods, blind, bool(rows), is_shed)
        self.paces = Paces(time.time(), rows) if rows else None
        if self._clock() >= self._summary_due:
            self.summary = summary = diagnoser.summary(is_settled=True)
            pause = min(max(summary.seconds.total / 4, _SUMMARY_PAUSES[0]), _SUMMARY_PAUSES[1])
            self._summary_due = self._clock() + pause * (summary.useful is not None)
