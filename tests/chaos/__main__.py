"""`make chaos` ends with this soak. It fails if any finding is lost, duplicated or false."""

import argparse
import random
import shutil
import sys
from contextlib import ExitStack

from chaos.rig import Rig
from chaos.scripts import script_of
from chaos.soak import Soak
from support.clusters import running_cluster
from support.paths import CACHE, ROOT
from support.servers import RedisServer

FAILURES = ("lost", "duplicated", "false", "left Active")
_MEMORY_ROWS = 12


def report(soak, outcomes, batches_lost):
    print("\n| Fault | Survived |\n|---|---|")
    for name, count in sorted(soak.survived.items()):
        print(f"| {name} | {count} |")
    print(f"\n| Findings of {len(soak.runs)} jobs | Count |\n|---|---|")
    for outcome in ("expected", "right", "another cause or rank", *FAILURES):
        print(f"| {outcome} | {outcomes[outcome]} |")
    print(f"\nBatches refused or dropped: {batches_lost}")
    print("\n| Minute | Jobs ended | Controller, MiB | Redis, MiB |\n|---|---|---|---|")
    *rows, last = soak.memory
    for row in (*rows[:: max(len(rows) // _MEMORY_ROWS, 1)], last):
        sizes = f"{row.controller / 2**20:.0f} | {row.redis / 2**20:.1f}"
        print(f"| {row.minute:.0f} | {row.jobs_so_far} | {sizes} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--jobs", type=int, default=6, help="How many run at once.")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--calm", action="store_true", help="No faults, as a control.")
    options = parser.parse_args()
    recordings = sorted((ROOT / "tests" / "recordings").rglob("*.rec"))
    expected = sum(len(script_of(recording).expected) for recording in recordings)
    folder = CACHE / "chaos" / str(options.seed)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    print(f"{len(recordings)} recordings with {expected} findings. Logs are in {folder}.")
    with ExitStack() as stack:
        cluster = stack.enter_context(running_cluster(folder))
        rig = Rig(cluster, stack.enter_context(RedisServer(folder)), folder, stack, nodes=4)
        soak = Soak(rig, recordings, random.Random(options.seed))
        soak.run(options.minutes * 60, options.jobs, has_faults=not options.calm)
        outcomes = soak.outcomes()
    report(soak, outcomes, sum(node.lost for node in rig.nodes))
    return int(any(outcomes[failure] for failure in FAILURES))


sys.exit(main())
