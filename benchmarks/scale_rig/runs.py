"""One run: jobs stream to a new controller and Redis, first healthy and then with faults."""

import math
import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from gpusleuth_controller.ingest.acknowledgements import ACK_SECONDS
from gpusleuth_controller.store.reads import Store
from gpusleuth_core.findings import seconds_of
from scale_rig.agents import Agents, Message, messages_of
from scale_rig.footage import footage
from scale_rig.jobs import one_job, small_jobs
from scale_rig.nodes import RANKS_PER_NODE, WINDOW, Job, Node
from scale_rig.rig import cpu_seconds
from scale_rig.scoring import Score, score
from scale_rig.stops import stops
from support.waiting import eventually

# A younger job is still compared with its peers, and has less history in memory.
WARM_UP = 18.0
_BETWEEN_FAULTS = 6.5
_REPLICA_SETTLES, _REPLICA_MEASURED = 12.0, 6.0
_HEALTHY_SECONDS = 20.0  # They take in a round of calm jobs' snapshots.
# In real time, 99% of batches are stored, and then diagnosed, within this many seconds.
_IN_TIME = 2.0
_STANDSTILL_SECONDS = 30.0


@dataclass
class Run:
    nodes: int
    job_size: int  # In nodes.
    faults: int = 1  # Of one large job, one after the other.
    adds_replica: bool = False
    warm_up: float = WARM_UP
    has_stops: bool = False  # In place of slowdowns.
    # The growth of the figures while all is healthy, and from then until the faults' end.
    healthy: Counter = field(default_factory=Counter)
    faulty: Counter = field(default_factory=Counter)
    whole: Counter = field(default_factory=Counter)  # From the start until the faults' end.
    shared: list = field(default_factory=list)  # The same for each of two replicas.
    idle_bytes: int = 0
    controller_bytes: int = 0
    redis_bytes: int = 0
    waits: list = field(default_factory=list)
    score: Score | None = None
    lost: int = 0  # Batches that were never diagnosed.
    errors: int = 0
    leases_lost: int = 0

    @property
    def is_one_job(self):
        return self.nodes == self.job_size

    @property
    def fault_at(self):
        return self.warm_up + _HEALTHY_SECONDS

    @property
    def is_real_time(self):
        delay = max(percentile(figures, 0.99) for figures in (self.healthy, self.faulty))
        return max(delay, self.wait - ACK_SECONDS) <= _IN_TIME and not self.lost

    @property
    def wait(self):
        """The 99th percentile, from a batch's being due until its acknowledgement."""
        return self.waits[int(0.99 * len(self.waits))]

    @property
    def _kinds(self):
        return stops() if self.has_stops else footage().faults

    @property
    def _fault_starts(self):
        interval = self._kinds[0].seconds + _BETWEEN_FAULTS
        return [self.fault_at + number * interval for number in range(self.faults)]

    @property
    def healthy_rank_hours(self):
        jobs = self.nodes // self.job_size
        faulty = self.score.planted * self._kinds[0].seconds / jobs
        return self.nodes * RANKS_PER_NODE * (self.seconds - faulty) / 3600

    @property
    def faults_end(self):
        return self._fault_starts[-1] + self._kinds[0].seconds + WINDOW

    @property
    def seconds(self):
        return self.faults_end + self.adds_replica * (_REPLICA_SETTLES + _REPLICA_MEASURED)

    def jobs(self, namespace):
        if not self.is_one_job:
            faults = self.fault_at, self._kinds
            return small_jobs(namespace, self.nodes, self.seconds, *faults, self.job_size)
        return one_job(namespace, self.nodes, self.seconds, self._fault_starts, self._kinds)


def percentile(figures, share):
    """The bound of the histogram's bucket in which it lies."""
    bounds = sorted(key for key in figures if isinstance(key, float))
    return next(bound for bound in bounds if figures[bound] >= share * figures[math.inf])


def _growth(earlier, later):
    return Counter({key: later[key] - earlier[key] for key in later})


_nodes: list[Node] = []  # For the processes that make their messages, which inherit it.


def _messages_of_node(number: int, seconds: float) -> list[Message]:
    return list(messages_of(_nodes[number].batches(seconds)))


def _make_messages(jobs: list[Job], seconds: float) -> list[Message]:
    """All of them, in order, on every core and before the clock starts."""
    _nodes[:] = [node for job in jobs for node in job.nodes]
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(cores, context) as pool:
        made = pool.map(_messages_of_node, range(len(_nodes)), [seconds] * len(_nodes))
        return sorted(message for messages in made for message in messages)


def perform(run, rig):
    namespace = rig.cluster.new_namespace().name
    jobs, tokens = run.jobs(namespace), rig.tokens(run.nodes)
    messages = _make_messages(jobs, run.seconds)
    with ExitStack() as stack:
        stack.enter_context(rig.monitoring(jobs))
        redis = stack.enter_context(rig.redis())
        controllers = [stack.enter_context(rig.controller(redis))]
        run.idle_bytes, empty = controllers[0].figures()["resident"], _redis_bytes(redis)
        seen = rig.watch_findings(namespace)
        agents = stack.enter_context(
            closing(Agents(controllers[0].port, rig.authority.pem, tokens))
        )
        agents.listen(time.monotonic() + 1 + run.nodes / 250)  # Their tokens are being reviewed.
        meter = stack.enter_context(ThreadPoolExecutor(1))

        def read():
            figures = [controller.figures() for controller in controllers]
            figures[0].update(
                at=time.monotonic(),
                redis_cpu=cpu_seconds(redis),
                sender_cpu=time.process_time(),
                logged=redis.client.info("persistence")["aof_current_size"],
                traffic=agents.traffic(),
            )
            return figures

        def add_replica():
            controllers.append(stack.enter_context(rig.controller(redis)))

        def weigh_redis():
            run.redis_bytes = max(run.redis_bytes, _redis_bytes(redis) - empty)

        chores = [(at, read) for at in (run.warm_up, run.fault_at, run.faults_end)]
        chores += [
            (at + WINDOW / 2, weigh_redis) for at in range(int(run.warm_up), int(run.faults_end))
        ]
        if run.adds_replica:
            chores += [(run.faults_end + WINDOW / 2, add_replica)]
            chores += [(at, read) for at in (run.seconds - _REPLICA_MEASURED, run.seconds)]
        chores.sort(key=lambda chore: chore[0], reverse=True)
        [at_start] = read()
        start, redis_start, results = time.monotonic(), Store(redis.client).now(), []
        unix_start = time.time()
        for message in messages:
            if chores and message.due >= chores[-1][0]:
                if (when := chores[-1][0]) == run.warm_up:
                    agents.waits.clear()
                elif when == run.faults_end:
                    run.waits = sorted(agents.waits)
                results.append(meter.submit(chores.pop()[1]))
            agents.send(message, start + message.due)
        agents.wait_answered()
        readings = [reading for result in results if (reading := result.result())]
        run.lost = _await_diagnosis(controllers, len(messages))
        last = read()
        run.errors = sum(
            each["worker_errors_total"] + each["worker_values_skipped_total"] for each in last
        )
        run.leases_lost = sum(each["worker_leases_lost_total"] for each in last)
        _await_publishing(Store(redis.client), seen)
    (grown, *_), (before, *_), (after, *_), *later = readings
    run.healthy, run.faulty = _growth(grown, before), _growth(before, after)
    run.whole = _growth(at_start, after)
    run.controller_bytes = max(before["resident"], after["resident"]) - run.idle_bytes
    if run.adds_replica:
        run.shared = [(_growth(a, b), b["worker_jobs"]) for a, b in zip(*later, strict=True)]
    reports = [
        (at, finding, seen_at - unix_start - at)
        for seen_at, finding in seen
        for at in [seconds_of(finding.status.detected_at) - redis_start]
    ]
    run.score = score(jobs, reports)


def _redis_bytes(redis):
    return redis.client.info("memory")["used_memory"]


def _await_diagnosis(controllers, sent):
    """Gives how many batches were lost. An overloaded controller may take minutes."""
    so_far, moved_at = 0, time.monotonic()
    while so_far < sent and time.monotonic() - moved_at < _STANDSTILL_SECONDS:
        time.sleep(1)
        if (now := sum(each.figures()[math.inf] for each in controllers)) > so_far:
            so_far, moved_at = now, time.monotonic()
    return max(sent - so_far, 0)


def _await_publishing(store, seen):
    """A storm of findings is written at a limited rate."""

    def is_done():
        names = {finding.name for _, finding in seen}
        return all(name in names for _, name in store.tracked_findings())

    eventually(is_done, "every finding to be published", timeout=120, every=0.5)
