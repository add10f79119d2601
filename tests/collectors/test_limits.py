"""CPU and memory limits on the running kernel's own cgroups."""

import os
import sys
import textwrap
from contextlib import contextmanager

import pytest

from gpusleuth_core.batches import TICK_NS
from gpusleuth_core.signals import host
from support.cgroups import cgroup
from support.children import busy_loop, child
from support.light_rank import light_rank, run
from support.observing import observe
from support.paths import IMPORT_PATH
from support.series import series_seconds, ticks
from support.waiting import eventually

pytestmark = pytest.mark.ebpf

MIB = 1 << 20
SPINNER = """
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

def spin(seconds):
    '''Returns the stretches in which it ran.'''
    stretches = [[time.monotonic_ns()] * 2]
    while (now := time.monotonic_ns()) < stretches[0][0] + seconds * 1e9:
        if now - stretches[-1][1] > 1e6:
            stretches.append([now, now])
        stretches[-1][1] = now
    return stretches
"""
TOUCHER = """
import mmap, resource

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt

def touch(path):
    '''Returns the major faults and the seconds that reading every page took.'''
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    pages.madvise(mmap.MADV_RANDOM)
    before, start = faults(), time.monotonic()
    sum(pages[::4096])
    return faults() - before, time.monotonic() - start

def start_worker(path):
    if os.fork() == 0:
        touch(path)
        print(faults())
        time.sleep(600)

def overrun():
    if os.fork() == 0:
        open("/proc/self/oom_score_adj", "w").write("1000")
        b"x" * (200 << 20)
        os._exit(0)
    return os.wait()[1]
"""


@contextmanager
def contained(source, only):
    with cgroup() as top:
        container = (pod := top.below("pod")).below("container")
        with light_rank(source, container.prefix) as rank, observe(rank.pid, only=only) as seen:
            seen.as_rank(rank.pid)
            yield {"pod": pod, "container": container}, rank, seen


def wait_for_limit(observation, rank, signal, value):
    def is_seen():
        return [r.value for r in observation.readings(signal, rank.pid)[-2:]] == [value] * 2

    eventually(is_seen, "the limit to be read")


class TestCpuLimit:
    @pytest.mark.parametrize("level", [pytest.param("container", marks=pytest.mark.long), "pod"])
    def test_throttling_matches_the_kernels_totals_and_the_ranks_own_gaps(self, level):
        with contained(SPINNER, ["cgroup", "throttling"]) as (cgroups, rank, observation):
            assert not observation.readings(host.CPU_LIMIT, rank.pid)
            cgroups[level].limit_cpu(0.1)
            wait_for_limit(observation, rank, host.CPU_LIMIT, 0.1)
            stretches = run(rank, "spin(1.5)")
            observation.wait_windows(3)
            periods, seconds = cgroups[level].throttling()

        assert seconds > 0.3
        assert observation.total(host.THROTTLED_PERIODS, rank.pid) == periods
        assert observation.total(host.THROTTLED_TIME, rank.pid) == pytest.approx(seconds, abs=1e-3)
        series = observation.series(host.THROTTLED, rank.pid)
        assert series_seconds(series) == pytest.approx(seconds, rel=0.15)
        for at, held in ticks(series).items():
            ran = sum(max(min(end, at + TICK_NS) - max(start, at), 0) for start, end in stretches)
            assert held + ran / TICK_NS <= 1.2

    def test_a_busy_neighbour_is_not_throttling(self):
        with contained(SPINNER, ["cgroup", "throttling"]) as (cgroups, rank, observation):
            cgroups["container"].limit_cpu(1.5)
            with busy_loop(min(os.sched_getaffinity(0))):
                assert len(run(rank, "spin(0.7)")) > 5
            wait_for_limit(observation, rank, host.CPU_LIMIT, 1.5)
            observation.wait_windows()

        assert series_seconds(observation.series(host.THROTTLED, rank.pid)) == 0
        assert {r.value for r in observation.readings(host.THROTTLED_TIME, rank.pid)} == {0}


@pytest.fixture(scope="class")
def limited():
    with contained(TOUCHER, ["cgroup", "memory"]) as (cgroups, rank, observation):
        cgroups["pod"].limit_memory(24 * MIB)
        wait_for_limit(observation, rank, host.MEMORY_LIMIT, 24 * MIB)
        yield cgroups["pod"], rank, observation


class TestMemoryLimit:
    def data_set(self, folder, size):
        with open(folder / "data", "wb") as file:
            file.write(b"x" * size)
            os.fsync(file.fileno())
        return folder / "data"

    def test_a_data_set_larger_than_the_limit_shows_as_reclaim_and_faults(self, limited, tmp_path):
        pod, rank, observation = limited
        data = self.data_set(tmp_path, 40 * MIB)
        observation.batches.clear()
        hits = pod.memory_limit_hits()
        faults, took = run(rank, f"touch('{data}')")
        observation.wait_windows(3)

        assert faults >= 40 * MIB / 4096
        assert observation.total(host.MAJOR_FAULTS, rank.pid) == pytest.approx(faults, abs=20)
        assert observation.total(host.MEMORY_LIMIT_HITS, rank.pid) == pod.memory_limit_hits() - hits
        assert pod.memory_limit_hits() > hits
        assert 0 < series_seconds(observation.series(host.CGROUP_RECLAIM, rank.pid)) < took
        assert series_seconds(observation.series(host.DIRECT_RECLAIM, rank.pid)) == 0
        usage = max(r.value for r in observation.readings(host.MEMORY_USAGE, rank.pid))
        assert 16 * MIB < usage <= 24 * MIB

    def test_a_kill_for_lack_of_memory_is_counted(self, limited):
        _, rank, observation = limited
        assert run(rank, "overrun()") == 9
        observation.wait_windows(3)
        assert observation.total(host.OOM_KILLS, rank.pid) == 1

    def test_a_loader_workers_faults_are_its_ranks(self, limited, tmp_path):
        _, rank, observation = limited
        observation.batches.clear()
        rank.tell(f"start_worker('{self.data_set(tmp_path, 2 * MIB)}')")
        [faults] = [int(line) for line in (rank.hear(), rank.hear()) if line != "null"]
        observation.wait_windows(3)
        assert faults >= 512
        assert observation.total(host.MAJOR_FAULTS, rank.pid) == pytest.approx(faults, abs=20)


def test_reclaim_time_matches_what_the_rank_measures(tmp_path):
    """Asking for a cgroup's page cache to be freed is a call that does nothing but reclaim."""
    source = """
        def reclaim(path, request_file, request):
            seconds = 0
            for _ in range(4):
                with open(path, "rb", buffering=0) as file:
                    while file.read(1 << 20):
                        pass
                descriptor, start = os.open(request_file, os.O_WRONLY), time.monotonic()
                try:
                    os.write(descriptor, request.encode())
                except BlockingIOError:  # Less than was asked for could be freed.
                    pass
                seconds += time.monotonic() - start
            return seconds
    """
    with open(tmp_path / "holes", "wb") as file:
        file.truncate(400 * MIB)
    with contained(source, ["memory"]) as (cgroups, rank, observation):
        request_file, request = cgroups["container"].reclaim_request()
        took = run(rank, f"reclaim('{tmp_path}/holes', '{request_file}', '{request}')")
        observation.wait_windows()
    measured = series_seconds(observation.series(host.CGROUP_RECLAIM, rank.pid))
    assert measured == pytest.approx(took, rel=0.25)


def test_an_agent_in_a_cgroup_namespace_of_its_own_finds_the_limit():
    agent_source = """
        import sys
        from gpusleuth_core.signals import host
        from support.observing import observe
        from support.waiting import eventually

        pid = int(sys.argv[1])
        print("/../../" in open(f"/proc/{pid}/cgroup").read())
        with observe(pid, only=["cgroup"]) as seen:
            seen.process(pid).saw_work()
            print(eventually(lambda: seen.readings(host.CPU_LIMIT, pid), "the limit")[0].value)
    """
    with cgroup() as top:
        pod = top.below("kubepods-burstable-pod1.slice")
        pod.limit_cpu(1.25)
        ours = top.below("kubepods-burstable-pod2.slice", "crio-b.scope")
        with light_rank(prefix=pod.below("crio-a.scope").prefix) as rank:
            python = (*ours.prefix, "unshare", "--cgroup", sys.executable)
            source = textwrap.dedent(agent_source)
            with child(*python, "-c", source, rank.pid, env={"PYTHONPATH": IMPORT_PATH}) as agent:
                assert agent.hear() == "True"
                assert agent.hear() == "1.25"
