import queue
import random
from contextlib import contextmanager

import grpc
import pytest
from redis.crc import key_slot

from gpusleuth_controller.ingest import acknowledgements, appender, server
from gpusleuth_controller.store.keys import JOBS, JobKeys
from gpusleuth_controller.store.leases import Lease
from gpusleuth_controller.store.reads import Entry, Store
from gpusleuth_controller.worker.coverage import with_coverage
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_core.batches import Ack, Rank
from gpusleuth_core.rates import TokenBucket
from gpusleuth_core.transport import BATCH_BYTES_LIMIT, MOST_UNACKNOWLEDGED, PUSH_METHOD, SERVICE
from support.servers import free_port
from support.services import empty_batch, pushing, running_ingest, stored_sequences
from support.simulated_job import JOB
from support.waiting import eventually


@pytest.fixture
def channel(redis_server):
    with (
        running_ingest(redis_server, free_port()) as address,
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield channel


def push(channel, *batches):
    return list(pushing(channel)(iter(batches)))


def test_each_job_has_its_own_stream_and_a_batch_is_in_it_when_acknowledged(channel, redis_server):
    successor = JOB._replace(uid="uid-2")
    batches = [empty_batch(1), empty_batch(2, successor), empty_batch(3)]
    assert push(channel, *batches) == [Ack(sequence=1), Ack(sequence=3)]
    assert stored_sequences(redis_server) == [1, 3]
    assert stored_sequences(redis_server, successor) == [2]
    assert Store(redis_server.client).jobs() == {JOB, successor}
    assert redis_server.client.ttl(JobKeys.of(JOB).batches) > 0


def push_bytes(channel, *messages, method=PUSH_METHOD):
    return list(channel.stream_stream(method, bytes, Ack.FromString)(iter(messages)))


@contextmanager
def open_stream(channel):
    """Gives what sends a batch, and the acknowledgements, of which the first has been taken."""
    batches = queue.SimpleQueue()
    acks = pushing(channel)(iter(batches.get, None), timeout=60)
    try:
        batches.put(empty_batch(1))
        assert next(acks) == Ack(sequence=1)
        yield batches.put, acks
    finally:
        batches.put(None)


def test_batches_are_stored_as_they_came(channel, redis_server):
    unknown_field = b"\xfa\x7f\x40" + random.Random(0).randbytes(64)
    batches = [empty_batch(n).SerializeToString() + unknown_field for n in (1, 2, 3)]
    assert push_bytes(channel, *batches)[-1] == Ack(sequence=3)
    stored = [Entry.of(*each) for each in redis_server.client.xrange(JobKeys.of(JOB).batches)]
    assert [entry.data for entry in stored] == batches
    assert [entry.total for entry in stored] == [n * len(batches[0]) for n in (1, 2, 3)]


@pytest.mark.parametrize("method", ["Push", "PushPacked"])
def test_an_old_agent_is_told_to_upgrade(channel, method):
    with pytest.raises(grpc.RpcError) as failure:
        push_bytes(channel, b"batch", method=f"/{SERVICE}/{method}")
    assert failure.value.code() is grpc.StatusCode.FAILED_PRECONDITION
    assert "upgrade the agents with the controller" in failure.value.details()


def test_one_acknowledgement_covers_several_batches_and_needs_no_further_one(channel, redis_server):
    with open_stream(channel) as (send, acks):
        for sequence in (2, 3, 4):
            send(empty_batch(sequence))
        assert next(acks) == Ack(sequence=4)
        assert stored_sequences(redis_server) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "batches",
    [
        [empty_batch(2, is_last=True)],
        [empty_batch(2, waited_ms=1000)],
        [empty_batch(2, version=0)],
        [empty_batch(2 + n) for n in range(MOST_UNACKNOWLEDGED // 2)],
    ],
    ids=["last", "backlog", "refusal", "half of the agent's window"],
)
def test_an_agent_that_needs_an_acknowledgement_gets_it_at_once(channel, monkeypatch, batches):
    monkeypatch.setattr(acknowledgements, "ACK_SECONDS", 3600)
    with open_stream(channel) as (send, acks):
        for batch in batches:
            send(batch)
        assert next(acks).sequence == batches[-1].sequence


def test_no_acknowledgement_covers_a_batch_that_could_not_be_stored(
    channel, redis_server, monkeypatch
):
    monkeypatch.setattr(acknowledgements, "ACK_SECONDS", 3600)
    broken = JOB._replace(name="broken")
    redis_server.client.set(JobKeys.of(broken).batches, "not a stream")
    with open_stream(channel) as (send, acks):
        for batch in (empty_batch(2), empty_batch(3, broken), empty_batch(4, is_last=True)):
            send(batch)
        assert next(acks) == Ack(sequence=2)
        with pytest.raises(grpc.RpcError) as failure:
            next(acks)
    assert failure.value.code() is grpc.StatusCode.UNAVAILABLE


def test_redis_logs_little_more_than_the_batch(channel, redis_server):
    def logged():
        return sum(file.stat().st_size for file in redis_server.folder.rglob("*.incr.aof"))

    batches = [empty_batch(n, ranks=[Rank(pod="p" * 1600)]) for n in range(2, 12)]
    with open_stream(channel) as (send, _):
        before = logged()
        for count, batch in enumerate(batches, 2):  # Each in a write of its own.
            send(batch)
            eventually(lambda n=count: len(stored_sequences(redis_server)) == n, "it", every=0.01)
    assert 0 < (logged() - before) / 10 - batches[1].ByteSize() < 180


def test_an_entry_tells_its_time_although_the_clock_was_set_back(channel, redis_server):
    client, key = redis_server.client, JobKeys.of(JOB).batches
    now = Store(client).now()
    client.xadd(key, {"batch": b"", "at": 0, "total": 700}, id=f"{round(now + 3600) * 1000}-0")
    push(channel, batch := empty_batch(1))
    entry = Entry.of(*client.xrange(key)[-1])
    assert (abs(entry.arrived_at - now) < 60, entry.total) == (True, 700 + batch.ByteSize())


def test_a_bad_batch_is_refused_with_the_cause_and_the_stream_goes_on(channel, redis_server):
    bad = {
        "not 0": {"version": 0},
        "not 1": {"version": 1},
        "not 3": {"version": 3},
        "ranks cannot be read": {"roster": b"x"},
        "one state and one row": {"states": b"ab"},
        "over the limit of 4194304": {"rest": bytes(BATCH_BYTES_LIMIT)},
        "1025 ranks": {"ranks": [Rank(pid=pid) for pid in range(1025)]},
        "must name": {"job": JOB._replace(uid="")},
        "up to 512": {"node": "n" * 513},
        "namespace": {"job": JOB._replace(namespace="../kube-system")},
        "end after": {"start_ns": 1},
        "within an hour": {"start_ns": -(2**63), "end_ns": 2**63 - 1},
    }
    batches = [empty_batch(sequence, **fields) for sequence, fields in enumerate(bad.values(), 1)]
    *refusals, last = push(channel, *batches, empty_batch(100))
    for sequence, (cause, ack) in enumerate(zip(bad, refusals, strict=True), 1):
        assert ack.sequence == sequence
        assert cause in ack.refusal
    assert last == Ack(sequence=100)
    assert set(redis_server.client.keys()) == {
        key.encode() for key in (JOBS, JobKeys.of(JOB).batches)
    }
    assert stored_sequences(redis_server) == [100]


def test_agents_that_share_a_round_trip_each_get_their_own_answer(channel, redis_server):
    jobs = [JOB._replace(name=f"job-{n}") for n in range(4)]
    for pid, job in enumerate(jobs):
        Store(redis_server.client).request_kernels(job, {"node-a": [pid]}, 300)
    redis_server.client.set(JobKeys.of(jobs[0]).batches, "not a stream")
    broken, *streams = (
        pushing(channel)(iter([empty_batch(n, job) for n in range(30)])) for job in jobs
    )
    for pid, acks in enumerate(streams, 1):
        assert list(acks) == [Ack(sequence=n, kernel_pids=[pid]) for n in range(30)]
        assert stored_sequences(redis_server, jobs[pid]) == list(range(30))
    assert broken.code() is grpc.StatusCode.UNAVAILABLE


def test_bytes_that_are_no_batch_are_refused(channel):
    messages = [b"\xff\xff\xff", empty_batch(7).SerializeToString()]
    refused, taken = push_bytes(channel, *messages)
    assert ("not a batch" in refused.refusal, taken) == (True, Ack(sequence=7))


def test_a_full_redis_acknowledges_nothing(channel, redis_server):
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(grpc.RpcError) as failure:
        next(pushing(channel)(iter([empty_batch(1)])))
    assert failure.value.code() is grpc.StatusCode.UNAVAILABLE


def test_a_stream_that_no_worker_reads_is_bounded(channel, redis_server, monkeypatch):
    monkeypatch.setattr(appender, "STREAM_ENTRIES_LIMIT", 50)
    redis_server.client.xadd(JobKeys.of(JOB).batches, {"batch": b""}, id="1000-0")
    push(channel, empty_batch(1))
    assert stored_sequences(redis_server) == [1], "a batch of long ago was kept"
    push(channel, *map(empty_batch, range(2, 401)))
    kept = stored_sequences(redis_server)
    # Redis trims whole blocks of up to 100 entries.
    assert 50 <= len(kept) <= 150
    assert kept[-1] == 400


def test_a_job_over_its_budget_is_shed_and_leaves_room_for_the_others(
    channel, redis_server, monkeypatch
):
    monkeypatch.setattr(appender, "LEAST_BUDGET", 1 << 20)
    client, small = redis_server.client, JOB._replace(name="small")
    client.config_set("maxmemory", 16 << 20)
    large = [empty_batch(n, kernels=bytes(100_000)) for n in range(1, 301)]
    assert sum(batch.ByteSize() for batch in large) > 24 << 20
    held = JobSession(Lease.take(client, JOB, 60), 0)

    def coverage_after_reading():
        stream = client.xrange(JobKeys.of(JOB).batches, b"(" + held.cursor, count=2)
        held.feed(Entry.of(*each) for each in stream)
        held.update_progress()
        return with_coverage(held.progress, (), held.view.sight).coverage

    push(channel, *large[:2], empty_batch(1, small))
    assert coverage_after_reading() != "Shed"
    assert not any(ack.refusal for ack in push(channel, *large[2:], empty_batch(2, small)))
    kept = stored_sequences(redis_server)
    assert kept == list(range(kept[0], 301))
    assert 3 << 20 < len(kept) * large[0].ByteSize() <= 4.2 * (1 << 20)
    assert stored_sequences(redis_server, small) == [1, 2]
    assert coverage_after_reading() == "Shed"


def test_a_jobs_keys_are_versioned_and_share_a_cluster_slot_whatever_its_name():
    keys = JobKeys.of(JOB._replace(name="{}}{"))
    keys = (*keys, keys.past, keys.pods, keys.kernel_requests)
    assert all(key.startswith("gpusleuth:v1:") for key in keys)
    assert len({key_slot(key.encode()) for key in keys}) == 1


def test_a_message_far_over_the_limit_fails_its_stream(channel):
    huge = empty_batch(1, node="n" * 3 * BATCH_BYTES_LIMIT)
    with pytest.raises(grpc.RpcError) as failure:
        push(channel, huge)
    assert failure.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert push(channel, empty_batch(2)) == [Ack(sequence=2)]


def test_a_job_past_the_limit_is_refused_and_the_others_go_on(channel, monkeypatch):
    monkeypatch.setattr(server, "JOBS_LIMIT", 1)
    push(channel, empty_batch(1))
    refused, taken = push(channel, empty_batch(2, JOB._replace(name="other")), empty_batch(3))
    assert ("limit of 1 jobs" in refused.refusal, taken) == (True, Ack(sequence=3))


def test_a_rate_allows_its_burst_and_then_its_pace():
    now = [0.0]
    bucket = TokenBucket(per_second=10, burst=3, clock=lambda: now[0])
    assert [bucket.spend() for _ in range(5)] == [0, 0, 0, 0.1, 0.2]
    now[0] += 3600
    assert [bucket.spend(3), bucket.spend(20)] == [0, 2]
