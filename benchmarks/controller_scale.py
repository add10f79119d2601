"""What the controller and Redis take for up to 1,500 nodes, and whether they are still right.

Simulated nodes of eight GPUs replay recorded jobs (scale_rig/nodes.py) in real time over gRPC, with
TLS and tokens, to a real controller, Redis and API server.

Runs are named like large:1000 (one job), large:512x3 (with three faults in turn), small:400 (a job
on each node), 16:512 (jobs of 16 nodes) or small:100+ (a second replica joins at the end). With
/stops at the end, the faults stop the job and do not slow it. `fits` shows what a model fit does to
other jobs. The figures are left in .cache/bench/controller_scale.json.
"""

import argparse
import json
import re
import resource
import sys
from statistics import median

from scale_rig.fits import JOB_COUNT, waits_beside_fits
from scale_rig.nodes import RANKS_PER_NODE, WINDOW
from scale_rig.rig import running_rig
from scale_rig.runs import WARM_UP, Run, percentile, perform

from support.paths import CACHE

RUNS = "large:1000 large:1500 16:512 small:400 16:160/stops fits"
FIGURES = CACHE / "bench" / "controller_scale.json"
_LOGGING_NODES = 1500


def run_named(name, warm_up):
    pattern = r"(small|large|[1-9]\d*):([1-9]\d*)(?:x([1-9]))?(\+?)(/stops)?"
    if not (found := re.fullmatch(pattern, name)):
        sys.exit(f"{name!r} is not a run; write it like small:150, 16:512, large:512x2 or fits.")
    nodes = int(found[2])
    if nodes % (size := {"small": 1, "large": nodes}.get(found[1]) or int(found[1])):
        sys.exit(f"{name!r} is not a run: {nodes} nodes make no whole number of jobs of {size}.")
    faults = int(found[3] or 1) if size == nodes else 1
    return Run(nodes, size, faults, bool(found[4]), warm_up, has_stops=bool(found[5]))


def p99(ordered):
    return ordered[int(0.99 * len(ordered))]


def microseconds(figures):
    """Of CPU for a batch. An overloaded controller diagnoses fewer than it stores."""
    diagnosing, stored = figures["worker_cpu_seconds_total"], figures["ingest_batches_total"]
    diagnosis = diagnosing / max(figures["worker_batches_total"], 1)
    rest = (figures["cpu"] - diagnosing) / stored
    seconds = {"controller": diagnosis + rest, "turns": diagnosis, "ingestAndRest": rest}
    seconds |= {"redis": figures["redis_cpu"] / stored, "senders": figures["sender_cpu"] / stored}
    return {name: round(value * 1e6) for name, value in seconds.items()}


def figures_of(run):
    healthy, faulty, score = microseconds(run.healthy), microseconds(run.faulty), run.score

    def per_batch(name, figures=run.whole):
        return figures[name] / figures["ingest_batches_total"]

    return {
        "nodes": run.nodes,
        "nodesInAJob": run.job_size,
        "hasStops": run.has_stops,
        "isRealTime": run.is_real_time,
        "nodesPerCore": round(WINDOW * 1e6 / healthy["controller"]),
        "nodesPerCoreWithFaults": round(WINDOW * 1e6 / faulty["controller"]),
        "microsecondsPerBatch": healthy,
        "batchBytes": round(per_batch("ingest_bytes_total")),
        "redisLogBytesPerSecond": round(per_batch("logged", run.healthy) * _LOGGING_NODES / WINDOW),
        "redisLogBytesPerSecondWithFaults": round(per_batch("logged") * _LOGGING_NODES / WINDOW),
        "nodeBytesPerSecond": round(per_batch("traffic") / WINDOW),
        "controllerBytesPerRank": round(run.controller_bytes / run.nodes / RANKS_PER_NODE),
        "redisBytesPerRank": round(run.redis_bytes / run.nodes / RANKS_PER_NODE),
        "faults": {
            "planted": score.planted,
            "found": len(score.found),
            "misnamed": len(score.misnamed),
            "wrongRank": len(score.wrong_rank),
            "false": len(score.false),
        },
    }


def summary_of(runs):
    """Each figure is that of the largest run of its shape, of those in real time if any was."""

    def best(is_wanted):
        fitting = [run for run in runs if is_wanted(run) and not run.has_stops]
        run = max(fitting, key=lambda run: (run.is_real_time, run.nodes), default=None)
        return figures_of(run) if run else {}

    large = best(lambda run: run.is_one_job)
    medium, small = (best(lambda run, n=n: run.job_size == n < run.nodes) for n in (16, 1))
    carried = [run.job_size for run in runs if run.is_one_job and run.is_real_time]
    return {
        "nodesPerCore": large.get("nodesPerCore"),
        "nodesPerCoreInJobsOf16": medium.get("nodesPerCore"),
        "nodesPerCoreInJobsOf1": small.get("nodesPerCore"),
        "ranksInOneJob": max(carried, default=0) * RANKS_PER_NODE,
        "redisLogBytesPerSecond": large.get("redisLogBytesPerSecond"),
        "redisLogBytesPerSecondInJobsOf16": medium.get("redisLogBytesPerSecond"),
        "redisLogBytesPerSecondInJobsOf1": small.get("redisLogBytesPerSecond"),
        "nodeBytesPerSecond": large.get("nodeBytesPerSecond"),
        "runs": list(map(figures_of, runs)),
    }


def cost(figures):
    return (
        "{controller} µs a batch ({turns} diagnosing and saving, {ingestAndRest} ingest and the "
        "rest); Redis {redis}, senders {senders}"
    ).format_map(microseconds(figures))


def report(run):
    figures, score = figures_of(run), run.score
    shape = "one job" if run.is_one_job else f"jobs of {run.job_size}"
    pace = "in real time" if run.is_real_time else "NOT in real time"
    print(f"\n{run.nodes} nodes, {run.nodes * RANKS_PER_NODE} ranks, {shape}, {pace}")
    print(f"  healthy: {figures['nodesPerCore']} nodes a core, {cost(run.healthy)}")
    print(f"  with faults: {figures['nodesPerCoreWithFaults']} nodes a core, {cost(run.faulty)}")
    print(
        f"  batches of {figures['batchBytes']} B; {figures['nodeBytesPerSecond'] / 1e3:.2f} kB/s a "
        f"node; Redis would log {figures['redisLogBytesPerSecond'] / 1e6:.2f} MB/s at "
        f"{_LOGGING_NODES} nodes, and {figures['redisLogBytesPerSecondWithFaults'] / 1e6:.2f} "
        "over the whole run\n"
        f"  memory: {run.idle_bytes / 1e6:.0f} MB + {figures['controllerBytesPerRank'] / 1e3:.0f} "
        f"kB a rank; Redis {figures['redisBytesPerRank'] / 1e3:.0f} kB a rank\n"
        f"  p99: acknowledged in {run.wait:.2f} s; from stored to diagnosed "
        f"{percentile(run.healthy, 0.99):g} s healthy, {percentile(run.faulty, 0.99):g} s with "
        f"faults; {run.lost:.0f} batches lost\n"
        f"  {len(score.found)} of {score.planted} faults named with their culprit, "
        f"{len(score.misnamed)} misnamed ({len(score.wrong_rank)} with a wrong rank), "
        f"{len(score.false)} false in {run.healthy_rank_hours:.0f} healthy rank-hours, "
        f"{run.errors:.0f} errors, {run.leases_lost:.0f} leases lost"
    )
    if score.found:
        delays = [delay for _, (_, _, delay) in score.found]
        onsets = [at - planted.start for planted, (at, *_) in score.found]
        for label, times in (("onset to the deciding batch", onsets), ("then to the user", delays)):
            print(f"  {label}: median {median(times):.2f}, most {max(times):.2f} s")
    for planted, (at, finding, _) in score.misnamed[:5]:
        truth = f"{planted.fault.recording.name}'s {planted.fault.name} near rank {planted.rank}"
        print(f"    misnamed: {truth}, at {at:.0f} s: {finding.status.summary}")
    for at, finding, _ in score.false[:5]:
        print(f"    false: {finding.job.name} at {at:.0f} s: {finding.status.summary}")
    if run.shared:
        seconds = run.shared[0][0]["at"]
        loads = (f"{jobs:.0f} jobs, {each['cpu'] / seconds:.2f} cores" for each, jobs in run.shared)
        alone = run.healthy["cpu"] / run.healthy["at"]
        print(f"  one replica: {alone:.2f} cores; two: {' and '.join(loads)}")


def report_fits():
    without, beside, fits = waits_beside_fits()
    print(f"\n{JOB_COUNT} jobs, of which one fits its model without a pause half of the time")
    print(f"  {len(fits)} fits of {median(fits) * 1e3:.0f} ms, in spells of 2 s")
    print(f"  p99 of the others: {p99(without):.2f} s, and {p99(beside):.2f} s beside the fits")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS.split(), help=f"default: {RUNS}")
    parser.add_argument("--warm-up", type=float, default=WARM_UP, help="seconds, 11 or more")
    options = parser.parse_args()
    names = [name for name in options.runs if name != "fits"]
    runs = [run_named(name, options.warm_up) for name in names]
    sys.stdout.reconfigure(line_buffering=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if runs:
        with running_rig() as rig:
            for run in runs:
                perform(run, rig)
                report(run)
        FIGURES.parent.mkdir(parents=True, exist_ok=True)
        FIGURES.write_text(json.dumps(summary_of(runs), indent=2))
    if "fits" in options.runs:
        report_fits()


if __name__ == "__main__":
    main()
