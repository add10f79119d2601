"""Interval arithmetic and per-group statistics, in time close to linear."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusleuth_controller.diagnosis.kernels.records import Indices, Table, Times


class Coverage:
    """The union of a table's intervals."""

    def __init__(self, rows: Table) -> None:
        order = np.argsort(rows["start"], kind="stable")
        starts, reach = rows["start"][order], np.maximum.accumulate(rows["end"][order])
        opens, closes = np.ones((2, len(order)), bool)
        opens[1:] = closes[:-1] = starts[1:] > reach[:-1]
        self._starts = np.r_[-np.inf, starts[opens]]
        self._lengths = np.r_[0.0, reach[closes] - starts[opens]]
        self._before = np.cumsum(self._lengths) - self._lengths
        self.total = float(self._lengths.sum())

    def __or__(self, other: "Coverage") -> "Coverage":
        starts = np.r_[self._starts[1:], other._starts[1:]]
        ends = starts + np.r_[self._lengths[1:], other._lengths[1:]]
        return Coverage(
            np.rec.fromarrays([starts, ends], dtype=[("start", starts.dtype), ("end", ends.dtype)])
        )

    def _until(self, time: ArrayLike) -> Any:
        at = np.searchsorted(self._starts, time, "right") - 1
        return self._before[at] + np.minimum(time - self._starts[at], self._lengths[at])

    def within(self, start: ArrayLike, end: ArrayLike) -> Any:
        return np.maximum(self._until(end) - self._until(start), 0)

    def gaps_within(self, start: ArrayLike, end: ArrayLike) -> Any:
        return np.maximum(np.subtract(end, start) - self.within(start, end), 0)


class Samples:
    """Values by group. A statistic is an array by group, with NaN for a group that has none.

    The array has one spare NaN at its end, so that indexing it with NONE gives "not known".
    """

    def __init__(self, groups: Indices, values: Times, group_count: int) -> None:
        known = (groups >= 0) & ~np.isnan(values)
        groups, values = groups[known], values[known]
        self._sorted = np.r_[values[np.lexsort((values, groups))], np.nan]
        self.count = np.bincount(groups, minlength=group_count + 1)
        self._first = np.cumsum(self.count) - self.count
        self.least, self.second_least = self._nth(0), self._nth(1)
        self.median = self._nth((self.count - 1) // 2)
        self.most = self._nth(self.count - 1)

    def _nth(self, nth: int | Indices) -> Times:
        exists = (nth >= 0) & (nth < self.count)
        found: Times = self._sorted[np.where(exists, self._first + nth, -1)]
        return found


def runs(*columns: NDArray[Any]) -> list[slice]:
    """The stretches of rows over which no column changes."""
    changes = np.zeros(len(columns[0]), bool)
    changes[:1] = True
    for column in columns:
        changes[1:] |= column[1:] != column[:-1]
    edges = [*np.flatnonzero(changes).tolist(), len(changes)]
    return list(map(slice, edges[:-1], edges[1:]))


def pick(values: NDArray[Any], indices: NDArray[Any], otherwise: Any) -> NDArray[Any]:
    """`values[indices]`, with `otherwise` where an index is NONE."""
    return np.append(values, otherwise).take(indices)


def fingerprints(texts: list[str]) -> Indices:
    """Numbers for texts that mean the same in every trace."""
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], np.int64)


def last_true(mask: NDArray[np.bool_]) -> Indices:
    """For each position, the latest one up to it where the mask holds, or NONE."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), -1))


def overlapping_pairs(rows: Table) -> tuple[Indices, Indices]:
    """Every two rows that overlap in time, once."""
    order = np.argsort(rows["start"], kind="stable")
    position = np.arange(len(order))
    later = np.searchsorted(rows["start"][order], rows["end"][order]) - position - 1
    later = np.maximum(later, 0)
    # No GPU runs this much at once, and a file that says so must not cost quadratic memory.
    if later.sum() > 64 * len(order):
        later = np.minimum(later, 64)
    first = np.repeat(position, later)
    second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(later) - later, later)
    return order[first], order[second]
