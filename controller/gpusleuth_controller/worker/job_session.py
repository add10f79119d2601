"""One leased job: its diagnosis, and how much of that Redis has yet to hear of."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import inf
from typing import NamedTuple

import msgspec

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.slowdown.baseline import Span
from gpusleuth_controller.store.leases import START, Lease, Legacy
from gpusleuth_controller.store.reads import Entry, time_of
from gpusleuth_controller.worker.excerpts import Excerpts, Keep
from gpusleuth_controller.worker.job_view import JobView
from gpusleuth_controller.worker.late_data import (
    LONGEST_GAP_SECONDS,
    MOST_RANKS,
    Reprocessing,
    Room,
)
from gpusleuth_controller.worker.ledger import Account, Ledger
from gpusleuth_controller.worker.reorder_buffer import LATE_SECONDS, ReorderBuffer, Timed
from gpusleuth_controller.worker.senders import waited
from gpusleuth_core.batches import Batch
from gpusleuth_core.columns.conversion import stored_batch
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import Cause, Finding
from gpusleuth_core.kube.monitored_jobs import Progress

log = logging.getLogger(__name__)

# When no agent of a job is heard, they may all be cut off and buffering. So diagnosis's clock
# stops, and the silence counts only if no backlog comes to fill it. If its ranks have ended, the
# clock runs on for a few seconds, in which that end is judged.
_TICKED_SECONDS = 5.0
PATIENCE_SECONDS = 300.0
_UNCOVERED_SECONDS = 10.0
_CLOCK_STEP_SECONDS = 5.0
# A snapshot has no raw signals, and without healthy ones most causes cannot be named. So this much
# of the stream is left for a successor: enough to reach back past an incident that is just opening.
RECALLED_SECONDS = 8.0
_LONGEST_RECALL_SECONDS = 60.0
# Even a full Redis keeps a job's healthy past and its last batches, which name its nodes. But not
# for ever, since they may be what fills it. Agents buffer for longer.
_LAST_WORDS_SECONDS, _SPARED_SECONDS = 3.0, 120.0
_BATCH_AGE_SECONDS = 1.0  # Of its oldest signals, when it comes.
_ROLL_CALL_SECONDS = _TICKED_SECONDS + 1  # They hold a batch of each node, even after a silence.


@dataclass
class Tally:
    """Of all of a worker's jobs."""

    batches: int = 0
    skipped_values: int = 0
    errors: int = 0
    cpu_seconds: float = 0.0
    ledger: Ledger = field(default_factory=Ledger)
    room: Room = field(default_factory=Room)


class _Shelved(NamedTuple):
    """The diagnosis before its findings were closed for silence, in case a backlog fills that."""

    diagnoser: Diagnoser
    clock: float
    closed_at: float

    def is_resumed_at(self, due: float) -> bool:
        return due < max(self.closed_at - _TICKED_SECONDS, self.clock + _TICKED_SECONDS)


class JobSession:
    def __init__(
        self, lease: Lease, taken_at: float, keep: Keep | None = None, tally: Tally | None = None
    ) -> None:
        self.lease = lease
        self._label = f"{lease.job.namespace}/{lease.job.name}"
        snapshot, self.cursor = lease.load()
        self._diagnoser = Diagnoser(lease.job)
        if snapshot is not None:
            try:
                self._diagnoser = Diagnoser.restore(lease.job, snapshot)
            except ValueError as error:
                log.warning(
                    "Learning %s anew: its snapshot is unreadable (%s).", self._label, error
                )
        self._diagnosed_until = self._resumed_from = self.cursor
        self._has_recalled = snapshot is None
        # What the healthy past in Redis was made from. A predecessor may have left one.
        self._left_baselines: dict[str, list[Span]] | None = None if snapshot else {}
        self._excerpts, self._tally = Excerpts(keep), tally or Tally()
        self._set_clocks(arrived_at := time_of(self.cursor))
        # In the middle of a backlog, diagnosis stands long before the time when that came.
        self._clock = self._withheld_until = min(arrived_at, self._diagnoser.fed_at)
        self._unsaved: dict[str, bytes] = {}
        self._summarisers = Summarisers()
        self._has_failed = self._has_skipped = self._is_unheard = self._has_late_batches = False
        # On the worker's monotonic clock.
        self.taken_at = self.heard_at = self.saved_at = self.kept_up_at = taken_at
        self.ranks = self._bytes_read = 0
        self.could_move = False  # As of its last upkeep, for the thread that shares out the jobs.
        self.is_cut_off = False  # Its agents fell silent while its pods and ranks went on.
        self.undiagnosed: deque[float] = deque()  # When each batch came that is still held back.
        # For the reporters' threads. None until it says more than the snapshot did.
        self.progress: Progress | None = None
        self.view = JobView()
        self.account = Account(self._tally.ledger, lease.job, self._diagnoser.findings)

    def _set_clocks(self, now: float) -> None:
        # Redis's times: of the last batch, the latest told to diagnosis, and the latest withheld.
        self._arrived_at = self._clock = self._withheld_until = self._shown_at = now
        self._silence, self._backlog_at = 0.0, -inf
        self._reprocessing = Reprocessing(self._tally.room)
        self._reorder_buffer = ReorderBuffer(self._reprocessing.keep_late)
        self._shelved: _Shelved | None = None

    @property
    def has_news(self) -> bool:
        return bool(self._unsaved)

    @property
    def batches_held(self) -> int:
        return len(self._reorder_buffer)

    @property
    def is_calm(self) -> bool:
        """A snapshot leaves out the raw signals, and only an incident would miss them."""
        is_ill = self._diagnoser.is_troubled or self._diagnoser.has_stopped
        return not (self._unsaved or self.batches_held or is_ill)

    @property
    def awaits_backlog(self) -> bool:
        return self._reprocessing.awaits_backlog or self._shelved is not None

    @property
    def may_move(self) -> bool:
        """To another replica, which might get only its snapshot: a full Redis keeps no more."""
        return self.is_calm and not (self.awaits_backlog or self.is_cut_off)

    @property
    def has_more_to_come(self) -> bool:
        return self._reorder_buffer.has_more_to_come

    def kernel_requests(self) -> dict[str, list[int]]:
        return self._diagnoser.kernel_requests()

    def tune(self, sensitivity: str, muted: Collection[Cause]) -> None:
        self._diagnoser.tune(sensitivity, muted)

    def note_disruptions(self, disruptions: Sequence[Disruption]) -> None:
        self._diagnoser.note_disruptions(disruptions)

    def _recall(self) -> None:
        """Not when the job is taken, which is in the thread that renews the leases."""
        if not self._has_recalled:
            earlier, later = (
                list(self.lease.diagnosed(self.cursor)),
                self.lease.read_past(self.cursor),
            )
            try:
                self._diagnoser.inherit(self.lease.healthy_past())
            except ValueError as error:
                log.warning("Going on without the healthy past of %s: %s.", self._label, error)
            entries, self._has_recalled = chain(earlier, filter(self._was_diagnosed, later)), True
            self._attempt(partial(self._diagnoser.recall, map(self._recalled, entries)))

    def _was_diagnosed(self, entry: Entry) -> bool:
        return self._diagnoser.has_had(Batch.FromString(entry.data))

    def _recalled(self, entry: Entry) -> Batch:
        batch = stored_batch(entry.data, self._summarisers)
        # It may have lain in a socket, which only the snapshot's clocks can still show.
        unhindered = self._diagnoser.end_of(batch) + waited(batch)
        if entry.arrived_at - unhindered + waited(batch) > LATE_SECONDS:
            self._backlog_at = entry.arrived_at
        self._reorder_buffer.recall(batch, min(entry.arrived_at, unhindered))
        return batch

    def feed(self, entries: Iterable[Entry]) -> None:
        self._recall()
        for entry in entries:
            if 0 < self._bytes_read < entry.total - len(entry.data):
                self.view.note_shedding()
            self._bytes_read = entry.total
            self._attempt(partial(self._take, entry))
            self.cursor, self._is_unheard = entry.id, False
            self._note_position()

    def _take(self, entry: Entry) -> None:
        if entry.arrived_at < self._arrived_at - _CLOCK_STEP_SECONDS:
            log.warning("Learning %s anew: Redis's clock has been set back.", self._label)
            self.finish(self._clock)
            self._set_clocks(entry.arrived_at)
        self._arrived_at = entry.arrived_at
        batch = stored_batch(entry.data, self._summarisers)
        is_blank = self._resumed_from == START and not self._diagnoser.findings
        if is_blank and self._reorder_buffer.began_too_late(batch, entry.arrived_at):
            # Time cannot go back for a diagnosis, and this one has next to nothing to lose.
            self._diagnoser = Diagnoser(self.lease.job)
            self._set_clocks(0.0)
            self._arrived_at = entry.arrived_at
        self._tally.batches += 1
        self._silence, is_late = 0.0, waited(batch) > LATE_SECONDS
        self._backlog_at = entry.arrived_at if is_late else self._backlog_at
        self.is_cut_off = self.is_cut_off and is_late
        if batch.skipped:
            self._note_skipped(batch.skipped)
        self.view.note(batch)
        released = self._reorder_buffer.add(batch, len(entry.data), entry.arrived_at, self.cursor)
        self._feed_timed(released)
        self._reprocess_if_due(entry.arrived_at)

    def _note_skipped(self, values: int) -> None:
        self._tally.skipped_values += values
        if not self._has_skipped:
            log.warning("Skipping unknown or impossible values of %s.", self._label)
        self._has_skipped = True

    def _feed_timed(self, batches: list[Timed]) -> None:
        if not batches:
            return
        shelved, self._shelved = self._shelved, None
        if shelved and shelved.is_resumed_at(batches[0].due):
            self._go_on_with(shelved.diagnoser, shelved.clock)
        clock = self._clock or batches[0].due
        self._reprocessing.prepare(self._diagnoser, clock, self._reorder_buffer.take_absent())
        for due, batch in batches:
            if due - self._clock > _TICKED_SECONDS:
                self._diagnoser.excuse_silence(batch, due)
            self._pass_withheld_time(due)
            self._clock, self._withheld_until = max(self._clock, due), 0.0
            self._reprocessing.keep(due, batch)
            self._diagnose(partial(self._diagnoser.feed, batch, self._clock))

    def _reprocess_if_due(self, now: float) -> None:
        self._has_late_batches |= self._reprocessing.has_backlog
        if self._reprocessing.is_due(now, self._reorder_buffer.is_awaited):
            self._attempt(self._reprocess)

    def _reprocess(self) -> None:
        if outcome := self._reprocessing.take(self._attempt):
            diagnoser, clock, news = outcome
            self._go_on_with(diagnoser, clock)
            self._diagnose(lambda: news)

    def _go_on_with(self, diagnoser: Diagnoser, clock: float) -> None:
        self._excerpts.conclude()
        self._diagnoser, self._clock, self._left_baselines = diagnoser, clock, None

    def _shelve(self, now: float) -> None:
        if not self._shelved and len(self._diagnoser.ranks()) <= MOST_RANKS:
            self._shelved = _Shelved(deepcopy(self._diagnoser), self._clock, now)

    def _note_position(self) -> None:
        self._diagnosed_until = self._reorder_buffer.cursor or self.cursor

    def tick(self, now: float) -> None:
        """For a job that has been silent until `now`."""
        self._recall()
        self._feed_timed(self._reorder_buffer.release(now))
        self._reprocess_if_due(now)
        self._note_position()
        silence = self._silence = max(now - self._arrived_at, 0)
        self._is_unheard = silence > _UNCOVERED_SECONDS
        if self.batches_held:
            return
        if self._reorder_buffer.newest > -inf:  # A job that was running late is no less late now.
            now = min(now, self._reorder_buffer.newest + silence)
        self._withheld_until = now
        if self._is_unheard:
            self._diagnose(partial(self._diagnoser.look_for_loss, now))
        if silence > LONGEST_GAP_SECONDS:
            self._shelved = None
        elif silence >= PATIENCE_SECONDS and self.has_more_to_come:
            self._shelve(now)
        is_just_over = silence <= _TICKED_SECONDS and not self.has_more_to_come
        if is_just_over or silence >= PATIENCE_SECONDS:
            self._pass_withheld_time(now)
            self._tick_at(now)

    def _pass_withheld_time(self, until: float) -> None:
        """In steps, as it would have passed: ranks are forgotten before their findings close."""
        start = self._clock
        seconds = min(min(self._withheld_until, until) - start, PATIENCE_SECONDS)
        for step in range(1, int(seconds / _TICKED_SECONDS) + 1):
            self._tick_at(start + step * _TICKED_SECONDS)

    def _tick_at(self, now: float) -> None:
        self._clock = max(self._clock, now)
        self._diagnose(partial(self._diagnoser.tick, self._clock))

    def finish(self, now: float) -> None:
        self._feed_timed(self._reorder_buffer.release(inf))
        if not self._reprocessing.outlasts_the_job(self._clock):
            self._attempt(self._reprocess)
        self._note_position()
        if self.is_cut_off and self.has_more_to_come:
            self._shelve(now)
        self._diagnose(partial(self._diagnoser.finish, max(self._clock, now)))
        self._diagnoser = Diagnoser(self.lease.job)

    def hand_over(self) -> None:
        """Saves all that a successor could not work out for itself."""
        self._attempt(self._reprocess)
        self.save()

    def update_progress(self) -> None:
        if self._is_unheard:
            self.progress, self.view = Progress(), JobView()
        elif not self.batches_held or self._shown_at < self._clock:
            self._shown_at = self._clock
            seen, expected, is_ready = self._diagnoser.coverage()
            # A silent job's size stays as it was saved, or each move would unsettle the loads.
            self.ranks = self.ranks if self.cursor == self._resumed_from else seen
            self._attempt(partial(self.view.update, self._diagnoser))
            self.progress = Progress.of(seen, expected, is_ready)

    def _diagnose(self, step: Callable[[], list[Finding]]) -> None:
        def keep_findings() -> None:
            for finding in (findings := step()):
                self._unsaved[finding.name] = msgspec.json.encode(finding.resource())
                self.account.note(finding)
            self._reprocessing.note(findings)
            self._excerpts.follow(findings, self._diagnoser.shown)

        self._attempt(keep_findings)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception:
            # Whatever one batch does to the diagnosis, the rest and the other jobs must go on.
            level = logging.DEBUG if self._has_failed else logging.ERROR
            log.log(level, "Diagnosis of %s skipped an input.", self._label, exc_info=True)
            self._has_failed = True
            self._tally.errors += 1

    def save(self) -> None:
        active = [finding.name for finding in self._diagnoser.findings]
        snapshot = self._diagnoser.snapshot()
        # Time passes for a silent job too, or a full Redis would never get its room back.
        now, diagnoser = self._arrived_at + self._silence, self._diagnoser
        # Where there is room, it does not: a backlog goes on from where diagnosis stands.
        healthy_at = diagnoser.healthy_at(after=self._clock - _LONGEST_RECALL_SECONDS)
        needed_from = min(healthy_at, self._clock - _ROLL_CALL_SECONDS)
        is_long_silent = self._silence > _SPARED_SECONDS
        # Minutes of a backlog come within seconds, and none of that is spared.
        last_words = max(min(self._clock, self._arrived_at) - _LAST_WORDS_SECONDS, self._backlog_at)
        # A healthy job's baseline stays in the stream, or each save would write it again.
        baseline_from = max(healthy_at - 2 * _BATCH_AGE_SECONDS, now - 2 * RECALLED_SECONDS)
        is_routine = not self._silence and self._backlog_at < baseline_from
        recalled_from = min(now - RECALLED_SECONDS, baseline_from if is_routine else inf)
        legacy = Legacy(
            min(recalled_from, inf if is_long_silent else last_words),
            needed_from,
            diagnoser.has_stopped,
            self.cursor,
            has_gap=self._reprocessing.is_pending,
            has_late_batches=self._has_late_batches,
        )
        saved = snapshot, self._diagnosed_until, active, self._unsaved, self.ranks
        oldest = self.lease.save(*saved, legacy)
        self._unsaved, self._has_late_batches = {}, False
        self.account.saved()
        must_yield = is_long_silent and oldest >= time_of(self._diagnosed_until)
        self._leave_healthy_past(before=-inf if must_yield else oldest - _BATCH_AGE_SECONDS)

    def _leave_healthy_past(self, before: float) -> None:
        """The baselines that the stream has lost, through their age or for want of room."""
        spans = self._diagnoser.baselines_before(before)
        if self._has_recalled and spans != self._left_baselines:
            self.lease.leave_healthy_past(self._diagnoser.healthy_past(spans))
            self._left_baselines = spans
