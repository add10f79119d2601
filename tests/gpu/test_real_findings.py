"""Real faults on real GPU jobs, through `gpusleuth watch`."""

import os
import signal
from contextlib import ExitStack, contextmanager

import pytest

from support.children import busy_loop, child, job_python, python_child
from support.command_line import wait_for_phase
from support.gpu_watch import watching
from support.paths import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.ebpf]

GPU_HOG = """
    import torch
    matrix = torch.randn(8192, 8192, device="cuda")
    print("ready")
    input()
    while True:
        (matrix @ matrix).sum().item()
"""


@pytest.fixture
def watched(tmp_path):
    @contextmanager
    def watched(name, ranks, width):
        script = ROOT / "tests" / "jobs" / "ddp_cuda.py"
        port = str(20000 + os.getpid() % 1000 + width + ranks)
        world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with ExitStack() as stack:
            jobs = [
                stack.enter_context(
                    child(job_python(), script, width, env={**world, "RANK": str(rank)})
                )
                for rank in range(ranks)
            ]
            with watching(jobs, name, tmp_path) as job:
                yield job
                wait_for_phase(job.out, "Resolved")

    return watched


def test_a_cpu_neighbour_of_one_nccl_rank(watched):
    with watched("cpu-neighbour", ranks=2, width=128) as job, busy_loop(3):
        status = wait_for_phase(job.out, "Active")["status"]
        assert (status["cause"], status["culprit"].get("rank")) == ("CPUInterference", 1)


def test_a_stopped_nccl_rank(watched):
    with watched("stopped-rank", ranks=2, width=128) as job:
        job.ranks[0].send_signal(signal.SIGSTOP)
        status = wait_for_phase(job.out, "Active")["status"]
        assert (status["cause"], status["culprit"].get("rank")) == ("RankStalled", 0)
        job.ranks[0].send_signal(signal.SIGCONT)


def test_another_process_on_the_gpu(watched):
    with python_child(GPU_HOG) as hog, watched("gpu-neighbour", ranks=1, width=1536) as job:
        hog.hear()
        hog.tell()
        status = wait_for_phase(job.out, "Active")["status"]
        assert status["cause"] == "GPUContention"
        assert status["culprit"]["gpu"].startswith("GPU-")
        hog.kill()
