"""History keeps what a later slowdown is compared with, and no more."""

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.history.membership import Membership
from gpusleuth_controller.diagnosis.slowdown.locate import own_times
from gpusleuth_core.batches import FeatureBatch, Step
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.signals import cuda
from support.feeding import feed
from support.simulated_job import JOB, SimulatedJob

SECOND = 10**9


def window(node, number, pids=(1,)):
    ranks = [{"pid": pid} for pid in pids]
    times = {"start_ns": number * SECOND // 2, "end_ns": (number + 1) * SECOND // 2}
    return FeatureBatch(node=node, sequence=number, ranks=ranks, **times)


@pytest.mark.parametrize("culprit", [0, 2])
def test_own_times_of_long_steps_that_end_at_different_moments(culprit):
    membership, agents = Membership(), Summarisers()
    for number in range(250):
        for node in range(3):
            rank = (each := window(str(node), number)).ranks[0]
            place, own = (number - node) % 60, 16 if node == culprit else 4
            rank.measurements.readings.add(signal=cuda.SYNC_WAIT.name, value=0.5 * (place >= own))
            if place == 59:
                length = {"start_ns": each.end_ns - 30 * SECOND, "duration_ns": 30 * SECOND}
                rank.steps.add(kind=Step.TRAINING, communication_wait_ns=1, **length)
            membership.file(agents.summarise(each), 0.0, number / 2)
    own = own_times(membership.stepping(), Step.TRAINING, [(30.5, 120.5)], step=30)
    assert own == pytest.approx([8 if node == culprit else 2 for node in range(3)], abs=0.2)


def test_a_rank_that_leaves_takes_no_baseline_of_its_neighbours_along():
    membership, agents = Membership(), Summarisers()
    for number in range(1400):
        each = window("node", number, pids=(1, 2) if number < 20 else (1,))
        membership.file(agents.summarise(each), 0.0, number / 2)
        membership.tidy(number / 2, lambda: (20, lambda: [(0, 10)]))
    [survivor] = membership.present()
    assert sum(frame.end <= 10 for frame in survivor.frames) == 20


def test_a_replica_that_idles_between_requests_keeps_no_long_history():
    busy, diagnoser = SimulatedJob(ranks=1), Diagnoser(JOB)
    busy.kind = Step.INFERENCE
    for number, (own, at) in enumerate(busy.arrivals(200)):
        idle = window("idle", number + 1)
        if number == 130:
            length = {"start_ns": idle.end_ns - 60 * SECOND, "duration_ns": 60 * SECOND}
            idle.ranks[0].steps.add(kind=Step.INFERENCE, forward_ns=SECOND // 10, **length)
        assert feed(diagnoser, own, at) + feed(diagnoser, idle, at) == []
    assert max(len(rank.frames) for rank in diagnoser.ranks()) < 100


def test_the_best_baseline_of_long_steps_is_kept(learned):
    job, diagnoser = learned(seconds=600, ranks=2, step=15, noise=0)
    for job.speed in (0.98, 0.96):
        job.feed(diagnoser, 300)
    [cohort] = diagnoser._state.cohorts.values()
    best, frames = cohort.detectors[Step.TRAINING].best, diagnoser.ranks()[0].frames
    assert best.end < job.now - 300
    assert sum(bool(f.kind) for f in frames if best.start < f.end < best.end + 1) >= 4
