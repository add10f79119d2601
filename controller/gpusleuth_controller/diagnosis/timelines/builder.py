"""Gives each finding its timeline, and extends that whenever the finding changes.

History holds only the last seconds, so each change adds those to the columns that the finding has.
Nothing is done while no finding changes, and only a few ranks are ever read in full.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange, busy_ns
from gpusleuth_controller.diagnosis.hypotheses import Change
from gpusleuth_controller.diagnosis.timelines.checks import checks_of, telltale_of
from gpusleuth_controller.diagnosis.timelines.timeline_columns import Columns
from gpusleuth_controller.diagnosis.timelines.timeline_rows import (
    Spent,
    lateness,
    latest_steps,
    names_of,
    rows_of,
    spent_by_column,
    suspects,
    unbroken_frames,
)
from gpusleuth_core.batches import SECOND_NS, Step
from gpusleuth_core.findings import Culprit, Finding, Phase, Status, Symptom, seconds_of
from gpusleuth_core.signals import Form, Signal, all_signals, scheduler, steps
from gpusleuth_core.timelines import MOST_ROWS, PHASES, Check, Line, Timeline, Values, unpack

log = logging.getLogger(__name__)

_MOST_SIGNALS = 4
_LATEST_COLUMNS = 3  # About what the evidence was measured over.


# The ranks that are worth showing beside a culprit, and how many the job has.
Shown = Callable[[Culprit], tuple[Sequence[RankHistory], int]]


class Timelines(msgspec.Struct):
    packed: dict[str, str] = {}  # Of the active findings, by name.

    def attach(self, changed: list[Finding], shown: Shown, now: float) -> list[Finding]:
        return [self._attach(each, *shown(each.status.culprit), now) for each in changed]

    def as_published(self, findings: list[Finding]) -> list[Finding]:
        return [replace(each, timeline=self.packed.get(each.name, "")) for each in findings]

    def _attach(
        self, finding: Finding, ranks: Sequence[RankHistory], count: int, now: float
    ) -> Finding:
        packed = self.packed.pop(finding.name, "")
        try:
            if ranks and finding.status.symptom is not Symptom.INEFFICIENCY:  # It has no onset.
                earlier = unpack(packed) if packed else None
                packed = _Update(finding.status, ranks, earlier, now).timeline(count).packed()
        except Exception:  # A picture must never cost a finding.
            log.warning("The timeline of %s could not be extended.", finding.name, exc_info=True)
        if packed and finding.status.phase is Phase.ACTIVE:
            self.packed[finding.name] = packed
        return replace(finding, timeline=packed)


def _medians(rows: Iterable[Mapping[int, Spent]], part: str) -> dict[int, float]:
    by_column = defaultdict(list)
    for row in rows:
        for column, spent in row.items():
            by_column[column].append(getattr(spent, part))
    return {column: median(values) for column, values in by_column.items()}


class _Update:
    def __init__(
        self, status: Status, ranks: Sequence[RankHistory], earlier: Timeline | None, now: float
    ) -> None:
        self._status, self._earlier, self._names = status, earlier, names_of(ranks)
        self._focus = focus = self._choose_focus(ranks)
        # What is known of the rank in focus holds only while that is the same rank.
        self._same = earlier if earlier and earlier.focus == self._names[focus] else None
        latest = latest_steps(focus)
        self._kind = latest[-1].kind if latest else Step.TRAINING
        self._started = seconds_of(status.started_at) if status.started_at else now
        last_heard = max(ranks, key=lambda rank: rank.heard_until)
        step = median(map(busy_ns, latest)) / SECOND_NS if latest else 0
        frames = (*unbroken_frames(focus), *unbroken_frames(last_heard))
        self._columns = Columns(earlier, frames, self._started, step)
        end = focus.heard_until
        start = min(max(end - _LATEST_COLUMNS * self._columns.width, self._started), end - 0.5)
        self._during = TimeRange(focus, start, end, self._kind)
        self._before = TimeRange(focus, 0, self._started - self._columns.width, self._kind)
        if not self._before.steps and (peer := next((t for t in ranks if t is not focus), None)):
            self._before = TimeRange(peer, start, end, self._kind)  # It has no healthy past.

    def _choose_focus(self, ranks: Sequence[RankHistory]) -> RankHistory:
        candidates = suspects(self._status.culprit, ranks)
        if earlier := self._earlier:
            candidates = [t for t in candidates if self._names[t] == earlier.focus] or candidates
        return max(candidates, key=lateness)

    def timeline(self, ranks: int) -> Timeline:
        earlier, same, columns = self._earlier, self._same, self._columns
        rows = rows_of(self._names, self._focus)
        spent = {name: spent_by_column(t, columns.fresh, columns.width) for name, t in rows.items()}
        focus_row = next(name for name, rank in rows.items() if rank is self._focus)
        peers = [row for name, row in spent.items() if name != focus_row]
        return Timeline(
            width=columns.width,
            times=columns.times,
            ranks=max(len(set(self._names.values())), ranks, earlier.ranks if earlier else 0),
            focus=self._names[self._focus],
            focus_row=focus_row,
            own_time=self._own_time(spent),
            step=columns.joined(
                earlier.step if earlier else None, _medians(spent.values(), "step")
            ),
            phases=self._phases(same.phases if same else {}, [spent[focus_row]]),
            peer_phases=self._phases(earlier.peer_phases if earlier else {}, peers),
            signals=self._lines(),
            checks=self._checks(),
        )

    def _own_time(self, spent: dict[str, dict[int, Spent]]) -> dict[str, Values]:
        known = self._earlier.own_time if self._earlier else {}
        gone = [name for name in known if name not in spent]
        return {
            name: self._columns.joined(known.get(name), _medians([spent.get(name, {})], "own"))
            for name in dict.fromkeys((*known, *spent))
            if name not in gone[MOST_ROWS - len(spent) :]
        }

    def _phases(self, known: dict[str, Values], rows: list[dict[int, Spent]]) -> dict[str, Values]:
        joined = self._columns.joined
        return {phase: joined(known.get(phase), _medians(rows, phase)) for phase in PHASES}

    def _lines(self) -> list[Line]:
        declared, known = all_signals(), self._same.signals if self._same else []
        evidence = [
            item
            for item in self._status.evidence
            if item.signal in declared and item.signal != steps.DURATION.name
            if declared[item.signal].form is not Form.EVENT
        ]
        if not evidence and known:
            return [self._line(line) for line in known]
        if not evidence:  # With no signal to blame, whether the rank computes or sleeps says most.
            evidence = telltale_of(self._status.cause, self._before, self._during)
            evidence.append(Change(scheduler.CPU_TIME, None, 0).evidence())
        lines = {line.signal: line for line in known}
        for item in evidence:
            if item.signal not in lines:
                subject = self._subject(declared[item.signal], item.observed)
                lines[item.signal] = Line(item.signal, subject, item.unit, [])
        names = list(dict.fromkeys(item.signal for item in evidence))
        return [self._line(lines[name]) for name in names[:_MOST_SIGNALS]]

    def _line(self, known: Line) -> Line:
        signal, width = all_signals()[known.signal], self._columns.width
        time_ranges = {
            column: TimeRange(self._focus, column * width, (column + 1) * width, self._kind)
            for column in self._columns.fresh
        }
        fresh = {column: each.mean(signal, known.subject) for column, each in time_ranges.items()}
        return replace(known, values=self._columns.joined(known.values, fresh))

    def _subject(self, signal: Signal, observed: float) -> str | None:
        """Evidence does not say which GPU, disk or NIC it is of, but its value does."""
        subjects = self._during.subjects(signal) if signal.subject else []
        means = {subject: self._during.mean(signal, subject) for subject in (*subjects, None)}
        gaps = {
            subject: abs(mean - observed) for subject, mean in means.items() if mean is not None
        }
        return min(gaps, key=gaps.__getitem__, default=None)

    def _checks(self) -> list[Check]:
        """They are made when the verdict is, and then kept."""
        known = self._same.checks if self._same else []
        is_revised = not known or any(check.cause is self._status.cause for check in known)
        if not is_revised or self._status.phase is Phase.RESOLVED:
            return known
        return checks_of(self._status, self._before, self._during, self._focus.gpu)
