import pytest

from gpusleuth_controller.store.keys import JOBS, encode_job
from gpusleuth_controller.store.leases import START, Lease, LeaseLost, Legacy
from support.simulated_job import JOB
from support.waiting import eventually


@pytest.fixture
def client(redis_server):
    return redis_server.client


@pytest.fixture
def lease(client):
    return Lease.take(client, JOB, seconds=300)


def test_a_job_has_one_holder_until_it_lets_go(client, lease):
    assert Lease.take(client, JOB, 300) is None
    lease.release()
    assert Lease.take(client, JOB, 300)


def test_a_worker_whose_lease_ran_out_can_write_nothing(client):
    stalled = Lease.take(client, JOB, seconds=0.05)
    successor = eventually(lambda: Lease.take(client, JOB, 300), "the lease to run out")
    successor.save(b"new", b"5-0", ["finding"], {"finding": b"resolved"})
    before = {key: client.dump(key) for key in client.scan_iter()}
    for write in (
        lambda: stalled.save(b"old", b"1-0", [], {"finding": b"active"}),
        lambda: stalled.published("finding", b"resolved"),
        lambda: stalled.retire(b"5-0"),
        stalled.renew,
        stalled.release,
        stalled.check,
    ):
        with pytest.raises(LeaseLost):
            write()
    assert {key: client.dump(key) for key in client.scan_iter()} == before
    assert successor.load() == (b"new", b"5-0")


def test_a_save_trims_only_the_batches_that_the_snapshot_holds(client, lease):
    ids = [client.xadd(lease.keys.batches, {"batch": b""}) for _ in range(5)]
    lease.save(b"snapshot", ids[2], [], {})
    assert [entry_id for entry_id, _ in client.xrange(lease.keys.batches)] == ids[2:]


def test_a_full_redis_still_takes_the_save_that_makes_room(client, lease):
    ids = [client.xadd(lease.keys.batches, {"batch": b""}) for _ in range(5)]
    client.config_set("maxmemory", 1)
    lease.renew()
    lease.save(b"snapshot", ids[-1], [], {"finding": b"resolved"})
    assert (client.xlen(lease.keys.batches), lease.unpublished()) == (1, {"finding": b"resolved"})


def test_a_finding_that_changed_while_being_published_stays_in_the_outbox(lease):
    lease.save(b"", START, [], {"finding": b"active"})
    lease.save(b"", START, [], {"finding": b"resolved"})
    lease.published("finding", b"active")
    assert lease.unpublished() == {"finding": b"resolved"}


def test_a_job_is_deleted_only_once_nothing_would_be_lost(client, lease):
    client.sadd(JOBS, encode_job(JOB))
    first = client.xadd(lease.keys.batches, {"batch": b""})
    lease.save(b"", first, [], {"finding": b"resolved"})
    assert not lease.retire(first)
    lease.published("finding", b"resolved")
    second = client.xadd(lease.keys.batches, {"batch": b""})
    assert not lease.retire(first)
    assert lease.retire(second)
    assert client.keys() == []


def test_the_batches_before_a_finding_are_copied_however_long_ago_the_last_save_was(redis_server):
    lease, pipeline = Lease.take(redis_server.client, JOB, 60), redis_server.client.pipeline()
    for at in range(100_000, 130_001, 10):  # Half a minute of 50 nodes.
        pipeline.xadd(lease.keys.batches, {"batch": b""}, f"{at}-0")
    pipeline.execute()
    lease.save(b"snapshot", b"130000-0", ["finding"], {}, legacy=Legacy(122, 120))
    copied = [entry_id for entry_id, _ in redis_server.client.xrange(lease.keys.past)]
    assert (copied[0], copied[-1]) == (b"115000-0", b"130000-0")
