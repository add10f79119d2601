"""What a delay cost the step: the part of it that was still there when the step's work ended.

A kernel that ends late costs nothing if its stream would have sat idle soon after, or if it is on
a side stream that the main one never waits for. Both show in the trace: the gaps that follow are
shorter than they ever are otherwise, or the main stream keeps its usual pace.
"""

from functools import cached_property

import numpy as np

from gpusleuth_controller.diagnosis.kernels.graph import Graph
from gpusleuth_controller.diagnosis.kernels.records import Indices, Times
from gpusleuth_controller.diagnosis.kernels.routine import Comparison

_LEAST_COST = 50.0
_LEAST_SHARE_OF_STEP = 0.001
_LEAST_SHARE_OF_BUSY = 0.005


def least_worth_reporting(graph: Graph) -> float:
    """The loss in one step below which the diagnosis stays silent."""
    busy = max((cover.total for cover in graph.busy.values()), default=np.inf)
    by_work = _LEAST_SHARE_OF_BUSY * busy / len(graph.steps.starts)
    return max(_LEAST_COST, min(_LEAST_SHARE_OF_STEP * graph.steps.usual, by_work))


class CriticalPath:
    def __init__(self, comparison: Comparison, *, holds_up_reference: bool = False) -> None:
        """A peer that this rank holds up idles for that reason, so its gaps are no slack."""
        self._comparison, self._graph = comparison, comparison.graph
        self._has_slack = not holds_up_reference
        self._late_before = np.r_[0, np.cumsum(comparison.late)]
        self._behind = np.r_[0, np.cumsum(comparison.late + comparison.long)]

    def lateness(self, first: int, last: int) -> float:
        """How much longer than usual a stream idled before the work from `first` to `last`."""
        return float(self._late_before[last + 1] - self._late_before[first])

    def last_of_step(self, work: int) -> int:
        graph = self._graph
        lane = graph.lanes[graph.lane[work]]
        return int(lane.start + np.searchsorted(graph.step[lane], graph.step[work], "right")) - 1

    def cost(self, work: int, delay: float) -> float:
        """What is left at the end of the step if `work` ends `delay` late."""
        if not self._has_slack:
            return self.felt_by_main_stream(work, delay)
        last = self.last_of_step(work)
        drained = int(self._unqueued[np.searchsorted(self._unqueued, work, "right")])
        absorbed = self._shrunk_before[min(drained, last) + 1] - self._shrunk_before[work + 1]
        if drained <= last and absorbed >= delay / 2:
            return 0.0
        return self.felt_by_main_stream(work, max(delay - float(absorbed), 0.0))

    def felt_by_main_stream(self, work: int, delay: float) -> float:
        graph = self._graph
        main = graph.main_beside(work)
        if main.start <= work < main.stop:
            return delay
        window = graph.start[work] - delay, graph.end[work] + graph.steps.usual
        first, stop = main.start + np.searchsorted(graph.end[main], window)
        behind = self._behind[first : stop + 1]
        return min(delay, float((behind - np.minimum.accumulate(behind)).max()))

    @cached_property
    def _unqueued(self) -> Indices:
        """Work that was launched onto an idle stream, and one more past the end."""
        graph = self._graph
        return np.append(np.flatnonzero(graph.issued[1:] > graph.end[:-1]) + 1, len(graph.work))

    @cached_property
    def _shrunk_before(self) -> Times:
        seen, usual = self._comparison.seen, self._comparison.routine.gap
        least = usual.least[seen.slot]
        if self._comparison.with_itself:
            least = np.where(seen.gap == least, usual.second_least[seen.slot], least)
        shrunk = least - np.maximum(seen.gap, 0)
        # A gap that varies by more than it shrank shows nothing.
        clear = shrunk > usual.most[seen.slot] - least
        found: Times = np.r_[0, np.cumsum(np.where(clear, shrunk, 0))]
        return found
