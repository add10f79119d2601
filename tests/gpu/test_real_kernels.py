"""The CUPTI library in real PyTorch and CUDA jobs, with kernels that are blocked and slowed."""

from contextlib import contextmanager

import pytest

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_core.batches import KernelWindow
from gpusleuth_core.errors import BadInput
from gpusleuth_core.recordings import read_recording
from support.children import child, job_python
from support.cuda_programs import compile_cuda
from support.gpu_watch import recordings
from support.kernel_windows import INJECTED, observe_kernels
from support.paths import GPUSLEUTH, ROOT
from support.waiting import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

JOB = ROOT / "tests" / "jobs" / "kernel_faults.py"


@contextmanager
def watched(name, window=0.5, command=(), env=None):
    with child(*command or (job_python(), JOB), env=INJECTED | (env or {})) as job:
        assert job.hear() == "stepping"
        with observe_kernels(job.pid, window) as seen:
            try:
                yield job, seen
            finally:
                for number, each in enumerate(seen.windows()):
                    (recordings() / f"{name}-{number}.window").write_bytes(each.SerializeToString())
            job.ask("exit")
            assert job.wait(10) == 0


@pytest.mark.parametrize(
    ("fault", "cause", "blamed", "source"),
    [
        (
            "sync",
            "KernelBlocked",
            "cudaStreamSynchronize",
            "aten::item in step (kernel_faults.py:26)",
        ),
        pytest.param(
            *("rival", "KernelSlowed", "SoftMax", "aten::softmax in step (kernel_faults.py:23)"),
            marks=pytest.mark.not_virtual("there, a kernel of few blocks is short"),
        ),
    ],
)
def test_a_fault_opens_one_finding_that_resolves(fault, cause, blamed, source):
    with watched(f"kernels-{fault}") as (job, seen):
        window = seen.wait_windows(3)
        assert seen.changes == []
        assert any("at::native" in name for name in window.names)
        assert (window.lost, window.devices[0].registers) == (0, 65536)
        job.ask(fault)
        seen.wait(lambda: any("from aten::" in c.status.summary for c in seen.changes), "a line")
        status = seen.wait_status("Active")
        print(status)
        assert source in status.summary
        assert (status.cause, status.culprit.pid) == (cause, job.pid)
        assert blamed in status.chain[0]
        job.ask("healthy")
        seen.wait_status("Resolved")
        assert len({change.name for change in seen.changes}) == 1


@pytest.mark.not_virtual("it needs nvcc's runtime")
def test_a_cuda_program_is_blocked_and_slowed_in_turn(tmp_path):
    program, env = compile_cuda("kernel_faults", tmp_path, "-arch=native")
    with watched("kernels-cuda", command=[program], env=env) as (job, seen):
        assert "layer(float*)" in seen.wait_windows(3).names
        assert seen.changes == []
        for fault, cause, blamed in (
            ("sync", "KernelBlocked", "cudaStreamSynchronize"),
            ("helper", "KernelBlocked", "relayout"),
            ("rival", "KernelSlowed", "background"),
        ):
            job.ask(fault)
            status = seen.wait_status("Active")
            assert status.cause == cause and blamed in status.summary
            job.ask("healthy")
            seen.wait_status("Resolved")


@pytest.mark.parametrize("in_a_window", [False, True])
def test_torch_profiler_sees_every_kernel(in_a_window):
    with child(job_python(), JOB, env=INJECTED) as job:
        assert job.hear() == "stepping"
        path = mailbox.find(job.pid)
        mailbox.request(path, 1, 0.2)
        assert isinstance(eventually(lambda: mailbox.answer(path, 1), "a window", 10), KernelWindow)
        if in_a_window:
            mailbox.request(path, 2, 10)
            eventually(lambda: mailbox.answer(path, 1) is None, "the next window to open", 5)
        assert [job.ask("profile"), job.ask("profile")] == ["300", "300"]
        assert mailbox.answer(path, 2) is mailbox.Trouble.STEPPED_ASIDE
        job.ask("exit")
        assert job.wait(10) == 0


def test_a_job_exits_cleanly_in_an_open_window():
    with watched("kernels-exit", window=10) as (_, seen):
        seen.observation.wait_windows(5)


@pytest.mark.ebpf
def test_run_with_kernels_records_a_window():
    recording = recordings() / "run-kernels.rec"

    def window():
        try:
            ranks = [rank for arrival in read_recording(recording) for rank in arrival.batch.ranks]
        except BadInput:
            return None
        return next((rank.kernels for rank in ranks if rank.kernels.shape), None)

    with child(GPUSLEUTH, "run", "--kernels", "--record", recording, job_python(), JOB) as run:
        assert run.hear() == "stepping"
        assert "cudaLaunchKernel" in eventually(window, "a window", 25, every=1).names
        run.ask("exit")
        assert run.wait(15) == 0
