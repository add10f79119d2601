"""The real CUPTI library in a job, on a stand-in for CUPTI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_agent.collectors.gpu.kernels.mailbox import Attachment, Trouble
from gpusleuth_agent.discovery import procfs
from gpusleuth_core.batches import KernelWindow
from support import cupti
from support.children import python_child
from support.cuda_programs import compile_cuda
from support.cupti import COPY, KERNEL, MEMSET, RUNTIME, injected_job, line, write_script
from support.native import compile_c, vendor_file
from support.sandbox import pid_inside, sandbox
from support.waiting import eventually


@pytest.fixture
def script(tmp_path):
    return write_script(
        tmp_path / "script",
        [
            line(RUNTIME, "cudaGetDevice_v3020", 0, 1, 55, 1),
            line(RUNTIME, "cudaLaunchKernel_ptsz_v7000", 2, 3, 55, 2),
            line(KERNEL, "_ZN2at4gemmEi", 10, 20.5, 7, 2, 4, 5, 6, 32, 2, 1, 96, 1024),
            line(99, "a kind of a later release", 11, 1, 7, 3),
            line(COPY, "-", 40, 2, 7, 4, 1 << 33, 2, 3, 1),
            line(MEMSET, "-", 50, 1, 9, 5, 512),
            line(KERNEL, "of_an_earlier_window", -5e6, 1, 7, 6),
        ],
    )


@pytest.fixture
def job(script):
    with injected_job() as job:
        job.play(script)
        yield job


def names(window):
    return [window.names[window.shapes[shape].name] for shape in window.shape]


@pytest.mark.parametrize("release", [cupti.CUPTI_12, cupti.CUPTI_13])
def test_its_declarations_agree_with_nvidias_headers(release):
    ours = f"-I{mailbox.LIBRARY.parent / 'library'}"
    check = cupti.SOURCES / "abi_check.c"
    subprocess.run(["cc", "-fsyntax-only", *cupti.flags(release), ours, check], check=True)


def test_the_cuda_program_of_gpu_check_builds(tmp_path):
    program, _ = compile_cuda("kernel_faults", tmp_path)
    assert b"relayout" in program.read_bytes()


def test_a_pod_starts_whether_or_not_it_gets_the_library(tmp_path):
    for folder in (tmp_path / "absent", tmp_path, tmp_path):
        install = "gpusleuth_agent.collectors.kernels.install"
        subprocess.run([sys.executable, "-m", install, folder], check=True)
    [copy] = tmp_path.iterdir()
    assert (copy.name, copy.read_bytes()) == (
        "libgpusleuth_kernels.so",
        mailbox.LIBRARY.read_bytes(),
    )


class TestAWindow:
    @pytest.mark.parametrize("release", [cupti.CUPTI_12, cupti.CUPTI_13])
    def test_holds_the_work_and_the_calls_that_matter(self, script, release):
        with injected_job(cupti.libraries(release)) as job:
            window = job.window(script)
            assert job("cupti.standin_enabled()") == 0
        copy = "Memcpy DtoH (Device -> Pageable)"
        assert names(window) == ["cudaLaunchKernel", "at::gemm(int)", copy, "Memset"]
        assert window.lane == [55, 7, 7, 9]
        assert window.correlation_step == [2, 0, 2, 1]
        assert (window.start_step[1:], window.duration) == ([80, 300, 100], [30, 205, 20, 10])
        kernel = window.shapes[1]
        assert (kernel.grid, kernel.block) == ([4, 5, 6], [32, 2, 1])
        assert (kernel.registers, kernel.shared_bytes) == (96, 1024)
        assert [shape.bytes for shape in window.shapes[2:]] == [1 << 33, 512]
        assert [(each.multiprocessors, each.major) for each in window.devices] == [(108, 8)]

    @pytest.mark.parametrize(
        ("name", "count", "kept"),
        [("same", 70_000, 65_536), ("k{}", 5000, 4096), ("{:0400}", 1000, 655)],
        ids=["records", "shapes", "names"],
    )
    def test_drops_and_counts_what_has_no_room(self, job, script, tmp_path, name, count, kept):
        lines = (line(KERNEL, name.format(n), n, 0.5, 7, n) for n in range(count))
        window = job.window(write_script(tmp_path / "flood", lines))
        assert (len(window.shape), window.dropped) == (kept, count - kept)
        assert window.intact_until == sum(window.start_step) + 10
        assert (len(job.window(script).shape), job.answer().dropped) == (4, 0)

    @pytest.mark.parametrize("seed", [1, 2, 3])
    def test_of_corrupt_records_harms_neither_the_job_nor_the_next(self, job, script, seed):
        flood = script.with_name("flood")
        flood.write_text(script.read_text() * 1000)
        clean = job.window(flood)
        job(f"setattr(variable('corruption'), 'value', {seed})")
        damaged = job.window(flood)
        assert len(damaged.shapes) > 100 * len(clean.shapes)
        assert 0 < len(damaged.shape) < len(clean.shape)
        job("setattr(variable('corruption'), 'value', 0)")
        later = job.window(flood)
        del later.start_step[0], clean.start_step[0]  # How long CUPTI took to start.
        del later.devices[1:]  # They are remembered, and the stand-in answers for any number.
        assert later == clean

    def test_says_what_cupti_lost(self, job):
        job("setattr(variable('lost'), 'value', 17)")
        assert job.window().lost == 17

    @pytest.mark.ebpf  # For root.
    def test_is_read_across_namespaces(self, script):
        with injected_job(prefix=sandbox(), find_pid=pid_inside) as job:
            assert job("os.getpid()") == 1
            assert len(job.window(script).shape) == 4


class TestTheJob:
    def test_never_calls_cupti_with_no_agent(self, job):
        assert job("__import__('time').sleep(0.3) or variable('calls').value") == 0
        job.window()
        assert job("variable('calls').value") > 0

    def test_exits_with_its_own_status_in_an_open_window(self, job):
        job.open_window()
        job.process.tell("sys.exit(7)")
        assert job.process.wait(20) == 7

    def test_forks_a_child_that_has_no_mailbox_and_exits(self, job):
        job.open_window()
        has_mailbox = "'gpusleuth-kernels' in os.popen(f'ls -l /proc/{os.getpid()}/fd').read()"
        assert job(has_mailbox)
        forking = f"os.waitpid(pid, 0)[1] if (pid := os.fork()) else sys.exit(3 + ({has_mailbox}))"
        assert job(forking) == 3 << 8
        assert job("cupti.standin_enabled()")

    def test_forks_a_child_in_which_cupti_may_hand_a_buffer_back(self, job):
        job.open_window()
        child = "os._exit(cupti.standin_turn_buffer_over() * 0)"
        assert job(f"os.waitpid(pid, 0)[1] if (pid := os.fork()) else {child}") == 0

    def test_does_not_fork_while_the_library_is_in_the_loader(self, job):
        job("setattr(variable('version_ms'), 'value', 300)")
        job.request()
        job("next(1 for _ in iter(int, 1) if variable('is_held') or variable('calls'))")
        child = "os._exit(bool(variable('is_held')))"
        assert job(f"os.waitpid(pid, 0)[1] if (pid := os.fork()) else {child}") == 0

    @pytest.mark.parametrize("deed", ["0", "profiler.start_profiler()"])
    def test_is_not_held_up_by_a_cupti_that_hangs(self, job, deed):
        job.open_window()
        job("setattr(variable('flush_ms'), 'value', 1_000_000)")
        job.process.tell(f"sys.exit(7 + {deed})")
        assert job.process.wait(20) == 7

    def test_may_be_allowed_only_small_files(self):
        load = f"ctypes.CDLL({str(mailbox.LIBRARY)!r}).InitializeInjection()"
        source = f"import ctypes, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); {load}"
        with python_child(source, prefix=("prlimit", "--fsize=4096")) as job:
            assert job.wait(20) == 0

    def test_keeps_its_signals_from_the_librarys_thread(self, job):
        [thread] = set(os.listdir(f"/proc/{job.pid}/task")) - {str(job.pid)}
        blocked = procfs.read(int(thread), "status").split(b"SigBlk:")[1].split()[0]
        assert int(blocked, 16) & 0x7FFBFEFF == 0x7FFBFEFF  # All but SIGKILL and SIGSTOP.

    def test_may_reuse_the_descriptor_for_a_file_of_its_own(self, job, tmp_path):
        own = tmp_path / "checkpoint"
        own.write_bytes(bytes(mailbox.SIZE))
        job(f"os.dup2(os.open({str(own)!r}, os.O_RDWR), {job.mailbox.rpartition('/')[2]})")
        assert mailbox.request(job.mailbox, 1, 1) is Trouble.UNREADABLE
        assert not any(own.read_bytes())

    @pytest.mark.parametrize(
        ("name", "value", "trouble"),
        [("version", 140000, Trouble.UNKNOWN_CUPTI), ("refuses", 1, Trouble.REFUSED)],
    )
    def test_goes_on_where_cupti_is_of_no_use(self, job, name, value, trouble):
        job(f"setattr(variable({name!r}), 'value', {value})")
        assert (job.window(), job("cupti.standin_enabled()")) == (trouble, 0)

    def test_goes_on_with_no_cupti(self):
        [loader] = (f.path for f in procfs.mapped_files(os.getpid()) if f.name.startswith("ld-"))
        hiding_any_toolkit = ("env", "-u", "LD_LIBRARY_PATH", loader, "--inhibit-cache")
        with injected_job(cupti.libraries()[:1], prefix=hiding_any_toolkit) as job:
            assert (job.window(), job("1 + 1")) == (Trouble.NO_CUPTI, 2)

    @pytest.mark.parametrize("release", [cupti.CUPTI_12, cupti.CUPTI_13])
    def test_goes_on_where_the_real_cupti_finds_no_gpu(self, release):
        with injected_job([cupti.libraries()[0], vendor_file(release, "libcupti.so.*")]) as job:
            assert job.window() is Trouble.REFUSED
            job.process.tell("sys.exit(7)")
            assert job.process.wait(20) == 7


class TestDetaching:
    def test_follows_every_window_even_of_an_idle_job(self, job):
        for count in (1, 2):
            assert len(job.window().shape) == 4
            assert job("variable('finalized').value") == count
            assert mailbox.attachment(job.mailbox) is Attachment.DETACHED
        calls = job("variable('calls').value")  # Any more would attach it again.
        assert job("__import__('time').sleep(0.3) or variable('calls').value") == calls

    @pytest.mark.parametrize(
        "how", [{"loaded": cupti.CUPTI_12}, {"prefix": ("env", "TEARDOWN_CUPTI=0")}], ids=str
    )
    def test_is_left_where_it_may_crash_or_the_job_forbids_it(self, script, how):
        loaded = cupti.libraries(how.get("loaded", cupti.CUPTI_13))
        with injected_job(loaded, how.get("prefix", ())) as job:
            assert len(job.window(script).shape) == 4
            assert job("variable('finalized').value") == 0
            assert mailbox.attachment(job.mailbox) is Attachment.NEVER_DETACHED

    @pytest.mark.parametrize(
        ("calls", "has_kernels"),
        [
            (["StreamBeginCapture"], True),
            (["StreamBeginCapture", "StreamBeginCaptureToGraph", "StreamEndCapture"], True),
            (["LaunchKernel"], False),
            (["EventQuery"], False),
        ],
        ids=["a capture", "nested captures", "an earlier capture", "a hung job's watchdog"],
    )
    def test_waits_for_a_window_in_which_it_is_safe(self, job, script, calls, has_kernels):
        lines = [line(RUNTIME, f"cuda{name}_v1", 60 + n, 1, 55, 7) for n, name in enumerate(calls)]
        lines += script.read_text().splitlines() * has_kernels
        job.window(write_script(script.with_name("unsafe"), lines))
        assert job("variable('finalized').value") == 0
        assert mailbox.attachment(job.mailbox) is Attachment.NOT_SAFE_TO_DETACH
        job.window(script)
        assert mailbox.attachment(job.mailbox) is Attachment.DETACHED

    @pytest.mark.long
    def test_never_makes_the_job_wait_for_a_kernel_that_has_not_ended(self, job, script):
        job("setattr(variable('unfinished_stream'), 'value', 8)")
        for _ in range(2):  # The second has only other streams' work.
            assert len(job.window().shape) == 4
            assert job("variable('finalized').value") == 0
            assert mailbox.attachment(job.mailbox) is Attachment.NOT_SAFE_TO_DETACH
        job.window(write_script(script.with_name("later"), [line(KERNEL, "next", 0, 1, 8, 1)]))
        assert mailbox.attachment(job.mailbox) is Attachment.DETACHED


def pythons():
    """This one, and with the long tests every other release that is on the path or in pyenv."""
    found = {}
    for folder in [*os.get_exec_path(), *Path.home().glob(".pyenv/versions/*/bin")]:
        for path in Path(folder).glob("python3.1[0-4]"):
            if "shims" not in path.parts and path.name != f"python3.{sys.version_info.minor}":
                found[path.name] = pytest.param(path, id=path.name, marks=pytest.mark.long)
    return [pytest.param(sys.executable, id="own"), *found.values()]


@pytest.mark.parametrize("python", pythons())
class TestOrigins:
    def test_rest_on_a_layout_that_agrees_with_cpythons_headers(self, python):
        ask = "import sysconfig; print(sysconfig.get_path('include'))"
        headers = subprocess.check_output([python, "-c", ask], text=True).strip()
        flags = f"-isystem{headers}", f"-I{mailbox.LIBRARY.parent / 'library'}"
        check = compile_c("python_check", [cupti.SOURCES / "python_check.c"], *flags)
        subprocess.run([check], check=True)

    def test_are_the_callers_own_line_and_only_on_demand(self, python, script, tmp_path):
        (source := tmp_path / "données.py").write_text(
            "def forward(launch):\n    launch(b'cudaLaunchKernel', 2)\n", "utf-8"
        )
        with injected_job(python=python) as job:
            job.play(script)
            job(f"sys.path.append({str(tmp_path)!a})")
            lines = []
            for is_wanted in (True, False):
                job.open_window(1, with_origins=is_wanted)
                job(f"__import__({source.stem!a}).forward(cupti.standin_call)")
                window = job.answer()
                lines.append([window.origins[at - 1].line for at in window.origin if at])
        assert lines == [["forward (donn?es.py:2)"], []]


class TestAnotherProfiler:
    @pytest.mark.parametrize("linking", ["now", "lazy"])
    def test_that_starts_in_a_window_gets_cupti_to_itself(self, script, linking):
        with injected_job(cupti.libraries(linking=linking)) as job:
            job.play(script)
            job.open_window()
            assert job("profiler.start_profiler()") == 0
            assert job.answer() is Trouble.STEPPED_ASIDE
            assert job("cupti.standin_enabled()") == 1 << KERNEL
            assert job("profiler.stop_profiler()") == 2

    def test_that_started_earlier_is_left_alone(self, job):
        job("profiler.start_profiler()")
        assert job.window() is Trouble.STEPPED_ASIDE
        assert (job("variable('calls').value"), job("profiler.stop_profiler()")) == (0, 2)

    def test_that_was_loaded_late_is_known_by_its_clock(self, script):
        *loaded, profiler = cupti.libraries()
        with injected_job(loaded) as job:
            job(f"ctypes.CDLL({str(profiler)!r}).start_profiler()")
            assert job.window(script) is Trouble.STEPPED_ASIDE
            assert job(f"ctypes.CDLL({str(profiler)!r}).stop_profiler()") == 2

    def test_that_subscribes_unheard_keeps_what_is_enabled(self, job):
        job.request(0.5)
        job("next(1 for _ in iter(int, 1) if cupti.standin_enabled() >> 10)")
        assert job("cupti.cuptiSubscribe(None, None, None)") == 0
        assert job.answer() is Trouble.STEPPED_ASIDE
        assert job("cupti.standin_enabled()") >> KERNEL & 1

    def test_that_subscribes_and_takes_no_records_leaves_nothing_switched_on(self, job):
        job.request(0.2)
        job("next(1 for _ in iter(int, 1) if cupti.standin_enabled() >> 10)")
        assert job("cupti.cuptiSubscribe(None, None, None)") == 0
        assert job.answer() is Trouble.STEPPED_ASIDE
        turn = "cupti.standin_turn_buffer_over() * 0 or cupti.standin_enabled()"
        eventually(lambda: not job(turn), "the records to be switched off")

    def test_that_has_a_weak_import_and_no_cupti_goes_on_without(self):
        optional = cupti.library("liboptional.so", "optional.c")
        with injected_job([*cupti.libraries(), optional]) as job:
            assert job("others[2].has_cupti()") == 0
            assert isinstance(job.window(), KernelWindow)

    @pytest.mark.parametrize("linking", ["now", "lazy"])
    def test_that_is_wrapped_by_a_tool_stays_so(self, linking):
        wrapper = cupti.library("libwrapper.so", "wrapper.c")
        loaded = [*cupti.libraries(linking=linking), wrapper]
        with injected_job(loaded, prefix=("env", f"LD_PRELOAD={wrapper}")) as job:
            assert job("profiler.start_profiler()") == 0
            assert job("ctypes.c_int.in_dll(others[2], 'wrapped_calls').value") == 1
            assert job.window() is Trouble.STEPPED_ASIDE


@pytest.mark.long
def test_it_redirects_the_real_libtorchs_imports():
    """With no GPU, Kineto never calls CUPTI, so the job makes the call in its place."""
    source = """
        import ctypes, subprocess, sys, torch
        print(torch.version.cuda)
        ctypes.CDLL(sys.argv[1]).InitializeInjection()
        mapping = next(line.split() for line in open("/proc/self/maps") if "libtorch_cpu" in line)
        imports = subprocess.getoutput(f"readelf -rW {mapping[-1]} | grep cuptiSubscribe@")
        slot = int(mapping[0].split("-")[0], 16) + int(imports.split()[0], 16)
        print(ctypes.c_uint64.from_address(slot).value)
        subscribe = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3).from_address(slot)
        for _ in sys.stdin:
            direct = ctypes.CDLL(mapping[-1]).cuptiSubscribe
            print(subscribe(None, None, None) == direct(None, None, None) != 0)
    """
    with python_child(source, mailbox.LIBRARY) as job:
        if (cuda := job.hear()) == "None":
            pytest.skip("this build of PyTorch has no CUPTI")
        target, path = int(job.hear()), mailbox.find(job.pid)
        below = [file for file in procfs.mapped_files(job.pid) if file.address <= target]
        assert max(below, key=lambda file: file.address).name == mailbox.LIBRARY.name
        assert mailbox.answer(path, 1) is None
        if cuda.startswith("12."):  # With no driver, CUPTI 13.2 crashes in any call, by anyone.
            assert job.ask() == "True"
            assert mailbox.answer(path, 1) is Trouble.STEPPED_ASIDE
        job.stdin.close()
        assert job.wait(30) == 0
