"""`python -m lab.stops FOLDER`: records rounds of jobs that stop, and scores all in the folder.

It needs 95% on each back end, no wrong rank, and no finding for an innocent twin.
"""

import argparse
import itertools
import math
import random
import secrets
import signal
import sys
from collections import defaultdict
from pathlib import Path

from lab.report import median, share, table
from lab.stops.cases import BACKENDS, CASES, MISHAPS
from lab.stops.rounds import GPUS_PER_NODE, NODES, nodes_for, record
from lab.stops.scoring import score


def plans(backend, draw, names):
    """Each round has the cases that have waited longest, as many as the nodes have room for."""
    deck = [case for case in CASES.values() if backend in case.backends and case.name in names]
    draw.shuffle(deck)
    for mishap in itertools.cycle(MISHAPS):
        room, plan = [GPUS_PER_NODE] * NODES, []
        for case in sorted(deck, key=lambda case: case.deed != mishap):
            is_possible = case.deed == mishap or case.deed not in MISHAPS
            if is_possible and (nodes := nodes_for(case, room)):
                room = [places - nodes.count(node) for node, places in enumerate(room)]
                plan.append((case, nodes))
                deck.append(deck.pop(deck.index(case)))
        yield plan


def _figures(results):
    times = (math.inf if each.seconds is None else each.seconds for each in results)
    right = share(not each.flaws for each in results)
    return right, sum(each.is_wrong_rank for each in results), median(times)


def report(results):
    faults, twins = ([r for r in results if bool(r.case.causes) is kind] for kind in (True, False))
    by_case = defaultdict(lambda: defaultdict(list))
    for result in results:
        by_case[result.case.name][result.trial.backend].append(result)
    totals = [
        (b, *_figures(some))
        for b in BACKENDS
        if (some := [r for r in faults if r.trial.backend == b])
    ]
    rows = [
        (name, *(f"{sum(not r.flaws for r in each[b])}/{len(each[b])}" for b in BACKENDS))
        for name in CASES
        if (each := by_case.get(name))
    ]
    flaws = [
        (r.case.name, r.trial.backend, r.trial.job, "; ".join(r.flaws)) for r in results if r.flaws
    ]
    unscored = [
        (r.case.name, r.trial.backend, r.trial.job, ", ".join(sorted(r.unscored)))
        for r in results
        if r.unscored
    ]
    return "\n\n".join(
        (
            table("Stops", ["Back end", "Right", "Wrong rank", "Median time"], totals),
            f"{sum(bool(r.flaws) for r in twins)} of {len(twins)} innocent twins got a finding.",
            table("By case", ["Case", *BACKENDS], rows),
            table("Failed trials", ["Case", "Back end", "Job", "Flaws"], flaws),
            table("Not scored: findings about pace", ["Case", "Back end", "Job", "Said"], unscored),
        )
    )


def passes(results):
    faults = [result for result in results if result.case.causes]
    by_backend = ([not r.flaws for r in faults if r.trial.backend == b] for b in BACKENDS)
    is_grave = any(r.is_wrong_rank or (r.flaws and not r.case.causes) for r in results)
    return bool(results) and not is_grave and all(sum(x) >= 0.95 * len(x) for x in by_backend)


def main():
    parser = argparse.ArgumentParser("python -m lab.stops", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--gloo", type=int, default=9, help="how many rounds on CPUs")
    parser.add_argument("--nccl", type=int, default=9, help="how many on virtual GPUs")
    parser.add_argument("--first", type=int, default=0, help="skips the rounds before this one")
    parser.add_argument("--case", action="append", choices=CASES, help="only these")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the rig is taken down.
    given.folder.mkdir(parents=True, exist_ok=True)
    for backend in BACKENDS:
        rounds = enumerate(
            plans(backend, random.Random(f"{backend} {given.seed}"), given.case or CASES)
        )
        for number, plan in itertools.islice(rounds, given.first, getattr(given, backend)):
            name = f"{backend}-{given.seed}-{number}"
            record(plan, backend, random.Random(name), given.folder / f"{name}.rec")
    results = [each for path in sorted(given.folder.glob("*.rec")) for each in score(path)]
    print(report(results))
    return not passes(results)


if __name__ == "__main__":
    sys.exit(main())
