"""Usage: python -m lab.kernels [--seed N] [--trials N]. It needs 95%, and no false finding."""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

from lab.kernels.trials import CAUSES, bench, trial
from lab.rig import inside, weigh
from support.cgroups import cgroup
from support.paths import CACHE
from virtual_gpu.hardware import MODELS


def _keep(result):
    folder = CACHE / "lab" / "kernels" / f"{result.kind}-{result.seed}"
    folder.mkdir(parents=True, exist_ok=True)
    for number, window in enumerate(result.windows):
        (folder / f"{number}.window").write_bytes(window.SerializeToString())
    return f"planted {result.planted}, found {[s.summary for s in result.statuses]}; see {folder}"


def run(model, plans):
    outcomes = []
    with bench(model, plans[0][1]) as (machine, job):
        for kind, seed in plans:
            result = trial(machine, job, kind, seed)
            verdict = "right" if result.is_right else f"WRONG: {_keep(result)}"
            print(f"{model} {kind:8}{seed:11} {result.slowdown:+5.0%}  {verdict}", flush=True)
            outcomes.append((kind, result.is_right))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--trials", type=int, default=20, help="of each fault")
    options = parser.parse_args()
    draw = random.Random(options.seed)
    faults = [kind for kind, cause in CAUSES.items() if cause for _ in range(options.trials)]
    seeds = [draw.getrandbits(31) for _ in faults]
    # Each has a twin: the same model and habits, with no fault.
    pairs = [[(kind, seed), ("healthy", seed)] for kind, seed in zip(faults, seeds, strict=True)]
    shares = [[*chain(*pairs[first :: len(MODELS)])] for first in range(len(MODELS))]
    with cgroup() as everything:
        weigh(everything, 20)  # Keeps the machine's other processes out of the experiment.
        with inside(everything.below("trials")), ProcessPoolExecutor(len(MODELS)) as pool:
            outcomes = [*chain(*pool.map(run, MODELS, shares))]
    tried = Counter(kind for kind, _ in outcomes)
    right = Counter(kind for kind, is_right in outcomes if is_right)
    for kind in CAUSES:
        print(f"Seed {options.seed}, {kind}: {right[kind]} of {tried[kind]} right")
    return any(right[kind] < tried[kind] * (0.95 if cause else 1) for kind, cause in CAUSES.items())


if __name__ == "__main__":
    sys.exit(main())
