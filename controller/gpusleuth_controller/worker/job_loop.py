"""One turn of one held job: diagnose what has come, let silence pass, save, and see it end."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gpusleuth_controller.store.leases import Lease
from gpusleuth_controller.store.reads import Entry, Store
from gpusleuth_controller.worker.delays import Delays
from gpusleuth_controller.worker.job_session import JobSession, Tally
from gpusleuth_controller.worker.late_data import LONGEST_GAP_SECONDS
from gpusleuth_core.backoff import LONGEST_SECONDS
from gpusleuth_core.batches import JobId
from gpusleuth_core.kube.monitored_jobs import MonitoredJob
from gpusleuth_core.vitals import Vitals

_ENTRIES_PER_FEED = 128  # A finding is saved after these, and not after the rest of a backlog.
# Redis logs snapshots as it logs batches. So a calm job's next one waits for this many times its
# size in batches, or for as many as a successor should have to read again.
_BATCHES_PER_SNAPSHOT, _MOST_UNSAVED_BYTES = 25, 32 << 20


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    upkeep: float = 1.0  # Between looks for free jobs, and between a silent job's ticks.
    lease: float = 10.0
    save: float = 5.0  # Between snapshots, when no finding changes.
    calm_save: float = 30.0  # At most, for a healthy job that is being heard.
    # After a start or an outage, agents are still waiting to retry. That silence is ours, and
    # resolving findings because of it would split one incident in two.
    settle: float = 3 * LONGEST_SECONDS
    linger: float = 5.0  # How long a job with no MonitoredJob must be silent to have ended.
    stay: float = 30.0  # Before a job may move on to even out the load.
    cut_off: float = 3.0  # Of silence from a job whose pods and ranks have not ended.

    @property
    def renew(self) -> float:
        """At least, between renewals of the leases. They are made at an upkeep."""
        return min(2 * self.upkeep, self.lease / 5)


class JobLoop:
    """Several threads use it at once, each for another job."""

    def __init__(
        self,
        store: Store,
        pace: Pace,
        *,
        is_monitored: Callable[[JobId], bool],
        settings: Callable[[JobId], MonitoredJob | None],
        announce: Callable[[Lease], object],
        vitals: Vitals,
    ) -> None:
        self._store, self._pace, self._announce = store, pace, announce
        self._is_monitored, self._settings = is_monitored, settings
        self.tally, self._lags = Tally(), dict[JobId, float]()
        self._unsaved_bytes, self._delays = Counter[JobId](), Delays()
        self.await_agents()
        self._show_in(vitals)

    def _show_in(self, vitals: Vitals) -> None:
        def lag() -> float:
            return max([0, *self._lags.copy().values()])  # Two clocks can make one negative.

        tally = self.tally
        vitals.gauge("worker_lag_seconds", "The longest that a job's last batch waited.", lag)
        vitals.counter("worker_batches", "Batches read from Redis.", lambda: tally.batches)
        vitals.counter("worker_values_skipped", "Unknown or absurd.", lambda: tally.skipped_values)
        vitals.counter("worker_errors", "Inputs that diagnosis failed on.", lambda: tally.errors)
        vitals.counter("worker_cpu_seconds", "Diagnosing and saving.", lambda: tally.cpu_seconds)
        vitals.registry.register(self._delays)

    def await_agents(self) -> None:
        """For a while from now, no job's silence counts."""
        self._settled_at = time.monotonic() + self._pace.settle

    def forget(self, job: JobId) -> None:
        self._lags.pop(job, None)
        self._unsaved_bytes.pop(job, None)

    def tend(self, held: JobSession, entries: list[Entry], now: float, started: float) -> bool:
        """Says whether the job goes on. `now` is Redis's time, and `started` ours, of the read."""
        before = time.thread_time()
        try:
            return self._work(held, entries, now, started)
        finally:
            spent = time.thread_time() - before
            self.tally.cpu_seconds += spent

    def _work(self, held: JobSession, entries: list[Entry], now: float, started: float) -> bool:
        if monitored := self._settings(held.lease.job):
            held.tune(monitored.sensitivity, monitored.muted_causes)
            held.note_disruptions(monitored.disruptions)
        if entries:
            held.heard_at = time.monotonic()
            entries += self._store.read_on(held.lease.keys.batches, entries)
            for first in range(0, len(entries), _ENTRIES_PER_FEED):
                self._feed(held, entries[first : first + _ENTRIES_PER_FEED], now - started)
        if started - held.kept_up_at >= self._pace.upkeep:
            held.kept_up_at = started
            if not self._keep_up(held, now, started - held.heard_at):
                return False
        if held.has_news:
            self._save(held)
        return True

    def _feed(self, held: JobSession, entries: list[Entry], clock_offset: float) -> None:
        held.feed(entries)
        job, waiting = held.lease.job, held.undiagnosed
        self._unsaved_bytes[job] += sum([len(entry.data) for entry in entries])
        waiting += [entry.arrived_at for entry in entries]
        if held.has_news:
            self._save(held)
        now = time.monotonic() + clock_offset
        diagnosed = [waiting.popleft() for _ in range(len(waiting) - held.batches_held)]
        self._delays.observe(diagnosed, now)
        self._lags[job] = now - entries[-1].arrived_at

    def _keep_up(self, held: JobSession, now: float, silence: float) -> bool:
        silent = silence >= self._pace.upkeep
        settled = time.monotonic() >= self._settled_at
        if silence >= self._pace.cut_off and not held.is_cut_off:
            monitored = self._settings(held.lease.job)
            held.is_cut_off = bool(monitored and monitored.pods) and held.has_more_to_come
        if settled and silence >= self._pace.linger and not self._is_monitored(held.lease.job):
            return self._end(held, now, silence)
        if silent and settled:
            held.tick(now)
            self._lags.pop(held.lease.job, None)
        if settled or not silent:
            held.update_progress()
        if requests := held.kernel_requests():
            self._store.request_kernels(held.lease.job, requests, 2 * self._pace.upkeep)
        # A silent job's agents may be waiting for the room in Redis that a save makes.
        if self._is_save_due(held, is_calm=held.may_move and not silent):
            self._save(held)
        held.could_move = held.may_move
        return True

    def _is_save_due(self, held: JobSession, *, is_calm: bool) -> bool:
        enough = min(_BATCHES_PER_SNAPSHOT * held.lease.snapshot_bytes, _MOST_UNSAVED_BYTES)
        may_wait = is_calm and self._unsaved_bytes[held.lease.job] < enough
        interval = self._pace.calm_save if may_wait else self._pace.save
        return time.monotonic() - held.saved_at >= interval

    def _end(self, held: JobSession, now: float, silence: float) -> bool:
        """Says whether the job must still be held."""
        if held.is_cut_off and held.batches_held:  # One agent's backlog waits for the others'.
            held.tick(now)
            return True
        held.finish(now)
        self._lags.pop(held.lease.job, None)
        self._save(held)
        is_awaited = held.awaits_backlog and silence < LONGEST_GAP_SECONDS
        return is_awaited or not held.lease.retire(held.cursor)

    def _save(self, held: JobSession) -> None:
        news = held.has_news
        held.save()
        held.saved_at, self._unsaved_bytes[held.lease.job] = time.monotonic(), 0
        if news:
            self._announce(held.lease)
