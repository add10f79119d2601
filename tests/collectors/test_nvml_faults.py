"""A sick GPU, a stuck driver or no driver at all stops nothing else, and is reported."""

import logging
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pynvml
import pytest

from gpusleuth_agent.collectors.gpu.nvml import collector, driver, placement
from gpusleuth_agent.collectors.gpu.nvml.library import find_library
from gpusleuth_core.signals import gpu as signals
from support.children import child
from support.gpu_queries import Tenants, becomes, helper_pids, latest
from support.light_rank import light_rank
from support.nvml import LIBRARY, StandInNode, busy_gpu
from support.observing import JOB, observe
from support.waiting import eventually

FREEZER = Path("/sys/fs/cgroup/freezer")


@pytest.fixture(scope="module")
def rank():
    with light_rank() as process:
        yield process


@pytest.fixture
def node(tmp_path, rank, monkeypatch):
    monkeypatch.setattr(driver, "DEADLINE_SECONDS", 1.5)
    node = StandInNode(tmp_path, busy_gpu(0), busy_gpu(1), busy_gpu(2))
    for gpu in node.gpus:
        gpu.run(rank.pid, utilization=90)
    return node


@pytest.fixture
def seen(node, rank):
    with observe(rank.pid, only=["nvml"], host_root=node.root) as seen:
        for gpu in node.gpus:
            becomes(seen, signals.SM_CLOCK, gpu.uuid, 1410)
        yield seen


def is_read(seen, *gpus):
    for gpu in gpus:
        gpu.set(sm_clock=gpu.values["sm_clock"] - 15)
    for gpu in gpus:
        becomes(seen, signals.SM_CLOCK, gpu.uuid, gpu.values["sm_clock"])


def first_event(seen, signal, subject):
    return eventually(lambda: seen.events(signal, subject=subject), signal.name)[0]


def health_becomes(seen, state):
    eventually(lambda: seen.status("nvml").state == state, f"nvml to be {state}")


class TestASickGpu:
    def test_one_that_hangs_is_named_while_the_others_are_read(self, node, seen):
        first, sick, last = node.gpus
        helpers = helper_pids(node)
        sick.hang("nvmlDeviceGetClockInfo")
        event = first_event(seen, signals.UNRESPONSIVE, sick.uuid)
        assert event.details == {"call": "nvmlDeviceGetClockInfo"}
        assert latest(seen, signals.ANSWERING, sick.uuid) == 0
        assert seen.status("nvml").reason == f"{sick.uuid} does not answer nvmlDeviceGetClockInfo"
        is_read(seen, first, last)

        sick.recover()
        becomes(seen, signals.ANSWERING, sick.uuid, 1)
        health_becomes(seen, "working")
        assert {event.subject for event in seen.events(signals.UNRESPONSIVE)} == {sick.uuid}
        assert helper_pids(node) == helpers

    def test_one_that_blocks_the_whole_library_is_set_apart_and_alone_blamed(self, node, seen):
        first, sick, last = node.gpus
        sick.hang(holding_library_lock=True)
        first_event(seen, signals.UNRESPONSIVE, "")
        first_event(seen, signals.UNRESPONSIVE, sick.uuid)
        is_read(seen, first, last)
        assert {event.subject for event in seen.events(signals.UNRESPONSIVE)} == {"", sick.uuid}
        sick.recover()
        health_becomes(seen, "working")

    def test_one_that_vanishes_stays_with_its_job_after_the_rank_has_gone(self, node, monkeypatch):
        monkeypatch.setattr(placement, "_LINGER_NS", 0)
        first, sick, _ = node.gpus
        with light_rank() as launcher, light_rank() as worker:
            first.run(launcher.pid)
            sick.run(worker.pid, utilization=90)
            targets = Tenants({JOB: [launcher.pid, worker.pid]})
            with observe(only=["nvml"], targets=targets, host_root=node.root) as seen:
                becomes(seen, signals.IN_USE, sick.uuid, 1, worker.pid)
                sick.fall_off_bus()
                lost = first_event(seen, signals.LOST, sick.uuid)
                assert lost.details == {"error": "GPU is lost", "needs_reset": "False"}
                assert first_event(seen, signals.XID, sick.uuid).details["xid"] == "79"
                assert seen.status("nvml").reason == f"{sick.uuid} is lost (GPU is lost)"
                in_use = seen.ranks(worker.pid)[-1].measurements.readings[0]
                assert (in_use.signal, in_use.subject) == (signals.IN_USE.name, sick.uuid)

                worker.kill()
                monkeypatch.setattr("gpusleuth_agent.collectors.gpu.nvml.changes._DUE_NS", 0)
                is_read(seen, first)
                seen.wait_windows()
        assert signals.LOST.name in [event.signal for event in seen.batches[-1].shared.events]

    def test_an_error_that_need_not_be_the_gpus_is_no_hardware_event(self, node, seen):
        gpu = node.gpus[0]
        gpu.set(error=pynvml.NVML_ERROR_UNKNOWN)  # As when a container loses its device rules.
        becomes(seen, signals.ANSWERING, gpu.uuid, 0)
        assert "/dev/nvidia" in seen.status("nvml").remedy
        assert not seen.events(signals.LOST)

    def test_one_that_needs_a_reset_is_told_from_one_that_vanished(self, node, seen):
        gpu = node.gpus[0]
        gpu.set(error=pynvml.NVML_ERROR_RESET_REQUIRED)
        assert first_event(seen, signals.LOST, gpu.uuid).details["needs_reset"] == "True"
        assert "in need of a reset" in seen.status("nvml").reason


@contextmanager
def frozen(pid):
    """Under the cgroup v1 freezer a process cannot be killed, as in a driver call that hangs."""
    own = next(c for c in Path("/proc/self/cgroup").read_text().split() if ":freezer:" in c)
    parent = FREEZER / own.split(":", 2)[2].lstrip("/")
    folder = parent / f"gpusleuth-test-{pid}"
    with ExitStack() as undo:
        folder.mkdir()
        undo.callback(folder.rmdir)
        undo.callback(eventually, lambda: not (folder / "tasks").read_text(), "it to die")
        undo.callback((folder / "freezer.state").write_text, "THAWED")
        undo.callback(os.kill, pid, signal.SIGKILL)
        (folder / "cgroup.procs").write_text(str(pid))
        (folder / "freezer.state").write_text("FROZEN")
        yield


class TestTheHelperProcess:
    @pytest.mark.long
    def test_healthy_gpus_share_one_thread_and_a_slow_one_parts_them(self, node, seen):
        def threads():
            return len(os.listdir(f"/proc/{helper_pids(node)[0]}/task"))

        eventually(lambda: threads() == 2, "one thread to read them all", timeout=120)
        node.gpus[1].hang()
        eventually(lambda: threads() >= 1 + len(node.gpus), "a thread for each")
        is_read(seen, node.gpus[0], node.gpus[2])

    @pytest.mark.skipif(not os.access(FREEZER, os.W_OK), reason="needs root and the v1 freezer")
    def test_one_that_cannot_be_killed_is_replaced_without_waiting_for_it(self, node, seen):
        [helper] = helper_pids(node)
        with frozen(helper):
            first_event(seen, signals.UNRESPONSIVE, "")
            is_read(seen, *node.gpus)
            assert helper in helper_pids(node)
        eventually(lambda: not os.path.exists(f"/proc/{helper}"), "it to be reaped")

    @pytest.mark.long
    def test_one_that_crashes_is_restarted_but_not_for_ever_at_full_speed(self, node, seen):
        [helper] = helper_pids(node)
        os.kill(helper, signal.SIGKILL)
        is_read(seen, *node.gpus)

        node.system.set(crash="*")
        os.kill(*helper_pids(node), signal.SIGKILL)
        nvml = next(c for c in seen.agent.collectors if c.name == "nvml").collector._driver
        eventually(lambda: nvml.crashes == 3, "three crashes")
        seen.wait_windows(3)
        assert nvml.crashes == 3
        assert "crashed" in seen.status("nvml").reason

    def test_it_ignores_ctrl_c_and_dies_with_a_killed_agent_even_in_a_hung_call(self, node):
        node.gpus[0].hang("nvmlDeviceGetComputeRunningProcesses_v3")
        agent = f"""if True:
            import os, pathlib, select, signal, sys
            from gpusleuth_agent.collectors.gpu.nvml.driver import Driver
            signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
            driver = Driver(pathlib.Path({str(node.library)!r}))
            driver.open()
            while sum(bool(gpu.identity) for gpu in driver.gpus) < 2:
                driver.wait_for_first_answers(0.1)
            print("started")
            # A signal that comes just before a blocking read is not handled until that returns.
            while not select.select([sys.stdin], [], [], 0.1)[0]:
                pass
        """
        with child(sys.executable, "-c", agent) as process:
            assert process.hear() == "started"
            [helper] = helper_pids(node)
            assert os.getsid(helper) == helper
            os.killpg(process.pid, signal.SIGINT)
            assert process.hear() == "interrupted"
            assert helper_pids(node) == [helper]
            process.kill()
            eventually(lambda: not helper_pids(node), "the helper to end")

    def test_it_lets_go_of_the_gpus_while_no_job_is_watched(self, node, rank, monkeypatch):
        monkeypatch.setattr(collector, "IDLE_SECONDS", 0)
        targets = Tenants({})
        with observe(only=["nvml"], targets=targets, host_root=node.root) as seen:
            eventually(lambda: not helper_pids(node), "the helper to end")
            assert seen.status("nvml").state == "working"
            targets.pids = Tenants({JOB: [rank.pid]}).pids
            becomes(seen, signals.SM_CLOCK, node.gpus[0].uuid, 1410)
        assert not helper_pids(node)


class TestStartingUp:
    def status_at_start(self, root):
        with observe(only=["nvml"], targets=Tenants({}), host_root=root) as seen:
            return seen.status("nvml")

    def test_health_is_known_at_once(self, node):
        assert self.status_at_start(node.root).state == "working"
        node.gpus[1].fall_off_bus()
        assert self.status_at_start(node.root).reason == "GPU 1 is lost (GPU is lost)"

    def test_a_library_with_no_driver_loaded_is_absent(self, node):
        node.system.set(error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        status = self.status_at_start(node.root)
        assert (status.state, status.reason) == ("absent", "NVML did not start (Driver Not Loaded)")

    def test_a_failed_start_is_tried_again_for_a_job_that_is_running(self, node, rank, monkeypatch):
        monkeypatch.setattr(collector, "RETRY_SECONDS", 0.5)
        starts, start = [], driver.Driver.open
        monkeypatch.setattr(driver.Driver, "open", lambda self: starts.append(start(self)))
        node.system.set(error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        with observe(rank.pid, only=["nvml"], host_root=node.root) as seen:
            # One with the agent, one when the job is found, and one more.
            eventually(lambda: len(starts) >= 3, "a further start")
            node.system.recover()
            becomes(seen, signals.SM_CLOCK, node.gpus[0].uuid, 1410)

    def test_a_damaged_library_is_absent(self, node):
        node.library.write_text("not a library")
        assert self.status_at_start(node.root).state == "absent"

    @pytest.mark.long
    def test_a_start_that_hangs_is_reported_and_waited_for(self, node, rank, monkeypatch):
        monkeypatch.setattr(collector, "_FIRST_ANSWER_SECONDS", 0)
        monkeypatch.setattr(driver, "_START_DEADLINES", 1)
        node.system.hang()
        with observe(rank.pid, only=["nvml"], host_root=node.root) as seen:
            assert seen.status("nvml").reason == "NVML has not answered yet"
            first_event(seen, signals.UNRESPONSIVE, "")
            node.system.recover()
            health_becomes(seen, "working")

    def test_no_driver_is_said_once_and_one_installed_later_is_found(self, tmp_path, rank, caplog):
        with light_rank() as later:
            targets = Tenants({JOB: [rank.pid]})
            with observe(only=["nvml"], targets=targets, host_root=tmp_path) as seen:
                seen.wait_windows(2)
                assert seen.status("nvml").state == "absent"
                warnings = [r.message for r in caplog.records if r.levelno >= logging.WARNING]
                assert [message for message in warnings if "nvml" in message] == [
                    f"The nvml collector is absent: There is no {LIBRARY} under {tmp_path}."
                ]
                node = StandInNode(tmp_path, busy_gpu(), folder="run/nvidia/driver/usr/lib64")
                node.gpus[0].run(later.pid)
                targets.pids = Tenants({JOB: [later.pid]}).pids
                becomes(seen, signals.SM_CLOCK, node.gpus[0].uuid, 1410)


class TestFindingTheLibrary:
    def place(self, root, folder, name=LIBRARY):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / name).touch()
        return root / folder / name

    @pytest.mark.parametrize(
        "folder",
        [
            f"run/nvidia/driver/usr/lib/{os.uname().machine}-linux-gnu",
            "run/nvidia/driver/usr/lib64",
            "home/kubernetes/bin/nvidia/lib64",
        ],
    )
    def test_a_managed_driver_wins_over_a_leftover(self, tmp_path, folder):
        leftover = self.place(tmp_path, "usr/lib64")
        assert find_library(tmp_path) == leftover
        managed = self.place(tmp_path, folder)
        assert find_library(tmp_path) == managed
        assert find_library(tmp_path, "/") == leftover

    def test_absolute_links_stay_inside_the_nodes_root(self, tmp_path):
        real = self.place(tmp_path, "usr/lib/nvidia/current", "libnvidia-ml.so.570.86")
        (tmp_path / "etc").mkdir()
        (tmp_path / "etc/alternative").symlink_to(f"../{real.relative_to(tmp_path)}")
        (tmp_path / "usr/lib" / LIBRARY).symlink_to("/etc/alternative")
        assert find_library(tmp_path) == real

    def test_the_loaders_cache_names_unusual_places(self, tmp_path):
        real = self.place(tmp_path, "opt/driver")
        cache = self.place(tmp_path, "etc", "ld.so.cache")
        cache.write_bytes(f"\0{LIBRARY}\0/opt/driver/{LIBRARY}\0".encode())
        assert find_library(tmp_path) == real

    def test_a_loop_of_links_is_no_library(self, tmp_path):
        (tmp_path / "lib").symlink_to("/lib")
        assert find_library(tmp_path) is None
