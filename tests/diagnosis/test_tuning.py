"""A job's own choices, and the live view of its ranks."""

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.findings import Cause, Phase
from support.simulated_job import JOB


@pytest.mark.parametrize(
    ("sensitivity", "neighbour", "speed", "is_reported"),
    [
        ("normal", 0.15, 1, True),
        ("low", 0.15, 1, False),
        ("low", 0.4, 1, True),
        ("normal", 0, 0.7, False),
        ("high", 0, 0.7, True),
    ],
)
def test_sensitivity(learned, sensitivity, neighbour, speed, is_reported):
    job, diagnoser = learned(seconds=15, ranks=2)
    diagnoser.tune(sensitivity)
    job.ranks[0].neighbour, job.speed = neighbour, speed
    assert bool(job.feed(diagnoser, 15 if neighbour else 35)) == is_reported


def test_low_sensitivity_waits_ten_seconds_in_a_young_job_too(learned):
    job, diagnoser = learned(seconds=12, ranks=2)
    diagnoser.tune("low")
    job.ranks[1].neighbour = 0.5
    assert job.feed(diagnoser, 8) == []
    assert job.feed(diagnoser, 4)[0].status.cause is Cause.CPU_INTERFERENCE


def test_a_muted_cause_is_never_shown_and_others_still_are(learned):
    job, diagnoser = learned(seconds=15, ranks=2)
    diagnoser.tune(muted=[Cause.CPU_INTERFERENCE])
    job.ranks[0].neighbour = 0.5
    assert job.feed(diagnoser, 15) == diagnoser.findings == []
    job.ranks[0].heal()
    assert job.feed(diagnoser, 15) == []
    job.ranks[0].rows = 2
    assert job.feed(diagnoser, 5)[0].status.cause is Cause.WORKLOAD_IMBALANCE


def test_muting_resolves_an_open_finding_and_unmuting_brings_it_back(learned):
    job, diagnoser = learned(seconds=15, ranks=2)
    job.ranks[0].neighbour = 0.5
    [opened] = job.feed(diagnoser, 5)
    diagnoser.tune(muted=[Cause.CPU_INTERFERENCE])
    [muted] = job.feed(diagnoser, 1)
    assert (muted.name, muted.status.phase) == (opened.name, Phase.RESOLVED)
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    [back] = job.feed(diagnoser, 1)
    assert (back.name, back.status.phase) == (opened.name, Phase.ACTIVE)


def test_paces_show_who_waits(learned):
    job, diagnoser = learned(seconds=15, ranks=2)
    job.ranks[1].data = 0.05
    job.feed(diagnoser, 3)
    waiting, late = diagnoser.paces()
    assert (waiting.rank, waiting.pod, waiting.data) == (0, "pod-0", 0)
    assert (late.data, late.step, waiting.wait) == pytest.approx((0.05, 0.155, 0.055), rel=0.1)
