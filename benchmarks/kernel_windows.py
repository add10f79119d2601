"""What gpusleuth's own code costs in kernel windows, on the stand-in for CUPTI.

PYTHONPATH=rigs:tests python benchmarks/kernel_windows.py
"""

import tempfile
import time
from pathlib import Path

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_agent.collectors.gpu.kernels.schedule import Pace
from support import cupti
from support.children import python_child
from support.kernel_steps import statuses_of
from support.planting import load

WINDOWS = 3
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


if __name__ == "__main__":
    measure_own_code()
