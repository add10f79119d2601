"""A successor can name causes even if the job's healthy batches have left the stream."""

# ruff: noqa: F811

import pytest

from gpusleuth_controller.diagnosis import healthy_past
from gpusleuth_controller.diagnosis.healthy_past import HealthyPast, Span
from gpusleuth_controller.held_job import HeldJob
from support.paths import ROOT
from support.scenes import client, scene  # noqa: F401

EVER = [Span(0, 0, 1e10)]


def take_over(scene):
    scene.held = HeldJob(scene.held.lease, taken_at=0)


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
    past = HealthyPast(whole := scene.held.lease.healthy_past())
    assert past.pack({}, EVER) == whole
    monkeypatch.setattr(healthy_past, "_MOST_FRAMES", 16)
    assert 0 < len(past.pack({}, EVER)) < len(whole) / 2
    monkeypatch.setattr(healthy_past, "_MOST_FRAMES", 15)
    assert past.pack({}, EVER) == b""


def test_an_unreadable_one_costs_nothing_else(scene, caplog):
    scene.held.save()
    scene.held.lease.leave_healthy_past(b"\xc1")
    take_over(scene)
    scene.job.ranks[1].data = 0.2
    scene.run(20)
    assert scene.story() == [("Active", "Slowdown", "DataLoaderStall", 1)]
    assert "skipped an input" in caplog.text
    caplog.clear()


def test_a_stored_one_still_opens_whole():
    stored = (ROOT / "tests/golden/v1-healthy.bin").read_bytes()
    assert HealthyPast(stored).pack({}, EVER) == stored
