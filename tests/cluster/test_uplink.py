"""The agent's uplink against the real ingest and a real Redis."""

import logging
import random
import time
from types import SimpleNamespace

import pytest

from gpusleuth_agent.cluster import uplink as uplink_module
from gpusleuth_agent.cluster.backlog import BYTES_LIMIT, Backlog
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_controller.ingest import acknowledgements
from gpusleuth_controller.store.keys import JobKeys
from gpusleuth_core.backoff import LONGEST_SECONDS, Backoff, outages
from gpusleuth_core.batches import Batch, FeatureBatch
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.kube.client import ApiError
from gpusleuth_core.rates import TokenBucket
from gpusleuth_core.recordings import read_recording
from gpusleuth_core.transport import BATCH_BYTES_LIMIT
from support.paths import ROOT
from support.relays import Relay
from support.servers import free_port
from support.services import empty_batch, running_ingest, stored_sequences
from support.simulated_job import JOB
from support.waiting import eventually


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def uplink(port):
    with Uplink(f"127.0.0.1:{port}") as uplink:
        yield uplink


def send(uplink, sequences):
    for sequence in sequences:
        uplink.send(empty_batch(sequence))


def delivered(uplink):
    assert uplink.backlog.wait_empty(60)


class TestTheUplink:
    def test_delivers_in_order_what_was_sent_while_the_controller_was_away(
        self, uplink, redis_server, port, caplog
    ):
        with running_ingest(redis_server, port):
            send(uplink, range(1, 4))
            delivered(uplink)
        send(uplink, range(4, 601))
        eventually(lambda: "will be retried" in caplog.text, "the failure to be noticed")
        with running_ingest(redis_server, port):
            delivered(uplink)
        assert stored_sequences(redis_server) == list(range(1, 601))

    def test_keeps_a_batch_until_redis_has_it(self, uplink, redis_server, port, caplog):
        with running_ingest(redis_server, port):
            send(uplink, [1])
            delivered(uplink)
            redis_server.kill()
            send(uplink, [2, 3])
            eventually(lambda: "cannot store batches" in caplog.text, "the failure")
            assert len(uplink.backlog) == 2
            redis_server.start()
            delivered(uplink)
        assert stored_sequences(redis_server) == [1, 2, 3]

    def test_counts_what_can_never_be_stored_and_goes_on(self, uplink, redis_server, port, caplog):
        with running_ingest(redis_server, port):
            uplink.send(empty_batch(1, version=99))
            uplink.send(empty_batch(2, node="n" * 3 * BATCH_BYTES_LIMIT))
            send(uplink, [3])
            delivered(uplink)
        assert (stored_sequences(redis_server), uplink.refused) == ([3], 2)
        assert uplink.delivered == 1
        assert "Batches lost" in caplog.text

    def test_gives_up_on_a_connection_that_has_fallen_silent(
        self, redis_server, port, monkeypatch, caplog
    ):
        monkeypatch.setattr(uplink_module, "ANSWER_SECONDS", 1)
        with (
            running_ingest(redis_server, port),
            Relay(port) as relay,
            Uplink(relay.address) as uplink,
        ):
            send(uplink, [1])
            delivered(uplink)
            relay.cut()
            relay.mend()
            send(uplink, [2])
            delivered(uplink)
        assert "it does not answer" in caplog.text
        assert set(stored_sequences(redis_server)) == {1, 2}

    def test_is_slowed_down_past_its_rate_and_loses_nothing(
        self, uplink, redis_server, port, monkeypatch
    ):
        pauses = []

        class StoppedClock(TokenBucket):
            def __init__(self, per_second, burst):
                super().__init__(per_second, 3 * 4096, clock=lambda: 0)

            def spend(self, amount):
                pauses.append(super().spend(amount))
                return pauses[-1]

        monkeypatch.setattr("gpusleuth_controller.ingest.server.TokenBucket", StoppedClock)
        with running_ingest(redis_server, port):
            send(uplink, range(1, 7))
            delivered(uplink)
        assert pauses[:5] == [0, 0, 0, 1 / 1024, 2 / 1024]
        assert stored_sequences(redis_server) == list(range(1, 7))

    def test_says_how_long_a_batch_waited(self, uplink, redis_server, port):
        batch = empty_batch(1, rest=bytes(100_000))
        with running_ingest(redis_server, port):
            uplink.backlog.add(1, batch.SerializeToString(), time.monotonic() - 100)
            delivered(uplink)
        [(_, fields)] = redis_server.client.xrange(JobKeys.of(JOB).batches)
        stored = Batch.FromString(fields[b"batch"])
        assert (stored.rest, stored.waited_ms // 100_000) == (batch.rest, 1)

    def test_has_the_rest_acknowledged_when_it_stops(self, redis_server, port, monkeypatch):
        monkeypatch.setattr(acknowledgements, "ACK_SECONDS", 3600)
        with running_ingest(redis_server, port) as address, Uplink(address) as uplink:
            send(uplink, range(1, 5))
            eventually(lambda: len(stored_sequences(redis_server)) == 4, "the batches")
            assert len(uplink.backlog) >= 3
        assert (len(uplink.backlog), uplink.delivered) == (0, 4)

    def test_says_that_its_controller_is_too_old(
        self, uplink, redis_server, port, monkeypatch, caplog
    ):
        monkeypatch.setattr("gpusleuth_controller.ingest.server.PUSH", "PushPacked")
        with running_ingest(redis_server, port):
            caplog.set_level("DEBUG", uplink_module.log.name)
            send(uplink, [1])
            eventually(lambda: "upgrade the controller" in caplog.text, "the advice")


class TestTheBacklog:
    def test_holds_ten_minutes_of_a_node_with_sixteen_real_ranks(self):
        recording = read_recording(ROOT / "tests/recordings/h100-nccl-healthy.rec")
        pairs = [a.batch.SerializeToString() for a in recording if len(a.batch.ranks) == 2]
        # From different times, since copies of one batch would compress far too well.
        agent, backlog = Summarisers(), Backlog()
        for number in range(1200):
            some = (pairs[(number + 9 * k) % len(pairs)] for k in range(8))
            window = FeatureBatch.FromString(b"".join(some))
            for pid, rank in enumerate(window.ranks):
                rank.pid = pid
            backlog.add(number, agent.summarise(window).SerializeToString(), now=number / 2)
        assert (len(backlog), backlog.dropped) == (1200, 0)

    def test_drops_the_oldest_when_full(self):
        backlog = Backlog(bytes_limit=30)
        for sequence in range(1, 6):
            backlog.add(sequence, bytes(10), now=0)
        assert (backlog.next_after(0, timeout=0)[0], len(backlog), backlog.dropped) == (3, 3, 2)

    def test_a_job_that_floods_it_loses_only_its_own_batches(self):
        uplink, noise = Uplink(f"127.0.0.1:{free_port()}"), random.Random(0).randbytes(1 << 20)
        for sequence in range(1, 101):
            batch = Batch(sequence=sequence)
            batch.job.uid, batch.node = ("flood", noise.hex()) if sequence % 2 else ("quiet", "a")
            uplink.send(batch)
        backlog = uplink.backlog
        kept = {backlog.next_after(sequence, timeout=0).sequence for sequence in range(100)}
        assert backlog.size <= BYTES_LIMIT and backlog.dropped > 10
        assert kept == {*range(2, 101, 2), *range(1 + 2 * backlog.dropped, 100, 2)}

    def test_drops_what_is_over_ten_minutes_old(self):
        backlog = Backlog()
        for sequence, now in ((1, 0), (2, 2), (3, 601)):
            backlog.add(sequence, b"batch", now)
        assert (backlog.next_after(0, timeout=0)[0], backlog.dropped) == (2, 1)

    def test_an_acknowledged_batch_frees_its_room(self):
        backlog = Backlog(bytes_limit=10)
        backlog.add(1, bytes(10), now=0)
        backlog.remove(1)
        backlog.remove(1)
        backlog.add(2, bytes(10), now=0)
        assert (len(backlog), backlog.dropped) == (1, 0)


def test_retries_back_off_with_jitter_and_an_outage_is_logged_once(caplog):
    backoff = Backoff(logging.getLogger("test"), "Sending")
    waits = [backoff.failed("no answer") for _ in range(20)]
    assert waits[0] < waits[2] < waits[4]
    assert all(LONGEST_SECONDS / 2 <= wait <= LONGEST_SECONDS for wait in waits[10:])
    assert len(set(waits[10:])) > 1
    assert len(caplog.records) == 1
    backoff.succeeded()
    assert backoff.failed("no answer") < waits[2]


def test_an_outage_counts_only_while_it_is_being_retried(monkeypatch):
    now, log = [0.0], logging.getLogger("lapsing")
    monkeypatch.setattr("gpusleuth_core.backoff.time", SimpleNamespace(monotonic=lambda: now[0]))
    abandoned, lasting, asked_to_wait = (Backoff(log, "", is_lasting=n == 1) for n in range(3))
    abandoned.failed("no answer")
    lasting.failed("no certificate")
    assert 60 < asked_to_wait.failed(ApiError("busy", 429, {"retryAfterSeconds": 60})) < 61
    counts = []
    for now[0] in (20, 80, 100):
        counts.append(outages()["lapsing"])
    assert counts == [3, 2, 1]
