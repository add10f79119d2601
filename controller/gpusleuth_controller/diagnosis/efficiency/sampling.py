"""Chooses the ranks that stand for a job, and cuts their rows into periods."""

from itertools import pairwise

from gpusleuth_controller.diagnosis.efficiency.periods import Period
from gpusleuth_controller.diagnosis.efficiency.rows import RankRows, StepRow
from gpusleuth_controller.diagnosis.history.ranks import Node, RankHistory
from gpusleuth_core.batches import Step

_MOST_RANKS = 32
_FEWEST_STEPS = 3
_LATE_SECONDS = 1.0  # Other nodes' batches may be this far behind.
_SILENCE, _RETRY_SECONDS = 10.0, 0.45
_END = StepRow._fields.index("end")
_LONGEST_REST, _LONGEST_EVALUATION_GAP = 6.0, 1800.0


def _is_sampled(rank: RankHistory) -> bool:
    """An odd stride meets every place in a node and in a tensor-parallel group."""
    return not rank.number % (-(-rank.member.world_size // _MOST_RANKS) | 1)


def _is_break(earlier: StepRow, later: StepRow) -> bool:
    """A shorter gap is one in which the probes rested. One at an evaluation is part of that."""
    gap = abs(later.start - earlier.end)
    return gap > _LONGEST_REST and (earlier.kind == later.kind or gap > _LONGEST_EVALUATION_GAP)


def _precedence(rank: RankHistory) -> tuple[bool, int, str, int]:
    return not rank.communicates, rank.number, rank.node, rank.pid


class SampledRanks:
    """It is not part of a snapshot."""

    def __init__(self) -> None:
        self._rows: dict[RankHistory, RankRows] = {}
        self._start = 0.0  # Of the period under way.
        self._tried_at = 0.0
        self._last: StepRow | None = None
        self.is_new = True

    def add(self, node: Node) -> None:
        if node.sampled is None:
            node.sampled = list(filter(_is_sampled, node.ranks))
        for rank in node.sampled:
            rows = self._rows.get(rank)
            if rows is None and rank.has_stepped:
                rows = self._make_room(rank)
            if rows is not None:
                rows.unread.append(node.latest)

    def _make_room(self, rank: RankHistory) -> RankRows | None:
        if len(self._rows) >= _MOST_RANKS:
            stalest = min(self._rows, key=lambda each: each.heard_at)
            if rank.heard_at - stalest.heard_at < _SILENCE:
                return None
            del self._rows[stalest]
        return self._rows.setdefault(rank, RankRows())

    def period(self, at: float, seconds: float, kind: int, usual: float) -> Period | None:
        """The next one, once it is that long. With no `seconds`, all that there is."""
        if seconds and 0 <= at - self._start < seconds + _LATE_SECONDS:
            return None
        if seconds and abs(at - self._tried_at) < _RETRY_SECONDS:
            return None
        until, self._tried_at = (
            at - _LATE_SECONDS * bool(seconds),
            at if seconds else self._tried_at,
        )
        for rank, rows in self._rows.items():
            rows.read(rank)
        stepping = [t for t, rows in self._rows.items() if (rows.steps[:1, _END] <= until).any()]
        if not stepping:
            return None
        # A rank that has gone must not lead, or the job's time would stop with its steps.
        latest = max(rank.heard_at for rank in stepping)
        stepping.sort(key=lambda rank: (latest - rank.heard_at > 2, _precedence(rank)))
        steps = self._rows[stepping[0]].steps_until(until)
        breaks = [n for n, pair in enumerate(pairwise(steps), 1) if _is_break(*pair)]
        steps = steps[: min(breaks, default=None)]
        is_continued = self._last and not _is_break(self._last, steps[0])
        start, end = self._start if is_continued else steps[0].start, steps[-1].end
        start = start if start < end else steps[0].start
        if seconds and not breaks and (end - start < seconds or len(steps) < _FEWEST_STEPS):
            return None
        kinds = [int(step.kind) for step in steps if step.kind != Step.INFERENCE]
        ranks = [t for t in stepping if t.communicates and stepping[0].communicates] or stepping[:1]
        kind = max(set(kinds), key=kinds.count) if kinds else kind or Step.INFERENCE
        return Period({rank: self._rows[rank] for rank in ranks}, kind, start, end, usual)

    def advance(self, period: Period) -> None:
        self._last = period.lead_steps[-1]
        self._start = end = period.end
        for rank, rows in list(self._rows.items()):
            rows.forget(end)
            if not rows.windows.size and end - rank.heard_until > _SILENCE:
                del self._rows[rank]
