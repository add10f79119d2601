"""Each cause against the one that it is most easily taken for."""

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import Step
from gpusleuth_core.findings import Cause, Phase, Symptom
from gpusleuth_core.signals import cuda, gpu, host, network, python, rdma, scheduler
from support.simulated_job import JOB, SimulatedJob

HALF = {scheduler.RUN_DELAY: 0.48}


def only_status(findings):
    assert len({finding.name for finding in findings}) == 1
    return findings[-1].status


@pytest.mark.parametrize(
    ("cause", "field", "signals"),
    [
        (Cause.CPU_THROTTLED, "sleep", {**HALF, host.THROTTLED: 0.48}),
        (
            Cause.CPU_THROTTLED,
            "sleep",
            {**HALF, host.THROTTLED: 0.48, scheduler.NEIGHBOUR_DELAY: 0.48},
        ),
        (Cause.CPU_THROTTLED, "data", {host.THROTTLED: 0.6}),
        (Cause.DISK_IO, "sleep", {host.IO_WAIT: 0.45}),
        (Cause.DISK_IO, "data", {host.HELPER_IO_WAIT: 1.5}),
        (Cause.MEMORY_PRESSURE, "data", {host.HELPER_IO_WAIT: 1.5, host.CGROUP_RECLAIM: 0.05}),
        (Cause.MEMORY_PRESSURE, "data", {host.MEMORY_LIMIT_HITS: 200, host.MAJOR_FAULTS: 2000}),
        (Cause.PYTHON_GC, "extra_forward", {python.GC_PAUSED: 0.47}),
        (Cause.NIC_CONTENTION, "sleep", {network.NET_RX_ON_RANK: 0.47, network.NET_RX: 0.6}),
        (Cause.UNKNOWN, "sleep", {network.NET_RX: 0.6}),
        (Cause.DATA_LOADER_STALL, "data", {}),
        (Cause.UNKNOWN, "sleep", {**HALF, (scheduler.CPU_TAKEN, scheduler.OWN_JOB): 0.24}),
        (Cause.WORKLOAD_IMBALANCE, "extra_forward", {}),
        (Cause.UNKNOWN, "sleep", {host.HELPER_IO_WAIT: 1.5}),
        (Cause.UNKNOWN, "sleep", {python.GC_PAUSED: 0.06}),
    ],
)
def test_a_cause_on_one_ranks_host(learned, cause, field, signals):
    job, diagnoser = learned(seconds=15)
    setattr(job.ranks[2], field, 0.1)
    job.ranks[2].signals = signals
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.rank) == (cause, 2)
    job.ranks[2].heal()
    assert job.feed(diagnoser, 6)[-1].status.phase is Phase.RESOLVED


def test_the_rank_that_waits_longest_for_shared_storage_is_not_its_culprit(learned):
    job, diagnoser = learned(seconds=15)
    for rank, seconds in zip(job.ranks, (0.03, 0.06, 0.1, 0.03), strict=True):
        rank.sleep, rank.signals = seconds, {host.IO_WAIT: 4.5 * seconds}
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.rank) == (Cause.DISK_IO, None)


@pytest.mark.parametrize(
    ("cause", "nic", "signals"),
    [
        (Cause.NIC_CONTENTION, "eth0", {(network.QUEUE_PEAK, "eth0"): 4e5, network.RETRANSMITS: 9}),
        (Cause.NIC_CONTENTION, "mlx5_0:1", {(rdma.CNP_HANDLED, "mlx5_0:1"): 5000}),
        (Cause.NETWORK_FAULT, "mlx5_0:1", {(rdma.SYMBOL_ERRORS, "mlx5_0:1"): 50}),
        (Cause.NETWORK_FAULT, "rdmap16s0:1", {(rdma.RECEIVE_DROPS, "rdmap16s0:1"): 50}),
        (Cause.NETWORK_FAULT, "rdmap16s0:1", {(rdma.RETRANSMITS, "rdmap16s0:1"): 50}),
    ],
)
def test_a_link_is_named_with_its_node(learned, cause, nic, signals):
    job, diagnoser = learned(seconds=15)
    job.ranks[2].signals = job.ranks[3].signals = signals
    job.transfer = 0.08
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.node, status.culprit.nic) == (cause, "node-1", nic)
    assert status.culprit.rank is None


def test_retransmits_alone_blame_no_node(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[0].signals, job.transfer = {network.RETRANSMITS: 20}, 0.08
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.node) == (Cause.NETWORK_FAULT, None)


def test_a_burst_of_traffic_that_delays_nothing(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[0].signals, job.speed = {(network.QUEUE_PEAK, "eth0"): 4e5}, 0.8
    assert job.feed(diagnoser, 10) == []


def on_gpu(rank, readings):
    device = f"GPU-{rank.number}"
    healthy = {gpu.IN_USE: 1, gpu.SM_CLOCK: 1980, gpu.PCIE_WIDTH: 16, gpu.NEIGHBOUR_UTILIZATION: 0}
    rank.signals = {
        (signal, device) if signal.subject.startswith("GPU") else signal: value
        for signal, value in {**healthy, cuda.SYNC_WAIT: 0.3, **readings}.items()
    }


@pytest.mark.parametrize(
    ("cause", "readings"),
    [
        (Cause.GPU_THROTTLED, {gpu.SM_CLOCK: 1000, gpu.THROTTLED_BY_HEAT: 1}),
        (Cause.GPU_CONTENTION, {gpu.NEIGHBOUR_UTILIZATION: 0.5}),
        (Cause.PCIE_PRESSURE, {gpu.PCIE_WIDTH: 4}),
        (
            Cause.GPU_MEMORY,
            {cuda.ALLOCATION_FAILURES: 2, cuda.ALLOCATION_TIME: 0.24, cuda.SYNC_WAIT: 0.16},
        ),
        (Cause.UNKNOWN, {gpu.SM_CLOCK: 1000}),
    ],
)
def test_a_cause_on_one_gpu_while_every_host_only_waits(cause, readings):
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    job.transfer = 0.001
    for rank in job.ranks:
        on_gpu(rank, {})
    assert job.feed(diagnoser, 15) == []
    for rank in job.ranks:
        rank.sleep = 0.1
        on_gpu(rank, {cuda.SYNC_WAIT: 0.4, **(readings if rank.number == 1 else {})})
    status = only_status(job.feed(diagnoser, 35 if cause is Cause.UNKNOWN else 6))
    expected = (None, None) if cause is Cause.UNKNOWN else (1, "GPU-1")
    assert (status.cause, status.culprit.rank, status.culprit.gpu) == (cause, *expected)


def test_short_repeated_spikes_are_one_finding_about_tail_latency(learned):
    job, diagnoser = learned(ranks=2)
    findings = []
    for _ in range(10):
        job.ranks[1].neighbour = 0.7
        findings += job.feed(diagnoser, 0.5)
        job.ranks[1].heal()
        findings += job.feed(diagnoser, 2)
    status = only_status(findings)
    assert (status.phase, status.symptom) == (Phase.ACTIVE, Symptom.TAIL_LATENCY)
    assert (status.cause, status.culprit.rank) == (Cause.CPU_INTERFERENCE, 1)
    assert job.feed(diagnoser, 15)[-1].status.phase is Phase.RESOLVED


def test_spikes_of_a_few_long_steps_are_tail_latency_from_the_first(learned):
    job, diagnoser = learned(20, ranks=2, per_node=1, step=0.25)
    findings = []
    for window in range(60):
        job.ranks[1].data = 0.625 * (window % 5 == 0)
        findings += job.feed(diagnoser, 0.5)
    assert findings[0].status.symptom is Symptom.TAIL_LATENCY
    status = only_status(findings)
    assert (status.phase, status.symptom) == (Phase.ACTIVE, Symptom.TAIL_LATENCY)
    assert (status.cause, status.culprit.rank) == (Cause.DATA_LOADER_STALL, 1)


def test_losses_that_named_no_end_take_the_link_that_shows_just_after(learned):
    job, diagnoser = learned(ranks=2, per_node=1)
    job.ranks[0].signals, job.transfer = {network.RETRANSMITS: 20}, 0.2
    findings = []
    while not findings:
        findings += job.feed(diagnoser, 0.5)
    assert (findings[0].status.cause, findings[0].status.culprit.node) == (
        Cause.NETWORK_FAULT,
        None,
    )
    job.ranks[1].signals = {(network.FILTER_DROPS, "eth0"): 20}
    culprit = only_status(findings + job.feed(diagnoser, 2)).culprit
    assert (culprit.rank, culprit.nic) == (1, "eth0")


def test_a_slow_drift_is_not_learned_away(learned):
    job, diagnoser = learned(ranks=2)
    findings = []
    for step in range(50):
        job.ranks[0].neighbour = step * 0.005
        findings += job.feed(diagnoser, 10)
    status = only_status(findings)
    assert (status.cause, status.culprit.rank) == (Cause.CPU_INTERFERENCE, 0)
    assert status.impact.slowdown_percent == pytest.approx(30, abs=6)


def test_a_servers_symptom_is_tail_latency():
    job, diagnoser = SimulatedJob(ranks=1), Diagnoser(JOB)
    job.kind = Step.INFERENCE
    assert job.feed(diagnoser, 15) == []
    job.ranks[0].neighbour = 0.5
    status = only_status(job.feed(diagnoser, 6))
    assert (status.symptom, status.cause) == (Symptom.TAIL_LATENCY, Cause.CPU_INTERFERENCE)


def test_two_faults_on_one_rank_convict_together(learned):
    job, diagnoser = learned(seconds=15)
    rank = job.ranks[0]
    rank.sleep = 0.2
    rank.signals = {
        python.GC_PAUSED: 0.3,
        scheduler.RUN_DELAY: 0.27,
        scheduler.NEIGHBOUR_DELAY: 0.27,
    }
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.rank) == (Cause.PYTHON_GC, 0)
    assert [other.cause for other in status.alternatives] == [Cause.CPU_INTERFERENCE]


def test_loader_workers_that_take_the_ranks_cpu_are_no_neighbour():
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    rank = job.ranks[1]
    rank.data = 0.002
    assert job.feed(diagnoser, 15) == []
    rank.sleep, rank.signals = 0.1, {**HALF, (scheduler.CPU_TAKEN, scheduler.OWN_HELPERS): 0.24}
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.rank) == (Cause.DATA_LOADER_STALL, 1)


@pytest.mark.parametrize("per_window", [0.7, 10])
def test_retransmits_to_ranks_that_lack_a_cpu_are_no_network_fault(learned, per_window):
    job, diagnoser = learned(ranks=2, seconds=15)
    job.transfer = 0.08
    for rank in job.ranks:
        starved = {scheduler.RUN_DELAY: 0.3, scheduler.NEIGHBOUR_DELAY: 0.3}
        rank.signals = {**starved, network.RETRANSMITS: per_window}
    assert only_status(job.feed(diagnoser, 6)).cause is Cause.CPU_INTERFERENCE


def test_a_rank_with_a_fifth_more_rows_is_no_slower_processor(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[1].rows = 1.2
    status = only_status(job.feed(diagnoser, 4))
    assert (status.cause, status.culprit.rank) == (Cause.WORKLOAD_IMBALANCE, 1)


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_more_rows_from_the_first_step_are_a_fault_except_in_a_pipeline(is_pipeline):
    job = SimulatedJob()
    job.ranks[3].rows = 1.5
    for rank in job.ranks * is_pipeline:
        rank.call("send", 1, peer=0, waited_ns=1)
    named = {(f.status.cause, f.status.culprit.rank) for f in job.feed(Diagnoser(JOB), 12)}
    assert named == (set() if is_pipeline else {(Cause.WORKLOAD_IMBALANCE, 3)})


def test_one_slow_loader_among_several_from_the_first_step():
    job = SimulatedJob()
    for rank in job.ranks:
        rank.data = 0.05 if rank.number == 2 else 0.002
    status = only_status(job.feed(Diagnoser(JOB), 12))
    assert (status.cause, status.culprit.rank) == (Cause.DATA_LOADER_STALL, 2)


@pytest.mark.parametrize("resent", [0, 20])
def test_a_firewall_is_named_at_its_end_of_the_link_if_its_drops_are_missed(learned, resent):
    job, diagnoser = learned(seconds=15)
    job.ranks[0].signals, job.transfer = {network.RETRANSMITS: resent}, 0.08
    job.ranks[2].signals = {(network.FILTER_DROPS, "eth0"): 20}
    status = only_status(job.feed(diagnoser, 6 if resent else 35))
    expected = (Cause.NETWORK_FAULT, 2) if resent else (Cause.UNKNOWN, None)
    assert (status.cause, status.culprit.rank) == expected


@pytest.mark.parametrize("blocked", [0, 0.65])
def test_a_servers_time_outside_its_model_counts_only_with_a_cause(blocked):
    job, diagnoser = SimulatedJob(ranks=1), Diagnoser(JOB)
    job.kind = Step.INFERENCE
    assert job.feed(diagnoser, 15) == []
    job.ranks[0].handling, job.ranks[0].signals = 0.2, {host.IO_WAIT: blocked}
    causes = {finding.status.cause for finding in job.feed(diagnoser, 10)}
    assert causes == ({Cause.DISK_IO} if blocked else set())


@pytest.mark.parametrize("growth", [0.015, 0.0005], ids=["at once", "creeping"])
def test_a_rank_that_sleeps_for_no_known_reason_is_named_from_a_small_delay(learned, growth):
    job, diagnoser = learned(ranks=2)
    findings = []
    for _ in range(60):
        job.ranks[1].sleep = min(job.ranks[1].sleep + growth, 0.02)
        findings += job.feed(diagnoser, 2)
    status = only_status(findings)
    assert (status.phase, status.cause, status.culprit.rank) == (Phase.ACTIVE, Cause.UNKNOWN, 1)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_limit_on_every_rank_from_the_first_step_unless_they_only_wait(ranks, on_gpu):
    job, diagnoser = SimulatedJob(ranks=ranks), Diagnoser(JOB)
    for rank in job.ranks:
        rank.sleep = 0.1
        rank.signals = {**HALF, host.THROTTLED: 0.48, cuda.SYNC_WAIT: 0.4 * on_gpu}
    findings = job.feed(diagnoser, 25)
    assert {(f.status.cause, f.status.phase) for f in findings} == (
        set() if on_gpu else {(Cause.CPU_THROTTLED, Phase.ACTIVE)}
    )


def test_a_lesser_fault_on_another_rank_is_mentioned_but_not_blamed(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[0].neighbour, job.ranks[3].data = 0.6, 0.04
    status = only_status(job.feed(diagnoser, 6))
    assert (status.cause, status.culprit.rank) == (Cause.CPU_INTERFERENCE, 0)
    assert [other.cause for other in status.alternatives] == [Cause.DATA_LOADER_STALL]
    assert "rank 3 on node-1 is held up by its DataLoader" in status.action


@pytest.mark.parametrize(("stalled", "causes"), [(0.03, {Cause.MEMORY_PRESSURE}), (0.008, set())])
def test_a_host_fault_beside_a_slower_processor_must_be_grave_by_itself(learned, stalled, causes):
    job, diagnoser = learned(ranks=2, seconds=15)
    rank = job.ranks[1]
    rank.work, rank.data = 0.15, stalled
    rank.signals = {host.MEMORY_LIMIT_HITS: 200, host.MAJOR_FAULTS: 2000}
    assert {finding.status.cause for finding in job.feed(diagnoser, 6)} == causes
