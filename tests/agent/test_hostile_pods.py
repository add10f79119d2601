"""A pod can neither turn the agent's privileges to its own ends, nor blind it to the other pods."""

import ctypes
import os
import resource
import select
import shutil
import stat
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from gpusleuth_agent.collectors.comms.nccl import collector as nccl
from gpusleuth_agent.cpython.spy import Spy
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import CANDIDATES_PER_POD, Process
from gpusleuth_agent.runtime.fair_shares import share_out
from gpusleuth_core.batches import JobId
from gpusleuth_core.signals import cuda, scheduler
from support.children import child
from support.cuda_standins import launch_loop, nccl_ranks
from support.light_rank import light_rank, run
from support.observing import observe
from support.paths import ROOT
from support.tenancy import Jobs, own_descriptors
from support.waiting import eventually
from virtual_gpu.libraries import libcuda

HOSTILE, INNOCENT = JobId("a", "Job", "hostile", "1"), JobId("b", "Job", "innocent", "2")
TRICKS = (ROOT / "tests/jobs/hostile.py").read_text()
INTERPRETER = "libpython3.11.so.1.0"


@contextmanager
def noticing_opens(path):
    """Yields a function that says whether anything has opened it."""
    libc, opened = ctypes.CDLL(None), 0x20
    with open(libc.inotify_init1(os.O_CLOEXEC), "rb") as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(path), opened) > 0
        yield lambda: bool(select.select([events], [], [], 0)[0])


def put_in_place_of(library, kind, outside):
    """Returns what must not be opened."""
    library.unlink()
    planted = library.with_name(f"{library.name} (deleted)")  # As /proc/PID/maps now spells it.
    if kind == "link":
        outside.write_text("the node's own file")
        planted.symlink_to(outside)
    elif kind == "device":
        os.mknod(planted, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    else:
        os.mkfifo(planted)
    os.link(planted, library, follow_symlinks=False)
    return outside if kind == "link" else planted


def assert_sees_a_new_job(jobs, seen):
    with child(launch_loop()) as innocent:
        assert innocent.hear() == "ready"
        jobs.add(INNOCENT, innocent.pid)
        seen.wait_attached(innocent.pid, "cuda.launches")
        innocent.ask("12 0 0")
        eventually(lambda: seen.total(cuda.LAUNCHES, innocent.pid) == 12, "its launches")
        assert seen.series(scheduler.RUN_DELAY, innocent.pid)


@pytest.mark.ebpf
@pytest.mark.untimed
class TestItsFiles:
    def test_bad_libraries_are_not_run_nor_followed_and_a_stalled_one_stops_no_other_pod(
        self, tmp_path
    ):
        source, marker = tmp_path / "trap.c", tmp_path / "was-run"
        source.write_text(
            "int creat(const char *, int);\n"
            f'__attribute__((constructor)) void cuLaunchKernel(void) {{ creat("{marker}", 0); }}'
        )
        subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source])
        good = libcuda().read_bytes()
        contents = {"libcuda.so.2": good[:3000], "libnccl.so.2": good[:4] + bytes(range(256))}
        contents |= dict.fromkeys(("libcudart.so.1", "libcudart.so.2", "libcudart.so.3"), good)
        for name, content in {**contents, "libcuda.so.3": good}.items():
            (tmp_path / name).write_bytes(content)
        os.truncate(tmp_path / "libcuda.so.2", 1 << 40)
        with ExitStack() as stack:
            hostile = stack.enter_context(light_rank(TRICKS))
            for name in ("libcuda.so.1", *contents):
                run(hostile, f"map_as_code('{tmp_path / name}')")
            traps = [
                put_in_place_of(tmp_path / f"libcudart.so.{number}", kind, tmp_path / "outside")
                for number, kind in enumerate(("link", "device", "FIFO"), 1)
            ]
            were_opened = [stack.enter_context(noticing_opens(trap)) for trap in traps]
            (jobs := Jobs()).add(HOSTILE, hostile.pid)
            seen = stack.enter_context(observe(targets=jobs))
            seen.wait_attached(hostile.pid, "cuda.launches", "cuda.waits")

            with jobs.between_two_windows():
                run(hostile, f"stall_readers_of('{tmp_path}/libcuda.so.3')")
            eventually(lambda: run(hostile, "is_stalling_a_reader()"), "the agent to open it")
            assert_sees_a_new_job(jobs, seen)
            assert run(hostile, "is_stalling_a_reader()")
            run(hostile, "stop_stalling()")
            assert {seen.status(name).state for name in ("cuda", "nccl", "steps")} == {"working"}
            assert [was_opened() for was_opened in were_opened] == [False] * 3
        assert not marker.exists()
        ctypes.CDLL(tmp_path / "libcuda.so.1")
        assert marker.exists()

    @pytest.mark.parametrize("kind", ["link", "device"])
    def test_py_spy_opens_nothing_that_was_put_in_the_interpreters_place(self, tmp_path, kind):
        library = Path(shutil.copy(libcuda(), tmp_path / INTERPRETER))
        with light_rank(TRICKS) as hostile, ExitStack() as stack:
            run(hostile, f"map_as_code('{library}')")
            trap = put_in_place_of(library, kind, tmp_path / "outside")
            was_opened = stack.enter_context(noticing_opens(trap))
            spy = Spy(["dump"], lambda output: output or None, 10, stack)
            spy.start(Process(hostile.pid, HOSTILE, "", procfs.stat(hostile.pid)))
            eventually(lambda: not list(spy.finished()) and not spy.errands, "py-spy to end")
            assert spy.cpu_seconds > spy.errands.cpu_seconds, "py-spy did not run"
            assert not was_opened()

            unconfined = [Path(sys.executable).with_name("py-spy"), "dump", "--nonblocking"]
            subprocess.run([*unconfined, "--pid", str(hostile.pid)], capture_output=True)
            assert was_opened()

    def test_its_probes_cannot_take_all_of_the_agents_descriptors(self, monkeypatch):
        monkeypatch.setattr("gpusleuth_agent.bpf.kernel.kernel_version", lambda: (5, 15))
        with (
            light_rank(TRICKS) as hostile,
            observe(targets=(jobs := Jobs()), only=["cuda"]) as seen,
        ):
            seen.agent.node.uprobes.groups[1:] = []  # Older kernels take long to detach each one.
            monkeypatch.setattr(resource, "getrlimit", lambda _: (120, 120))
            run(hostile, f"map_as_code('{libcuda()}'), crowd(20)")
            before = len(own_descriptors())
            jobs.add(HOSTILE, hostile.pid)
            eventually(lambda: "its share" in seen.status("cuda").reason, "the pod to be refused")
            assert len(own_descriptors()) - before <= 60 + 21
            with child(launch_loop()) as innocent:
                assert innocent.hear() == "ready"
                jobs.add(INNOCENT, innocent.pid)
                seen.wait_attached(innocent.pid, "cuda.launches")

    def test_links_that_are_still_being_closed_count_toward_its_share(self, monkeypatch):
        def start(job):
            rank = stack.enter_context(child(launch_loop()))
            assert rank.hear() == "ready"
            jobs.add(job, rank.pid)
            return rank.pid

        with observe(targets=(jobs := Jobs()), only=["cuda"]) as seen, ExitStack() as stack:
            uprobes, closed = seen.agent.node.uprobes, threading.Event()
            uprobes.groups[1:] = []
            stack.callback(closed.set)
            monkeypatch.setattr(resource, "getrlimit", lambda _: (4000, 4000))
            seen.wait_attached(first := start(HOSTILE), "cuda.launches")
            for _ in range(2000):
                uprobes._closer.submit(seen.process(first).member, closed.wait)
            start(HOSTILE)
            eventually(lambda: "its share" in seen.status("cuda").reason, "the pod to be refused")
            seen.wait_attached(start(INNOCENT), "cuda.launches")
            closed.set()
            eventually(lambda: not uprobes._closer.waiting(), "the links to close")
            seen.wait_attached(start(HOSTILE), "cuda.launches")


def test_a_list_of_mappings_is_kept_small_however_long_it_is(tmp_path):
    folder = tmp_path.joinpath(*["x" * 250] * 14)
    folder.mkdir(parents=True)
    for number in range(200):
        (folder / str(number)).write_bytes(bytes(64))
    with light_rank(TRICKS) as hostile:
        run(hostile, f"[map_as_code(f'{folder}/{{n}}') for n in range(200)]")
        assert 100_000 < sum(len(file.path) for file in procfs.mapped_files(hostile.pid)) < 300_000


@pytest.mark.parametrize(
    ("wanted", "given"),
    [((3, 4), (3, 4)), ((50, 2), (8, 2)), ((50, 50, 1), (5, 6, 1)), ((9, 9, 9, 9), (3, 3, 3, 3))],
)
def test_places_are_shared_so_that_the_modest_get_all_they_want(wanted, given):
    pods = {pod: [pod] * count for pod, count in enumerate(wanted)}
    assert tuple(map(share_out(pods, each=8, in_all=12).count, pods)) == given


@pytest.mark.ebpf
@pytest.mark.untimed
class TestItsFloods:
    # The kernel's maps have room for 1,024 ranks and 16,384 processes.
    @pytest.mark.parametrize("count", [140, pytest.param(1100, marks=pytest.mark.long)])
    def test_of_processes_that_look_like_ranks(self, count, caplog):
        with light_rank(TRICKS) as hostile, observe(targets=(jobs := Jobs())) as seen:
            run(hostile, f"crowd({count})")
            jobs.add(HOSTILE, hostile.pid)
            table = seen.agent.node.processes
            eventually(
                lambda: sum(p.is_candidate for p in table.by_pid.values()) > count, "all", 120
            )
            assert_sees_a_new_job(jobs, seen)
            placed = [process.pid for process in table.candidates() if process.job == HOSTILE]
        assert (len(placed), placed[0]) == (CANDIDATES_PER_POD, hostile.pid)
        assert sum("Too many processes" in message for message in caplog.messages) == 1

    @pytest.mark.long
    def test_of_forks_within_one_window(self):
        with light_rank(TRICKS) as hostile, observe(targets=(jobs := Jobs())) as seen:
            jobs.add(HOSTILE, hostile.pid)
            seen.as_rank(hostile.pid)
            with light_rank() as innocent:
                with jobs.between_two_windows():
                    run(hostile, "storm(17000)")
                    jobs.add(INNOCENT, innocent.pid)
                seen.as_rank(innocent.pid)
                run(innocent, "sum(range(10**7))")
                eventually(lambda: seen.total(scheduler.CPU_TIME, innocent.pid), "its CPU time")

    def test_of_events(self, monkeypatch):
        monkeypatch.setattr(nccl, "CALLS_BUDGET", 100.0)  # As if it had a thousand processes.
        with nccl_ranks(2) as ranks, observe(targets=(jobs := Jobs()), only=["nccl"]) as seen:
            hostile, innocent = ranks
            for job, rank in zip((HOSTILE, INNOCENT), ranks, strict=True):
                jobs.add(job, rank.pid)
            for rank in ranks:
                seen.wait_attached(rank.pid, "nccl.calls", "nccl.communicators")
                run(rank, "init_all('c')")
            with jobs.between_two_windows():
                run(hostile, "sum(all_reduce('c') for _ in range(15000))")
                run(innocent, "sum(all_reduce('c') for _ in range(100))")
            eventually(lambda: len(seen.collectives(innocent.pid)) == 100, "the other's calls", 20)
            assert seen.status("nccl").lost_events > 0
        assert all(collective.sequence_is_absolute for collective in seen.collectives(innocent.pid))
