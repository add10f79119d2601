"""`python -m lab.waste FOLDER`: records always-slow jobs, and scores all that are in the folder."""

import argparse
import math
import random
import secrets
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

from lab.report import median, share, table
from lab.waste.cases import BACKENDS, CASES
from lab.waste.trials import Trial, record, score

_AT_ONCE = 3  # Most jobs on virtual GPUs need little CPU.


def report(results):
    faults = [each for each in results if CASES[each.trial.case].cause]
    always = [each for each in faults if not CASES[each.trial.case].starts_later]
    tuned = [each for each in results if each not in faults]
    times = (math.inf if each.seconds is None else each.seconds for each in always)
    rows = [
        (
            each.trial.name,
            f"{each.trial.true_share:.0%}",
            "-" if each.share is None else f"{each.share:.0%}",
            "-" if each.seconds is None else f"{each.seconds:.0f} s",
            "; ".join(each.flaws),
        )
        for each in results
    ]
    return "\n".join(
        (
            table("Trials", ["Trial", "True gain", "Estimate", "Found after", "Flaws"], rows),
            f"\nNamed rightly, and nothing else: {share(not each.flaws for each in faults)}",
            f"Gain within a fifth: {share(each.is_gain_right for each in always)}",
            f"First step to finding: median {median(times)}",
            f"Well-tuned jobs with no finding: {share(not each.flaws for each in tuned)}",
        )
    )


def main():
    parser = argparse.ArgumentParser("python -m lab.waste", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--rounds", type=int, default=2, help="how many trials of each case")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for backend in given.backends:
        draw = random.Random(f"{backend} {given.seed}")
        names = [name for name in given.cases if backend in CASES[name].backends] * given.rounds
        trials = [Trial(n, backend, round(draw.random(), 2), draw.randrange(10**6)) for n in names]
        light = [each for each in trials if backend == "nccl" and not CASES[each.case].needs_cores]
        for some, at_once in (light, _AT_ONCE), ([x for x in trials if x not in light], 1):
            with ProcessPoolExecutor(at_once, max_tasks_per_child=1) as pool:
                list(pool.map(record, some, repeat(given.folder)))
    results = list(map(score, sorted(given.folder.glob("*.trial.json"))))
    print(report(results))
    return sum(bool(each.flaws) for each in results) > 0.05 * len(results)


if __name__ == "__main__":
    sys.exit(main())
