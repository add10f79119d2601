"""A batch as history keeps it, and one rank's frame of it.

All but the ranks' states and rows stays packed until something needs explaining. What was lately
unpacked is cached, within a bound for all jobs together.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import isnan
from operator import attrgetter
from typing import Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis.groups.loads import Load
from gpusleuth_core.batches import (
    COLUMNS_VERSION,
    SECOND_NS,
    Batch,
    Event,
    FeatureBatch,
    KernelWindow,
    Rank,
    Step,
)
from gpusleuth_core.columns import readings, roster, rows, states, steps
from gpusleuth_core.columns.readings import NODE, Run, Signals
from gpusleuth_core.columns.roster import Roster
from gpusleuth_core.columns.states import State, States
from gpusleuth_core.validation import sanitise_ranks

log = logging.getLogger(__name__)

Value = tuple[str, float]  # With its subject.
TimedStep = tuple[float, float, Step]  # With its start and end.
Indices = NDArray[np.intp]

_PACKED = "steps", "rest", "kernels", "readings", "subjects"
_packed = attrgetter(*_PACKED)
_CACHED = 1024
_NO_RANK, _NO_READINGS = Rank(), readings.Decoded(b"", b"")

_Result = TypeVar("_Result")


@cache
def _complain(kind: str) -> None:
    log.warning("An agent has sent %s that cannot be read. They count as not measured.", kind)


def unless_damaged(kind: str, read: Callable[[], _Result], nothing: _Result) -> _Result:
    """A part is read long after it came, and must not stop a diagnosis whenever that happens."""
    try:
        return read()
    except ValueError:
        _complain(kind)
        return nothing


@lru_cache(_CACHED)
def _readings(data: bytes, subjects: bytes) -> readings.Decoded:
    return unless_damaged("readings", partial(readings.Decoded, data, subjects), _NO_READINGS)


@lru_cache(_CACHED)
def _steps(data: bytes, ranks: int) -> list[list[steps.StepTimes]]:
    return unless_damaged("steps", partial(steps.decode, data, ranks), [[]] * ranks)


@lru_cache(_CACHED)
def _step_messages(data: bytes, ranks: int, position: int, end_ns: int) -> list[Step]:
    return [step.message(end_ns) for step in _steps(data, ranks)[position]]


@lru_cache(_CACHED)
def _messages(data: bytes) -> FeatureBatch:
    batch = unless_damaged("events", partial(roster.parse, data), FeatureBatch())
    for position, rank in enumerate(batch.ranks):
        rank.pid = position
    sanitise_ranks(batch)
    return batch


_kernels = lru_cache(2)(_messages.__wrapped__)  # They are large.


class Part(msgspec.Struct, gc=False, eq=False, frozen=True):
    """One node's part of a window. `start` and `end` are on the receiver's clock."""

    node: str
    start: float
    end: float
    offset: float
    start_ns: int
    end_ns: int
    roster: Roster
    columns: Indices  # Of its ranks, in the history's arrays.
    states: States
    rows: bytes
    packed: tuple[bytes, ...]  # As in _PACKED.

    @classmethod
    def of(cls, batch: Batch, offset: float, members: Roster, columns: Indices) -> Self:
        start, end, marks, table = batch.start_ns, batch.end_ns, batch.states, batch.rows
        if not len(table) == rows.ROW.size * len(columns) == rows.ROW.size // 2 * len(marks):
            raise ValueError("a batch must have one state and one row for each rank")
        return cls(
            batch.node,
            start / SECOND_NS + offset,
            end / SECOND_NS + offset,
            offset,
            start,
            end,
            members,
            columns,
            states.decode(marks),
            table,
            _packed(batch),
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def size(self) -> int:
        return len(self.rows) + sum(map(len, self.packed))

    @property
    def rest(self) -> FeatureBatch:
        return _messages(self.packed[1])

    @property
    def signals(self) -> Signals:
        """The node's."""
        return Signals(_readings(*self.packed[3:]), NODE)

    def message(self) -> Batch:
        packed = dict(zip(_PACKED, self.packed, strict=True))
        batch = Batch(version=COLUMNS_VERSION, node=self.node, rows=self.rows)
        batch.start_ns, batch.end_ns = self.start_ns, self.end_ns
        batch.roster, batch.states = self.roster.data, self.states.data
        for name, data in packed.items():
            setattr(batch, name, data)
        return batch


class Frame(msgspec.Struct, gc=False, eq=False, frozen=True):
    part: Part
    position: int
    start: float
    end: float
    kind: int  # Of the steps in its row, or 0.

    @classmethod
    def of(cls, part: Part, position: int) -> Self:
        return cls(part, position, part.start, part.end, part.states.each[position] & State.KIND)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def time(self, node_ns: int) -> float:
        return node_ns / SECOND_NS + self.part.offset

    def has(self, state: int) -> bool:
        return bool(self.part.states.each[self.position] & state)

    @property
    def row(self) -> rows.Row:
        return rows.decode(self.part.rows, self.position)

    @property
    def load(self) -> Load | None:
        """Of its GPU."""
        if not self.has(State.ON_GPU):
            return None
        row = self.row
        gauges = row.utilization, row.sm_activity, row.power, row.collective_share
        first, second, third, fourth = (None if isnan(each) else each for each in gauges)
        return Load(first, second, third, fourth, self.has(State.SHARES_GPU))

    @property
    def steps(self) -> Sequence[TimedStep]:
        if not self.kind:
            return ()
        part = self.part
        every = _step_messages(part.packed[0], len(part.columns), self.position, part.end_ns)
        return [(self.time(s.start_ns), self.time(s.start_ns + s.duration_ns), s) for s in every]

    @property
    def rest(self) -> Rank:
        """Its events, process groups and notable calls."""
        ranks = self.part.rest.ranks
        return ranks[self.position] if self.position < len(ranks) else _NO_RANK

    @property
    def kernels(self) -> KernelWindow:
        ranks = _kernels(self.part.packed[2]).ranks
        return (ranks[self.position] if self.position < len(ranks) else _NO_RANK).kernels

    @property
    def signals(self) -> Signals:
        """The rank's own."""
        return Signals(_readings(*self.part.packed[3:]), self.position)

    def readings(self, name: str) -> Sequence[Value]:
        """The rank's own, and then its node's."""
        column = _readings(*self.part.packed[3:])[name].readings
        return [*column.get(self.position, ()), *column.get(NODE, ())] if column else ()

    def runs(self, name: str) -> Sequence[Run]:
        column = _readings(*self.part.packed[3:])[name].runs
        return [*column.get(self.position, ()), *column.get(NODE, ())]

    def events(self, name: str) -> list[Event]:
        events = (*self.rest.measurements.events, *self.part.rest.shared.events)
        return [event for event in events if event.signal == name]
