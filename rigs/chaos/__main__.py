"""`make chaos` ends with this soak. It fails if any finding is lost, wrong or duplicated."""

import argparse
import json
import random
import shutil
import signal
import sys
import traceback
from contextlib import ExitStack

from chaos.live_node import LiveNode
from chaos.rig import Rig
from chaos.scripts import FAILURES, UNCOVERED, script_of
from chaos.soak import SLOWED, Soak, say
from support.clusters import running_cluster
from support.paths import CACHE, ROOT
from support.servers import RedisServer
from support.vitals import metrics

_USAGE_ROWS = 12


def table(header, rows):
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")


def report(soak, outcomes, live):
    table(["Fault", "Survived"], sorted(soak.survived.items()))
    kinds = ("expected", "right", UNCOVERED, *FAILURES, SLOWED)
    table([f"Findings of {len(soak.runs)} jobs", "Count"], [(k, outcomes[k]) for k in kinds])
    table(["Jobs under the real agent", "Count"], live.outcomes.items())
    if soak.usage:
        *rows, last = soak.usage
        rows = [*rows[:: max(len(rows) // _USAGE_ROWS, 1)], last]
        cells = [row.cells(earlier) for row, earlier in zip(rows, [None, *rows], strict=False)]
        table(["Minute", "Jobs ended", *last.services], cells)
    print("", *soak.troubles, sep="\n")


def other_troubles(rig, live):
    figures = metrics(live.http)
    lost = sum(node.lost for node in rig.nodes)
    lost += sum(n.uplink.refused + n.uplink.backlog.dropped for n in rig.nodes if n.uplink)
    lost += sum(figures[f"gpusleuth_uplink_batches_{how}_total"] for how in ("refused", "dropped"))
    say(f"The real agent delivered {figures['gpusleuth_uplink_batches_total']:.0f} batches.")
    if lost:
        yield f"{lost:.0f} batches were refused or dropped."
    if live.outcomes.keys() != {"probed and unharmed"}:
        yield "Not every job under the real agent was probed and unharmed."
    for service in ("agent", "controller", "operator"):
        for log in rig.folder.glob(f"{service}-*.log"):
            if count := log.read_text(errors="replace").count("Traceback"):
                yield f"{log.name} has {count} tracebacks."


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--jobs", type=int, default=6, help="How many run at once.")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--calm", action="store_true", help="No faults, as a control.")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it reports and tidies up.
    recordings = sorted((ROOT / "tests" / "recordings").rglob("*.rec"))
    expected = sum(len(script_of(recording).expected) for recording in recordings)
    folder = CACHE / "chaos" / str(options.seed)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    say(f"{len(recordings)} recordings with {expected} findings. Logs are in {folder}.")
    with ExitStack() as stack:
        cluster = stack.enter_context(running_cluster(folder))
        redis_server = stack.enter_context(RedisServer(folder))
        rig = Rig(cluster, redis_server, folder, stack, nodes=4, grace="30s")  # As in the chart.
        live = LiveNode(rig, stack)
        soak = Soak(rig, live, recordings, random.Random(options.seed))
        say("Started. Rows give the minute, jobs ended, agent, controller, operator and Redis.")
        try:
            soak.run(options.minutes * 60, options.jobs, has_faults=not options.calm)
            soak.troubles += other_troubles(rig, live)
        except (Exception, KeyboardInterrupt):  # What it has seen until then is still reported.
            soak.troubles.append(traceback.format_exc())
            say(soak.troubles[-1])
        outcomes = soak.outcomes()
        (folder / "findings.json").write_text(json.dumps([f.resource() for f in rig.findings()]))
        report(soak, outcomes, live)
    return int(bool(soak.troubles) or any(outcomes[failure] for failure in FAILURES))


sys.exit(main())
