"""The library in PyTorch's own CUDA wheel, on the virtual GPU and its CUPTI."""

import sys
from functools import partial

import pytest

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_core.batches import KernelWindow
from gpusleuth_core.recordings import read_recording
from gpusleuth_operator.webhook.injection import VARIABLE, patch_for
from support.children import child, python_child
from support.cluster_fixtures import cluster, namespace, redis_server
from support.command_line import TORCHRUN, wait_for_steps, written_findings
from support.kernel_windows import INJECTED
from support.paths import GPUSLEUTH, ROOT
from support.pods import container_cgroup, pod, pytorch_job, systemd_cgroup
from support.servers import free_port
from support.waiting import eventually
from virtual_gpu.machine import Machine

__all__ = ["cluster", "namespace", "redis_server"]
pytestmark = pytest.mark.timeout(900)  # The first use downloads the wheel.

JOB = ROOT / "tests/jobs/ddp_kernel_faults.py"
OPERATORS = {"item": "aten::item", "helper": "aten::mm", "overlap": "aten::mm"}
patiently = partial(eventually, timeout=90, every=0.5)


def source_of(fault):
    lines = enumerate(JOB.read_text().splitlines(), 1)
    [number] = (number for number, line in lines if line.endswith(f"# {fault}"))
    return f"from {OPERATORS[fault]} in forward ({JOB.name}:{number})"


def test_each_window_has_the_operators_and_lines_and_cupti_leaves_after_it(tmp_path):
    (job_file := tmp_path / "train.py").write_text(
        "import time, torch\n"
        "values = torch.ones(2048, 2048, device='cuda')\n"
        "print('stepping')\n"
        "while not time.sleep(0.02):\n"
        "    (values @ values).sum().item()\n"
        "    values.t().contiguous()\n"
    )
    with (
        Machine(1, 1) as machine,
        child(sys.executable, job_file, env=machine.environment() | INJECTED) as job,
    ):
        assert job.hear() == "stepping"
        path = mailbox.find(job.pid)
        for serial in (1, 2):
            mailbox.request(path, serial, 0.5, with_origins=True)
            window = eventually(lambda serial=serial: mailbox.answer(path, serial), "a window")
            assert {(each.operator, each.line) for each in window.origins} == {
                *((f"aten::{name}", "<module> (train.py:5)") for name in ("matmul", "sum", "item")),
                ("aten::contiguous", "<module> (train.py:6)"),
            }
            assert any("at::native::reduce_kernel" in name for name in window.names)
            assert mailbox.attachment(path) is mailbox.Attachment.DETACHED
        assert job.poll() is None


@pytest.mark.long
def test_a_job_that_keeps_capturing_graphs_is_never_detached_in_one():
    """The virtual CUPTI aborts a job for that."""
    source = """
        import time, torch
        values = torch.ones(1024, device="cuda")
        print("stepping")
        while True:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(10):
                    values.add_(1)
                    time.sleep(0.01)
            graph.replay()
    """
    with (
        Machine(1, 1) as machine,
        python_child(source, env=machine.environment() | INJECTED) as job,
    ):
        assert job.hear() == "stepping"
        path = mailbox.find(job.pid)
        for serial in range(1, 13):
            mailbox.request(path, serial, 0.05 * serial)
            answer = eventually(lambda serial=serial: mailbox.answer(path, serial), "a window", 20)
            assert isinstance(answer, KernelWindow) and job.poll() is None


@pytest.mark.long
@pytest.mark.ebpf
@pytest.mark.parametrize("fault", [*OPERATORS, "slow"])
def test_run_with_kernels_on_two_nccl_ranks(tmp_path, fault):
    orders, out, recording = (tmp_path / name for name in ("orders", "out", "job.rec"))
    orders.touch()

    def windows():
        ranks = (rank for each in read_recording(recording) for rank in each.batch.ranks)
        return sum(rank.HasField("kernels") for rank in ranks)

    def told(words):
        return next((f["status"] for f in written_findings(out) if words in str(f["status"])), None)

    with Machine(nodes=1, gpus_per_node=2) as machine:
        options = "--out", out, "--record", recording, "--host-root", machine.nodes[0].root
        env = [f"{name}={value}" for name, value in machine.environment().items()]
        with child(GPUSLEUTH, "run", "--kernels", *options, "env", *env, *TORCHRUN, JOB, orders):
            wait_for_steps(recording, 12)
            patiently(lambda: windows() >= 2, "each rank's first window")
            assert written_findings(out) == []
            if fault == "slow":
                machine.gpus[1].slow(0.3)
                status = patiently(lambda: told("all kernels are slower"), "the comparison")
            else:
                orders.write_text(fault)
                status = patiently(lambda: told(source_of(fault)), "the line")
                assert "(measured by GPM)" in str(status["chain"])
    print(status)
    cause = {"slow": "GPUSlow", "overlap": "KernelSlowed"}.get(fault, "KernelBlocked")
    assert (status["cause"], status["culprit"]["rank"]) == (cause, 1)
    assert len({finding["metadata"]["name"] for finding in written_findings(out)}) == 1


@pytest.mark.long
@pytest.mark.ebpf
def test_the_annotation_leads_to_the_line_in_kubectl(
    cluster, namespace, redis_server, stack, tmp_path
):
    """The test does the kubelet's part: it runs the init container that the webhook would add."""
    manifest = pod("llama-0", pytorch_job("llama"), annotations={"gpusleuth.io/kernels": "true"})
    added = {each["path"].split("/")[-1]: each["value"][0] for each in patch_for(manifest, "image")}
    *installer, folder = added["initContainers"]["command"]
    with child(sys.executable, *installer[1:], tmp_path) as init:
        assert init.wait() == 0
    library = added["env"]["value"].replace(folder, str(tmp_path))
    (orders := tmp_path / "orders").touch()
    uid = namespace.create_pod(manifest)["metadata"]["uid"]
    prefix = stack.enter_context(container_cgroup(systemd_cgroup(uid))).prefix
    machine, address = stack.enter_context(Machine(1, 2)), f"127.0.0.1:{free_port()}"
    node = "--node-name", "node-a", "--host-root", str(machine.nodes[0].root)
    for service in (
        ("operator",),
        ("controller", "--listen", address, "--redis", redis_server.url),
        ("agent", "--controller", address, *node),
    ):
        stack.enter_context(cluster.service(*service))
    ranks = machine.start_ranks(JOB, orders, env={VARIABLE: library}, prefix=lambda rank: prefix)

    def has_answered(rank):
        with open(mailbox.find(rank.pid) or "/dev/zero", "rb") as file:
            return any(file.read(12)[8:])

    def is_learned():
        return [job.get("status", {}).get("model") for job in namespace.jobs()] == ["Ready"]

    patiently(lambda: is_learned() and all(map(has_answered, ranks)), "a healthy window")
    assert namespace.anomalies() == []
    orders.write_text("helper")
    patiently(lambda: source_of("helper") in str(namespace.anomalies()), "the line")
    [row] = cluster.table("gpuanomalies", "-n", namespace.name)
    assert (row["CAUSE"], row["RANK"]) == ("KernelBlocked", "1")
    assert [rank.poll() for rank in ranks] == [None, None]
