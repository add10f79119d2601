"""Faults of GPUs that no job uses. The driver's log is a FIFO, and NVML is the stand-in."""

import time

import pynvml
import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import JobId
from gpusleuth_core.findings import Outcome
from gpusleuth_core.signals import gpu
from gpusleuth_operator.nodes.marking import KEY, NODES
from support.feeding import feed
from support.kernel_logs import Kmsg
from support.light_rank import light_rank
from support.nvml import StandInNode, busy_gpu
from support.observing import observe
from support.servers import free_port
from support.waiting import eventually

NODE = JobId.of_node("gpusleuth", "test-node")
FALLEN = "NVRM: Xid (PCI:0000:{}:00): 79, pid=4242, name=secret-model, GPU has fallen off the bus."


def watching(node, *pids):
    return observe(*pids, only=["kernel_log", "nvml"], host_root=node.root, namespace="gpusleuth")


def diagnosed(seen):
    diagnoser = Diagnoser(NODE)
    for batch in [batch for batch in seen.batches if JobId.of(batch) == NODE]:
        feed(diagnoser, batch, batch.end_ns / 1e9)
    return diagnoser


def test_the_node_gets_only_the_hardware_faults_that_no_job_does(tmp_path, stack):
    node = StandInNode(tmp_path, busy_gpu(0), busy_gpu(1))
    kmsg, rank = Kmsg(node.root, stack), stack.enter_context(light_rank())
    node.gpus[0].run(rank.pid, utilization=90)
    with watching(node, rank.pid) as seen:
        eventually(lambda: seen.events(gpu.IDENTITY), "the job's GPU")
        assert NODE not in map(JobId.of, seen.batches)
        bug = "NVRM: Xid (PCI:0000:3a:00): 31, pid=4242, name=secret-model, Ch 08"
        kmsg.log(FALLEN.format("1a"), bug, FALLEN.format("2a"))
        [finding] = eventually(lambda: diagnosed(seen).findings, "the finding")
    status = finding.status
    assert (status.cause, status.severity, status.culprit.gpu) == (
        "GPUFault",
        "Critical",
        "0000:2a:00",
    )
    assert "secret" not in str(seen.batches)
    [ended] = diagnosed(seen).tick(time.monotonic() + 700)
    assert ended.status.outcome is Outcome.COVERAGE_LOST


def test_a_gpu_that_was_lost_before_the_agent_started(tmp_path):
    node = StandInNode(tmp_path, busy_gpu(0), busy_gpu(1, error=pynvml.NVML_ERROR_GPU_IS_LOST))
    with watching(node) as seen:
        [finding] = eventually(lambda: diagnosed(seen).findings, "the finding")
    assert (finding.status.cause, finding.status.culprit.node) == ("GPUFault", "test-node")


@pytest.mark.long
@pytest.mark.ebpf
def test_an_idle_node_is_tainted_before_any_job_comes(
    cluster, namespace, redis_server, tmp_path, stack
):
    cluster.client.request("POST", NODES.path(), {"metadata": {"name": "idle"}})
    kmsg, address = Kmsg(tmp_path, stack), f"127.0.0.1:{free_port()}"
    agent = ("--node-name=idle", f"--host-root={tmp_path}", f"--namespace={namespace.name}")
    for service in (
        cluster.service("controller", "--listen", address, "--redis", redis_server.url),
        cluster.service("operator", "--node-policy=taint", env=cluster.env),
        cluster.service("agent", "--controller", address, *agent, ready="is watching"),
    ):
        stack.enter_context(service)
    kmsg.log(FALLEN.format("1a"))
    taints = eventually(
        lambda: [
            each["effect"]
            for each in cluster.client.find(NODES.path(name="idle"))["spec"].get("taints", ())
            if each["key"] == KEY
        ],
        "the taint",
    )
    time.sleep(25)  # After this long, a controller has ended any job that is silent.
    [row] = cluster.table("gpua", "-n", namespace.name)
    assert (row["CAUSE"], row["NODE"], row["PHASE"]) == ("GPUFault", "idle", "Active")
    assert taints == ["NoSchedule"]
