"""Known numbers of CUDA calls, made on the virtual GPU and counted through real uprobes."""

import statistics
import time
from contextlib import contextmanager

import pytest

from gpusleuth_agent.collectors.gpu.cuda.functions import HOT_PARTS, PARTS
from gpusleuth_agent.uprobes import service
from gpusleuth_agent.uprobes.schedule import Purpose, Schedule
from gpusleuth_core.signals import cuda as signals
from support.children import child
from support.cuda_standins import cuda_rank, launch_loop
from support.light_rank import run
from support.observing import JOB, observe
from support.waiting import eventually
from virtual_gpu.libraries import libcuda, libcudart

pytestmark = pytest.mark.ebpf

GROUPS = [f"cuda.{part.name}" for part in PARTS]
GIB = 1 << 30


@contextmanager
def watched_rank(*prefix):
    with cuda_rank(libcuda(), libcudart(), prefix=prefix) as rank:
        assert run(rank, "capture('short', 1) or capture('long', 300000)") == 0
        assert run(rank, "call('cudaEventCreate', '&event')") == 0
        with observe(rank.pid, only=["cuda"]) as seen:
            seen.wait_attached(rank.pid, *GROUPS)
            yield rank, seen


def by_subject(seen, signal, pid):
    readings = seen.readings(signal, pid)
    assert not any(reading.estimated for reading in readings)
    return {r.subject: seen.total(signal, pid, r.subject) for r in readings}


def twins(*names, suffix):
    return [name + ending for name in names for ending in ("", suffix)]


def call_every_function(rank):
    def call(symbol, arguments="", wanted=0):
        assert run(rank, f"call({symbol!r}, {arguments})") == wanted, symbol

    for symbol in twins(
        *("cudaLaunchKernel", "cudaLaunchKernelExC", "cudaLaunchCooperativeKernel"),
        *("cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"),
        suffix="_ptsz",
    ):
        assert run(rank, f"[launch({symbol!r}) for _ in range(3)]") == [0, 0, 0]
    for symbol in twins("cudaGraphLaunch", "cuGraphLaunch", suffix="_ptsz"):
        call(symbol, "'short', 0")

    for symbol in ("cudaMemcpy", "cudaMemcpy_ptds", "cudaMemcpyAsync", "cudaMemcpyAsync_ptsz"):
        for kind in range(5):
            call(symbol, f"0, 0, {10**kind}, {kind}, 0")
    for way, size in (("HtoD{}_v2", 20), ("DtoH{}_v2", 200), ("DtoD{}_v2", 2000), ("{}", 20000)):
        for symbol in twins(f"cuMemcpy{way.format('')}", suffix="_ptds"):
            call(symbol, f"0, 0, {size}")
        for symbol in twins(f"cuMemcpy{way.format('Async')}", suffix="_ptsz"):
            call(symbol, f"0, 0, {size}, 0")
    for symbol in ("cudaMemcpyPeer", "cudaMemcpyPeerAsync", "cuMemcpyPeer_ptds"):
        call(symbol, f"0, 0, 0, 1, {5 * GIB}, 0" if symbol[-1] == "c" else "0, 0, 0, 1, 7, 0")
    call("cudaMemcpy2D", "0, 64, 0, 64, 3, 5, 1")
    call("cudaMemcpy2DAsync_ptsz", "0, 64, 0, 64, 7, 5, 2, 0")
    call("cuMemcpy2D_v2", "copy_2d(1, 2, 11, 2)")
    call("cuMemcpy2DAsync_v2", "copy_2d(2, 1, 13, 2), 0")
    call("cuMemcpy2DUnaligned_v2", "copy_2d(4, 2, 17, 2)")

    for symbol in (
        *twins("cudaStreamSynchronize", "cuStreamSynchronize", suffix="_ptsz"),
        *("cudaEventSynchronize", "cudaDeviceSynchronize", "cuEventSynchronize"),
        *twins("cuCtxSynchronize", suffix="_v2"),
        *twins("cudaStreamQuery", "cuStreamQuery", suffix="_ptsz"),
        *("cudaEventQuery", "cuEventQuery"),
    ):
        call(symbol, "'event'" if "Event" in symbol else "0")

    for allocate, size, free in (
        ("cudaMalloc", 5 * GIB, "cudaFree"),
        ("cuMemAlloc_v2", 10, "cuMemFree_v2"),
        ("cuMemCreate", 100, "cuMemRelease"),
        ("cudaMallocPitch", "'&pitch', 40, 25", "cudaFree"),
        ("cuMemAllocPitch_v2", "'&pitch', 100, 100", "cudaFree"),
        ("cudaMallocManaged", 3, "cudaFree"),
        ("cuMemAllocManaged", 30, "cudaFree"),
        ("cudaMallocHost", 1, "cudaFreeHost"),
        ("cudaHostAlloc", 20, "cudaFreeHost"),
        ("cuMemAllocHost_v2", 300, "cuMemFreeHost"),
        ("cuMemHostAlloc", 4000, "cuMemFreeHost"),
    ):
        call(allocate, f"'&memory', {size}, 0, 0")
        call(free, "'memory'")
    for name in ("cudaMalloc", "cudaMallocFromPool", "cuMemAlloc", "cuMemAllocFromPool"):
        call(f"{name}Async", "'&memory', 8, 0, 0")


@pytest.mark.parametrize(
    "prefix",
    [(), pytest.param(("env", "VIRTUAL_GPU_PRIVATE_ENTRY_POINTS=1"), marks=pytest.mark.long)],
    ids=["runtime passes through the driver's symbols", "runtime bypasses them"],
)
@pytest.mark.untimed
def test_every_kind_of_call_counts_once(prefix):
    with watched_rank(*prefix) as (rank, seen):
        assert not seen.ranks()
        call_every_function(rank)
        seen.wait_windows()
        assert seen.status("cuda").lost_events == 0

    expected = {
        signals.LAUNCHES: {"": 36},
        signals.GRAPH_LAUNCHES: {"": 4},
        signals.SYNCS: {"": 9},
        signals.POLLS: {"": 6},
        signals.COPIES: {
            "host to host": 4,
            "host to device": 10,
            "device to host": 10,
            "device to device": 11,
            "unspecified": 9,
        },
        signals.COPY_BYTES: {
            "host to host": 4,
            "host to device": 4 * 30 + 15 + 22,
            "device to host": 4 * 300 + 35 + 26,
            "device to device": 4 * 3000 + 5 * GIB + 14,
            "unspecified": 4 * 30000 + 34,
        },
        signals.ALLOCATIONS: {"device": 5, "managed": 2, "pinned host": 4, "pool": 4},
        signals.ALLOCATED_BYTES: {
            "device": 5 * GIB + 11110,
            "managed": 33,
            "pinned host": 4321,
            "pool": 32,
        },
        signals.FREES: {"": 11},
        signals.ALLOCATION_FAILURES: {},
    }
    assert {signal: by_subject(seen, signal, rank.pid) for signal in expected} == expected
    assert not seen.events(signals.ERROR, rank.pid)


@pytest.mark.untimed
def test_errors_are_reported_but_not_being_ready_is_none():
    with watched_rank() as (rank, seen):
        assert run(rank, "[call('cudaGraphLaunch', 'long', 0), call('cudaStreamQuery', 0)]") == [
            0,
            600,
        ]
        run(rank, "[call('cudaGetErrorString', code) for code in (0, 600)]")
        assert run(rank, f"[call('cudaMalloc', '&m', n * {GIB}) for n in (90, 99, 1)]") == [2, 2, 0]
        assert run(rank, f"call('cudaMemcpyAsync', 0, 0, {99 * GIB}, 1, 0)") == 1
        assert run(rank, "[launch(kernel=0), call('cudaDeviceSynchronize')]") == [0, 700]
        run(rank, "call('cudaGetErrorString', 700)")
        seen.wait_windows()

    errors = seen.events(signals.ERROR, rank.pid)
    assert {(e.subject, e.details["code"], e.details["name"]) for e in errors} == {
        ("cudaMalloc", "2", "cudaErrorMemoryAllocation"),
        ("cudaMemcpyAsync", "1", "cudaErrorInvalidValue"),
        ("cudaDeviceSynchronize", "700", "cudaErrorIllegalAddress"),
    }
    refusals = [error.details for error in errors if error.subject == "cudaMalloc"]
    assert sum(int(details["count"]) for details in refusals) == 2
    assert max(int(details["bytes"]) for details in refusals) == 99 * GIB
    assert by_subject(seen, signals.ALLOCATION_FAILURES, rank.pid) == {"device": 2}
    assert by_subject(seen, signals.ALLOCATED_BYTES, rank.pid) == {"device": GIB}
    assert by_subject(seen, signals.COPY_BYTES, rank.pid) == {}
    assert {e.details["code"] for e in seen.events(signals.ERROR_LOOKED_UP, rank.pid)} == {"700"}


def test_each_wait_is_timed_as_the_job_times_it():
    with watched_rank() as (rank, seen):
        truth = {}
        for signal, kernel_seconds, wait in (
            (signals.SYNC_WAIT, 0.7, "'cudaStreamSynchronize', 0"),
            (signals.COPY_WAIT, 0.2, "'cudaMemcpy', 0, 0, 4, 2"),
            (signals.ALLOCATION_TIME, 0.1, "'cudaFree', 0"),
        ):
            _, (start, end) = run(
                rank, f"[launch(blocks={kernel_seconds * 1e6:.0f}), timed({wait})]"
            )
            truth[signal] = (end - start) / 1e9
        seen.wait_windows()

    for signal, seconds in truth.items():
        assert seen.total(signal, rank.pid) == pytest.approx(seconds, abs=0.03)
    assert seen.readings(signals.SYNC_WAIT, rank.pid)[-1].value == 0


def hang(rank, threads=1):
    run(rank, "call('cuStreamWaitValue64_v2', 0, '&flag', 1, 0)")
    run(rank, f"[in_thread('cudaStreamSynchronize', 0) for _ in range({threads})]")


def release(rank):
    run(rank, "setattr(kept['flag'], 'value', 1)")


def shares_waited(seen):
    return [
        reading.value / ((batch.end_ns - batch.start_ns) / 1e9)
        for batch in list(seen.batches)
        for rank in batch.ranks
        for reading in rank.measurements.readings
        if reading.signal == signals.SYNC_WAIT.name
    ]


def test_a_wait_shows_in_every_window_while_it_lasts():
    with watched_rank() as (rank, seen):
        hang(rank, threads=2)
        seen.wait_windows(4)
        assert shares_waited(seen)[-2:] == pytest.approx([1, 1])
        release(rank)
        eventually(lambda: shares_waited(seen)[-1] == 0, "the wait to end")
        assert max(shares_waited(seen)) == pytest.approx(1)


@pytest.mark.untimed
def test_a_wait_older_than_the_probes_is_missing_and_not_zero():
    with cuda_rank(libcuda(), libcudart()) as rank:
        hang(rank)
        with observe(rank.pid, only=["cuda"]) as seen:
            seen.wait_attached(rank.pid, *GROUPS)
            run(rank, "launch()")
            seen.wait_windows()
    assert seen.total(signals.LAUNCHES, rank.pid) == 1
    assert not seen.readings(signals.SYNC_WAIT, rank.pid)


def test_a_wait_that_ends_while_the_probes_are_away_does_not_last_for_ever():
    with watched_rank() as (rank, seen):
        hang(rank)
        eventually(lambda: shares_waited(seen), "the wait to show")
        uprobes, process = seen.agent.node.uprobes, seen.process(rank.pid)
        [waits] = [group for group in uprobes.groups if group.name == "cuda.waits"]
        first = uprobes.generation(waits, process)
        eventually(
            lambda: uprobes.watch_only([]) or uprobes.generation(waits, process) != first,
            "the probes to go",
        )
        release(rank)
        seen.wait_attached(rank.pid, "cuda.waits")
        seen.wait_windows()
        run(rank, "call('cudaDeviceSynchronize')")
        seen.wait_windows()
    assert shares_waited(seen)[-1] < 0.1


@pytest.mark.untimed
def test_calls_still_count_once_where_return_probes_are_unsafe(monkeypatch):
    real = service.run_trial
    monkeypatch.setattr(
        service, "run_trial", lambda kernel: real(kernel)._replace(return_probes_safe=False)
    )
    with watched_rank() as (rank, seen):
        call_every_function(rank)
        seen.wait_windows()
        assert seen.status("cuda").state == "degraded"
    assert seen.total(signals.SYNCS, rank.pid) == 9
    assert seen.total(signals.COPIES, rank.pid) == 44
    assert seen.total(signals.ALLOCATED_BYTES, rank.pid, "pinned host") == 4321
    assert not seen.readings(signals.SYNC_WAIT, rank.pid)


@pytest.mark.untimed
def test_a_runtime_linked_into_the_program_is_seen_though_it_bypasses_the_driver():
    with child(launch_loop(), env={"VIRTUAL_GPU_PRIVATE_ENTRY_POINTS": "1"}) as job:
        assert job.hear() == "ready"
        with observe(job.pid, only=["cuda"]) as seen:
            seen.wait_attached(job.pid, *GROUPS)
            job.ask("123 0 0")
            seen.wait_windows()
    assert by_subject(seen, signals.LAUNCHES, job.pid) == {"": 123}


def test_fifty_thousand_launches_a_second_stay_within_the_budget():
    budget = sum(part.budget for part in HOT_PARTS)
    assert budget == pytest.approx(0.003)
    with child(launch_loop()) as job:
        assert job.hear() == "ready"
        with observe(job.pid, only=["cuda"]) as seen:
            start = time.monotonic()
            seen.wait_attached(job.pid, *GROUPS)
            job.ask("200000 20000 50")
            seen.wait_windows()
            hit_seconds = seen.agent.node.uprobes.trial.hit_seconds
            hits = seen.status("cuda").probe_seconds / hit_seconds
            elapsed = time.monotonic() - start

    # Ten seconds' allowance may be saved up. On a busy machine the agent can be a tenth of a
    # second late to detach, which it repays after this test has ended.
    late_hits = 0.1 * 2 * 50_000
    assert 0 < hits < budget * (10 + elapsed) / hit_seconds + late_hits


def test_hot_calls_are_estimated_while_rare_ones_stay_exact():
    with watched_rank() as (rank, seen):
        for _ in range(10):
            run(rank, "sum(launch() for _ in range(2000))")
            assert run(rank, "call('cudaMalloc', '&memory', 1000)") == 0
        seen.wait_windows()
    launches = seen.readings(signals.LAUNCHES, rank.pid)
    assert any(reading.estimated and reading.value > 0 for reading in launches)
    assert by_subject(seen, signals.ALLOCATED_BYTES, rank.pid) == {"device": 10_000}


@pytest.mark.long
def test_a_sampled_wait_is_not_hidden_by_the_quick_ones_before_it():
    quick = "[call('cudaStreamSynchronize', 0) for _ in range(40)]"
    step = f"time.sleep(0.05), {quick}, launch(blocks=50000), timed('cudaStreamSynchronize', 0)"
    with watched_rank() as (rank, seen):
        spans = []

        def estimates():
            spans.append(run(rank, step)[-1])
            found = [r.value for r in seen.readings(signals.SYNC_WAIT, rank.pid) if r.estimated]
            return len(found) >= 9 and found

        found = eventually(estimates, "nine sampled windows", timeout=120, every=0)
    share = sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])
    assert statistics.median(found) == pytest.approx(share * 0.5, rel=0.35)


@pytest.mark.untimed
def test_a_function_that_is_first_called_during_a_rest_is_counted_after_it(monkeypatch):
    resting = {JOB: Purpose.NONE}
    monkeypatch.setattr(Schedule, "resting", lambda *_: dict(resting))
    with watched_rank() as (rank, seen):
        uprobes, process = seen.agent.node.uprobes, seen.process(rank.pid)
        [waits] = [group for group in uprobes.groups if group.name == "cuda.waits"]

        def hits_from(symbol, count):
            uprobes.count_costs()
            before = uprobes.hits(process)[waits.name][0]
            run(rank, f"[call({symbol!r}, 0) for _ in range({count})]")
            uprobes.count_costs()
            return uprobes.hits(process)[waits.name][0] - before

        resting[JOB] = Purpose.SLOWDOWNS
        eventually(
            lambda: hits_from("cuStreamSynchronize", 200) == 0, "the called function's probes to go"
        )
        eventually(lambda: hits_from("cuCtxSynchronize", 1) == 0, "the new function's probes to go")
        resting[JOB] = Purpose.NONE
        seen.wait_attached(rank.pid, waits.name)
        seen.wait_windows()
        seen.batches.clear()
        for symbol in ("cuStreamSynchronize", "cuCtxSynchronize", "cudaDeviceSynchronize"):
            run(rank, f"call({symbol!r}, 0)")
        seen.wait_windows()
    assert by_subject(seen, signals.SYNCS, rank.pid) == {"": 3}
