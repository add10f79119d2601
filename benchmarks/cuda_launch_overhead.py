"""How much gpusleuth and bpftrace slow a job that launches 50,000 kernels a second with no slack.

PYTHONPATH=rigs:tests python benchmarks/cuda_launch_overhead.py [ROUNDS]
"""

import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from agent_rig import prepare
from agent_rig.intervals import with_interval

from gpusleuth_agent.collectors.gpu.cuda.functions import PARTS
from gpusleuth_agent.runtime.agent import WINDOW_NS
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import cuda as signals
from support.children import child
from support.cuda_standins import launch_loop
from support.observing import observe
from support.patches import patched_pages
from support.waiting import eventually
from virtual_gpu.libraries import libcuda

RATE = 50_000
OTHERS_EVERY = 50  # So 1,000 each of graph launches, copies, waits, polls and pool allocations.
SECONDS = 6


def stretch(job, seconds):
    """How many times longer than its work alone the job took."""
    return float(job.ask(f"{RATE * seconds} {10**9 // RATE} {OTHERS_EVERY}").split()[0]) / seconds


@contextmanager
def bpftrace(job, probes):
    program = f"{','.join(probes)} {{ @calls = count(); }}"
    with child("bpftrace", "-e", program) as tracer:
        eventually(lambda: tracer.poll() is not None or patched_pages(job.pid), "bpftrace")
        stretch(job, 1)  # While it attaches the rest.
        assert tracer.poll() is None, "bpftrace failed"
        yield
    eventually(lambda: not patched_pages(job.pid), "bpftrace's probes to go")


def one_round(job, launch_probes):
    before = stretch(job, SECONDS // 2)
    with observe(job.pid) as seen:
        seen.wait_attached(job.pid, *(f"cuda.{part.name}" for part in PARTS))
        stretch(job, 2)  # Spends what the groups had saved up.
        seen.batches.clear()
        charged = seen.status("cuda").probe_seconds
        watched = stretch(job, SECONDS)
        charged = (seen.status("cuda").probe_seconds - charged) / SECONDS
        launches = [reading.value for reading in seen.readings(signals.LAUNCHES, job.pid)]
        windows = len(seen.batches)
    plain = (before + stretch(job, SECONDS // 2)) / 2
    true_launches = RATE / watched * WINDOW_NS / SECOND_NS
    figures = {
        "gpusleuth, measured": watched / plain - 1,
        "gpusleuth, derived from counted hits": charged,
        "  Windows with a count of launches": len(launches) / windows,
        "  Estimated launches, of true ones": statistics.median(launches or [0]) / true_launches,
    }
    for name, probes in launch_probes.items() if shutil.which("bpftrace") else ():
        with bpftrace(job, probes):
            figures[f"bpftrace, counting {name}"] = stretch(job, 1) / plain - 1
    return figures


def main(count=8):
    cpu, rounds = prepare(), defaultdict(list)
    if not shutil.which("bpftrace"):
        print("bpftrace is not installed, so it is left out.")
    # Copies, because bpftrace probes every process that maps a file.
    with tempfile.TemporaryDirectory() as folder:
        program, driver = (Path(shutil.copy(file, folder)) for file in (launch_loop(), libcuda()))
        runtime = [f"uprobe:{program}:cudaLaunchKernel"]
        probes = {
            "cudaLaunchKernel": runtime,
            "it and cuLaunchKernel, as gpusleuth does": [
                *runtime,
                f"uprobe:{driver}:cuLaunchKernel",
            ],
        }
        with child("taskset", "-c", cpu, program, env={"LD_LIBRARY_PATH": folder}) as job:
            assert job.hear() == "ready"
            for _ in range(count):
                for name, value in one_round(job, probes).items():
                    rounds[name].append(value)
    print(f"Slowdown at {RATE:,} launches a second, over {count} rounds")
    for name, values in rounds.items():
        print(f"{name}: {with_interval(values)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
