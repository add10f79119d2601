"""A successor can name causes even if the job's healthy batches have left the stream."""

# ruff: noqa: F811

import itertools

import lz4.block
import msgspec
import pytest

from gpusleuth_controller.diagnosis.slowdown import baseline
from gpusleuth_controller.diagnosis.slowdown.baseline import Span
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_core.batches import Rank
from gpusleuth_core.columns.conversion import expand
from support.feeding import numbers_of
from support.paths import ROOT
from support.scenes import NODES, client, scene  # noqa: F401

EVER = [Span(0, 0, 1e10)]


def take_over(scene):
    scene.held = JobSession(scene.held.lease, taken_at=0)


@pytest.mark.parametrize("takeovers", [1, 2])
def test_a_slowdown_that_began_while_redis_was_full_has_its_cause(scene, takeovers):
    scene.job.ranks[1].data = 0.2
    for _ in range(takeovers):
        scene.fill_redis(12)
        take_over(scene)
    scene.run(20)
    assert scene.story() == [("Active", "Slowdown", "DataLoaderStall", 1)]


def test_a_healthy_job_leaves_none(scene):
    for _ in range(6):
        scene.run(5)
        scene.held.save()
        assert scene.held.lease.healthy_past() == b""


def test_it_goes_when_the_job_has_recovered(scene):
    scene.fall_ill()
    scene.run(30)
    scene.held.save()
    assert scene.held.lease.healthy_past()
    scene.recover()
    scene.held.save()
    assert scene.held.lease.healthy_past() == b""


def test_it_is_bounded(scene, monkeypatch):
    scene.fill_redis(12)
    history, whole = scene.held._diagnoser._membership.history, scene.held.lease.healthy_past()
    everything = baseline.pack(history, EVER)
    assert 0 < len(whole) <= len(everything)
    monkeypatch.setattr(baseline, "_MOST_BYTES", len(everything) // 4)
    latest = list(baseline.unpack(baseline.pack(history, EVER)))
    every = list(baseline.unpack(everything))
    assert 0 < len(latest) < len(every) / 2
    assert latest == every[-len(latest) :]


def stored_with(rank, shared=b""):
    times = {"start_ns": 0, "end_ns": 1, "offset": 0.0}
    parts = {"shared": shared, "has_events": False, "ranks": {1001: (rank, 0.0)}}
    return msgspec.msgpack.encode((1, [{"node": "node-1", **times, **parts}]))


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        (b"\xc1", "unreadable"),
        (b"\x92\x03\x00", "unknown version 3"),
        (stored_with(b"\x09\0\0\0\xff\xff"), "unreadable"),
        (stored_with(lz4.block.compress(b"\xff")), "unreadable"),
        (stored_with(lz4.block.compress(b""), shared=b"\xff"), "unreadable"),
    ],
    ids=["envelope", "version", "compression", "rank", "node"],
)
def test_an_unreadable_or_later_one_costs_nothing_else(scene, caplog, stored, reason):
    scene.held.save()
    scene.held.lease.leave_healthy_past(stored)
    take_over(scene)
    scene.job.ranks[1].data = 0.2
    scene.run(20)
    assert scene.story() == [("Active", "Slowdown", "DataLoaderStall", 1)]
    assert reason in caplog.text


@pytest.mark.parametrize("rest", [0, 0.5])
def test_a_backlog_that_fills_redis_is_not_spared(scene, client, rest):
    scene.run(300, cut_off=NODES)
    backlogs = [scene.backlogs.pop(node) for node in NODES]
    for pair in itertools.islice(zip(*backlogs, strict=True), round(600 * (1 - rest))):
        scene.job.now += 0.002
        for batch, made_at in pair:
            scene.deliver(batch, made_at)
    scene.fill_redis(10)
    assert client.xlen(scene.keys.batches) < 16


def test_ranks_keep_their_past_through_a_quick_restart_of_their_agents(scene):
    scene.job.restart_agents()
    scene.job.ranks[1].data, scene.job.is_stalled = 0.2, True
    scene.run(1)
    scene.job.is_stalled = False
    scene.run(20)
    assert scene.story() == [("Active", "Slowdown", "DataLoaderStall", 1)]


@pytest.mark.parametrize("speed", [1, 0.8])
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_returns_has_the_baseline_that_it_was_last_in(scene, speed, culprit):
    scene.job.speed = speed
    scene.run(120, dead=["node-1"])
    scene.job.ranks[culprit].data = 0.15
    scene.run(10)
    assert scene.story() == [("Active", "Slowdown", "DataLoaderStall", culprit)]


def test_a_cause_that_accounts_for_less_while_a_peer_is_unheard_keeps_its_finding(scene):
    scene.fall_ill()
    scene.run(10)
    scene.job.ranks[1].sleep = 0.6
    scene.run(20, dead=["node-0"])
    assert scene.story() == [("Active", "Slowdown", "CPUInterference", 1)]


def test_a_stored_one_still_opens_whole():
    stored = (ROOT / "tests/golden/v1-healthy.bin").read_bytes()
    windows, batches = msgspec.msgpack.decode(stored)[1], list(baseline.unpack(stored))
    assert len(windows) == len(batches) > 10
    for window, (batch, offset) in zip(windows, batches, strict=True):
        assert (batch.node, batch.end_ns, offset) == tuple(
            map(window.get, ("node", "end_ns", "offset"))
        )
        for rank, (packed, _) in zip(expand(batch).ranks, window["ranks"].values(), strict=True):
            was = Rank.FromString(lz4.block.decompress(packed))
            assert (rank.pid, rank.rank) == (was.pid, was.rank)
            assert numbers_of(rank) == pytest.approx(numbers_of(was), rel=1e-3, abs=1e-9)
