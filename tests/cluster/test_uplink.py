"""The agent's uplink against the real ingest and a real Redis."""

import logging
import time

import pytest

from gpusleuth_agent.cluster import uplink as uplink_module
from gpusleuth_agent.cluster.backlog import Backlog
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_controller.keys import JobKeys
from gpusleuth_core.backoff import LONGEST_SECONDS, Backoff
from gpusleuth_core.batches import FeatureBatch, Rank
from gpusleuth_core.transport import BATCH_BYTES_LIMIT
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

    def test_compresses_and_says_how_long_a_batch_waited(self, redis_server, port):
        batch = empty_batch(1, ranks=[Rank(pod="p" * 100_000)])
        with (
            running_ingest(redis_server, port),
            Relay(port) as relay,
            Uplink(relay.address) as uplink,
        ):
            uplink.backlog.add(1, batch.SerializeToString(), time.monotonic() - 100)
            delivered(uplink)
        [(_, fields)] = redis_server.client.xrange(JobKeys.of(JOB).batches)
        stored = FeatureBatch.FromString(fields[b"batch"])
        assert (stored.ranks, stored.waited_ms // 100_000) == (batch.ranks, 1)
        assert relay.bytes_relayed < 5000


class TestTheBacklog:
    def test_holds_five_minutes_at_ten_times_a_healthy_nodes_traffic(self):
        backlog, batch = Backlog(), bytes(50_000)
        for window in range(1, 601):
            backlog.add(window, batch, now=window / 2)
        assert (len(backlog), backlog.dropped) == (600, 0)

    def test_drops_the_oldest_when_full(self):
        backlog = Backlog(bytes_limit=30)
        for sequence in range(1, 6):
            backlog.add(sequence, bytes(10), now=0)
        assert (backlog.next_after(0, timeout=0)[0], len(backlog), backlog.dropped) == (3, 3, 2)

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
