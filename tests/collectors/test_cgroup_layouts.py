"""Cgroup v2's files, and each runtime's names, on a tree that is laid out as the kernel does it."""

import os
from pathlib import Path

import pytest

from gpusleuth_agent.collectors.host.cgroup.hierarchy import Hierarchy
from gpusleuth_core.signals import host
from support.light_rank import light_rank
from support.observing import observe
from support.waiting import eventually

GIB = 1 << 30
SLICE = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{pod}.slice"
LAYOUTS = {
    "containerd, systemd": SLICE + "/cri-containerd-{container}.scope",
    "containerd, cgroupfs": "kubepods/burstable/pod{pod}/{container}",
    "CRI-O, systemd, crun": SLICE + "/crio-{container}.scope/container",
    "CRI-O, cgroupfs": "kubepods/burstable/pod{pod}/crio-{container}",
    "mixed drivers": "system.slice/containerd.service/pod{pod}.slice:cri-containerd:{container}",
}


def cpu_stat(periods, microseconds):
    return (
        "usage_usec 91\nuser_usec 60\nsystem_usec 31\ncore_sched.force_idle_usec 0\n"
        f"nr_periods 9000\nnr_throttled {periods}\nthrottled_usec {microseconds}\n"
        "nr_bursts 0\nburst_usec 0\n"
    )


def memory_events(high=0, hits=0, kills=0):
    return f"low 0\nhigh {high}\nmax {hits}\noom {kills}\noom_kill {kills}\noom_group_kill 0\n"


def write(folder, **files):
    for name, text in files.items():
        # In place and at one stroke, as the kernel's files change.
        descriptor = os.open(folder / name.replace("_", "."), os.O_WRONLY | os.O_CREAT)
        os.write(descriptor, str(text).ljust(200, "\n").encode())
        os.close(descriptor)


def make_v2(mounts, path, pid=""):
    mounts.mkdir(parents=True, exist_ok=True)
    write(mounts, cgroup_controllers="cpuset cpu io memory hugetlb pids", cgroup_procs=2)
    folder = mounts
    for name in Path(path).parts:
        (folder := folder / name).mkdir(exist_ok=True)
        write(folder, cgroup_procs="", cpu_max="max 100000", cpu_stat=cpu_stat(5, 1000))
        write(folder, memory_max="max", memory_high="max", memory_current=GIB)
        write(folder, memory_events=memory_events(), memory_events_local=memory_events())
    write(folder, cgroup_procs=pid)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("agent_is_contained", [False, True])
class TestFindingTheCgroup:
    def paths(self, layout, agent_is_contained):
        ours, agents = (layout.format(pod=name, container=name * 64) for name in "ab")
        seen = os.path.relpath(ours, agents) if agent_is_contained else ours
        return ours, agents, f"/{seen}"

    def test_on_v2(self, tmp_path, layout, agent_is_contained):
        ours, agents, seen = self.paths(layout, agent_is_contained)
        make_v2(tmp_path, agents, 1)
        make_v2(tmp_path, f"another/{ours}", 3)
        folder = make_v2(tmp_path, ours, os.getpid())
        place = Hierarchy(tmp_path, "cpu").find(os.getpid(), f"0::{seen}\n".encode())
        assert place.is_v2
        assert place.folders == (folder, *folder.parents[: len(Path(ours).parts)])

    def test_on_v1(self, tmp_path, layout, agent_is_contained):
        ours, _, seen = self.paths(layout, agent_is_contained)
        (folder := tmp_path / "cpu,cpuacct" / ours).mkdir(parents=True)
        (tmp_path / "cpu").symlink_to("cpu,cpuacct")
        write(folder, cgroup_procs=os.getpid())
        membership = f"5:cpuset:/other\n4:cpu,cpuacct:{seen}\n1:name=systemd:/other\n0::/\n"
        place = Hierarchy(tmp_path, "cpu").find(os.getpid(), membership.encode())
        assert not place.is_v2
        assert place.folders[0].resolve() == folder


def test_v2_limits_and_counters_reach_the_rank(tmp_path):
    with light_rank() as rank:
        own = Path(f"/proc/{rank.pid}/cgroup").read_text().rpartition("0::/")[2].strip()
        path = Path(LAYOUTS["containerd, systemd"].format(pod="a", container="b"), own)
        container = make_v2(tmp_path / "sys/fs/cgroup", path, rank.pid)
        pod, all_pods = container.parent, tmp_path / "sys/fs/cgroup/kubepods.slice"
        write(container, cpu_max="400000 100000", memory_max=8 * GIB)
        write(pod, cpu_max="125000 50000", memory_max=8 * GIB, memory_current=7 * GIB)
        write(all_pods, memory_max=500 * GIB, memory_current=499 * GIB)
        write(pod, memory_stat=f"anon {GIB}\nfile {5 * GIB}\nshmem {GIB}\nslab_unreclaimable 7\n")

        with observe(rank.pid, only=["cgroup"], host_root=tmp_path) as seen:
            seen.process(rank.pid).saw_work()
            eventually(lambda: seen.readings(host.OOM_KILLS, rank.pid), "the first amounts")
            write(pod, cpu_stat=cpu_stat(8, 251_000), memory_events_local=memory_events(hits=5))
            write(container, memory_events_local=memory_events(high=2, hits=4))
            write(container, memory_events=memory_events(2, 4, kills=1))
            write(all_pods, memory_events_local=memory_events(hits=1000))
            seen.wait_windows(3)

    def values(signal):
        return {reading.value for reading in seen.readings(signal, rank.pid)}

    assert values(host.CPU_LIMIT) == {2.5}
    assert values(host.THROTTLED_PERIODS) == {0, 3}
    assert seen.total(host.THROTTLED_TIME, rank.pid) == pytest.approx(0.25)
    assert values(host.MEMORY_LIMIT) == {8 * GIB}
    assert values(host.MEMORY_USAGE) == {7 * GIB}
    assert values(host.MEMORY_HELD) == {2 * GIB + 7}
    assert seen.total(host.MEMORY_LIMIT_HITS, rank.pid) == 11
    assert seen.total(host.OOM_KILLS, rank.pid) == 1


def test_a_cgroup_that_cannot_be_found_is_missing_and_says_so(tmp_path):
    make_v2(tmp_path / "sys/fs/cgroup", "system.slice", 1)
    with light_rank() as rank, observe(rank.pid, only=["cgroup"], host_root=tmp_path) as seen:
        seen.process(rank.pid).saw_work()
        eventually(lambda: seen.status("cgroup").state == "degraded", "the status")
        assert "could not be found" in seen.status("cgroup").reason
        seen.wait_windows()
    assert not any(each.measurements.readings for each in seen.ranks(rank.pid))
