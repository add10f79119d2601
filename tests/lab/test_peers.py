"""A comparison means nothing unless the other detectors work."""

import random

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import Arrival, FeatureBatch, Rank, Step
from lab.peers import ABLATIONS, PEERS, alarms
from support.simulated_job import JOB, SimulatedJob


def arrivals(slow_from, slow_until):
    noise = random.Random(0)
    for window in range(80):
        at = window / 2
        work = round(noise.gauss(50e6, 1e6))
        wait = round(noise.gauss(30e6 if slow_from <= at < slow_until else 5e6, 0.5e6))
        step = Step(duration_ns=work + wait, forward_ns=work, communication_wait_ns=wait)
        yield Arrival(at=at, batch=FeatureBatch(ranks=[Rank(steps=[step])]))


@pytest.mark.parametrize("detector", PEERS.values(), ids=PEERS)
def test_a_plain_slowdown_raises_one_alarm_and_a_blip_raises_none(detector):
    assert alarms(detector, arrivals(25, 32)) == [26]
    assert alarms(detector, arrivals(25, 25.5)) == []


@pytest.mark.parametrize("without", ABLATIONS.values(), ids=ABLATIONS)
def test_diagnosis_without_its_mixture_still_names_a_plain_fault(without):
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    with without():
        assert job.feed(diagnoser, 20) == []
        job.ranks[1].neighbour = 0.5
        [finding] = job.feed(diagnoser, 4)
    assert (finding.status.cause, finding.status.culprit.rank) == ("CPUInterference", 1)
