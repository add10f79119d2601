import sys
import threading

import pytest

from gpusleuth_agent.collectors.host import scheduler
from gpusleuth_agent.discovery import processes, procfs
from gpusleuth_agent.discovery.processes import ProcessTable
from gpusleuth_agent.discovery.targets import Descendants
from gpusleuth_core.signals.scheduler import RUN_DELAY
from support.children import child
from support.light_rank import compute_library, light_rank, run
from support.observing import JOB, observe
from support.waiting import eventually


def found(pid):
    table = ProcessTable()
    table.refresh(Descendants(JOB, [pid]).members())
    return table.by_pid[pid]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (["RANK=3", "WORLD_SIZE=8"], (3, 8)),
        (["OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=2"], (0, 2)),
        (["SLURM_PROCID=5"], (5, None)),
        (["PMI_RANK= 2 ", "PMI_SIZE=4"], (2, 4)),
        (["SLURM_PROCID=1", "SLURM_NTASKS=2", "RANK=9", "WORLD_SIZE=16"], (9, 16)),
        (["RANK=-1"], (None, None)),
        (["RANK=$(id)", "SLURM_PROCID=1"], (1, None)),
    ],
)
def test_a_rank_comes_from_its_launchers_variables_and_no_other_is_kept(variables, expected):
    with light_rank(prefix=("env", "TOKEN=secret", *variables)) as rank:
        process = found(rank.pid)
    assert process.is_candidate
    assert (process.rank, process.world_size) == expected
    assert "secret" not in repr(process)


def test_a_library_that_loads_late_makes_a_candidate():
    source = (
        f"import ctypes; print(); input(); ctypes.CDLL('{compute_library()}'); print(); input()"
    )
    with child(sys.executable, "-c", source) as job:
        job.hear()
        table, targets = ProcessTable(), Descendants(JOB, [job.pid])
        table.refresh(targets.members())
        assert table.candidates() == []
        job.ask()
        table.refresh(targets.members())
        assert [process.pid for process in table.candidates()] == [job.pid]


def test_an_orphan_stays_in_the_job():
    with child("sh", "-c", "sleep 60 & echo $!; read line") as shell:
        orphan, targets = int(shell.hear()), Descendants(JOB, [shell.pid])
        assert set(targets.members()) == {shell.pid, orphan}
        shell.tell()
        shell.wait()
        assert set(targets.members()) == {orphan}


@pytest.mark.ebpf
@pytest.mark.untimed
def test_a_collector_that_fails_is_reported_and_stops_no_other(monkeypatch):
    def fail(self, window):
        raise KeyError("a tenant's secret")

    monkeypatch.setattr(scheduler.COLLECTOR, "collect", fail)
    with light_rank() as rank, observe(rank.pid, only=["scheduler", "memory"]) as seen:
        seen.as_rank(rank.pid)
        run(rank, "1")
        eventually(lambda: seen.ranks()[-1].measurements.series, "the other collector's series")
        status = seen.status("scheduler")
    assert (status.state, status.reason) == ("degraded", "It failed with KeyError")
    assert not seen.series(RUN_DELAY, rank.pid)


def test_a_process_whose_memory_is_locked_holds_up_no_other(monkeypatch):
    released, mapped_files = threading.Event(), procfs.mapped_files
    with light_rank() as stuck, light_rank() as healthy:

        def blocking(pid):
            assert pid != stuck.pid or released.wait(60)
            return mapped_files(pid)

        def candidates():
            table.refresh(targets.members())
            return {process.pid for process in table.candidates()}

        monkeypatch.setattr(procfs, "mapped_files", blocking)
        table, targets = ProcessTable(), Descendants(JOB, [stuck.pid, healthy.pid])
        assert eventually(candidates, "the healthy process") == {healthy.pid}
        released.set()
        eventually(lambda: stuck.pid in candidates(), "the other, once it is released")


def test_a_fork_that_was_found_early_and_never_works_stops_being_probed(monkeypatch):
    monkeypatch.setattr(processes, "_WINDOWS_TO_PROVE_A_RANK", 2)
    with light_rank() as rank:
        worker, peer = (run(rank, "os.fork() or time.sleep(600)") for _ in range(2))
        table, targets = ProcessTable(), Descendants(JOB, [rank.pid])

        def candidates():
            table.refresh(targets.members())
            return {process.pid for process in table.candidates()}

        eventually(lambda: candidates() == {rank.pid, worker, peer}, "all three")
        table.by_pid[rank.pid].saw_work()
        assert candidates() == {rank.pid, worker, peer}
        table.by_pid[peer].saw_work()
        candidates()
        assert candidates() == {rank.pid, peer}
        assert table.by_pid[worker].helper_of.pid == rank.pid
