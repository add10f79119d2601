"""What the controller and Redis take for 15 to 1,500 nodes, and whether they are still right.

Simulated nodes of eight ranks replay a real run (scale_rig/jobs.py) over gRPC, with TLS and tokens,
to a real controller, Redis and API server. A load that this machine cannot carry is sent in slow
motion. That gives its CPU per batch, memory and findings, but not its real-time delays.

Runs are named like small:150 (a job on each node), large:512x3 (one job, with three faults in
turn), small:100+ (a second replica joins at the end) or large:1500@200 (slowed to the load of 200
nodes). With /stops at the end, the faults stop the job and do not slow it (scale_rig/stops.py).
`fits` shows what a model fit does to other jobs.
"""

import argparse
import re
import resource
import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from scale_rig.fits import JOB_COUNT, waits_beside_fits
from scale_rig.jobs import RANKS_PER_NODE, WINDOW
from scale_rig.rig import running_rig
from scale_rig.runs import WARM_UP, Run, percentile, perform
from scale_rig.stops import stops

RUNS = (
    "small:15 large:15 small:100+ small:150 large:150 large:512x2@190 "
    "small:1500@120 large:1500@200 small:100/stops large:150x5/stops large:512x5@190/stops fits"
)


def run_named(name, warm_up):
    pattern = r"(small|large):([1-9]\d*)(?:x([1-9]))?(\+?)(?:@([1-9]\d*))?(/stops)?"
    if not (found := re.fullmatch(pattern, name)):
        sys.exit(f"{name!r} is not a run; write it like small:150, large:512x2@200 or fits.")
    nodes, is_large = int(found[2]), found[1] == "large"
    speed, faults = min(int(found[5] or nodes) / nodes, 1), int(found[3] or 1) if is_large else 1
    if found[6] and faults > len(stops()):
        sys.exit(f"{name!r} has too many stops: the job ends with number {len(stops())}.")
    return Run(nodes, is_large, speed, faults, bool(found[4]), warm_up, has_stops=bool(found[6]))


def p99(ordered):
    return ordered[int(0.99 * len(ordered))]


def cost(figures):
    diagnosing, stored = figures["worker_cpu_seconds_total"], figures["ingest_batches_total"]
    diagnosis = diagnosing / figures["worker_batches_total"]
    whole, redis = diagnosis + (figures["cpu"] - diagnosing) / stored, figures["redis_cpu"] / stored
    return (
        f"{whole * 1e3:.2f} ms a batch ({diagnosis * 1e3:.2f} diagnosis, "
        f"{(whole - diagnosis) * 1e3:.2f} ingest and the rest), {WINDOW / whole:.0f} nodes a core; "
        f"Redis {redis * 1e3:.2f} ms"
    )


def report_upkeep(run):
    """Leases and snapshots go by the real clock, so a slowed run has too many for each batch."""
    upkeep, whole = (each["cpu"] / each["at"] for each in (run.upkeep, run.healthy))
    batches = run.healthy["ingest_batches_total"] / run.healthy["at"]
    seconds = (whole - (1 - run.speed) * upkeep) / batches
    print(
        f"  {upkeep:.2f} of its {whole:.2f} cores are upkeep; with that slowed too, healthy: "
        f"{seconds * 1e3:.2f} ms a batch, {WINDOW / seconds:.0f} nodes a core"
    )


def report(run):
    ranks, score = run.nodes * RANKS_PER_NODE, run.score
    shape = "one job" if run.is_one_job else "a job each"
    pace = "in real time" if run.speed == 1 else f"at {run.speed:.2f} of real time"
    size = run.healthy["ingest_bytes_total"] / run.healthy["ingest_batches_total"]
    print(f"\n{run.nodes} nodes, {ranks} ranks, {shape}, {pace}; batches of {size / 1e3:.0f} kB")
    rank_bytes = run.controller_bytes / ranks
    if run.speed != 1:
        print("  nodes a core are extrapolated, and delays are those of a lighter load")
    print(f"  healthy: {cost(run.healthy)}\n  with faults: {cost(run.faulty)}")
    if run.upkeep:
        report_upkeep(run)
    print(f"  memory: {run.idle_bytes / 1e6:.0f} MB + {rank_bytes / 1e3:.0f} kB a rank")
    if run.speed == 1:
        print(f"  Redis: {run.redis_bytes / ranks / 1e3:.0f} kB a rank")
    print(
        f"  p99: stored in {p99(run.waits):.2f} s, and then diagnosed within "
        f"{percentile(run.healthy, 0.99):g} s healthy, {percentile(run.faulty, 0.99):g} s with "
        f"faults{', by the slowed clock' * (run.speed != 1)}"
    )
    print(
        f"  {len(score.found)} of {score.planted} faults named with their rank, "
        f"{len(score.misnamed)} misnamed, {len(score.false)} false in {run.healthy_rank_hours:.0f} "
        f"healthy rank-hours, {run.errors:.0f} errors, {run.leases_lost:.0f} leases lost"
    )
    if score.found:
        delays = sorted(delay for _, (_, _, delay) in score.found)
        times = ", ".join(f"{delay:.2f}" for delay in delays)
        times = times if run.is_one_job else f"median {median(delays):.2f}, most {delays[-1]:.2f}"
        print(f"  from the deciding batch to the GPUAnomaly: {times} s")
    if run.has_stops:
        for cause in (stop.cause for stop in stops()):
            waits = [at - p.start for p, (at, *_) in score.found if p.fault.cause == cause]
            if waits:
                print(f"    {cause} was due at most {max(waits):.1f} s after its onset")
    for label, reports in (("misnamed", score.misnamed), ("false", score.false)):
        for at, finding, *_ in reports[:5]:
            print(f"    {label}: {finding.job.name} at {at:.0f} s: {finding.status.summary}")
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
    if "fits" in options.runs:
        report_fits()


if __name__ == "__main__":
    main()
