"""The kernel_log collector, on the real kernel's messages and on a FIFO for the driver's."""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpusleuth_agent.collectors.gpu import kernel_log
from gpusleuth_agent.discovery.pid_namespace import sees_host_pids
from gpusleuth_core.batches import JobId
from gpusleuth_core.signals import kernel_log as signals
from support.cgroups import cgroup
from support.gpu_queries import Tenants, told_to
from support.kernel_logs import Kmsg
from support.light_rank import light_rank
from support.native import compile_c
from support.observing import observe
from support.paths import shared_data
from support.waiting import eventually

OURS, THEIRS = JobId("a", "Job", "ours", "1"), JobId("b", "Job", "theirs", "2")
needs_host_pids = pytest.mark.skipif(not sees_host_pids(), reason="the log's pids are the host's")


def details(seen, job, signal):
    return [dict(event.details) for event in told_to(seen, job).events(signal)]


@contextmanager
def two_jobs(*our_pids, **settings):
    """Ours has a process of its own unless it is given some."""
    with light_rank() as ours, light_rank() as theirs:
        targets = Tenants({OURS: our_pids or [ours.pid], THEIRS: [theirs.pid]})
        with observe(only=["kernel_log"], targets=targets, **settings) as seen:
            seen.process(theirs.pid)
            yield SimpleNamespace(seen=seen, ours=ours.pid, theirs=theirs.pid)


@needs_host_pids
@pytest.mark.skipif(os.geteuid() != 0, reason="only root may read /dev/kmsg and make cgroups")
class TestTheRealKernel:
    def test_an_oom_kill_of_a_jobs_last_process_goes_to_that_job_alone(self):
        with cgroup() as group, light_rank(prefix=group.prefix) as rank, two_jobs(rank.pid) as run:
            name = Path(f"/proc/{rank.pid}/comm").read_text().strip()
            group.limit_memory(32 << 20)
            # Locked, so that swap cannot save it.
            rank.tell("ctypes.CDLL(None).mlockall(2), len(b'x' * (256 << 20))")
            assert rank.wait() == -signal.SIGKILL
            [kill] = eventually(lambda: details(run.seen, OURS, signals.OOM_KILL), "the kill")
        assert (kill["pid"], kill["process"]) == (str(rank.pid), name)
        assert kill["at_cgroup_limit"] == "True"
        assert details(run.seen, THEIRS, signals.OOM_KILL) == []

    def test_a_threads_crash_inside_nccl_is_tied_to_its_process_after_it_has_gone(self, tmp_path):
        source = tmp_path / "crash.c"
        source.write_text("int crash(volatile int *address) { return *address; }")
        start = f"""
            import resource, threading
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            nccl = ctypes.CDLL({str(compile_c("libnccl.so.2", [source], "-shared"))!r})
            other = ctypes.CDLL({str(compile_c("libother.so", [source], "-shared"))!r})
        """
        with (
            light_rank(start) as rank,
            light_rank(start) as elsewhere,
            two_jobs(rank.pid, elsewhere.pid) as run,
        ):
            for process, library in ((elsewhere, "other"), (rank, "nccl")):
                process.tell(f"threading.Thread(target={library}.crash, args=[None]).start()")
                assert process.wait() == -signal.SIGSEGV
            [crash] = eventually(lambda: details(run.seen, OURS, signals.CRASH), "the crash")
        assert (crash["pid"], crash["library"]) == (str(rank.pid), "libnccl.so.2")
        assert details(run.seen, THEIRS, signals.CRASH) == []


class TestTheDriversMessages:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_run(cls, tmp_path_factory):
        root = tmp_path_factory.mktemp("host")
        with ExitStack() as stack:
            kmsg = Kmsg(root, stack)
            run = stack.enter_context(two_jobs(host_root=root))
            run.kmsg = kmsg
            yield run

    @pytest.fixture
    def run(self, shared_run):
        shared_run.seen.batches.clear()
        return shared_run

    def settle(self, run):
        """Waits until both jobs have all that was logged before."""
        run.kmsg.log("nvidia-nvswitch9: SXid (PCI:0000:ff:00.0): 1, Non-fatal, the end")
        eventually(lambda: len(run.seen.events(signals.SXID, subject="0000:ff:00")) == 2, "the end")

    @needs_host_pids
    def test_every_job_hears_of_an_xid_but_only_its_owner_of_the_process(self, run):
        run.kmsg.log(f"NVRM: Xid (PCI:0000:9b:00): 31, pid={run.ours}, name=secret-model, Ch 08")
        self.settle(run)
        anonymous = {"xid": "31", "hardware": "False", "count": "1"}
        named = dict(anonymous, pid=str(run.ours), process="secret-model")
        assert details(run.seen, OURS, signals.XID) == [named]
        assert details(run.seen, THEIRS, signals.XID) == [anonymous]
        assert "secret-model" not in str(told_to(run.seen, THEIRS).batches)

    def test_the_mig_instance_and_a_call_for_a_reboot_are_passed_on(self, run):
        run.kmsg.log(
            "NVRM: Xid (PCI:0000:9b:00 GPU-I:05 GPU-CI:00): 94, Contained: SM (0x1). RST: No",
            "NVRM: Xid (PCI:0000:9b:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 "
            "(Node Reboot Required)",
        )
        self.settle(run)
        contained, reboot = details(run.seen, OURS, signals.XID)
        assert (contained["gpu_instance"], reboot["needs_reboot"]) == ("5", "True")

    def test_faults_without_an_xid_and_an_xids_fields_are_passed_on(self, run):
        run.kmsg.log(
            "nvidia 0000:9b:00.0: AER: can't recover (no error_detected callback)",
            "NVRM: GPU 0000:81:00.0: RmInitAdapter failed! (0x62:0x65:1860)",
            "mlx5_core 0000:5e:00.0: poll_health:8:(pid 0): Fatal error 1 detected",
            "NVRM: Xid (PCI:0000:9b:00): 145, RLW_REMAP Nonfatal XC1 i0 Link 03",
            "NVRM: Xid (PCI:0000:9b:00): 45, Ch 01 caused by previous Xid 145",
        )
        self.settle(run)
        assert [
            (event["signature"], event["device"])
            for kind in (signals.PCIE_ERROR, signals.DRIVER_ERROR, signals.NIC_ERROR)
            for event in details(run.seen, OURS, kind)
        ] == [("aer_unrecovered", "GPU"), ("init_failed", "GPU"), ("nic_dead", "NIC")]
        link, cleanup = details(run.seen, OURS, signals.XID)
        assert (link["contained"], link["detail"]) == ("True", "RLW_REMAP on link 3")
        assert (cleanup["caused_by"], cleanup["fatal"]) == ("145", "False")

    def test_a_real_log_gives_five_xids_for_its_gpu(self, run):
        lines = shared_data("kernel-logs/xid-119.log").read_text().splitlines()
        run.kmsg.log(*(line.partition("] ")[2] for line in lines))
        self.settle(run)
        events = told_to(run.seen, OURS).events(signals.XID)
        assert sum(int(event.details["count"]) for event in events) == 5
        assert {(e.subject, e.details["xid"], e.details["gpu"][:12]) for e in events} == {
            ("0000:9b:00", "119", "GPU-509665ad")
        }

    def test_a_lost_gpu_and_the_nodes_own_oom_reach_everyone_without_a_name(self, run):
        run.kmsg.log(
            r"NVRM: The NVIDIA GPU 0000:b3:00.0\x0aNVRM: (PCI ID: 10de:26b5) installed in this "
            r"system has\x0aNVRM: fallen off the bus and is not responding to commands.",
            f"Out of memory: Killed process {os.getpid()} (outsider) total-vm:9kB, anon-rss:1kB",
        )
        self.settle(run)
        for job in (OURS, THEIRS):
            [lost] = told_to(run.seen, job).events(signals.FALLEN_OFF_BUS)
            assert (lost.subject, lost.details["hardware"]) == ("0000:b3:00", "True")
            kills = details(run.seen, job, signals.OOM_KILL)
            assert kills == [{"at_cgroup_limit": "False", "hardware": "False", "count": "1"}]

    def test_a_storm_is_counted_exactly_in_a_few_events(self, run):
        storm = ["NVRM: Xid (PCI:0000:1a:00): 13, pid='<unknown>', name=<unknown>, Warp"] * 1500
        run.kmsg.log(*storm)
        self.settle(run)
        counts = [int(event["count"]) for event in details(run.seen, OURS, signals.XID)]
        assert sum(counts) == 1500 and len(counts) < 10

    def test_records_that_were_overwritten_are_counted(self, run):
        run.kmsg.log("before")
        run.kmsg.sequence += 37
        self.settle(run)
        assert run.seen.status("kernel_log").lost_events == 37


def test_reading_goes_on_after_the_kernel_reports_an_overrun(monkeypatch):
    answers = [b"6,7,1,-;a\n", BrokenPipeError(), b"6,20,2,-;b\n", BlockingIOError()]

    def read(*_):
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    with open(os.devnull) as file, monkeypatch.context() as patch:
        log = kernel_log._Log(file.fileno())
        patch.setattr(os, "read", read)
        times = [at_ns for at_ns, _ in log.records()]
    assert (times, log.lost) == ([1000, 2000], 12)


def test_what_was_logged_before_the_agent_started_is_not_news(tmp_path):
    (tmp_path / "dev").mkdir()
    with (tmp_path / "dev/kmsg").open("w", buffering=1) as file:
        file.write("4,1,1,-;NVRM: Xid (PCI:0000:1a:00): 48, old\n")
        with two_jobs(host_root=tmp_path) as run:
            file.write("4,2,2,-;NVRM: Xid (PCI:0000:1a:00): 63, new\n")
            events = eventually(lambda: details(run.seen, OURS, signals.XID), "the Xid")
    assert [event["xid"] for event in events] == ["63"]


def test_without_a_log_it_is_absent_and_says_what_to_do(tmp_path):
    with observe(only=["kernel_log"], targets=Tenants({}), host_root=tmp_path) as seen:
        status = seen.status("kernel_log")
    assert status.state == "absent" and "No such file" in status.reason
    assert "--host-root" in status.remedy
