"""Decides when to ask RAS about a job, and reports the answers.

Every query makes every process of the job answer, and a job may span a thousand agents. So the
nodes of the first and last ranks ask soon, the others after a random wait that grows with the job,
and all of them less and less often.
"""

import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

from gpusleuth_agent.collectors.comms.nccl.ras import client, listeners
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.batches import SECOND_NS, JobId
from gpusleuth_core.ras import NoAnswer, Refused, Status
from gpusleuth_core.signals import nccl as signals

QUIET_SECONDS = 5.0
_LONGEST_QUIET_SECONDS = 60.0
_LONGEST_INTERVAL_SECONDS = 600.0
_SECONDS_PER_RANK = 2.0  # With eight ranks to a node, the others add a query every 16 s.
_LARGEST_JSON_JOB = 256  # JSON takes half a kilobyte for each member of each communicator.
_MOST_ATTEMPTS = 3
_MOST_PROBLEMS = 8
_MOST_RANKS = 16


class User(NamedTuple):
    """What is known of a process that has loaded NCCL."""

    last_moved_ns: int  # 0 if it was never seen to.
    version: int | None


@dataclass
class Schedule:
    """When to ask about one job, in seconds. `spread` is the wait that this node adds."""

    moved_at: float
    _usual_pause: float = 0.0
    _pause_ended_at: float = 0.0
    _asked_at: float = 0.0
    _questions: int = 0
    _luck: float = field(default_factory=random.random)

    def moved(self, at: float) -> None:
        if at > self.moved_at:
            # A pause that ended was no hang. If it does not recur, it was not the job's rhythm.
            pause = at - self.moved_at
            if pause >= self._usual_pause or at > self._pause_ended_at + 2 * self._usual_pause:
                self._usual_pause, self._pause_ended_at = pause, at
            self.moved_at, self._questions = at, 0

    def take_turn(self, now: float, spread: float) -> bool:
        if self._questions:
            interval = min(QUIET_SECONDS * 2 ** (self._questions - 1), _LONGEST_INTERVAL_SECONDS)
            due = self._asked_at + interval + spread
        else:
            quiet = min(max(QUIET_SECONDS, 1.5 * self._usual_pause), _LONGEST_QUIET_SECONDS)
            due = self.moved_at + quiet + spread * self._luck
        if now >= due:
            self._asked_at, self._questions = now, min(self._questions + 1, 16)
        return now >= due


def spread_for(processes: list[Process]) -> float:
    world = max((process.world_size or 0 for process in processes), default=0)
    holds_an_end = any(process.rank in (0, world - 1) for process in processes)
    return 0.0 if holds_an_end else world * _SECONDS_PER_RANK


class RasWatch:
    def __init__(self) -> None:
        self._schedules: dict[JobId, Schedule] = {}
        self._asking: set[JobId] = set()
        self._answers: SimpleQueue[tuple[JobId, Status | NoAnswer | None, float]] = SimpleQueue()
        self._refusals: dict[JobId, Refused] = {}
        self.cpu_seconds = 0.0

    def collect(self, window: Window, users: Mapping[Process, User]) -> None:
        while not self._answers.empty():
            job, answer, cpu_seconds = self._answers.get()
            self._asking.discard(job)
            self.cpu_seconds += cpu_seconds
            self._refusals.pop(job, None)
            if isinstance(answer, Refused):
                self._refusals[job] = answer
            if answer is not None:
                _report(answer, window.job(job), window.end_ns)
        jobs: defaultdict[JobId, list[Process]] = defaultdict(list)
        for process, user in users.items():
            jobs[process.job].append(process)
            if (user.version or 0) in client.UNSAFE_VERSIONS:  # Said before a hang needs it.
                self._refusals[process.job] = Refused(*client.UNSAFE_RELEASE)
        self._refusals = {job: why for job, why in self._refusals.items() if job in jobs}
        now = window.end_ns / SECOND_NS
        self._schedules = {job: self._schedules.get(job) or Schedule(now) for job in jobs}
        for job, processes in jobs.items():
            schedule = self._schedules[job]
            schedule.moved(max(users[process].last_moved_ns for process in processes) / SECOND_NS)
            if job not in self._asking and schedule.take_turn(now, spread_for(processes)):
                self._asking.add(job)
                question = (job, processes, [users[process].version for process in processes])
                threading.Thread(target=self._ask, args=question, name="ras", daemon=True).start()

    def health(self) -> Health:
        for refusal in self._refusals.copy().values():
            reason = f"NCCL's RAS service is not asked when a job hangs ({refusal.reason})"
            return Health(State.DEGRADED, reason, refusal.remedy)
        return Health()

    def _ask(self, job: JobId, processes: list[Process], versions: list[int | None]) -> None:
        answer: Status | NoAnswer | None = None
        try:
            pids = [process.pid for process in processes]
            as_json = all((p.world_size or 0) <= _LARGEST_JSON_JOB for p in processes)
            failures = 0
            for (_, port), pid in _services(processes).items():
                try:
                    answer = client.query(pid, port, pids, versions, as_json) or answer
                except NoAnswer as failure:
                    answer, failures = failure, failures + 1
                if isinstance(answer, Status) or failures == _MOST_ATTEMPTS:
                    break
            # With a reused pid, the network and the sockets may have been another job's.
            if any(procfs.stat(p.pid) and not p.is_running() for p in processes):
                answer = None
        finally:
            self._answers.put((job, answer, time.thread_time()))


def _services(processes: list[Process]) -> dict[tuple[int, int], int]:
    """One pid for each network namespace and port. Any of them answers for the whole job."""
    services: dict[tuple[int, int], int] = {}
    for process in processes:
        if port := listeners.port_in(process.environment.get("NCCL_RAS_ADDR")):
            with suppress(OSError):
                network = os.stat(f"/proc/{process.pid}/ns/net").st_ino
                services.setdefault((network, port), process.pid)
    return services


def _report(answer: Status | NoAnswer, sink: Sink, at_ns: int) -> None:
    if isinstance(answer, NoAnswer):
        sink.event(signals.RAS_STATUS, at_ns, failure=answer)
        return
    sink.event(
        signals.RAS_STATUS,
        at_ns,
        communicators=answer.communicators,
        problems=len(answer.problems),
        operations=answer.operations,
    )
    # The largest communicators first: their numbering is most likely the job's own.
    for problem in sorted(answer.problems, key=lambda p: -(p.size or 0))[:_MOST_PROBLEMS]:
        sink.event(
            signals.RAS_PROBLEM,
            at_ns,
            problem.communicator,
            problem=problem.problem,
            operation=problem.operation,
            size=problem.size,
            count=problem.members,
            ranks=",".join(map(str, problem.ranks[:_MOST_RANKS])) or None,
        )
