"""Each rank's steps over a whole run, in at most a hundred columns however long it lasts."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.timelines import PHASES

COLUMNS = 96
# Summed over a cell's steps: their number, the seconds of each phase, and those blocked on the GPU.
_FIELDS = ("steps", *PHASES, "blocked")


class RankKey(NamedTuple):
    """A rank that restarts keeps its row."""

    number: int
    node: str
    is_pid: bool

    @property
    def label(self) -> str:
        return f"{'pid' if self.is_pid else 'rank'} {self.number}"


class RunHistory:
    def __init__(self) -> None:
        self.start, self.width, self.columns = 0.0, 1.0, 0
        self._cells: defaultdict[RankKey, NDArray[np.float32]] = defaultdict(
            lambda: np.zeros((COLUMNS, len(_FIELDS)), np.float32)
        )

    def add(self, ranks: list[RankHistory], at: float) -> None:
        """Their latest windows."""
        self.start = self.start or at
        while at - self.start >= COLUMNS * self.width:
            self._halve()
        column = max(int((at - self.start) / self.width), 0)
        self.columns = max(self.columns, column + 1)
        for rank in (rank for rank in ranks if rank.has_stepped):
            row, number = rank.latest.row, rank.culprit.rank
            key = RankKey(rank.pid if number is None else number, rank.node, number is None)
            self._cells[key][column] += [getattr(row, name) for name in _FIELDS]

    def _halve(self) -> None:
        self.width, self.columns = 2 * self.width, -(-self.columns // 2)
        for cells in self._cells.values():
            cells[: COLUMNS // 2], cells[COLUMNS // 2 :] = cells[::2] + cells[1::2], 0

    def per_step(self) -> tuple[list[RankKey], dict[str, NDArray[np.float32]]]:
        """Seconds by rank and column, of each phase and of `blocked`. NaN where no step ended."""
        ranks = sorted(self._cells)
        cells = np.array([self._cells[rank][: self.columns] for rank in ranks], np.float32)
        counts, *sums = cells.reshape(len(ranks), self.columns, len(_FIELDS)).transpose(2, 0, 1)
        counts = np.where(counts > 0, counts, np.nan)
        return ranks, {name: each / counts for name, each in zip(_FIELDS[1:], sums, strict=True)}
