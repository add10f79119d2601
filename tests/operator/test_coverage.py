"""Silence must never look like health."""

from types import SimpleNamespace

import pytest
import redis

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.publish import heartbeat, progress
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker.coverage import with_coverage
from gpusleuth_controller.worker.job_view import JobView, Sight
from gpusleuth_core.batches import CollectorStatus
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.kube.client import MONITORED_JOBS, ApiError
from gpusleuth_core.kube.controller_lease import LAPSE_SECONDS, NAME
from gpusleuth_core.kube.monitored_jobs import MonitoredJob, Pod, Progress, write_status
from gpusleuth_operator.jobs.silence import SilenceWatch
from support.feeding import feed
from support.simulated_job import JOB, SimulatedJob

SIGHT = Sight(nodes=frozenset({"heard"}), pods=frozenset({"seen"}))
SEEN = Pod("seen", "1", "heard")


@pytest.mark.parametrize(
    ("pods", "expected", "coverage", "words"),
    [
        ([SEEN], 1, "Full", "Every rank"),
        ([SEEN], None, "Full", "Every rank"),
        ([SEEN, Pod("b", "2", "silent", launcher=True)], 1, "Full", "Every rank"),
        ([SEEN], 2, "RanksMissing", "1 of 2"),
        (
            [SEEN, Pod("b", "2", "silent")],
            1,
            "NoAgent",
            "pod b; check that one runs on node silent",
        ),
        ([SEEN, Pod("b", "2", "heard")], 2, "NoRanks", "sees pod b"),
        ([SEEN, Pod("b", "2")], 2, "Unscheduled", "Pod b"),
        ([SEEN, Pod("b", "2", "heard", waiting="ErrImagePull")], 2, "NotRunning", "(ErrImagePull)"),
        ([Pod("b", "2", "heard", launcher=True)], None, "NoRanks", "annotate its workers"),
        ([], None, "Restarting", "no pods"),
    ],
)
def test_each_gap_has_its_reason(pods, expected, coverage, words):
    status = with_coverage(Progress.of(1, expected, True), tuple(pods), SIGHT)
    assert (status.coverage, words in status.message) == (coverage, True)


def test_a_job_without_steps_says_so():
    status = with_coverage(Progress.of(1, 1, True), (SEEN,), SIGHT._replace(has_steps=False))
    assert "None has finished a step" in status.message


def test_a_large_job_is_not_covered_until_all_its_pods_are_known():
    assert with_coverage(Progress.of(1, 1, True), (SEEN,), SIGHT, unlisted=9).coverage == "Checking"


def test_of_many_gaps_the_most_urgent_are_listed():
    pods = (*(Pod(f"a{n}", str(n)) for n in range(1999)), Pod("z", "z", "silent"))
    status = with_coverage(Progress(), pods, SIGHT)
    assert (len(status.uncovered), status.uncovered[0].pod) == (20, "z")
    assert status.message.endswith("In all, 2,000 pods are not covered.")


@pytest.fixture
def monitored(cluster, namespace):
    pods = tuple(Pod(f"pod-{n}", str(n), f"node-{n // 2}") for n in range(4))
    job = MonitoredJob("pytorchjob-llama", JOB._replace(namespace=namespace.name), pods)
    cluster.client.request("POST", MONITORED_JOBS.path(namespace.name), job.resource())
    return lambda: MonitoredJob.of(namespace.jobs()[0])


def test_kubectl_shows_which_agent_has_gone_silent(cluster, namespace, monitored, clock):
    job = SimulatedJob(job=monitored().job)
    diagnoser, view, blind = Diagnoser(job.job), JobView(clock), []

    def after(seconds):
        for batch, clock.now in job.arrivals(seconds):
            feed(diagnoser, batch, clock.now)
            batch.blind.extend(blind)
            view.note(Summarisers().summarise(batch))
        view.update(diagnoser)
        held = SimpleNamespace(
            lease=job, view=view, progress=Progress.of(*diagnoser.coverage()[:3])
        )
        for _ in range(2):
            before = monitored()
            mirror, store = SimpleNamespace(jobs={job.job: before}), SimpleNamespace(jobs=set)
            progress.report(cluster.client, mirror, store, [held])
        assert monitored() == before, "the same status was written again"
        return before.status

    assert monitored().status == Progress()
    assert (after(2).ranks, monitored().status.coverage) == ("4/4", "Full")
    job.silent_nodes.add("node-1")
    assert [gap.pod for gap in after(14).uncovered] == ["pod-2", "pod-3"]
    [row] = cluster.table("mjob", "-n", namespace.name, "-o", "wide")
    assert (row["RANKS"], row["COVERAGE"], "node node-1" in row["MESSAGE"]) == (
        "2/4",
        "NoAgent",
        True,
    )
    job.silent_nodes.clear()
    assert (after(2).coverage, monitored().status.uncovered) == ("Full", ())
    blind.append(CollectorStatus(name="rdma", reason="No counter can be read", remedy="mend it"))
    status = after(1)
    assert (status.coverage, len(status.uncovered)) == ("Blind", 4)
    assert status.message == (
        "On node node-0, the rdma collector is blind. No counter can be read; mend it."
    )
    blind.clear()
    assert after(1).coverage == "Full"


def test_without_a_working_controller_no_job_looks_covered(
    cluster, namespace, monitored, account, clock, redis_server
):
    controller = account(here=[("leases", "create patch", NAME)])
    operator = account(
        here=[("leases", "get", NAME)],
        everywhere=[("monitoredjobs", "list"), ("monitoredjobs/status", "patch")],
    )
    watch, store = SilenceWatch(operator, namespace.name, clock), Store(redis_server.client)
    healthy = with_coverage(Progress.of(1, 1, True), (SEEN,), SIGHT)

    def after(seconds):
        clock.now += seconds
        watch.turn()
        status = monitored().status
        return status.ranks, status.ranks_expected, status.model, status.coverage

    silent, full = ("0/?", None, "Waiting", "NoController"), ("1/1", 1, "Ready", "Full")
    assert after(LAPSE_SECONDS + 1) == silent, "no controller has ever run"
    write_status(cluster.client, monitored(), healthy)
    for _ in range(2):
        heartbeat.beat(controller, store, namespace.name)
        assert [after(LAPSE_SECONDS), after(LAPSE_SECONDS)] == [full, full]
    redis_server.client.replicaof("127.0.0.1", redis_server.port)  # As after a fail-over.
    with pytest.raises(redis.ReadOnlyError):
        heartbeat.beat(controller, store, namespace.name)
    redis_server.kill()
    with pytest.raises(redis.RedisError):
        heartbeat.beat(
            controller, Store(redis.Redis.from_url(redis_server.url, retry=None)), namespace.name
        )
    assert after(1) == silent


def test_the_operators_own_outage_is_not_blamed_on_the_controller(namespace, account, clock):
    watch = SilenceWatch(account(), namespace.name, clock)
    clock.now += 10 * LAPSE_SECONDS
    with pytest.raises(ApiError):
        watch.turn()
    watch._client = account(here=[("leases", "get", NAME)])
    watch.turn()
    assert not watch.is_silent
