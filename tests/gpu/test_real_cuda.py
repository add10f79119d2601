"""The CUDA collector on a real driver and device."""

import pytest

from gpusleuth_agent.collectors.gpu.cuda.functions import FUNCTIONS, PARTS
from gpusleuth_core.signals import cuda as signals
from support.cuda_standins import cuda_rank, hands_out_exported
from support.light_rank import run
from support.observing import observe

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60)]

GROUPS = [f"cuda.{part.name}" for part in PARTS]
MIB = 1 << 20
KERNELS = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry nothing() { ret; }
.visible .entry fault() {
    .reg .u64 %address;
    mov.u64 %address, 8;
    st.global.u64 [%address], %address;
    ret;
}
"""
PYTORCH_JOB = """
import torch
on_device, pinned = torch.ones(1 << 20, device="cuda"), torch.ones(1 << 20).pin_memory()
graph = torch.cuda.CUDAGraph()
on_device.add_(1), torch.cuda._sleep(1000)
with torch.cuda.graph(graph):
    on_device.add_(1)
graph.replay(), torch.cuda.synchronize()

def wait_for_a_long_kernel():
    torch.cuda._sleep(2_000_000_000)
    start = time.monotonic()
    torch.cuda.synchronize()
    return time.monotonic() - start

def run_out_of_memory():
    try:
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    except torch.cuda.OutOfMemoryError:
        return True
"""


def succeed(rank, *calls):
    for arguments in calls:
        assert run(rank, f"call({arguments})") == 0, arguments


@pytest.fixture
def driver():
    with cuda_rank("libcuda.so.1") as rank:
        succeed(
            rank,
            "'cuInit', 0",
            "'cuDevicePrimaryCtxRetain', '&context', 0",
            "'cuCtxSetCurrent', 'context'",
        )
        yield rank


def test_a_working_driver_hands_runtimes_the_functions_that_are_probed(driver):
    # Libraries with a runtime of their own, such as cuBLAS, are seen only if this holds.
    for function in FUNCTIONS:
        if not function.is_runtime and function.symbol != "cuCtxSynchronize_v2":
            assert hands_out_exported(driver, function.symbol), function.symbol


@pytest.mark.ebpf
@pytest.mark.not_virtual("it loads no PTX")
def test_driver_calls_and_a_real_fault_are_counted_exactly(driver):
    succeed(
        driver,
        f"'cuModuleLoadData', '&module', {KERNELS!r}",
        "'cuModuleGetFunction', '&nothing', 'module', b'nothing'",
        "'cuModuleGetFunction', '&fault', 'module', b'fault'",
    )
    with observe(driver.pid, only=["cuda"]) as seen:
        seen.wait_attached(driver.pid, *GROUPS)
        for symbol in ("cuLaunchKernel", "cuLaunchKernel_ptsz", "cuLaunchKernelEx"):
            assert run(driver, f"sum(launch({symbol!r}, kernel='nothing') for _ in range(10))") == 0
        succeed(
            driver,
            f"'cuMemAlloc_v2', '&device', {8 * MIB}",
            f"'cuMemAllocHost_v2', '&host', {4 * MIB}",
            f"'cuMemcpyHtoDAsync_v2', 'device', 'host', {4 * MIB}, 0",
            f"'cuMemcpyDtoH_v2', 'host', 'device', {MIB}",
        )
        assert run(driver, "call('cuMemAlloc_v2', '&too_much', 1 << 42)") == 2
        run(driver, "launch('cuLaunchKernel', kernel='fault')")
        code = run(driver, "call('cuCtxSynchronize')")
        seen.wait_windows()

    def total(signal, subject=None):
        return seen.total(signal, driver.pid, subject)

    assert (total(signals.LAUNCHES), total(signals.SYNCS)) == (31, 1)
    assert total(signals.COPY_BYTES, signals.HOST_TO_DEVICE) == 4 * MIB
    assert total(signals.COPY_BYTES, signals.DEVICE_TO_HOST) == MIB
    assert total(signals.ALLOCATED_BYTES, signals.DEVICE) == 8 * MIB
    assert total(signals.ALLOCATION_FAILURES) == 1
    errors = {(e.subject, int(e.details["code"])) for e in seen.events(signals.ERROR, driver.pid)}
    assert errors == {("cuMemAlloc_v2", 2), ("cuCtxSynchronize", code)}


@pytest.mark.ebpf
@pytest.mark.not_virtual("its NVML lacks what PyTorch calls on running out of memory")
def test_pytorchs_calls_count_once_though_they_pass_through_two_libraries():
    with cuda_rank() as rank:
        run(rank, f"exec({PYTORCH_JOB!r}, globals())")
        with observe(rank.pid, only=["cuda"]) as seen:
            seen.wait_attached(rank.pid, *GROUPS)

            def only(expression):
                seen.batches.clear()
                result = run(rank, expression)
                seen.wait_windows()
                return result

            only("len([on_device.add_(1) for _ in range(25)])")
            assert seen.total(signals.LAUNCHES, rank.pid) == 25
            only("len([graph.replay() for _ in range(5)])")
            assert seen.total(signals.GRAPH_LAUNCHES, rank.pid) == 5
            only("len(on_device.copy_(pinned, non_blocking=True)), on_device[0].item()")
            assert seen.total(signals.COPY_BYTES, rank.pid, signals.HOST_TO_DEVICE) == 4 * MIB
            assert seen.total(signals.COPY_BYTES, rank.pid, signals.DEVICE_TO_HOST) == 4
            assert seen.total(signals.SYNCS, rank.pid) == 1
            waited = only("wait_for_a_long_kernel()")
            assert waited > 0.3
            assert seen.total(signals.SYNC_WAIT, rank.pid) == pytest.approx(waited, abs=0.03)
            assert only("run_out_of_memory()")
            assert seen.total(signals.ALLOCATION_FAILURES, rank.pid) >= 1
