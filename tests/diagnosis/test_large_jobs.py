"""Jobs whose ranks are screened, because there are too many to examine each."""

import numpy as np
import pytest
import zstandard

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.slowdown import detect
from gpusleuth_controller.diagnosis.slowdown.locate import standing_out
from gpusleuth_core.batches import Step
from gpusleuth_core.findings import Cause, Phase
from gpusleuth_core.signals import cuda, gpu, host, network, python, rdma, scheduler
from support.simulated_job import JOB, SimulatedJob

LARGE = {"ranks": 40, "per_node": 8, "step": 0.25}


def verdict(findings):
    assert len({finding.name for finding in findings}) == 1
    status = findings[-1].status
    assert status.phase is Phase.ACTIVE
    return status.cause, status.culprit.node, status.culprit.rank


@pytest.mark.parametrize(
    ("size", "slowed", "node", "rank"),
    [
        (40, [27], "node-3", 27),
        (40, range(8, 16), "node-1", None),
        (40, range(16), None, None),
        (40, range(40), None, None),
        (8, range(5), "node-0", None),
    ],
)
def test_a_neighbour_is_blamed_on_what_its_ranks_have_in_common(learned, size, slowed, node, rank):
    job, diagnoser = learned(seconds=11, **{**LARGE, "ranks": size})
    for number in slowed:
        job.ranks[number].neighbour = 0.4
    assert verdict(job.feed(diagnoser, 5)) == (Cause.CPU_INTERFERENCE, node, rank)


def test_a_neighbour_on_every_node_is_not_blamed_on_the_worst_of_them(learned):
    job, diagnoser = learned(seconds=11, ranks=8, per_node=4, step=0.25)
    for rank in job.ranks:
        rank.neighbour = 0.4 if rank.node == "node-0" else 0.42
    assert verdict(job.feed(diagnoser, 5)) == (Cause.CPU_INTERFERENCE, None, None)


@pytest.mark.parametrize("size", [8, 100_000])
def test_a_rank_stands_out_only_beyond_the_scatter_of_its_peers(size):
    scatter = np.resize([0.0, 0.0, -0.06, 0.0, -0.06, 0.0, -0.05, -0.01], size)
    during, growth = np.full(size, 0.12), scatter.copy()
    growth[1] = 0.04
    assert standing_out(during, growth, lost_per_step=0.07) == []
    growth[scatter < 0] /= 100
    assert standing_out(during, growth, lost_per_step=0.07) == [1]


def test_a_pipeline_is_known_as_one_although_its_first_calls_are_collectives():
    job, diagnoser = SimulatedJob(ranks=8, per_node=8), Diagnoser(JOB)
    job.ranks[3].rows = 1.5
    for number in range(30):
        for rank in job.ranks:
            rank.call("broadcast" if number < 2 else "send", number, waited_ns=1000)
        assert job.feed(diagnoser, 0.5) == []


def test_a_links_errors_early_in_each_long_step_are_a_clue(learned):
    job, diagnoser = learned(seconds=100, **{**LARGE, "step": 4})
    job.transfer, findings, last_step = 3, [], None
    for _ in range(60):
        has_begun, last_step = job.step_start != last_step, job.step_start
        job.ranks[13].signals = {(rdma.ACK_TIMEOUTS, "mlx5_0:1"): 50 * has_begun}
        findings += job.feed(diagnoser, 0.5)
    assert verdict(findings) == (Cause.NETWORK_FAULT, "node-1", 13)


def test_a_queue_that_convicts_is_long_enough_to_be_a_clue(learned):
    job, diagnoser = learned(seconds=11, **LARGE)
    queue = {(signal, "eth0"): 30_000 for signal in (network.QUEUE_PEAK, network.QUEUE_LENGTH)}
    job.ranks[13].signals, job.transfer = queue, 0.2
    assert verdict(job.feed(diagnoser, 6)) == (Cause.NIC_CONTENTION, "node-1", 13)


def test_among_many_ranks_one_that_happens_to_have_trouble_is_not_why_all_slowed(learned):
    job, diagnoser = learned(seconds=11, **LARGE)
    job.speed = 0.8
    job.ranks[0].signals = {scheduler.RUN_DELAY: 0.2, scheduler.NEIGHBOUR_DELAY: 0.2}
    job.ranks[21].signals = {host.IO_WAIT: 0.2}
    assert job.feed(diagnoser, 6) == []


def on_gpus(job, culprit, readings, waiting):
    for rank in job.ranks:
        usual = {gpu.IN_USE: 1, gpu.SM_CLOCK: 1980, gpu.PCIE_WIDTH: 16, cuda.SYNC_WAIT: waiting}
        rank.signals = {
            (signal, f"GPU-{rank.number}") if signal.subject.startswith("GPU") else signal: value
            for signal, value in {**usual, **(readings if rank.number == culprit else {})}.items()
        }


@pytest.mark.parametrize(
    ("cause", "readings"),
    [
        (Cause.GPU_THROTTLED, {gpu.SM_CLOCK: 1000, gpu.THROTTLED_BY_HEAT: 1}),
        (Cause.GPU_CONTENTION, {gpu.NEIGHBOUR_UTILIZATION: 0.5}),
        (Cause.PCIE_PRESSURE, {gpu.PCIE_WIDTH: 4}),
    ],
)
def test_one_gpu_is_found_by_its_readings_while_every_host_only_waits(cause, readings):
    job, diagnoser = SimulatedJob(**LARGE), Diagnoser(JOB)
    on_gpus(job, None, {}, waiting=0.3)
    assert job.feed(diagnoser, 11) == []
    on_gpus(job, 27, readings, waiting=0.4)
    for rank in job.ranks:
        rank.sleep = 0.25
    assert verdict(job.feed(diagnoser, 5)) == (cause, "node-3", 27)


@pytest.mark.parametrize("size", [2, 40])
def test_a_wait_that_is_looked_at_in_only_some_windows_counts_in_all(size):
    job, diagnoser = SimulatedJob(**{**LARGE, "ranks": size}), Diagnoser(JOB)

    def run(seconds, readings, waiting):
        findings = []
        for window in range(2 * seconds):
            on_gpus(job, 1, readings, waiting)
            for rank in job.ranks:
                rank.estimates = {cuda.SYNC_WAIT}
                if (window + rank.number) % 3:
                    del rank.signals[cuda.SYNC_WAIT]
            findings += job.feed(diagnoser, 0.5)
        return findings

    assert run(11, {}, waiting=0.3) == []
    for rank in job.ranks:
        rank.sleep = 0.25
    findings = run(5, {gpu.SM_CLOCK: 1000, gpu.THROTTLED_BY_HEAT: 1}, waiting=0.4)
    assert verdict(findings) == (Cause.GPU_THROTTLED, "node-0", 1)
    assert [t.latest.row.blocked for t in diagnoser.ranks()] == pytest.approx([0.4] * size, 1e-3)
    latest = TimeRange(diagnoser.ranks()[0], job.now - 3, job.now, Step.TRAINING)
    assert latest.device_wait_share() == pytest.approx(0.8, 1e-3)


def test_a_link_stays_named_when_its_errors_have_come_to_look_usual(learned):
    job, diagnoser = learned(seconds=11, **{**LARGE, "ranks": 16})
    for rank in job.ranks:  # These have always had errors, and more of them.
        rank.signals = {(rdma.SYMBOL_ERRORS, "mlx5_0:1"): 500 * (rank.number < 8)}
    assert job.feed(diagnoser, 12) == []
    job.ranks[13].signals, job.transfer = {(rdma.SYMBOL_ERRORS, "mlx5_0:1"): 50}, 0.2
    assert verdict(job.feed(diagnoser, 70)) == (Cause.NETWORK_FAULT, "node-1", 13)


def test_the_rank_whose_packets_vanish_in_a_hang_is_found_among_many():
    job, diagnoser = SimulatedJob(ranks=136, per_node=8, step=0.45), Diagnoser(JOB)
    job.feed(diagnoser, 11)
    job.is_stalled, job.ranks[77].signals = True, {network.RETRANSMITS: 3}
    for rank in job.ranks:
        rank.call("all_reduce", 100, bytes=4096)
    [finding] = job.feed(diagnoser, 11)
    assert "packets from rank 77 on node-9 are not getting through" in finding.status.summary


@pytest.mark.parametrize(("retransmits", "seconds"), [(1, 11), (0, 32)])
def test_one_ranks_long_transfer_is_no_hang_among_many(retransmits, seconds):
    job, diagnoser = SimulatedJob(ranks=136, per_node=8, step=0.45), Diagnoser(JOB)
    job.feed(diagnoser, 11)
    job.is_stalled = True
    job.ranks[77].signals = {network.RETRANSMITS: retransmits, network.SENT: 1e8}
    for rank in job.ranks:
        rank.call("all_reduce", 100, bytes=4096)
    assert job.feed(diagnoser, seconds) == []


def stall_after_calls(job, diagnoser):
    """Rank 6 was last seen in group 1 long ago, and the others have paused there since."""
    for number in range(1, 40):
        for rank in job.ranks:
            rank.call("all_reduce", number, bytes=4096, waited_ns=1000)
            if number in (5, 20):
                rank.call("barrier", number, communicator="1", waited_ns=1000)
            if number == (5 if rank.number == 6 else 20):
                rank.event(python.STUCK_STACK, stack="save (train.py:1)")
        assert job.feed(diagnoser, 0.5) == []
    job.is_stalled = True


@pytest.mark.parametrize(
    ("call", "cause"), [(None, Cause.RANK_STALLED), ("broadcast", Cause.COLLECTIVE_MISMATCH)]
)
def test_calls_that_were_left_unread_tell_who_hung_the_job(call, cause):
    job, diagnoser = SimulatedJob(**{**LARGE, "ranks": 8}), Diagnoser(JOB)
    stall_after_calls(job, diagnoser)
    for rank in job.ranks:  # In one window with a call that finished.
        rank.call("all_reduce", 40, bytes=4096, waited_ns=1000)
        if rank.number != 3 or call:
            rank.call(call if rank.number == 3 else "all_reduce", 41, bytes=4096)
    assert verdict(job.feed(diagnoser, 12)) == (cause, "node-0", 3)


def test_a_call_that_was_skipped_leaves_no_rank_seeming_behind():
    job, diagnoser = SimulatedJob(**{**LARGE, "ranks": 8}), Diagnoser(JOB)
    stall_after_calls(job, diagnoser)
    assert job.feed(diagnoser, 12) == []


def test_a_grown_healthy_job_has_no_batch_unpacked_but_those_of_its_summary(learned, monkeypatch):
    job, diagnoser = learned(seconds=20, ranks=640, per_node=8, step=0.25)
    monkeypatch.setattr(detect, "fit", None)
    unpacked, size_of = [], zstandard.frame_content_size
    monkeypatch.setattr(zstandard, "frame_content_size", lambda f: unpacked.append(1) or size_of(f))
    assert job.feed(diagnoser, 10) == []
    assert 0 < len(unpacked) <= 32 * 30  # The steps of so many ranks, a period behind.
    assert len(diagnoser.ranks()[0].frames) < 70
