"""Pods that the cluster takes away, from the API server's own word to a finding."""

import secrets
import time
from types import SimpleNamespace

import grpc
import pytest

from gpusleuth_core.batches import JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.kube.client import PODS
from gpusleuth_core.kube.monitored_jobs import MonitoredJob, Pod
from gpusleuth_operator.jobs import reconciler
from gpusleuth_operator.jobs.disruptions import KEPT_SECONDS, MOST_DISRUPTIONS, Disruptions, Facts
from gpusleuth_operator.jobs.inventory import Inventory
from gpusleuth_operator.nodes.assignments import Assignments
from gpusleuth_operator.nodes.marking import NODES
from support.pods import pod, pytorch_job
from support.servers import free_port
from support.services import pushing
from support.simulated_job import JOB, WINDOW, SimulatedJob
from support.waiting import eventually

UNREADY = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]


def target(reason):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason}]


def evict(cluster, namespace, name):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    cluster.client.request("POST", f"{PODS.path(namespace.name, name)}/eviction", body)


class Scene:
    """The real reconciler with the operator's rights. The test does the watch's part."""

    def __init__(self, cluster, namespace, clock):
        self._cluster, self._namespace, self._clock = cluster, namespace, clock
        self.node = f"node-{secrets.token_hex(4)}"
        cluster.client.request("POST", NODES.path(), {"metadata": {"name": self.node}})
        self.set_ready("True")
        self.restart()
        for name in ("w0", "w1"):
            self.create(name)

    def restart(self):
        self._inventory, client = Inventory(), self._cluster.client_of("operator")
        self._inventory.replace(client.items(PODS.path()))
        nodes = Assignments(client, self._inventory.mark_changed)
        self._reconciler = reconciler.Reconciler(client, self._inventory, nodes, 3600, lambda: None)

    def create(self, name, owner=pytorch_job("llama")):  # noqa: B008
        created = self._namespace.create_pod(pod(name, owner, node=self.node))
        self._inventory.observe(created, deleted=False)
        self.after(1)

    def set_ready(self, status):
        patch = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
        self._cluster.client.request("PATCH", f"{NODES.path(name=self.node)}/status", patch)

    def set_status(self, name, **status):
        path = f"{PODS.path(self._namespace.name, name)}/status"
        changed = self._cluster.client.request("PATCH", path, {"status": status})
        self._inventory.observe(changed, deleted=False)

    def delete(self, name):
        last = self._namespace.pod(name)
        self._namespace.delete_pod(name)
        self._inventory.observe(last, deleted=True)

    def after(self, seconds):
        self._clock.now += seconds
        for _ in range(2):  # A node is read in the turn after its pod was seen.
            self._reconciler.turn()
        jobs = map(MonitoredJob.of, self._namespace.jobs())
        return [(each.pod, each.reason) for job in jobs for each in job.disruptions]


@pytest.fixture
def scene(cluster, namespace, clock, monkeypatch):
    monkeypatch.setattr(reconciler, "time", SimpleNamespace(time=clock, monotonic=clock))
    scene = Scene(cluster, namespace, clock)
    yield scene
    cluster.client.request("DELETE", NODES.path(name=scene.node))


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({"conditions": target("PreemptionByScheduler")}, "Preempted"),
        ({"conditions": target("DeletionByTaintManager")}, "Evicted"),
        ({"conditions": target("TerminationByKubelet"), "phase": "Succeeded"}, "Evicted"),
        ({"conditions": target("TerminationByKubelet"), "reason": "Preempting"}, "Preempted"),
        ({"phase": "Failed", "reason": "Evicted"}, "Evicted"),
    ],
)
def test_an_entry_outlives_its_pod_and_the_operator_for_ten_minutes(scene, status, reason):
    scene.set_status("w1", **status)
    assert scene.after(1) == [("w1", reason)]
    scene.delete("w1")
    scene.after(0.1)
    scene.restart()
    assert scene.after(KEPT_SECONDS - 10) == [("w1", reason)]
    assert scene.after(20) == []


def test_an_eviction_through_the_api_is_noted_until_the_pod_is_replaced(scene, cluster, namespace):
    scene.set_status("w1", phase="Running")
    evict(cluster, namespace, "w1")
    scene.delete("w1")
    scene.create("w1")
    assert scene.after(5) == [("w1", "Evicted")]
    assert scene.after(15) == []


def test_a_bare_pods_job_stays_to_say_why_it_went(scene):
    scene.create("alone", owner=None)
    scene.set_status("alone", phase="Failed", reason="Evicted")
    assert scene.after(1) == [("alone", "Evicted")]


def test_deleting_failing_or_an_eviction_that_is_called_off_leave_nothing(scene):
    scene.set_status("w0", conditions=target("EvictionByEvictionAPI"))
    assert scene.after(1) == [("w0", "Evicted")]
    scene.set_status("w0", conditions=[{"type": "DisruptionTarget", "status": "False"}])
    scene.delete("w1")
    assert scene.after(1) == []
    scene.set_status("w0", phase="Failed")
    assert scene.after(1) == []


def test_a_node_is_lost_only_while_it_says_so_and_its_pod_is_marked(scene):
    scene.set_status("w1", conditions=UNREADY)
    assert scene.after(1) == []
    scene.set_ready("Unknown")
    lost = [("w1", "NodeNotReady")]
    assert scene.after(6) == lost
    scene.restart()
    scene.set_status("w1", conditions=UNREADY + target("DeletionByTaintManager"))
    assert scene.after(300) == lost
    scene.delete("w1")
    assert scene.after(6) == lost
    scene.set_ready("True")
    assert scene.after(6) == []


def test_of_very_many_the_newest_stay(clock):
    pods = tuple(Pod(f"w{n}", f"u{n}", "node") for n in range(1000))
    old = (Disruption("old", "node", "Evicted", "old", "1969-12-31T23:59:00Z"),)
    facts = Facts({}, {each.uid: "Preempted" for each in pods}, {})
    entries = Disruptions(clock).of(MonitoredJob("llama", JOB, pods, disruptions=old), facts)
    assert [each.reason for each in entries] == ["Preempted"] * MOST_DISRUPTIONS


def test_from_an_eviction_to_a_finding(cluster, namespace, redis_server, stack):
    address = f"127.0.0.1:{free_port()}"
    stack.enter_context(cluster.service("operator"))
    stack.enter_context(
        cluster.service("controller", "--listen", address, "--redis", redis_server.url)
    )
    for number in range(4):
        namespace.create_pod(pod(f"pod-{number}", pytorch_job("llama"), node=f"node-{number // 2}"))
    [item] = eventually(
        lambda: [j for j in namespace.jobs() if j["spec"]["podCount"] == 4], "the job"
    )
    job = SimulatedJob(job=JobId(namespace=namespace.name, **item["spec"]["job"]))
    push = pushing(stack.enter_context(grpc.insecure_channel(address)))

    def run_a_window():
        started = time.monotonic()
        assert not any(ack.refusal for ack in push(batch for batch, _ in job.batches(WINDOW)))
        time.sleep(max(started + WINDOW - time.monotonic(), 0))
        return [each["status"] for each in namespace.anomalies()]

    eventually(lambda: not run_a_window() and namespace.jobs()[0]["status"]["ranksSeen"], "ranks")
    evict(cluster, namespace, "pod-3")
    job.is_stalled = True
    job.ranks[3].exit(signal_name="SIGTERM", after="SIGTERM")
    for rank in job.ranks[:3]:
        rank.call("all_reduce", 100, bytes=4096)
    [status] = eventually(
        lambda: [s for s in run_a_window() if s["cause"] == "NodeLost"], "a finding"
    )
    assert (status["reason"], status["culprit"]["pod"]) == ("Evicted", "pod-3")
    assert len(namespace.anomalies()) == 1
