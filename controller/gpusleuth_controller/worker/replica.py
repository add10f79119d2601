"""Leases its share of the jobs, and gives each its turns.

Everything that matters is in Redis, so a worker can be killed at any moment: the next one restores
the last snapshot and reads the stream on from there. A finding leaves a worker only through a save,
so the user never sees one that its successor does not know.

The jobs' work runs in a pool's thread, one piece at a time. If a piece takes long, the rest go on
in another thread. So one job's model fit or backlog only shares the processor with the others:
they do not wait for it to end, and no lease lapses.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial

import redis

from gpusleuth_controller.store.leases import Lease, LeaseLost, renew_all
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker.excerpts import Keep
from gpusleuth_controller.worker.job_loop import JobLoop, Pace
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_controller.worker.serial_executor import SerialExecutor
from gpusleuth_controller.worker.sharding import Loads, Replicas, weight
from gpusleuth_core.backoff import Backoff
from gpusleuth_core.batches import JobId
from gpusleuth_core.kube.monitored_jobs import MonitoredJob
from gpusleuth_core.vitals import STUCK_SECONDS, Vitals

log = logging.getLogger(__name__)

_THREADS = 16
_UPKEEPS_BEFORE_ANYONE_TAKES = 3

# A turn costs about the same for one batch as for a hundred, so they are left to gather: for this
# share of an upkeep for each job, within these bounds.
_GATHERING, _LEAST_GATHERING, _MOST_GATHERING = 0.002, 0.1, 0.25

_Line = SerialExecutor[JobSession, bool]


class Worker:
    def __init__(
        self,
        store: Store,
        is_monitored: Callable[[JobId], bool],
        announce: Callable[[Lease], object],
        pace: Pace,
        *,
        settings: Callable[[JobId], MonitoredJob | None] = lambda job: None,
        keep: Keep | None = None,
        vitals: Vitals | None = None,
    ) -> None:
        """`announce` is told of each lease whose outbox may have something new."""
        self._store, self._pace = store, pace
        self._announce, self._keep, vitals = announce, keep, vitals or Vitals()
        self._job_loop = JobLoop(
            store,
            pace,
            is_monitored=is_monitored,
            settings=settings,
            announce=announce,
            vitals=vitals,
        )
        self._replicas = Replicas(store.redis, pace.lease)
        self._held: dict[JobId, JobSession] = {}
        self._tasks: dict[JobSession, float] = {}  # When each was submitted, oldest first.
        self._free_since: dict[JobId, float] = {}
        self._given_up: set[JobId] = set()
        self._leaving: list[JobSession] = []  # To even out the load, each once it has no task.
        self._upkeep_at, self._renew_at, self._lost_leases = 0.0, 0.0, 0
        self.ledger = self._job_loop.tally.ledger
        vitals.gauge("worker_jobs", "Jobs that this replica holds.", lambda: len(self._held))
        vitals.gauge("worker_load", "Their ranks, and 4 for each job.", self._load)
        vitals.counter("worker_leases_lost", "Leases that ran out.", lambda: self._lost_leases)
        self._beat = vitals.heartbeat("worker")

    def held(self) -> list[JobSession]:
        return list(self._held.values())

    def _load(self) -> int:
        return sum(weight(held.ranks) for held in self.held())

    def run(self, stop: threading.Event) -> None:
        backoff = Backoff(log, "Reading batches from Redis")
        with futures.ThreadPoolExecutor(_THREADS, "diagnosis") as pool:
            line = _Line(pool)
            while not stop.is_set():
                now = time.monotonic()
                if now - next(iter(self._tasks.values()), now) < STUCK_SECONDS:
                    self._beat()
                try:
                    self._turn(line, stop)
                    backoff.succeeded()
                except redis.RedisError as error:
                    stop.wait(backoff.failed(error))
                    self._job_loop.await_agents()
        with suppress(redis.RedisError):
            self._collect(line)
            self._replicas.leave()
            for held in self.held():
                self._give_up(held)

    def _turn(self, line: _Line, stop: threading.Event) -> None:
        self._collect(line)
        self._let_go()
        glance = self._pace.upkeep / 20
        wait = glance if self._tasks else self._pace.upkeep / 4
        idle = [held for held in self.held() if held not in self._tasks]
        if not idle:
            stop.wait(wait)
        # Both clocks are read first: a job that the read finds silent was silent until then.
        now, started = self._store.now(), time.monotonic()
        cursors = {held.lease.keys.batches: held.cursor for held in idle}
        arrivals = self._store.read(cursors, wait) if cursors else {}
        tend, is_submitted = self._job_loop.tend, False
        silent_before = started - self._pace.upkeep
        for held, key in zip(idle, cursors, strict=True):
            entries = arrivals.get(key)
            if entries or (held.heard_at <= silent_before and held.kept_up_at <= silent_before):
                line.add(held, partial(tend, held, entries or [], now, started))
                self._tasks[held], is_submitted = started, True
        line.urge()
        if is_submitted:
            self._gather(line, stop, started)
        if started >= self._upkeep_at:
            self._upkeep_at = started + self._pace.upkeep
            self._collect(line)
            if started >= self._renew_at:
                self._renew()
                self._renew_at = started + self._pace.renew
            self._share()

    def _gather(self, line: _Line, stop: threading.Event, started: float) -> None:
        share = min(max(len(self._held) * _GATHERING, _LEAST_GATHERING), _MOST_GATHERING)
        until, glance = started + share * self._pace.upkeep, _LEAST_GATHERING * self._pace.upkeep
        while (left := until - time.monotonic()) > 0 and not stop.wait(min(left, glance)):
            line.urge()

    def _collect(self, line: _Line) -> None:
        """Raises one of Redis's errors once every finished task is accounted for."""
        failure = None
        for held, goes_on in line.finished():
            del self._tasks[held]
            if isinstance(goes_on, Exception):
                try:
                    with self._holding(held):
                        raise goes_on
                except redis.RedisError as error:
                    failure = error
            elif not goes_on:
                self._forget(held)
        if failure:
            raise failure

    def _renew(self) -> None:
        jobs = self.held()
        renewed = renew_all(self._store.redis, [held.lease for held in jobs])
        for held, is_renewed in zip(jobs, renewed, strict=True):
            # A task may have just retired its job. If the lease is really lost, its save will tell.
            if not (is_renewed or held in self._tasks):
                self._lose(held)

    def _share(self) -> None:
        self._leaving = []
        if not (jobs := self._store.jobs()):
            self._replicas.leave()
        elif loads := self._replicas.exchange(self._load()):
            if free := self._store.unleased(jobs - self._held.keys()):
                self._take_jobs(loads, self._store.ranks(free))
            else:
                self._free_since, self._given_up = {}, set()
                self._shed_jobs(loads)
            # At once: with the old figure, another replica would send more jobs this way.
            if self._load() != loads.own:
                self._replicas.exchange(self._load())

    def _take_jobs(self, loads: Loads, ranks: dict[JobId, int]) -> None:
        now = time.monotonic()
        self._free_since = {job: self._free_since.get(job, now) for job in ranks}
        patience = _UPKEEPS_BEFORE_ANYONE_TAKES * self._pace.upkeep
        overdue = [job for job, since in self._free_since.items() if now - since > patience]
        weights = {job: weight(count) for job, count in ranks.items() if job not in self._given_up}
        for job in dict.fromkeys([*overdue, *loads.to_take(weights)]):
            if lease := Lease.take(self._store.redis, job, self._pace.lease):
                self._hold(lease, ranks[job])
            if time.monotonic() >= self._upkeep_at:
                return  # The leases already held need renewing first.

    def _hold(self, lease: Lease, ranks: int) -> None:
        job = lease.job
        try:
            held = JobSession(lease, time.monotonic(), self._keep, self._job_loop.tally)
        except (redis.ConnectionError, redis.TimeoutError):
            raise
        except Exception:
            log.exception("Putting %s/%s aside.", job.namespace, job.name)
            return
        held.ranks, self._held[job] = ranks, held
        log.debug("Diagnosing %s/%s.", job.namespace, job.name)
        self._announce(lease)  # Its last worker may have left findings unpublished.

    def _shed_jobs(self, loads: Loads) -> None:
        latest = time.monotonic() - self._pace.stay
        movable = (held for held in self.held() if held.could_move and held.taken_at <= latest)
        self._leaving = list(loads.to_give_up({held: weight(held.ranks) for held in movable}))
        self._let_go()

    def _let_go(self) -> None:
        """In an overloaded replica, nearly every job has a task at any time."""
        for held in [held for held in self._leaving if held not in self._tasks]:
            self._leaving.remove(held)
            if self._held.get(held.lease.job) is held and held.may_move:
                self._given_up.add(held.lease.job)
                self._give_up(held)
            if time.monotonic() >= self._upkeep_at:
                return

    def _give_up(self, held: JobSession) -> None:
        with self._holding(held):
            held.hand_over()
            held.lease.release()
            self._forget(held)

    def _forget(self, held: JobSession) -> None:
        self._held.pop(held.lease.job, None)
        self._job_loop.forget(held.lease.job)

    def _lose(self, held: JobSession) -> None:
        log.warning("Lost the lease on %s/%s.", held.lease.job.namespace, held.lease.job.name)
        self._lost_leases += 1
        self._forget(held)
        # This worker or Redis was away for long, so agents may be waiting to retry.
        self._job_loop.await_agents()

    @contextmanager
    def _holding(self, held: JobSession) -> Iterator[None]:
        try:
            yield
        except LeaseLost:
            self._lose(held)
        except redis.RedisError:
            raise
        except Exception:
            # It resumes from its snapshot once the lease runs out. The other jobs go on.
            log.exception("Putting %s/%s aside.", held.lease.job.namespace, held.lease.job.name)
            self._forget(held)
