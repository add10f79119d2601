"""What is kept of a sampled rank's windows until their period is accounted for."""

from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpusleuth_controller.diagnosis.groups.rows import group_of
from gpusleuth_controller.diagnosis.history.frames import Frame, Part, unless_damaged
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TICK
from gpusleuth_controller.diagnosis.tables.timings import Floats
from gpusleuth_core.batches import Step
from gpusleuth_core.columns import steps
from gpusleuth_core.columns.rows import COLUMN
from gpusleuth_core.columns.steps import Account, StepTimes
from gpusleuth_core.signals import host, loaders, python

_WORKS_KEPT = 48
_MOST_WINDOWS = 7200  # An hour without a step.
_LEAST_GC = 0.005  # Seconds in a window.
_LEVELS = {"workers": loaders.WORKERS, "cpus": loaders.CPUS, "cpu_limit": host.CPU_LIMIT}
WINDOW_FIELDS = ("start", "end", *Account._fields, *list(COLUMN)[COLUMN["blocked"] :])


class StepRow(NamedTuple):
    kind: float
    start: float
    end: float
    busy: float
    data: float
    forward: float
    backward: float
    optimizer: float
    wait: float


class _Table(NamedTuple):
    """Of all ranks of some of a node's batches. A rank is known by its column in the history."""

    windows: Floats  # [window, WINDOW_FIELDS]
    window_ranks: Floats
    steps: Floats  # [step, StepRow._fields and then work and backward passes]
    step_ranks: Floats


def _columns(part: Part) -> tuple["array[float]", "array[float]"]:
    ranks = len(part.columns)
    nothing = array("f", bytes(4 * ranks * len(Account._fields))), array("f")
    return unless_damaged("steps", partial(steps.columns, part.packed[0], ranks), nothing)


@lru_cache(maxsize=1)  # The sampled ranks of a node follow each other.
def _table(parts: tuple[Part, ...]) -> _Table:
    pairs = list(map(_columns, parts))
    accounts, times = (
        np.concatenate(
            [np.frombuffer(each, np.float32).reshape(len(fields), -1) for each in own], 1
        )
        for own, fields in zip(
            zip(*pairs, strict=True), (Account._fields, StepTimes._fields), strict=True
        )
    )
    rows = np.frombuffer(b"".join([part.rows for part in parts]), "<f2").reshape(-1, len(COLUMN))
    ranks = np.concatenate([part.columns for part in parts]).astype(float)
    spans = np.repeat([(p.start, p.end) for p in parts], [len(p.columns) for p in parts], axis=0)
    windows = np.column_stack([spans, accounts.T, rows[:, COLUMN["blocked"] :]])
    counts, step = accounts[0].astype(int), StepTimes._make(times.astype(float))
    ends = np.repeat(spans[:, 1], counts) - step.before_end
    served = step.data + step.forward + step.communication_wait + step.handling
    busy = np.where(step.kind == Step.INFERENCE, served, step.duration)
    table = np.column_stack([step.kind, ends - step.duration, ends, busy, *step[3:8], *step[-2:]])
    return _Table(windows, ranks, table, np.repeat(ranks, counts))


class RankRows:
    def __init__(self) -> None:
        self.unread: list[Part] = []
        self.steps: Floats = np.empty((0, len(StepRow._fields)))
        self.windows: Floats = np.empty((0, len(WINDOW_FIELDS)))
        self.gc: list[tuple[float, float]] = []  # Each tick's end and seconds.
        self.works: list[int] = []  # The latest, whatever their period.
        self.levels: dict[str, float] = {}
        self.backward_passes = 0

    def read(self, rank: RankHistory) -> None:
        parts, self.unread = tuple(self.unread), []
        if not parts:
            return
        table, column = _table(parts), rank.home.columns[rank.position]
        windows, own = table.windows[table.window_ranks == column], table.step_ranks == column
        self.windows = np.concatenate([self.windows[-_MOST_WINDOWS:], windows])
        self._add_steps(table.steps[own])
        for field, signal in _LEVELS.items():  # The highest: between epochs, there are no workers.
            if (highest := np.fmax.reduce(self.windows[:, WINDOW_FIELDS.index(field)])) >= 0:
                self.levels[signal.name] = float(highest)
        for number in np.flatnonzero(windows[:, WINDOW_FIELDS.index("gc")] > _LEAST_GC):
            self._add_gc(Frame.of(parts[number], parts[number].roster.positions[rank.pid]))

    def _add_steps(self, table: Floats) -> None:
        self.steps = np.concatenate([self.steps, table[:, :-2]])
        works, passes = table[:, -2:].T
        if (trains := table[:, StepRow._fields.index("backward")] > 0).any():
            self.backward_passes = int(passes[trains][-1]) or 1
        self.works += map(int, works[(works > 0) & (trains | (not self.backward_passes))].tolist())

    def _add_gc(self, frame: Frame) -> None:
        for run in frame.signals.runs(python.GC_PAUSED.name):
            start, shares = frame.start + run.first_tick * TICK, enumerate(run.values(0), 1)
            self.gc += [(start + i * TICK, min(x, 1) * TICK) for i, x in shares if x > 0]
        del self.gc[: -50 * _MOST_WINDOWS]

    def steps_until(self, end: float) -> list[StepRow]:
        return [step for row in self.steps.tolist() if (step := StepRow._make(row)).end <= end]

    def forget(self, until: float) -> None:
        """A step that is under way may yet claim collections from long ago."""
        self.steps = self.steps[self.steps[:, StepRow._fields.index("end")] > until]
        self.windows = self.windows[self.windows[:, WINDOW_FIELDS.index("end")] > until]
        self.gc = [tick for tick in self.gc if tick[0] > until - 60]
        del self.works[:-_WORKS_KEPT]


def stage_of(rank: RankHistory) -> object:
    """Ranks for which this is equal do the same work: they share a group that only reduces."""
    world = rank.member.world_size
    groups = [group_of(each) for each in rank.progress.groups if not each.has_peer_to_peer]
    parts: Sequence[tuple[int, tuple[str, int]]] = [
        (len(group.members), group.key) for group in groups if 1 < len(group.members) < world
    ]
    return max(parts)[1] if parts else rank
