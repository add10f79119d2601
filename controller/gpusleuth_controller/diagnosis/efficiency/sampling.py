"""Chooses the ranks that stand for a job, and cuts their rows into periods."""

from itertools import pairwise

from gpusleuth_controller.diagnosis.efficiency.periods import Period
from gpusleuth_controller.diagnosis.efficiency.rows import RankRows, StepRow
from gpusleuth_controller.diagnosis.history.trails import Node, Trail
from gpusleuth_core.batches import Step

_MOST_RANKS = 32
_FEWEST_STEPS = 3
_LATE_SECONDS = 1.0  # Other nodes' batches may be this far behind.
_SILENCE, _RETRY_SECONDS = 10.0, 0.45
_END = StepRow._fields.index("end")
_LONGEST_REST, _LONGEST_EVALUATION_GAP = 6.0, 1800.0


def _is_sampled(trail: Trail) -> bool:
    """An odd stride meets every place in a node and in a tensor-parallel group."""
    return not trail.number % (-(-trail.member.world_size // _MOST_RANKS) | 1)


def _is_break(earlier: StepRow, later: StepRow) -> bool:
    """A shorter gap is one in which the probes rested. One at an evaluation is part of that."""
    gap = abs(later.start - earlier.end)
    return gap > _LONGEST_REST and (earlier.kind == later.kind or gap > _LONGEST_EVALUATION_GAP)


def _precedence(trail: Trail) -> tuple[bool, int, str, int]:
    return not trail.communicates, trail.number, trail.node, trail.pid


class SampledRanks:
    """It is not part of a snapshot."""

    def __init__(self) -> None:
        self._rows: dict[Trail, RankRows] = {}
        self._start = 0.0  # Of the period under way.
        self._tried_at = 0.0
        self._last: StepRow | None = None
        self.is_new = True

    def add(self, node: Node) -> None:
        if node.sampled is None:
            node.sampled = list(filter(_is_sampled, node.trails))
        for trail in node.sampled:
            rows = self._rows.get(trail)
            if rows is None and trail.has_stepped:
                rows = self._make_room(trail)
            if rows is not None:
                rows.unread.append(node.latest)

    def _make_room(self, trail: Trail) -> RankRows | None:
        if len(self._rows) >= _MOST_RANKS:
            stalest = min(self._rows, key=lambda each: each.heard_at)
            if trail.heard_at - stalest.heard_at < _SILENCE:
                return None
            del self._rows[stalest]
        return self._rows.setdefault(trail, RankRows())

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
        for trail, rows in self._rows.items():
            rows.read(trail)
        stepping = [t for t, rows in self._rows.items() if (rows.steps[:1, _END] <= until).any()]
        if not stepping:
            return None
        # A rank that has gone must not lead, or the job's time would stop with its steps.
        latest = max(trail.heard_at for trail in stepping)
        stepping.sort(key=lambda trail: (latest - trail.heard_at > 2, _precedence(trail)))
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
        return Period({trail: self._rows[trail] for trail in ranks}, kind, start, end, usual)

    def advance(self, period: Period) -> None:
        self._last = period.lead_steps[-1]
        self._start = end = period.end
        for trail, rows in list(self._rows.items()):
            rows.forget(end)
            if not rows.windows.size and end - trail.heard_until > _SILENCE:
                del self._rows[trail]
