"""A warning comes before a leak fills memory, and not for memory that merely grows."""

import math
import random

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.hardware.memory_growth import MemoryWatch
from gpusleuth_controller.diagnosis.history.membership import Membership
from gpusleuth_core.batches import FeatureBatch, Step
from gpusleuth_core.columns.summariser import Summariser
from gpusleuth_core.findings import Cause, Culprit, Outcome, Phase, Severity, Symptom
from gpusleuth_core.signals import gpu, host
from support.simulated_job import JOB, START, SimulatedJob

LIMIT = 80 << 30


class Watched:
    """A node whose ranks step, with only the memory's watch on it."""

    def __init__(self):
        self.watch, self._agent, self._membership = MemoryWatch(), Summariser(), Membership()

    def look(self, window, second):
        window.start_ns, window.end_ns = second * 10**9, (second + 1) * 10**9
        for rank in window.ranks:
            rank.steps.add(kind=Step.TRAINING, start_ns=window.start_ns, duration_ns=1000)
        batch, now = self._agent.summarise(window), START + second
        node = self._membership.file(batch, START - 1, now)
        return [finding.status for finding in self.watch.look(JOB, node, batch.memory, now)]


def on_a_gpu(share_at, seconds):
    """(second, status) of each change, with a reading every 9 s, as an agent sends them."""
    node, changes = Watched(), []
    for second in range(0, seconds, 9):
        window = FeatureBatch(node="node-0", ranks=[{"pid": 1}])
        for signal, share in ((gpu.MEMORY_USED, min(share_at(second), 1)), (gpu.MEMORY_TOTAL, 1)):
            window.shared.readings.add(signal=signal.name, subject="GPU-1", value=share * LIMIT)
        changes += [(second, status) for status in node.look(window, second)]
    return changes


@pytest.mark.parametrize("full_after", [600, 3600, 86400])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_leak_of_minutes_or_a_day_is_told_once_and_in_time(full_after, noise):
    chance = random.Random(1)

    def share_at(second):
        return 0.4 + 0.6 * second / full_after + noise * (chance.random() < 0.15)

    changes = on_a_gpu(share_at, int(full_after * 0.95))
    assert changes[0][0] <= 0.9 * full_after
    assert {status.phase for _, status in changes} == {Phase.ACTIVE}
    assert (changes[0][1].cause, changes[0][1].culprit.gpu) == (Cause.GPU_MEMORY, "GPU-1")


def test_a_fast_leak_late_in_a_long_job():
    [(second, status), *_] = on_a_gpu(lambda t: 0.5 + max(t - 20000, 0) / 1200, 20600)
    assert second < 20400 and "full in about 4 minutes" in status.summary


INNOCENT = {
    "start-up": lambda t: min(0.1 + t / 120, 0.97),
    "a cache that levels off": lambda t: 0.95 - 0.6 * math.exp(-t / 400),
    "a cache that levels off slowly": lambda t: 0.95 - 0.6 * math.exp(-t / 1500),
    "a cache that is full well below the limit": lambda t: min(0.3 + t / 1000, 0.75),
    "a caching allocator": lambda t: 0.6 + 0.03 * int(math.log2(1 + t / 3)),
    "a saw-tooth": lambda t: 0.7 + 0.28 * (t % 50) / 50,
    "a slower saw-tooth": lambda t: 0.6 + 0.38 * (t % 110) / 110,
    "steps": lambda t: 0.5 + 0.15 * min(t // 300, 3),
    "nearly full all along": lambda t: 0.98 + 0.01 * random.Random(t).random(),
}


@pytest.mark.parametrize("shape", INNOCENT)
def test_growth_that_is_no_leak(shape):
    assert on_a_gpu(INNOCENT[shape], 10000) == []


def test_a_long_saw_tooth_is_mistaken_only_once():
    changes = on_a_gpu(lambda t: 0.5 + 0.4 * (t % 900) / 900, 10000)
    assert changes[-1][0] < 1000 and changes[-1][1].outcome is Outcome.RECOVERED


@pytest.mark.parametrize("outcome", Outcome)
def test_a_containers_leak_through_a_snapshot_to_its_end(outcome):
    job, diagnoser, held = SimulatedJob(ranks=2, per_node=1, step=0.5), Diagnoser(JOB), 0.4

    def run(seconds, rate):
        nonlocal held
        findings = []
        for _ in range(seconds):
            held += rate
            for rank, share in zip(job.ranks, (0.4, held), strict=True):
                rank.signals = {host.MEMORY_LIMIT: LIMIT, host.MEMORY_HELD: share * LIMIT}
                rank.signals[host.MEMORY_USAGE] = LIMIT
            findings += job.feed(diagnoser, 1)
        return findings

    assert run(150, 0.002) == []
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    [warning] = run(65, 0.002)
    status = warning.status
    assert (status.symptom, status.cause) == (Symptom.MEMORY_GROWTH, Cause.MEMORY_PRESSURE)
    assert (status.severity, status.culprit) == (
        Severity.WARNING,
        Culprit(1, "pod-1", "node-1", 1001),
    )
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    assert [each.name for each in diagnoser.findings] == [warning.name]
    if outcome is Outcome.JOB_ENDED:
        job.ranks[1].exit(signal_name="SIGKILL")
    job.silent_nodes = {"node-1"} if outcome is Outcome.COVERAGE_LOST else set()
    assert [f.status.outcome for f in run(70, 0) if f.name == warning.name] == [outcome]


def leaking_containers(pods, share_at, seconds):
    """The statuses of a node with a container for each rank."""
    node, statuses = Watched(), []
    for second in range(0, seconds, 2):
        window = FeatureBatch(node="n")
        for pid, pod in enumerate(pods, 1):
            readings = window.ranks.add(pid=pid, pod=pod).measurements.readings
            readings.add(signal=host.MEMORY_HELD.name, value=share_at(pid, second) * LIMIT)
            readings.add(signal=host.MEMORY_LIMIT.name, value=LIMIT)
        statuses += node.look(window, second)
    return statuses


def test_another_container_of_its_pod_hides_no_leak():
    statuses = leaking_containers("aa", lambda pid, t: 0.4 + (pid == 2) * t / 1000, 550)
    assert {status.culprit.pid for status in statuses} == {2}


def test_a_slow_leaks_warning_hides_no_fast_one():
    def share_at(pid, second):
        return 0.8 + second / 10000 if pid == 1 else 0.4 + max(second - 900, 0) / 400

    first, *_, last = leaking_containers("ab", share_at, 1120)
    assert (first.culprit.pod, last.culprit.pod) == ("a", "b")
