from datetime import datetime

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.findings import Cause, Culprit, Phase, Symptom
from gpusleuth_core.signals import scheduler
from support.feeding import feed
from support.simulated_job import JOB, SimulatedJob


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


@pytest.mark.parametrize("victim", range(4))
def test_a_neighbour_is_pinned_on_its_rank_pod_and_node(learned, victim):
    job, diagnoser = learned()
    job.ranks[victim].neighbour = 0.5
    [finding] = job.feed(diagnoser, 6)
    status = finding.status
    assert (status.symptom, status.cause) == (Symptom.SLOWDOWN, Cause.CPU_INTERFERENCE)
    assert status.culprit == Culprit(victim, f"pod-{victim}", f"node-{victim // 2}", 1000 + victim)
    assert status.impact.slowdown_percent == pytest.approx(95, abs=8)
    assert status.confidence >= 85
    assert "pid 77 (miner)" in status.summary
    evidence = {item.signal: item for item in status.evidence}
    assert evidence["sched.neighbour_delay"].baseline == 0
    assert evidence["sched.neighbour_delay"].observed == pytest.approx(0.48, abs=0.06)


@pytest.mark.parametrize("step", [0.005, 0.03, 0.3, 1.0])
@pytest.mark.parametrize("ranks", [1, 2, 16])
def test_it_is_named_within_five_seconds(learned, step, ranks):
    job, diagnoser = learned(step=step, ranks=ranks, seconds=12 if step < 0.1 else 30)
    onset, job.ranks[-1].neighbour = job.now, 0.5
    [finding] = job.feed(diagnoser, 6)
    assert finding.status.culprit.rank == ranks - 1
    assert seconds(finding.status.diagnosed_at) - onset <= 5.1
    assert seconds(finding.status.started_at) == pytest.approx(onset, abs=max(0.6, 1.1 * step))


def test_a_mild_slowdown_is_found_when_its_cause_shows(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.14
    [finding] = job.feed(diagnoser, 6)
    assert (finding.status.cause, finding.status.culprit.rank) == (Cause.CPU_INTERFERENCE, 1)


def test_without_evidence_the_rank_is_named_and_the_cause_is_unknown(learned):
    job, diagnoser = learned()
    job.ranks[2].sleep = 0.04
    [finding] = job.feed(diagnoser, 6)
    assert (finding.status.cause, finding.status.culprit.rank) == (Cause.UNKNOWN, 2)
    assert finding.status.diagnosed_at is None


def test_a_neighbour_of_a_rank_that_waits_anyway_is_not_blamed(learned):
    job, diagnoser = learned()
    job.ranks[2].sleep, job.ranks[0].neighbour = 0.2, 0.4
    [finding] = job.feed(diagnoser, 6)
    assert (finding.status.cause, finding.status.culprit.rank) == (Cause.UNKNOWN, 2)


def test_ranks_that_slow_down_alike_name_no_rank_and_must_do_so_for_thirty_seconds(learned):
    job, diagnoser = learned()
    onset, job.transfer = job.now, 0.1
    assert job.feed(diagnoser, 29) == []
    [finding] = job.feed(diagnoser, 3)
    assert seconds(finding.status.started_at) == pytest.approx(onset, abs=0.6)
    assert (finding.status.cause, finding.status.culprit) == (Cause.UNKNOWN, Culprit())


def test_two_victims_on_one_node_name_the_node_and_no_rank(learned):
    job, diagnoser = learned(ranks=8)
    job.ranks[2].neighbour = job.ranks[3].neighbour = 0.5
    [finding] = job.feed(diagnoser, 6)
    assert finding.status.cause is Cause.CPU_INTERFERENCE
    assert finding.status.culprit == Culprit(node="node-1")


def test_a_light_stage_that_becomes_the_slowest_is_the_culprit():
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    job.ranks[0].work = 0.06
    assert job.feed(diagnoser, 30) == []
    job.ranks[0].neighbour = 0.6
    [finding] = job.feed(diagnoser, 6)
    assert (finding.status.cause, finding.status.culprit.rank) == (Cause.CPU_INTERFERENCE, 0)


def test_delay_by_the_jobs_own_threads_is_no_interference(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.5
    job.ranks[1].signals = {scheduler.NEIGHBOUR_DELAY: 0.0}
    [finding] = job.feed(diagnoser, 6)
    assert finding.status.cause is not Cause.CPU_INTERFERENCE
    assert finding.status.culprit.rank == 1


def test_a_job_that_is_sick_from_its_first_step_is_found_by_its_peers():
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    job.ranks[3].neighbour = 0.5
    [finding] = job.feed(diagnoser, 10)
    assert (finding.status.cause, finding.status.culprit.rank) == (Cause.CPU_INTERFERENCE, 3)
    assert finding.status.impact.slowdown_percent == pytest.approx(95, abs=10)
    job.ranks[3].heal()
    assert job.feed(diagnoser, 8)[-1].status.phase is Phase.RESOLVED


def test_replicas_that_do_not_communicate_are_judged_one_by_one():
    fast, slow = SimulatedJob(ranks=1, step=0.05), SimulatedJob(ranks=1, step=0.2)
    diagnoser = Diagnoser(JOB)

    def run(duration):
        findings = []
        for (a, at), (b, _) in zip(fast.arrivals(duration), slow.arrivals(duration), strict=True):
            b.node = "node-1"
            findings += feed(diagnoser, a, at) + feed(diagnoser, b, at)
        return findings

    assert run(30) == []
    fast.ranks[0].neighbour = 0.5
    [finding] = run(6)
    assert finding.status.culprit.node == "node-0"


@pytest.mark.parametrize("step", [1.5, 2.0])
def test_one_long_step_is_enough_when_a_neighbour_accounts_for_it(learned, step):
    job, diagnoser = learned(step=step, ranks=2, seconds=36)
    job.ranks[1].neighbour = 0.5
    findings = job.feed(diagnoser, 3 * step + 0.5)
    assert [(f.status.cause, f.status.culprit.rank) for f in findings] == [
        (Cause.CPU_INTERFERENCE, 1)
    ]


@pytest.mark.parametrize("step", [0.3, 0.7, 1.0])
def test_a_sick_start_on_two_nodes_resolves_though_the_ranks_work_differs(step):
    job, diagnoser = SimulatedJob(ranks=2, per_node=1, step=step), Diagnoser(JOB)
    job.ranks[1].neighbour, job.ranks[1].extra_forward = 0.5, 0.15 * step
    findings = job.feed(diagnoser, 15)
    job.ranks[1].neighbour = 0
    findings += job.feed(diagnoser, 30)
    assert {(f.status.cause, f.status.culprit.rank) for f in findings} == {
        (Cause.CPU_INTERFERENCE, 1)
    }
    assert findings[-1].status.phase is Phase.RESOLVED
