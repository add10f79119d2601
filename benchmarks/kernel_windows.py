"""What kernel windows cost: gpusleuth's own code, on the stand-in for CUPTI, and then, where there
is a GPU, CUPTI's cost to a job that does nothing but launch tiny kernels.

PYTHONPATH=tests .venv/bin/python benchmarks/kernel_windows.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpusleuth_agent.collectors.kernels import mailbox
from gpusleuth_agent.collectors.kernels.schedule import Pace
from gpusleuth_core.batches import KernelWindow
from support import cupti
from support.children import python_child
from support.kernel_steps import statuses_of
from support.planting import load

LAUNCHES, ROUNDS, WINDOWS = 200, 2, 3
REAL = Path(__file__).parents[2] / "shared/data/traces/a100-ddp-rank3.json.gz"
STARTING = """
import ctypes, sys, time
start = time.perf_counter()
import torch
imported = time.perf_counter() - start
libraries = [ctypes.CDLL(path) for path in sys.argv[2:]]
start = time.perf_counter()
ctypes.CDLL(sys.argv[1]).InitializeInjection()
print(imported, time.perf_counter() - start)
"""


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def library_thread_seconds(job):
    """A process's clock counts all its threads, and the main one is waiting for input."""
    return job("(time := __import__('time')).process_time() - time.thread_time()")


def measure_own_code():
    with python_child(STARTING, mailbox.LIBRARY, *cupti.libraries()) as job:
        imported, started = map(float, job.hear().split())
    print(f"Starting in PyTorch: {1e3 * started:.1f} ms, {started / imported:.2%} of importing it")
    with cupti.injected_job() as job, tempfile.TemporaryDirectory() as folder:
        before = library_thread_seconds(job)
        time.sleep(5)
        print(f"Idle: {(library_thread_seconds(job) - before) / 5:.3%} of a CPU")
        if not REAL.exists():
            return
        job.play(cupti.write_script(Path(folder, "script"), cupti.trace_lines(load(REAL))))
        windows = [job.window() for _ in range(WINDOWS)]
        records = len(windows[0].shape)
        print(
            f"A window of {records} records and {windows[0].ByteSize() / 1e3:.0f} kB, in CPU time:"
        )
        for where, seconds in {
            "the job's process": job("variable('callback_us').value") / 1e6 / WINDOWS,
            "the agent": cpu_seconds(job.answer),
            "a worker": cpu_seconds(lambda: statuses_of(*windows)) / WINDOWS,
        }.items():
            share = seconds / Pace().period
            print(f"  in {where}: {1e3 * seconds:.1f} ms, {share:.3%} of a CPU at one a minute")


def measure():
    """In the job: the times of its steps, by what the library was doing."""
    import torch

    value = torch.zeros(1024, device="cuda")

    def steps(until):
        times = []
        while not until():
            for _ in range(20):
                start = time.perf_counter()
                for _ in range(LAUNCHES):
                    value.add_(1)
                value[0].item()
                times.append(time.perf_counter() - start)
        return times

    def steps_for(seconds):
        end = time.monotonic() + seconds
        return steps(lambda: time.monotonic() > end)

    def report(label, times):
        usual, lost = statistics.median(before), sum(times) - len(times) * statistics.mean(before)
        print(
            f"  {label:22} median step x{statistics.median(times) / usual:.3f},"
            f" longest {1e3 * max(times):7.1f} ms, {1e3 * lost:7.1f} ms lost in {sum(times):.1f} s"
        )

    steps_for(0.5)
    before = steps_for(1)
    print(f"  {1e6 * statistics.median(before) / LAUNCHES:.2f} µs a launch at first")
    path = mailbox.find(os.getpid())
    for serial in range(1, 1 + WINDOWS * bool(path)):
        mailbox.request(path, serial, Pace().window)
        report(f"window {serial}", steps(lambda serial=serial: mailbox.answer(path, serial)))
        if not isinstance(window := mailbox.answer(path, serial), KernelWindow):
            sys.exit(f"The library gave no window: {window!r}.")
        print(f"  {len(window.shape)} records in {window.ByteSize()} B, {window.lost} lost")
    report("afterwards", steps_for(1))


def main():
    measure_own_code()
    if not os.path.exists("/dev/nvidiactl"):
        print("There is no NVIDIA GPU here, so CUPTI's own cost was not measured.")
        return
    for _ in range(ROUNDS):
        for label, added in (("without", {}), ("with", {"CUDA_INJECTION64_PATH": mailbox.LIBRARY})):
            print(f"{label} the library", flush=True)
            subprocess.run([sys.executable, __file__, "job"], env=os.environ | added, check=True)


if __name__ == "__main__":
    measure() if sys.argv[1:] else main()
