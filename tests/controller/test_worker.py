"""Workers with a real Redis and the real diagnosis, on a simulated job's batches."""

import math
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.store.connections import connect
from gpusleuth_controller.store.keys import JOBS, JobKeys, encode_job
from gpusleuth_controller.store.leases import Lease
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker.job_loop import JobLoop, Pace
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_controller.worker.replica import Worker
from gpusleuth_core.findings import Cause
from gpusleuth_core.kube.monitored_jobs import MonitoredJob, Pod, Progress
from gpusleuth_core.signals import scheduler
from gpusleuth_core.vitals import Vitals
from support.services import running
from support.simulated_job import JOB, START, SimulatedJob
from support.waiting import eventually

QUICK = Pace(upkeep=0.1, lease=300, save=0.1, settle=0, linger=0.1)
KEPT = 2 * (2 * 8 + 1)  # For a successor: two nodes' batches of the last eight seconds.


class StreamedJob(SimulatedJob):
    """Its virtual clock starts at Redis's present, or `age` seconds before that."""

    def __init__(self, client, age=0, job=JOB):
        super().__init__(job=job)
        self._client, self.keys = client, JobKeys.of(job)
        self._shift = Store(client).now() - age - START

    def stream(self, seconds, at_once=False):
        client = self._client
        self._client = client.pipeline() if at_once else client
        for batch, at in self.batches(seconds):
            self._arrived_ms = round((at + self._shift) * 1000)
            self.append(batch.SerializeToString())
        self._client.sadd(JOBS, encode_job(self.job))
        if at_once:
            self._last, self._client = self._client.execute()[-2], client

    def append(self, data):
        entry = {"batch": data}
        self._last = self._client.xadd(self.keys.batches, entry, f"{self._arrived_ms}-*")

    def fall_ill(self):
        self.stream(30)
        self.ranks[2].neighbour = 0.5
        self.stream(10)

    def recover(self):
        self.ranks[2].heal()
        self.stream(15)

    def wait_saved(self):
        eventually(lambda: self._client.hget(self.keys.state, "cursor") == self._last, "the save")

    def outbox(self):
        resources = map(msgspec.json.decode, self._client.hvals(self.keys.outbox))
        statuses = (resource["status"] for resource in resources)
        return [(s["phase"], s["cause"], s["culprit"].get("rank")) for s in statuses]


ACTIVE, RESOLVED = [("Active", "CPUInterference", 2)], [("Resolved", "CPUInterference", 2)]


@pytest.fixture
def client(redis_server):
    return redis_server.client


@contextmanager
def working(
    client, is_monitored=lambda job: True, announce=lambda lease: None, settings={}.get, **pace
):
    worker = Worker(
        Store(client), is_monitored, announce, replace(QUICK, **pace), settings=settings
    )
    with running(worker.run):
        yield worker


def wait_progress(worker, progress):
    eventually(lambda: [held.progress for held in worker.held()] == [progress], progress)


def test_a_finding_is_saved_and_announced_at_once_and_the_stream_is_trimmed(client):
    job, announced = StreamedJob(client), []
    with working(client, announce=lambda _: announced.append(job.outbox()), save=300) as worker:
        job.stream(2)
        wait_progress(worker, Progress(4, 4, "4/4", "Learning"))
        job.fall_ill()
        eventually(lambda: ACTIVE in announced, "the finding")
        wait_progress(worker, Progress(4, 4, "4/4", "Ready"))
        job.recover()
        eventually(lambda: RESOLVED in announced, "its end")
        eventually(
            lambda: not client.xread({job.keys.batches: worker.held()[0].cursor}), "the rest"
        )
    assert client.xlen(job.keys.batches) == KEPT + 2, "its new baseline begins a window earlier"
    assert not client.exists(job.keys.lease), "a worker that stops should let its jobs go"


def test_a_calm_job_is_saved_once_its_batches_outweigh_its_snapshot_or_it_falls_silent(client):
    job, store = StreamedJob(client), Store(client)
    loop = JobLoop(
        store,
        replace(QUICK, upkeep=10, save=0, calm_save=3600),
        is_monitored=lambda job: True,
        settings={}.get,
        announce=print,
        vitals=Vitals(),
    )
    held = JobSession(Lease.take(client, JOB, 300), 0)

    def is_saved_after(seconds):
        job.stream(seconds)
        entries = store.read({job.keys.batches: held.cursor}, 0.01).get(job.keys.batches, [])
        held.kept_up_at, started = 0, time.monotonic() + (0 if entries else 10)
        loop.tend(held, entries, store.now(), started)
        return client.hget(job.keys.state, "cursor") == held.cursor

    assert [is_saved_after(seconds) for seconds in (30, 1, 1, 0)] == [True, False, False, True]
    assert [is_saved_after(seconds) for seconds in (1, 600)] == [False, True]


def test_a_successor_resumes_the_model_and_the_open_finding(client):
    job = StreamedJob(client)
    job.fall_ill()
    with working(client):
        job.wait_saved()
    [name] = client.hkeys(job.keys.outbox)
    job.stream(2)
    announced = []
    with working(client, announce=announced.append) as successor:
        wait_progress(successor, Progress(4, 4, "4/4", "Ready"))
        assert announced, "what its predecessor left unpublished was not announced"
        job.recover()
        job.wait_saved()
    assert (client.hkeys(job.keys.outbox), job.outbox()) == ([name], RESOLVED)


def test_a_worker_whose_job_was_taken_lets_go_and_later_resumes_from_redis(client):
    job = StreamedJob(client)
    job.stream(5)
    with working(client) as worker:
        job.wait_saved()
        client.set(job.keys.lease, "another worker")
        state = client.hgetall(job.keys.state)
        job.fall_ill()
        eventually(lambda: not worker.held(), "the worker to let go")
        assert (client.hgetall(job.keys.state), job.outbox()) == (state, [])
        client.delete(job.keys.lease)
        job.wait_saved()
    assert job.outbox() == ACTIVE


def test_a_worker_outlasts_a_restart_of_redis(client, redis_server, caplog):
    job = StreamedJob(client)
    job.fall_ill()
    with working(connect(redis_server.url)):
        job.wait_saved()
        redis_server.kill()
        eventually(lambda: "will be retried" in caplog.text, "the outage to be noticed")
        redis_server.start()
        job.recover()
        job.wait_saved()
    assert job.outbox() == RESOLVED


def test_a_silent_jobs_finding_resolves_but_not_before_agents_could_reconnect(client):
    job = StreamedJob(client, age=3600)
    job.fall_ill()
    with working(client, settle=300) as worker:
        job.wait_saved()
        [held] = worker.held()
        eventually(lambda: held.saved_at > held.heard_at + 5 * QUICK.upkeep, "some silence")
        assert job.outbox() == ACTIVE
    with working(client) as worker:
        eventually(lambda: job.outbox() == RESOLVED, "the finding to resolve")
        wait_progress(worker, Progress())


def test_a_job_that_has_gone_is_resolved_and_deleted_once_that_is_published(client):
    job, monitored = StreamedJob(client), {JOB}
    job.fall_ill()
    with working(client, monitored.__contains__):
        job.wait_saved()
        assert job.outbox() == ACTIVE
        monitored.clear()
        eventually(lambda: job.outbox() == RESOLVED, "the finding to resolve")
        assert Store(client).jobs() == {JOB}
        client.delete(job.keys.outbox)
        eventually(lambda: not client.keys(), "the job's keys to go")


def test_a_job_that_went_while_its_agents_were_cut_off_waits_for_their_backlog(client):
    job = StreamedJob(client, age=60)
    monitored = {JOB: MonitoredJob("llama", JOB, (Pod("pod-0", "uid", "node-0"),))}
    job.stream(30)
    with working(client, monitored.__contains__, settings=monitored.get, cut_off=0.1) as worker:
        job.wait_saved()
        [held] = worker.held()
        eventually(lambda: held.is_cut_off, "the silence to be noticed")
        monitored.clear()
        eventually(lambda: held.awaits_backlog, "the job to end")
        job.ranks[2].data = 0.1  # Which only its healthy past can show.
        job.stream(8, at_once=True)
        eventually(lambda: job.outbox() == [("Resolved", "DataLoaderStall", 2)], "the finding")
        client.delete(job.keys.outbox)
        eventually(lambda: not client.keys(), "the job's keys to go")


def test_an_unreadable_snapshot_means_relearning_and_disowns_its_findings(client):
    job = StreamedJob(client)
    client.hset(job.keys.state, mapping={"snapshot": b"\xc1", "active": b'["old"]'})
    job.stream(30)
    assert Store(client).tracked_findings() == {(JOB.namespace, "old")}
    with working(client) as worker:
        job.wait_saved()
        wait_progress(worker, Progress(4, 4, "4/4", "Ready"))
    assert Store(client).tracked_findings() == set()


def test_a_corrupt_batch_stops_neither_its_job_nor_another(client, caplog):
    jobs = [StreamedJob(client), StreamedJob(client, job=JOB._replace(name="other"))]
    jobs[0].stream(1)
    for _ in range(3):
        jobs[0].append(b"\xff\xff")
    with working(client):
        for job in jobs:
            job.fall_ill()
            job.wait_saved()
    assert [job.outbox() for job in jobs] == [ACTIVE, ACTIVE]
    assert caplog.text.count("skipped an input") == 1


def test_every_batchs_delay_is_measured_and_a_lasting_bad_signal_is_counted_in_full(client):
    job, vitals = StreamedJob(client, age=20), Vitals()
    job.ranks[0].signals = {scheduler.CPU_STEAL: math.nan}
    job.stream(5)
    worker = Worker(Store(client), lambda job: True, lambda lease: None, QUICK, vitals=vitals)
    with running(worker.run):
        job.wait_saved()
    figure = vitals.registry.get_sample_value
    assert figure("gpusleuth_worker_values_skipped_total") == 10
    assert figure("gpusleuth_worker_delay_seconds_count") == 20
    assert figure("gpusleuth_worker_delay_seconds_bucket", {"le": "10.0"}) == 0


def named(client, count):
    return [StreamedJob(client, job=JOB._replace(name=f"job-{n}")) for n in range(count)]


def names(worker):
    return {held.lease.job.name for held in worker.held()}


def test_a_new_replica_takes_over_calm_jobs_and_gives_them_back_when_it_stops(client):
    ill, *calm = jobs = named(client, 4)
    ill.fall_ill()
    for job in calm:
        job.stream(1)
    with working(client, stay=0) as first:
        for job in jobs:
            job.wait_saved()
        eventually(lambda: [held.ranks for held in first.held()] == [4] * 4, "the jobs' sizes")
        with working(client, stay=0) as second:
            eventually(lambda: (len(names(first)), len(names(second))) == (2, 2), "even loads")
            assert len(names(first) | names(second)) == 4
            assert ill.job.name in names(first)
        eventually(lambda: len(names(first)) == 4, "the jobs to return")
    assert ill.outbox() == ACTIVE


def test_a_replica_that_is_always_busy_still_sheds_jobs(client, monkeypatch):
    jobs, tick = named(client, 4), JobSession.tick
    monkeypatch.setattr(
        JobSession, "tick", lambda *them: (time.sleep(2 * QUICK.upkeep), tick(*them))
    )
    for job in jobs:
        job.stream(1)
    with working(client, stay=0) as first:
        eventually(lambda: [held.ranks for held in first.held()] == [4] * 4, "the jobs' sizes")
        with working(client, stay=0) as second:
            eventually(lambda: (len(names(first)), len(names(second))) == (2, 2), "even loads")


def test_a_job_whose_diagnosis_takes_long_holds_up_no_other_and_keeps_its_lease(
    client, monkeypatch
):
    (slow, other), begun, may_end = named(client, 2), threading.Event(), threading.Event()
    feed = Diagnoser.feed

    def slow_feed(diagnoser, batch, *more):
        if batch.job.name == slow.job.name:
            begun.set()
            may_end.wait(120)
        return feed(diagnoser, batch, *more)

    monkeypatch.setattr(Diagnoser, "feed", slow_feed)
    slow.stream(1)
    with working(client):
        try:
            assert begun.wait(60)
            client.pexpire(slow.keys.lease, 100_000)
            other.fall_ill()
            eventually(lambda: other.outbox() == ACTIVE, "the other job's finding")
            eventually(lambda: client.pttl(slow.keys.lease) > 100_000, "a renewal")
        finally:
            may_end.set()
        slow.wait_saved()


def test_a_full_redis_is_drained_by_a_worker_that_starts_afterwards(client):
    job = StreamedJob(client)
    job.fall_ill()
    client.sadd(JOBS, b"not a job")
    client.config_set("maxmemory", 1)
    with working(client):
        job.wait_saved()
    assert (job.outbox(), client.xlen(job.keys.batches)) == (ACTIVE, KEPT)


def test_a_jobs_own_settings_apply_and_follow_its_resource(client):
    job = StreamedJob(client)
    settings = {JOB: MonitoredJob("llama", JOB, (), muted_causes=(Cause.CPU_INTERFERENCE,))}
    job.fall_ill()
    with working(client, settings=settings.get) as worker:
        job.wait_saved()
        assert job.outbox() == []
        settings[JOB] = MonitoredJob("llama", JOB, ())
        job.stream(3)
        eventually(lambda: job.outbox() == ACTIVE, "the finding")
        paces = eventually(lambda: worker.held()[0].view.paces, "the ranks' paces")
    assert sorted(row.rank for row in paces.ranks) == [0, 1, 2, 3]


@pytest.mark.long
def test_what_a_job_takes_of_redis_stops_growing(client):
    job, sizes = StreamedJob(client), []
    with working(client):
        for _ in range(6):
            job.stream(300)
            job.wait_saved()
            sizes.append(sum(client.memory_usage(key, samples=0) or 0 for key in job.keys))
    assert max(sizes) < 100_000 + KEPT * 2000
    assert max(sizes[3:]) < 1.2 * max(sizes[:3])
