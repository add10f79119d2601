"""The CPU time in which one core diagnoses one window of one very large job.

PYTHONPATH=rigs:tests python benchmarks/diagnosis_scale.py [--ranks 100000] [--faults 3]

Some hundreds of different nodes replay the recordings (scale_rig/), and the job is filled up with
copies of the healthy ones. A window's time includes parsing its batches. Each fault is a new job.
"""

import argparse
import json
import time
from collections import defaultdict
from statistics import median

import numpy as np
from scale_rig.footage import footage
from scale_rig.jobs import one_job
from scale_rig.nodes import RANKS_PER_NODE, WINDOW

from gpusleuth_controller import garbage
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import Batch, FeatureBatch
from gpusleuth_core.columns import roster
from gpusleuth_core.columns.summariser import Summariser
from support.paths import CACHE

DIFFERENT_NODES = 128
FAULT_AT, SECONDS = 24.0, 30.0
START = 1_800_000_000.0
OF_ONE_RANK = ("slow-gpu/keeps-power", "slow-loader", "gc-churn", "slow-gpu-20/keeps-power")


def recorded(node):
    agent = Summariser()
    return [
        (at, agent.summarise(window).SerializeToString()) for at, window in node.batches(SECONDS)
    ]


def identity(place, ranks):
    """Joined to a batch, it makes that another node's."""
    numbers = range(place * RANKS_PER_NODE, (place + 1) * RANKS_PER_NODE)
    members = [
        {"pid": 1000 + n % RANKS_PER_NODE, "rank": n, "world_size": ranks, "pod": f"large-{place}"}
        for n in numbers
    ]
    batch = Batch(node=f"node-{place}", roster=roster.encode(FeatureBatch(ranks=members)))
    return batch.SerializeToString()


def run(fault, ranks):
    [job] = one_job("bench", DIFFERENT_NODES, SECONDS, [FAULT_AT], [fault])
    [planted], different = job.timeline.planted, list(map(recorded, job.nodes))
    healthy = [n for n in range(DIFFERENT_NODES) if n != planted.rank // RANKS_PER_NODE]
    nodes = [
        (different[n if n < DIFFERENT_NODES else healthy[n % len(healthy)]], identity(n, ranks))
        for n in range(ranks // RANKS_PER_NODE)
    ]
    nodes.sort(key=lambda node: node[0][0][0])
    diagnoser, seconds, findings = Diagnoser(job.id), defaultdict(list), []
    for window in range(round(SECONDS / WINDOW)):
        arrivals = [(START + each[window][0], each[window][1] + name) for each, name in nodes]
        began = time.process_time()
        for at, data in arrivals:
            if changed := diagnoser.feed(Batch.FromString(data), at):
                findings += [(at - START - planted.start, each.status) for each in changed]
        end = (window + 1) * WINDOW
        phase = "young" if end < FAULT_AT - 5 else "healthy" if end < planted.start else "slow"
        seconds[phase].append(time.process_time() - began)
    right = [at for at, s in findings if (s.cause, s.culprit.rank) == (fault.cause, planted.rank)]
    wrong = [s for at, s in findings if at < 0 or s.culprit.rank not in (None, planted.rank)]
    return {
        "fault": f"{fault.name} in {fault.recording.name}",
        "foundAfterSeconds": round(right[0], 1) if right else None,
        "wrong": len(wrong),
        "healthySeconds": round(median(seconds["healthy"]), 3),
        "slowSeconds": round(float(np.mean(seconds["slow"])), 3),
        "longestSlowSeconds": round(max(seconds["slow"]), 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=3, choices=range(1, len(OF_ONE_RANK) + 1))
    options = parser.parse_args()
    faults = [next(f for f in footage().faults if f.name == name) for name in OF_ONE_RANK]
    garbage.settle()
    runs = []
    for fault in faults[: options.faults]:
        runs.append(run(fault, options.ranks))
        print(runs[-1], flush=True)
    (CACHE / "bench").mkdir(parents=True, exist_ok=True)
    figures = {"ranks": options.ranks, "runs": runs}
    (CACHE / "bench" / "diagnosis_scale.json").write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
