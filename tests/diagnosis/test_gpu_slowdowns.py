import numpy as np
import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.groups.lateness import Parts, arriving_last
from gpusleuth_core.findings import Cause, Phase
from gpusleuth_core.signals import gpu, rdma
from support.simulated_gpu_job import COMPUTING, PORT, SimulatedGpuJob
from support.simulated_job import JOB

GAUGES = [{}, {"gpm": False}, {"gpm": False, "timing": True}]


def running(ports=None, **shape):
    job, diagnoser = SimulatedGpuJob(**shape), Diagnoser(JOB)
    job.ports = ports or {}
    assert job.feed(diagnoser, 20) == []
    return job, diagnoser


def blamed(findings):
    assert len({finding.name for finding in findings}) == 1
    [verdict] = {(finding.status.cause, finding.status.culprit.rank) for finding in findings}
    return verdict


@pytest.mark.parametrize("gauges", GAUGES)
@pytest.mark.parametrize("ranks", [2, 4, 8, 64])
@pytest.mark.parametrize("slowness", [1.2, 1.6])
def test_the_gpu_that_computes_while_the_others_wait(gauges, ranks, slowness):
    job, diagnoser = running(ranks=ranks, **gauges)
    job.gpus[1].slowness = slowness
    findings = job.feed(diagnoser, 3.5)
    assert blamed(findings) == (Cause.GPU_SLOW, 1)
    assert findings[0].status.culprit.gpu == "GPU-1"
    findings += job.feed(diagnoser, 20)
    job.gpus[1].slowness = 1
    findings += job.feed(diagnoser, 10)
    assert blamed(findings) == (Cause.GPU_SLOW, 1)
    assert findings[-1].status.phase is Phase.RESOLVED


@pytest.mark.parametrize("gauges", [{}, {"gpm": False, "timing": True}])
def test_a_slow_gpu_that_costs_the_job_under_a_tenth(gauges):
    job, diagnoser = running(**gauges)
    job.gpus[1].slowness = 1.095
    assert blamed(job.feed(diagnoser, 6)) == (Cause.GPU_SLOW, 1)


def test_a_spell_that_was_too_mild_to_report_is_no_baseline_for_the_next():
    job, diagnoser = running()
    job.device_step *= 1.06
    assert job.feed(diagnoser, 12) == []
    job.device_step /= 1.06
    job.gpus[1].slowness = 1.2
    findings = job.feed(diagnoser, 15)
    assert blamed(findings) == (Cause.GPU_SLOW, 1)
    assert findings[-1].status.impact.slowdown_percent == pytest.approx(18, abs=1.5)


def test_all_slow_gpus_of_a_node_name_that_node():
    job, diagnoser = running(ranks=8)
    job.gpus[2].slowness = job.gpus[3].slowness = 1.4
    findings = job.feed(diagnoser, 5)
    assert blamed(findings) == (Cause.GPU_SLOW, None)
    assert findings[0].status.culprit.node == "node-1"


@pytest.mark.parametrize("gauges", [{}, {"gpm": False, "timing": True}])
def test_a_gpu_that_is_slow_from_the_first_step(gauges):
    job, diagnoser = SimulatedGpuJob(**gauges), Diagnoser(JOB)
    job.gpus[2].slowness = 1.3
    assert blamed(job.feed(diagnoser, 40)) == (Cause.GPU_SLOW, 2)
    assert diagnoser.findings


@pytest.mark.parametrize("gpm", [False, True])
def test_a_lag_that_overlapped_collectives_each_wait_out_is_counted_once(gpm):
    job = SimulatedGpuJob(timing=True, gpm=gpm)
    job.buckets, job.gpus[1].slowness = 10, 1.03
    assert job.feed(Diagnoser(JOB), 30) == []


def test_where_power_falls_on_all_alike_the_group_is_named_and_no_rank():
    job, diagnoser = running(gpm=False, tensor=1)
    job.gpus[1].slowness = 1.4
    job.gpus[1].computing = COMPUTING | {gpu.POWER: 150 + 450 / 1.4}
    findings = job.feed(diagnoser, 20)
    assert blamed(findings) == (Cause.GPU_SLOW, None)
    assert "group dp0" in findings[0].status.summary
    assert "TORCH_NCCL_ENABLE_TIMING=1" in findings[0].status.action


def test_a_lower_clock_is_the_deeper_cause():
    job, diagnoser = running(ports={"node-0": {(gpu.SM_CLOCK, "GPU-1"): 1980}})
    job.gpus[1].slowness = 1.5
    job.ports["node-0"] = {(gpu.SM_CLOCK, "GPU-1"): 1320, (gpu.THROTTLED_BY_HEAT, "GPU-1"): 1}
    assert blamed(job.feed(diagnoser, 10)) == (Cause.GPU_THROTTLED, 1)


def test_more_work_is_not_a_slow_gpu():
    job, diagnoser = running()
    job.gpus[1].slowness = job.ranks[1].rows = 1.5
    assert blamed(job.feed(diagnoser, 10)) == (Cause.WORKLOAD_IMBALANCE, 1)


@pytest.mark.parametrize("gauges", GAUGES)
def test_more_work_on_every_gpu_blames_none(gauges):
    job, diagnoser = running(**gauges)
    job.device_step *= 1.2
    assert job.feed(diagnoser, 20) == []


@pytest.mark.parametrize("gauges", GAUGES)
def test_a_host_that_starves_its_gpu(gauges):
    job, diagnoser = running(**gauges)
    job.ranks[2].data = 0.3
    assert blamed(job.feed(diagnoser, 10)) == (Cause.DATA_LOADER_STALL, 2)


@pytest.mark.parametrize("gauges", GAUGES)
def test_a_host_that_is_slower_but_still_ahead_of_its_gpu_is_innocent(gauges):
    job, diagnoser = running(**gauges)
    job.ranks[2].data, job.transfer = 0.12, 0.12
    assert blamed(job.feed(diagnoser, 35))[1] is None


@pytest.mark.parametrize("gauges", GAUGES)
@pytest.mark.parametrize("port", [PORT, "mlx5_7:1"])
def test_stray_errors_beside_a_slow_gpu_blame_no_link(gauges, port):
    job, diagnoser = running(**gauges)
    job.gpus[1].slowness = 1.5
    job.ports["node-1"] = {(rdma.RECEIVE_ERRORS, port): 1}
    assert blamed(job.feed(diagnoser, 20)) == (Cause.GPU_SLOW, 1)


@pytest.mark.parametrize(
    ("port", "traffic", "per_node", "node"),
    [
        (PORT, None, 2, "node-0"),
        ("mlx5_7:1", 0, 2, None),
        ("mlx5_7:1", 5e8, 2, None),
        (PORT, None, 4, None),
    ],
    ids=["the job's", "an idle one", "another tenant's", "no group leaves the node"],
)
@pytest.mark.parametrize("timing", [False, True])
def test_a_link_is_convicted_only_on_the_jobs_path(port, traffic, per_node, node, timing):
    usual = {} if traffic is None else {(rdma.SENT, port): traffic}
    job, diagnoser = running({"node-0": usual}, per_node=per_node, timing=timing)
    job.transfer = 0.12
    job.ports["node-0"] = usual | {(rdma.SEQUENCE_ERRORS, port): 20}
    findings = job.feed(diagnoser, 10 if node else 35)
    assert blamed(findings) == (Cause.NETWORK_FAULT if node else Cause.UNKNOWN, None)
    assert findings[-1].status.culprit.node == node


def test_no_gpu_is_named_while_another_is_not_measured():
    job, diagnoser = running()
    job.silent_nodes = {"node-1"}
    job.feed(diagnoser, 12)
    job.gpus[3].slowness, job.gpus[0].slowness = 1.6, 1.5
    assert {finding.status.culprit.rank for finding in job.feed(diagnoser, 20)} <= {None}


def test_a_successor_compares_with_the_loads_that_it_inherits():
    job, diagnoser = running()
    past = diagnoser.healthy_past(diagnoser.baselines_before(job.now))
    successor = Diagnoser.restore(JOB, diagnoser.snapshot())
    successor.inherit(past)
    job.gpus[1].slowness = 1.4
    assert blamed(job.feed(successor, 6)) == (Cause.GPU_SLOW, 1)


def test_peers_that_wait_on_one_stream_or_on_several_all_just_wait():
    shares = 0.23, 2.02, 0.27, 0.32, -2.64, -2.57, -2.62, -2.65
    assert arriving_last(Parts(np.array(shares), np.full(len(shares), 0.07))) == [1]


def test_the_highest_of_readings_that_all_scatter_in_the_fault_is_not_the_late_one():
    shares = 0.615, 1.052, 0.12, 0.748, 0.548, 0.433, 0.605, 0.432  # The third is the slow GPU.
    assert arriving_last(Parts(np.array(shares), np.full(len(shares), 0.043))) == []
