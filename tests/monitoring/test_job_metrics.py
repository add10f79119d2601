"""What replicas say of the jobs that they hold, with the real diagnosis and a real Redis."""

import time
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpusleuth_controller import metrics
from gpusleuth_controller.store.leases import Lease, LeaseLost
from gpusleuth_controller.store.reads import Entry
from gpusleuth_controller.worker.job_session import JobSession, Tally
from gpusleuth_controller.worker.job_view import Paces
from gpusleuth_controller.worker.ledger import MOST_RESOLVED, Account, Ledger
from gpusleuth_core.findings import Cause, Culprit, Impact, Phase, Severity
from gpusleuth_core.kube.job_paces import RankRow
from gpusleuth_core.kube.monitored_jobs import Coverage, MonitoredJob, Progress
from gpusleuth_core.metrics import LINGER_SECONDS
from gpusleuth_operator.jobs import metrics as coverage
from support.prometheus import exposition, promtool, values
from support.services import full_finding
from support.simulated_job import JOB, SimulatedJob


class Replica:
    def __init__(self, client=None):
        self._client, self.held, self.later = client, [], 0
        self.ledger = Ledger(self._clock)

    def _clock(self):
        return time.monotonic() + self.later

    def take(self):
        lease = Lease.take(self._client, JOB, 300)
        self.held = [JobSession(lease, time.monotonic(), tally=Tally(ledger=self.ledger))]

    def diagnose(self, job, seconds):
        [held] = self.held
        for number, (batch, at) in enumerate(job.batches(seconds)):
            held.feed([Entry(b"%d-%d" % (at * 1000, number), batch.SerializeToString())])
        held.kept_up_at = time.monotonic()
        held.update_progress()
        held.save()

    def give_up(self):
        self.held.pop().lease.release()

    def pretend(self, rows=(), findings=(), job=JOB):
        """Holds a job with no diagnosis behind it."""
        held = SimpleNamespace(
            lease=SimpleNamespace(job=job),
            view=SimpleNamespace(paces=Paces(0, list(rows)) if rows else None),
            account=Account(self.ledger, job, findings),
            **dict.fromkeys(("kept_up_at", "heard_at"), time.monotonic()),
        )
        self.held.append(held)
        return held.account

    def samples(self):
        return list(metrics.samples(lambda: self.held, self.ledger, self._clock))

    def values(self, family, *labels):
        return values(self.samples(), family, *labels)

    def lost(self):
        return sum(self.values(metrics.LOST, "cause").values())


def rows_of(count, wait=0.01):
    return [
        RankRow(n, f"pod-{n}", f"node-{n // 8}", 0.1, 0, 0.03, 0.05, wait, 0) for n in range(count)
    ]


def save(account, *findings):
    for finding in findings:
        account.note(finding)
    account.saved()


@pytest.fixture
def incident(redis_server):
    job, first, second = SimulatedJob(), Replica(redis_server.client), Replica(redis_server.client)
    first.take()
    first.diagnose(job, 20)
    assert first.values(metrics.STEP, "job_name") == {"llama": pytest.approx(0.105, rel=0.1)}
    assert (first.values(metrics.OPEN, "job_name"), first.lost()) == ({"llama": 0}, 0)
    job.ranks[2].neighbour = 0.5
    first.diagnose(job, 15)
    return job, first, second


def test_an_incident_shows_its_culprit_and_is_counted_once_when_its_job_moves(incident):
    job, first, second = incident
    verdict = ("cause", "culprit_rank", "culprit_node")
    assert first.values(metrics.ACTIVE, *verdict) == {("CPUInterference", 2, "node-1"): 1}
    assert first.values(metrics.SLOWDOWN, "job_name") == {"llama": pytest.approx(0.95, abs=0.15)}
    waits = first.values(metrics.RANK_WAIT, "rank")
    assert waits == pytest.approx({0: 0.105, 1: 0.105, 2: 0.005, 3: 0.105}, abs=0.015)
    assert first.values(metrics.LEAST_WAIT, "job_name") == {"llama": waits[2]}
    promtool("check", "metrics", text=exposition(first.samples))

    first.give_up()
    second.take()
    assert {sample.family for sample in first.samples()} == {metrics.LOST, metrics.RESOLVED}
    assert (list(second.values(metrics.ACTIVE, "finding").values()), second.lost()) == ([1], 0)
    second.diagnose(job, 15)
    job.ranks[2].heal()
    second.diagnose(job, 10)
    assert second.values(metrics.ACTIVE, *verdict) == {("CPUInterference", 2, "node-1"): 0}
    [in_all] = second.values(metrics.FINDING_LOST, "finding").values()
    assert in_all == pytest.approx(4 * 30 / 2, rel=0.2)
    assert first.lost() + second.lost() == in_all and first.lost() > 0 < second.lost()
    assert second.values(metrics.JOB_LOST, "job_name") == {"llama": second.lost()}
    resolved = [r.values(metrics.RESOLVED, "cause")["CPUInterference"] for r in (first, second)]
    assert resolved == [0, 1]


def test_a_replica_that_has_lost_its_lease_counts_no_more_and_falls_silent(incident, redis_server):
    job, first, _ = incident
    before = first.lost()
    redis_server.client.delete(first.held[0].lease.keys.lease)
    with pytest.raises(LeaseLost):
        first.diagnose(job, 15)
    assert first.lost() == before
    first.later = 31
    assert {sample.family for sample in first.samples()} == {metrics.LOST, metrics.RESOLVED}


def test_a_job_that_has_stopped_has_no_step_time(incident):
    job, first, _ = incident
    job.is_stalled = True
    first.diagnose(job, 60)
    assert first.values(metrics.STEP, "job_name") == {}


def test_a_finding_that_ends_with_its_job_stays_long_enough_to_be_scraped():
    replica = Replica()
    save(replica.pretend(rows_of(2)), full_finding(phase=Phase.RESOLVED))
    replica.held.clear()
    replica.later = LINGER_SECONDS - 10
    assert replica.values(metrics.ACTIVE, "finding") == {"llama-1": 0}
    assert replica.values(metrics.JOB_LOST, "job_name") == {"llama": 812}
    replica.later = LINGER_SECONDS
    assert "llama" not in exposition(replica.samples)


def test_a_counter_never_falls_nor_counts_a_reopened_finding_again():
    replica = Replica()
    account, totals = replica.pretend(), []
    for seconds, phase in ((10, "Active"), (8, "Active"), (12, "Resolved"), (15, "Active")):
        save(account, full_finding(impact=Impact(None, seconds), phase=Phase(phase)))
        totals.append(replica.lost())
    assert totals == [10, 10, 12, 15]
    assert replica.values(metrics.ACTIVE, "finding") == {"llama-1": 1}


def test_4096_ranks_with_a_finding_each_make_few_series_and_keep_the_gravest():
    replica = Replica()
    findings = [full_finding(name=f"llama-{n}", culprit=Culprit()) for n in range(4095)]
    culprit = Culprit(rank=4000, pod="pod-4000")
    gravest = full_finding(name="gravest", severity=Severity.CRITICAL, culprit=culprit)
    account = replica.pretend(rows_of(4096), [*findings, gravest])
    assert sum("llama" in sample.labels for sample in replica.samples()) == 90
    assert set(replica.values(metrics.RANK_WAIT, "rank")) == {*range(15), 4000}
    assert "gravest" in replica.values(metrics.ACTIVE, "finding")
    assert replica.values(metrics.OPEN, "job_name") == {"llama": 4096}
    save(account, *(finding.resolved(0) for finding in findings))
    assert len(replica.values(metrics.ACTIVE, "finding")) == MOST_RESOLVED + 1


def test_what_was_not_measured_has_no_series():
    replica = Replica()
    replica.pretend(rows_of(2, wait=0), [full_finding(impact=Impact(), cause=Cause.GPU_FAULT)])
    assert set(replica.values(metrics.PHASE, "phase")) == {"forward", "backward"}
    text = exposition(replica.samples)
    assert "gpusleuth_finding_active{" in text
    assert not [n for n in ("wait_seconds", "slowdown_ratio", "finding_gpu_time") if n in text]


def test_any_name_stays_text_and_a_job_that_is_submitted_again_has_one_set_of_series():
    replica, name = Replica(), 'Llama "3" \\ {x="y"} 训练\n# HELP \ud800'
    replica.pretend(rows_of(3), job=JOB._replace(name=name))
    replica.pretend(rows_of(2), job=JOB._replace(name=name, uid="new"))
    promtool("check", "metrics", text=(text := exposition(replica.samples)))
    [waits] = [f for f in text_string_to_metric_families(text) if "rank_wait" in f.name]
    names = [sample.labels["job_name"] for sample in waits.samples]
    assert names == ['Llama "3" \\ {x="y"} 训练?# HELP ?'] * 2


def test_the_operator_gives_no_figures_of_a_job_that_no_controller_reports():
    statuses = {
        JOB: Progress(3, 4, "3/4", "Ready", Coverage.NO_AGENT),
        JOB._replace(uid="old"): Progress(coverage=Coverage.RESTARTING),
        JOB._replace(name="unseen"): Progress(coverage=Coverage.NO_CONTROLLER),
    }
    mirror = SimpleNamespace(jobs={j: MonitoredJob("", j, (), s) for j, s in statuses.items()})
    samples = list(coverage.samples(mirror))
    states = values(samples, coverage.COVERAGE, "job_name", "coverage")
    assert states == {("llama", "NoAgent"): 1, ("unseen", "NoController"): 1}
    figures = (coverage.RANKS_SEEN, coverage.RANKS_EXPECTED, coverage.MODEL_READY)
    assert [values(samples, f, "job_name") for f in figures] == [{"llama": n} for n in (3, 4, 1)]
    promtool("check", "metrics", text=exposition(lambda: samples))
