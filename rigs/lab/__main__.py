"""`python -m lab`: records a campaign and scores it. Each half is also a command of its own."""

import argparse
import itertools
import os
import secrets
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from lab import plans
from lab.gpu import plans as gpu_plans
from support.paths import CACHE

_DEFAULT_RUNS = 18  # About 150 trials, in 50 minutes.


def _record(folder, set_name, seed, first, runs):
    from lab import runs as cpu_runs
    from lab.gpu import runs as gpu_runs

    dealer, runner = (gpu_plans, gpu_runs) if set_name in gpu_plans.SETS else (plans, cpu_runs)
    if os.geteuid() != 0 or len(os.sched_getaffinity(0)) < 2:
        sys.exit("Recording needs root and two CPUs.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the rig is taken down.
    failed = []
    for plan in itertools.islice(dealer.plans(set_name, seed), first, first + runs):
        try:
            episodes = runner.record(plan, folder).episodes
        except (AssertionError, OSError, subprocess.SubprocessError):
            traceback.print_exc()  # One broken run must not cost an hour's campaign.
            failed.append(plan.name)
            continue
        delays = ", ".join(f"{episode.title} {episode.delay:+.0%}" for episode in episodes)
        print(f"{plan.name}: {delays}", file=sys.stderr)
    return failed


def _score(folders, is_quick=False):
    from lab.gpu.report import report as gpu_report
    from lab.replaying import replay
    from lab.report import ablation, report

    truths = sorted(path for folder in folders for path in folder.glob("*.truth.json"))
    if not truths:
        sys.exit(f"There are no recorded runs in {', '.join(map(str, folders))}.")
    runs, has_passed = [replay(path) for path in truths], True
    if on_cpus := [run for run in runs if not run.truth.setting]:
        print(report(on_cpus, is_quick), end="\n\n")
    if on_gpus := [run for run in runs if run.truth.setting]:
        text, has_passed = gpu_report(on_gpus)
        print(text)
    if not is_quick:
        print(f"\n{ablation(runs)}")
    for run in runs:
        for last in {each.name: each for each in run.waste}.values():
            print(f"\nNot scored, in {run.name}: {last.status.summary}")
    if not has_passed:
        sys.exit("The campaign on virtual GPUs has missed a target.")


def main():
    parser = argparse.ArgumentParser("python -m lab", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    recording = commands.add_parser("record", help="run jobs with faults, and keep recordings")
    recording.add_argument("folder", type=Path)
    recording.add_argument("--set", choices=[*plans.SETS, *gpu_plans.SETS], default="heldout")
    recording.add_argument("--seed", type=int, default=(seed := secrets.randbelow(10**6)))
    recording.add_argument("--first", type=int, default=0, help="skip the seed's earlier runs")
    recording.add_argument("--runs", type=int, default=_DEFAULT_RUNS)
    scoring = commands.add_parser("score", help="replay recordings, and print the figures")
    scoring.add_argument("folders", type=Path, nargs="+")
    scoring.add_argument("--quick", action="store_true", help="leave out the other detectors")
    given, failed = parser.parse_args(), []
    if given.command == "record":
        failed = _record(given.folder, given.set, given.seed, given.first, given.runs)
    elif given.command == "score":
        _score(given.folders, given.quick)
    else:
        folder = CACHE / "lab" / str(seed)
        print(f"Recording into {folder}.", file=sys.stderr)
        failed = _record(folder, "heldout", seed, 0, _DEFAULT_RUNS)
        _score([folder])
    if failed:
        sys.exit(f"These runs broke off, and left nothing to score: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
