"""A job's history: history[window, feature, rank], with NaN where nothing was measured.

A window is half a second of the receiver's clock, and has at most one batch of each node. A batch
that comes late goes into its own window. Only the last seconds and the baselines are kept.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from math import ceil, floor, inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis.history.frames import Frame, Indices, Part
from gpusleuth_core.columns.roster import Roster
from gpusleuth_core.columns.rows import COLUMN
from gpusleuth_core.columns.states import State

Floats = NDArray[np.float32]
Spans = Sequence[tuple[float, float]]

WINDOW_SECONDS = 0.5
_MOST_OLDER = 1200  # Windows of baselines. Each of a server's replicas has its own.
_COLUMN_KEPT_SECONDS = 600.0  # For a rank that comes back.
_EXTRA = {"seconds": len(COLUMN), "kind": len(COLUMN) + 1}
_FEATURES = COLUMN | _EXTRA


class _Arrays(NamedTuple):
    table: Floats  # [feature, rank]
    ends: NDArray[np.float64]


class _Window:
    __slots__ = ("_arrays", "_filled", "parts")

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}
        self._arrays: _Arrays | None = None
        self._filled = 0

    def __deepcopy__(self, memo: object) -> "_Window":
        (copy := _Window()).parts = dict(self.parts)
        return copy

    def forget_arrays(self) -> None:
        self._arrays, self._filled = None, 0

    def arrays(self, width: int) -> _Arrays:
        """Made when they are first asked for, which in a small and healthy job is never."""
        if self._arrays is None or len(self._arrays.ends) < width:
            table = np.full((len(_FEATURES), width), np.nan, np.float32)
            self._arrays, self._filled = _Arrays(table, np.full(width, np.nan)), 0
        if self._filled < len(self.parts):
            self._fill(self._arrays, list(self.parts.values())[self._filled :])
            self._filled = len(self.parts)
        return self._arrays

    @staticmethod
    def _fill(arrays: _Arrays, parts: list[Part]) -> None:
        columns = np.concatenate([part.columns for part in parts])
        counts = [len(part.columns) for part in parts]
        rows = np.frombuffer(b"".join([part.rows for part in parts]), "<f2").astype(np.float32)
        rows[np.isinf(rows)] = np.nan
        states = np.frombuffer(b"".join([part.states.data for part in parts]), "<u2")
        ends = np.repeat([part.end for part in parts], counts)
        arrays.table[: len(COLUMN), columns] = rows.reshape(-1, len(COLUMN)).T
        arrays.table[_EXTRA["seconds"], columns] = ends - np.repeat(
            [p.start for p in parts], counts
        )
        arrays.table[_EXTRA["kind"], columns] = states & State.KIND
        arrays.ends[columns] = ends


def within(times: NDArray[np.floating], spans: Spans) -> NDArray[np.bool_]:
    inside = np.zeros(times.shape, bool)
    for start, end in spans:
        inside |= (start <= times) & (times <= end)
    return inside


class Excerpt:
    """Some ranks over some time, as arrays of [window, rank]."""

    def __init__(self, arrays: list[_Arrays], columns: Indices, spans: Spans) -> None:
        self._arrays, self._columns, self._spans = arrays, columns, spans
        is_run = len(columns) and (np.diff(columns) == 1).all()  # As they mostly are.
        self._index = slice(columns[0], columns[-1] + 1) if is_run else columns

    def _stacked(self, rows: list[NDArray[np.floating]], kind: type) -> NDArray[np.floating]:
        stacked: NDArray[np.floating] = np.empty((len(rows), len(self._columns)), kind)
        for place, row in zip(stacked, rows, strict=True):
            place[:] = row[self._index]
        return stacked

    @cached_property
    def ends(self) -> NDArray[np.floating]:
        return self._stacked([each.ends for each in self._arrays], np.float64)

    @cached_property
    def is_inside(self) -> NDArray[np.bool_]:
        """Whether the rank has a frame there that ends within one of the spans."""
        return within(self.ends, self._spans)

    def __getitem__(self, feature: str) -> Floats:
        row = _FEATURES[feature]
        values = self._stacked([each.table[row] for each in self._arrays], np.float32)
        np.copyto(values, np.nan, where=~self.is_inside)
        return values.astype(np.float32, copy=False)


def _slot(at: float) -> int:
    return int(at // WINDOW_SECONDS)


class History:
    def __init__(self) -> None:
        self._windows: dict[int, _Window] = {}
        self._columns: dict[tuple[str, int], int] = {}  # By node and pid.
        self._left_at: dict[tuple[str, int], float] = {}
        self._free: list[int] = []
        self._width = 0
        self.version = 0  # Rises with each change.

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(part.size for each in self._windows.values() for part in each.parts.values())

    def columns_of(self, node: str, roster: Roster) -> Indices:
        for key in ((node, member.pid) for member in roster.members):
            self._left_at.pop(key, None)
            if key not in self._columns:
                self._columns[key] = self._free.pop() if self._free else self._width
                self._width = max(self._width, self._columns[key] + 1)
        return np.array([self._columns[node, member.pid] for member in roster.members], np.intp)

    def release(self, node: str, pid: int, now: float) -> None:
        self._left_at[node, pid] = now

    def add(self, part: Part, earlier_slot: int | None = None) -> int:
        """Returns its window. One batch follows another, though both may lie near an edge."""
        slot = int(part.end // WINDOW_SECONDS)
        if earlier_slot is not None and -1 <= earlier_slot + 1 - slot <= 1:
            slot = earlier_slot + 1
        if (window := self._windows.get(slot)) is None:
            window = self._windows[slot] = _Window()
        elif part.node in window.parts:
            window.forget_arrays()
        window.parts[part.node] = part
        self.version += 1
        return slot

    def add_if_missing(self, part: Part) -> None:
        """For batches from before a takeover, which may come twice."""
        near = range(_slot(part.end) - 1, _slot(part.end) + 2)
        known = {n: w.parts.get(part.node) for n in near if (w := self._windows.get(n))}
        if all(each is None or each.end_ns != part.end_ns for each in known.values()):
            free = (slot for slot in (near[1], near[2], near[0]) if known.get(slot) is None)
            self.add(part, next(free, near[1]) - 1)

    def withdraw(self, node: str, since: float) -> None:
        """The node's frames that a correction of its clock has left in the future."""
        for window in self._windows.values():
            if (part := window.parts.get(node)) and part.end >= since:
                del window.parts[node]
                window.forget_arrays()

    def _slots_of(self, start: float, end: float) -> list[int]:
        first, last = start / WINDOW_SECONDS - 2, end / WINDOW_SECONDS + 1
        if last - first < len(self._windows):
            return [slot for slot in range(ceil(first), floor(last) + 1) if slot in self._windows]
        return [slot for slot in self._windows if first <= slot <= last]

    def _slots(self, spans: Spans) -> list[int]:
        return sorted({slot for span in spans for slot in self._slots_of(*span)})

    def parts(self, spans: Spans) -> Iterator[Part]:
        """Those of the windows in and around the spans, in order."""
        for slot in self._slots(spans):
            yield from self._windows[slot].parts.values()

    def frames(self, node: str, pid: int, until: float = inf) -> list[Frame]:
        parts = (self._windows[slot].parts.get(node) for slot in sorted(self._windows))
        return [
            Frame.of(part, position)
            for part in parts
            if part and part.end < until
            if (position := part.roster.positions.get(pid)) is not None
        ]

    def excerpt(self, columns: Indices, spans: Spans, seconds: float = inf) -> Excerpt:
        """Of the spans, only about so many of the latest seconds."""
        slots = self._slots(spans)
        slots = slots[-ceil(min(seconds / WINDOW_SECONDS, len(slots))) :]
        return Excerpt([self._windows[slot].arrays(self._width) for slot in slots], columns, spans)

    def prepare(self, until: float) -> None:
        """Fills in the arrays of the last seconds, so that no slowdown has to wait for them all."""
        for slot in self._slots([(until - 2, until)]):
            self._windows[slot].arrays(self._width)

    def keep(self, recent: float, older: Callable[[], Spans], now: float) -> None:
        """What is since `recent`, and in the `older` spans, of which the first matter most."""
        first = _slot(recent) - 1
        if stale := [slot for slot in self._windows if slot < first]:
            wanted = dict.fromkeys(
                s for span in older() for s in self._slots_of(*span) if s < first
            )
            for slot in set(stale).difference(islice(wanted, _MOST_OLDER)):
                del self._windows[slot]
            self.version += 1
        if gone := [key for key, at in self._left_at.items() if now - at > _COLUMN_KEPT_SECONDS]:
            self._free_columns(gone, now)

    def _free_columns(self, keys: list[tuple[str, int]], now: float) -> None:
        """But not one that a neighbour's baseline still lists."""
        for node, pid in keys:
            parts = (window.parts.get(node) for window in self._windows.values())
            if any(part and pid in part.roster.positions for part in parts):
                self._left_at[node, pid] = now
            else:
                del self._left_at[node, pid]
                self._free.append(self._columns.pop((node, pid)))
