"""Each part fails in turn in the middle of an incident, and there is one right finding."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from chaos.faults import append_log, controller_is, every_fault, killed, redis_crashed
from chaos.flow_control import refusing
from chaos.rig import Rig, play
from support.cluster_fixtures import cluster  # noqa: F401
from support.servers import RedisServer
from support.services import running
from support.simulated_job import SimulatedJob
from support.waiting import eventually

pytestmark = pytest.mark.long

OUTAGE_SECONDS = 35  # Longer than a lease, and than any silence that diagnosis puts up with.


@pytest.fixture(scope="module")
def rig(cluster, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("rig")
    with ExitStack() as stack:
        yield Rig(cluster, stack.enter_context(RedisServer(folder)), folder, stack, nodes=2)


class Incident:
    def __init__(self, rig, name):
        self._rig, self._name, self.job = rig, name, SimulatedJob()

    def _own(self, items):
        return [item["status"] for item in items if item["spec"]["job"]["name"] == self._name]

    def statuses(self):
        return self._own(self._rig.namespace.anomalies())

    def story(self):
        return [(s["phase"], s["cause"], s["culprit"].get("rank")) for s in self.statuses()]

    def wait_learned(self):
        def models():
            return [status["model"] for status in self._own(self._rig.namespace.jobs())]

        eventually(lambda: models() == ["Ready"], "the model", timeout=120, every=1)

    def wait_refreshed(self):
        """Which shows that batches are being diagnosed, and findings published."""
        before = self.statuses()
        eventually(lambda: self.statuses() != before, "fresh figures", timeout=120, every=1)

    def wait_for(self, story):
        eventually(lambda: self.story() == story, story, timeout=120, every=1)


ACTIVE, RESOLVED = [("Active", "CPUInterference", 2)], [("Resolved", "CPUInterference", 2)]


@contextmanager
def learned_job(rig, name):
    incident = Incident(rig, name)
    # Or the busiest controller might be one that still holds the last test's job.
    eventually(lambda: not rig.redis.client.keys(), "an empty Redis", timeout=120, every=1)
    timed = ((at, int(b.node[-1]), b) for b, at in incident.job.arrivals(3600))
    with rig.job(name, rig.nodes) as send, running(partial(play, timed, send)):
        incident.wait_learned()
        try:
            yield incident
        finally:
            print(incident.statuses(), *(each.server.output() for each in rig.controllers))


@contextmanager
def open_incident(rig, name):
    with learned_job(rig, name) as incident:
        incident.job.ranks[2].neighbour = 0.5
        incident.wait_for(ACTIVE)
        yield incident


@pytest.mark.timeout(900)
@pytest.mark.parametrize("part", ["controller", "Redis", "API server", "operator", "agent"])
def test_an_incident_outlasts_every_fault_of(rig, part):
    faults = every_fault(rig, partial(rig.busiest, "worker_jobs"), lambda: rig.nodes[1])
    faults["controller killed as ingest"] = lambda: controller_is(
        killed, rig, rig.busiest("ingest_streams")
    )
    faults["API server answering 429"] = lambda: refusing(rig.cluster)
    with open_incident(rig, part.lower().replace(" ", "-")) as incident:
        for name in (name for name in faults if part in name):
            with faults[name]():
                time.sleep(OUTAGE_SECONDS)
            rig.wait_recovered()
            for _ in range(2):
                incident.wait_refreshed()
            assert incident.story() == ACTIVE, name
        incident.job.ranks[2].heal()
        incident.wait_for(RESOLVED)
    assert "stopped reporting" not in incident.statuses()[0]["summary"]
    assert [node.lost + node.uplink.backlog.dropped for node in rig.nodes] == [0, 0]


def test_a_finding_that_redis_forgot_in_a_crash_stays_one_finding(rig):
    with learned_job(rig, "crashed") as incident:
        sizes = []
        incident.job.ranks[2].neighbour = 0.5

        def is_published():
            sizes.append((time.monotonic(), append_log(rig.redis).stat().st_size))
            return incident.story() == ACTIVE

        is_published()
        eventually(is_published, "the finding", timeout=120, every=0.05)
        synced = [size for at, size in sizes if at < time.monotonic() - 2] or [sizes[0][1]]
        with redis_crashed(rig.redis, synced[-1]):
            time.sleep(OUTAGE_SECONDS)
        rig.wait_recovered()
        for _ in range(6):  # Past two sweeps for forgotten findings.
            incident.wait_refreshed()
        assert incident.story() == ACTIVE
        incident.job.ranks[2].heal()
        incident.wait_for(RESOLVED)


def test_an_incident_that_outlasts_an_emptied_redis_is_found_again_and_keeps_its_finding(rig):
    with open_incident(rig, "emptied-ill") as incident:
        rig.redis.client.flushall()
        for _ in range(6):
            incident.wait_refreshed()
        assert incident.story() == ACTIVE
        incident.job.ranks[2].heal()
        incident.wait_for(RESOLVED)
        time.sleep(20)
        assert incident.story() == RESOLVED
        assert "lost this finding's state" not in incident.statuses()[0]["action"]


def test_an_emptied_redis_means_relearning_and_closes_what_it_forgot(rig):
    with open_incident(rig, "emptied") as incident:
        incident.job.ranks[2].heal()
        rig.redis.client.flushall()
        incident.wait_for(RESOLVED)
        assert "lost this finding's state" in incident.statuses()[0]["action"]
        incident.wait_learned()
        time.sleep(20)
        assert incident.story() == RESOLVED
        incident.job.ranks[2].neighbour = 0.5
        eventually(lambda: sorted(incident.story()) == ACTIVE + RESOLVED, "a new finding", every=1)
