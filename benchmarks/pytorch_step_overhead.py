"""How much gpusleuth, torch.profiler and py-spy slow a PyTorch job with steps of about 100 ms.

Two identical jobs take turns on one CPU, a step each, so that both meet the same noise. The tool
watches one and then the other, which cancels any difference between the two.

PYTHONPATH=rigs:tests python benchmarks/pytorch_step_overhead.py [--seconds 120] [--job cpu]
"""

import argparse
import os
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from agent_rig import prepare, usage
from agent_rig.hit_costs import hit_seconds
from agent_rig.intervals import with_interval

from gpusleuth_agent.uprobes import attachment
from gpusleuth_agent.uprobes.budget import Budget
from support.children import child, job_python
from support.observing import observe

STEP_SECONDS = 0.1
PAIRS_PER_ROUND = 10
RUNS_PER_SWITCH = 3  # It leaves its CPU, is woken, and returns.
WARM_UP_PAIRS = 50  # In which probe groups spend what they had saved up, and the pace is learned.
# The device, batch, layers and width, and which of them is scaled until a step takes its time.
JOBS = {
    "cpu": (("cpu", 16, 4, 128), 1),
    "gpu-bound": (("cuda", 128, 4, 1024), 1),
    "launch-bound": (("cuda", 8, 24, 128), 2),
}


@contextmanager
def stepper(cpu, shape):
    script = Path(__file__).parent / "agent_rig/stepper.py"
    # Otherwise a step's time depends on whether the allocator happened to give memory back.
    steady = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    with child("taskset", "-c", cpu, job_python(), script, *shape, env=steady) as job:
        assert job.hear() == "ready"
        job.step = lambda: float(job.ask("step"))
        job.step_seconds = statistics.median(job.step() for _ in range(9))
        yield job


def scaled_to_a_step(cpu, shape, scaled):
    with stepper(cpu, shape) as trial:
        size = round(shape[scaled] * STEP_SECONDS / trial.step_seconds)
    return (*shape[:scaled], size, *shape[scaled + 1 :])


def slowdown(watched, plain, pairs=PAIRS_PER_ROUND):
    times = [(watched.step(), plain.step()) for _ in range(pairs)]
    return sum(first for first, _ in times) / sum(second for _, second in times) - 1


def in_tracepoints(job):
    """The runs that interrupt the job, at the mean cost of all the node's runs, as its share."""
    [cpu], agent = os.sched_getaffinity(job.pid), os.getpid()

    def totals():
        own_runs = usage.timer_interrupts(cpu) + RUNS_PER_SWITCH * usage.switches_of(job.pid)
        return usage.tracepoint_seconds(agent), usage.tracepoint_runs(agent), own_runs

    with usage.timing_bpf():
        before, worked = totals(), sum(job.step() for _ in range(20))
        seconds, runs, own_runs = (new - old for old, new in zip(before, totals(), strict=True))
    return seconds / runs * own_runs / worked


@contextmanager
def gpusleuth(job, other, derived):
    def halved(share, *rest):  # The job works for only half of the time.
        return Budget(share / 2, *rest)

    with mock.patch.object(attachment, "Budget", halved), observe(job.pid) as seen:
        seen.wait_attached(job.pid, "steps", "gloo")
        slowdown(job, other, WARM_UP_PAIRS)
        uprobes, process = seen.agent.node.uprobes, seen.process(job.pid)
        uprobes.count_costs()
        before, first = uprobes.hits(process), len(seen.steps())
        yield
        uprobes.count_costs()
        steps = len(seen.steps()) - first
        hits = {
            name: [
                (new - old) / steps
                for old, new in zip(before.get(name, (0, 0)), counts, strict=True)
            ]
            for name, counts in uprobes.hits(process).items()
        }
        tracepoints = in_tracepoints(job)  # Apart from the rounds: timing the programs slows them.
        derived.append((hits, hit_seconds(seen.agent.node.kernel), tracepoints))


@contextmanager
def profiler(job):
    """Only its recording. Stopping it and writing the trace come on top."""
    job.ask("profile")
    yield
    job.ask("stop")


@contextmanager
def py_spy(job, *flags):
    program = Path(sys.executable).with_name("py-spy")
    with child(program, "record", "--output=/dev/null", *flags, "--pid", job.pid) as spy:
        time.sleep(1)
        yield
        assert spy.poll() is None, "py-spy ended early"


def compare(name, tool, twins, seconds):
    count = max(round(seconds / 2 / (2 * STEP_SECONDS * PAIRS_PER_ROUND)), 2)
    halves = []
    for watched, plain in (twins, twins[::-1]):
        with tool(watched, plain):
            halves.append([slowdown(watched, plain) for _ in range(count)])
    rounds = [statistics.fmean(pair) for pair in zip(*halves, strict=True)]
    print(f"{name}: {with_interval(rounds)} over {2 * count * PAIRS_PER_ROUND} pairs of steps")


def show_derived(derived, step_seconds):
    for hits, (cheap, dear), tracepoints in derived:
        count, stepped = map(sum, zip(*hits.values(), strict=True))
        probes = ((count - stepped) * cheap + stepped * dear) / step_seconds
        each = ", ".join(f"{name} {count:.1f}" for name, (count, _) in hits.items() if count)
        print(f"  Derived: {probes + tracepoints:.3%}, with {tracepoints:.3%} in tracepoints")
        print(f"    {count:.1f} hits a step ({each}) at {cheap * 1e6:.1f} µs,")
        print(f"    of which {stepped:.1f} are single-stepped, at {dear * 1e6:.1f} µs")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="for gpusleuth's rounds")
    parser.add_argument("--job", choices=JOBS, default="cpu", help="all but cpu need a GPU")
    parser.add_argument("--alone", action="store_true", help="leave the other tools out")
    options, cpu, derived = parser.parse_args(), prepare(), []
    seconds, shape = options.seconds, scaled_to_a_step(cpu, *JOBS[options.job])
    with stepper(cpu, shape) as one, stepper(cpu, shape) as other:
        twins, step_seconds = (one, other), (one.step_seconds + other.step_seconds) / 2
        print(f"Slowdown of steps of {step_seconds * 1000:.0f} ms")
        compare("gpusleuth", lambda job, twin: gpusleuth(job, twin, derived), twins, seconds)
        show_derived(derived, step_seconds)
        if options.alone:
            return
        compare("py-spy", lambda job, _: py_spy(job), twins, seconds / 6)
        compare(
            "py-spy --nonblocking", lambda job, _: py_spy(job, "--nonblocking"), twins, seconds / 6
        )
        compare("torch.profiler", lambda job, _: profiler(job), twins, seconds / 6)


if __name__ == "__main__":
    main()
