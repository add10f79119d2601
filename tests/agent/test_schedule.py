"""Hot probes rest while a job keeps its pace, and are back in the window after it does not."""

import itertools
import random

import pytest

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.uprobes.schedule import Purpose, Schedule
from gpusleuth_core.batches import JobId, Step

JOB, OTHER_JOB = (JobId("", "Process", name, "1") for name in "ab")


class Node:
    """Two ranks of JOB, and one of another job that always keeps its pace."""

    def __init__(self):
        self._ranks = [Process(pid, job, "", None) for pid, job in enumerate((JOB, JOB, OTHER_JOB))]
        self._schedule, self._clock = Schedule(), itertools.count(1000.25, 0.5)

    def window(self, seconds=0.1, count=5, works=(7,), kind=Step.TRAINING):
        """What may rest after a window in which JOB's first rank made these steps."""
        usual = [Step(kind=Step.TRAINING, duration_ns=10**8, work=7)] * 5
        steps = dict.fromkeys(self._ranks, usual)
        steps[self._ranks[0]] = [
            Step(kind=kind, duration_ns=int(seconds * 1e9), work=work)
            for work in itertools.islice(itertools.cycle(works), count)
        ]
        now = next(self._clock)
        self.resting = self._schedule.resting(steps, now, now)
        return self.resting[JOB]

    def awake(self, purpose, windows, **steps):
        return [purpose not in self.window(**steps) for _ in range(windows)]


@pytest.fixture
def node():
    """It is 2 s after a look."""
    node = Node()
    node.awake(Purpose.HANGS, 68)
    return node


@pytest.mark.parametrize("purpose", Purpose)
def test_a_young_job_has_every_probe(purpose):
    assert all(Node().awake(purpose, 15))


def test_a_healthy_job_gets_a_baseline_every_eight_seconds_and_little_else(node):
    looks = node.awake(Purpose.SLOWDOWNS, 128)
    assert [index for index, is_awake in enumerate(looks) if is_awake] == [*range(12, 128, 16)]
    assert sum(node.awake(Purpose.HANGS, 128)) == 1


def test_its_usual_scatter_wakes_nothing(node):
    scatter = random.Random(0)
    resting = [node.window(scatter.gauss(0.1, 0.003)) for _ in range(320)]
    assert sum(Purpose.WORK not in each for each in resting) <= 30


@pytest.mark.parametrize(("seconds", "windows"), [(0.111, 1), (0.107, 4)])
def test_one_slow_rank_wakes_its_own_jobs_probes_for_as_long_as_it_is_slow(node, seconds, windows):
    assert node.awake(Purpose.SLOWDOWNS, windows, seconds=seconds)[-1]
    assert Purpose.SLOWDOWNS in node.resting[OTHER_JOB] and Purpose.HANGS in node.resting[JOB]
    assert all(node.awake(Purpose.WORK, 100, seconds=seconds))
    assert sum(node.awake(Purpose.WORK, 32)) < 10


def test_a_pace_that_lasts_becomes_the_usual_one(node):
    assert sum(node.awake(Purpose.SLOWDOWNS, 200, seconds=0.2)[-32:]) == 4


def test_a_rank_that_stops_has_every_probe_within_a_second(node):
    assert node.awake(Purpose.HANGS, 300, count=0) == [False] + [True] * 299


def test_a_look_lasts_for_four_long_steps_and_their_gaps_are_no_stop():
    node = Node()
    resting = [node.window(1.0, count=index % 2) for index in range(400)][-128:]
    assert sum(Purpose.SLOWDOWNS not in each for each in resting) >= 64
    assert sum(Purpose.HANGS not in each for each in resting) == 1


def test_work_that_varies_is_always_counted(node):
    assert all(node.awake(Purpose.WORK, 32, works=(7, 9)))


def test_a_new_kind_of_step_has_its_own_pace(node):
    awake = node.awake(Purpose.SLOWDOWNS, 64, seconds=0.03, kind=Step.INFERENCE)
    assert all(awake[:15]) and sum(awake[32:]) == 2
