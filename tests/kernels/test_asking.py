"""Who may ask for a kernel window, how the request travels, and how often it is granted."""

from types import SimpleNamespace

import pytest

from gpusleuth_agent.cluster.pods import MonitoredPods
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_agent.collectors.gpu.kernels.mailbox import LIBRARY
from gpusleuth_agent.collectors.gpu.kernels.schedule import Pace, Schedule
from gpusleuth_agent.discovery.targets import Descendants
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker import replica
from gpusleuth_operator.jobs.grouping import group
from gpusleuth_operator.jobs.pods import read_pod
from support.command_line import assert_refused, gpusleuth
from support.cupti import injected_job
from support.kernel_steps import JobWithKernels
from support.kernel_windows import observe_kernels
from support.observing import JOB
from support.pods import pod, pytorch_job
from support.servers import free_port
from support.services import empty_batch, running, running_ingest
from support.waiting import eventually


def window_times(seconds, world_size=8, demanded=False):
    schedule = Schedule(Pace(), 0)
    return [now for now in range(seconds) if schedule.take(now, world_size, demanded=demanded)]


class TestTheSchedule:
    def test_soon_settles_at_a_window_a_minute(self):
        assert window_times(200) == [5, 15, 35, 75, 135, 195]

    def test_keeps_a_large_job_to_a_window_a_second(self):
        *_, before, last = window_times(10_000, world_size=2000)
        assert last - before == 2000

    @pytest.mark.parametrize(
        ("steps", "seconds"), [([], 3), ([0.1, 0.1, 40], 3), ([2, 2], 12), ([9], 20)]
    )
    def test_makes_a_window_long_enough_for_the_usual_step(self, steps, seconds):
        schedule = Schedule(Pace(), 0)
        schedule.saw_steps(steps)
        assert schedule.window == seconds

    def test_grants_a_burst_on_demand_and_then_two_a_minute(self):
        times = window_times(3600, demanded=True)
        assert times[:6] == list(range(6))
        assert len(times) <= 6 + 120 + len(window_times(3600))


class TestTheAgent:
    def test_takes_a_window_on_demand_and_says_why_it_gets_no_more(self):
        with injected_job() as job:
            targets = Descendants(JOB, [job.pid])
            with observe_kernels(job.pid, 0, first=1e6, targets=targets) as seen:
                seen.observation.wait_windows(2)
                assert job("variable('calls').value") == 0
                targets.kernel_pids = [job.pid]
                seen.wait_windows(1)
                job("profiler.start_profiler()")
                assert "Another profiler" in seen.wait_trouble()

    def test_leaves_the_library_off_where_it_is_not_allowed(self):
        with injected_job() as job:
            targets = Descendants(JOB, [job.pid])
            targets.allows_kernels = lambda job, pod: False
            with observe_kernels(job.pid, 0, targets=targets) as seen:
                seen.observation.wait_windows(3)
            assert job("variable('calls').value") == 0


def test_only_a_pod_with_the_annotation_is_allowed():
    wishes = {"a": "true", "b": " True", "c": "false", "d": None}
    pods = [
        pod(name, pytorch_job("llama"), annotations={"gpusleuth.io/kernels": wish})
        for name, wish in wishes.items()
    ]
    [monitored] = group(map(read_pod, pods))
    targets = MonitoredPods(SimpleNamespace(jobs={monitored.job: monitored}))
    assert [name for name in wishes if targets.allows_kernels(monitored.job, name)] == ["a", "b"]
    assert not targets.allows_kernels(JOB, "a")


def test_a_workers_request_reaches_the_suspects_agent_only(redis_server):
    job, store = JobWithKernels(), Store(redis_server.client)
    pace = replica.Pace(upkeep=0.5, lease=300)
    with (
        running_ingest(redis_server, free_port()) as address,
        running(replica.Worker(store, lambda job: True, lambda lease: None, pace).run),
        Uplink(address) as suspects,
        Uplink(address) as others,
    ):

        def send(seconds):
            for batch, _ in job.batches(seconds):
                (suspects if batch.node == "node-1" else others).send(batch)

        send(2)
        job.faults[1] = {"sync": 30_000}
        send(2)
        job.sends_windows = False
        assert eventually(lambda: send(0.5) or suspects.take_kernel_pids(), "a request") == {1001}
        others.send(empty_batch(1000))
        assert others.backlog.wait_empty(20) and others.take_kernel_pids() == set()


class TestRun:
    SHOW = ("sh", "-c", "echo ${CUDA_INJECTION64_PATH-unset}")

    @pytest.mark.ebpf
    def test_gives_its_command_the_library(self, monkeypatch):
        monkeypatch.delenv("CUDA_INJECTION64_PATH", raising=False)
        assert gpusleuth("run", "--kernels", *self.SHOW).stdout == f"{LIBRARY}\n"

    def test_does_not_displace_another_tool(self, monkeypatch):
        monkeypatch.setenv("CUDA_INJECTION64_PATH", "/opt/nsight/libToolsInjection64.so")
        assert_refused(gpusleuth("run", "--kernels", *self.SHOW), 2, "CUDA_INJECTION64_PATH")
