"""The agent's CPU, memory and traffic on a node, while its job is healthy and while it is slow.

PYTHONPATH=rigs:tests python benchmarks/agent_footprint.py [--minutes N] [--nodes NAME…]
"""

import argparse
import itertools
import json
import os
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

from agent_rig import prepare, usage
from agent_rig.intervals import with_interval
from agent_rig.node import Node, control_plane

from support.children import descendants
from support.paths import CACHE


class Kind(NamedTuple):
    title: str
    gpus: bool = True
    gpm: bool = True
    ranks: int = 8
    others: int = 0


HEADLINE = "gpm"
NODES = {
    "gpm": Kind("8 ranks on stand-in GPUs with GPM (Hopper and later), and 8 RDMA ports"),
    "pcie": Kind("The same, on GPUs with PCIe counters (before Hopper)", gpm=False),
    "cpu": Kind("8 ranks over Gloo, with no GPU", gpus=False),
    "crowded": Kind("8 ranks on GPUs with GPM, beside 2,000 other processes", others=2000),
    "ranks64": Kind("64 ranks on those 8 GPUs, with steps of 800 ms", ranks=64),
}
FIGURES = CACHE / "bench" / "agent_footprint.json"
WARM_UP_SECONDS = 30
INCIDENT_SECONDS = 20
ROUND_SECONDS = 16  # Two looks at a healthy job.
VISIT_SECONDS = {"healthz": 10, "readyz": 10, "metrics": 30}  # A kubelet's, and Prometheus's.

next_visits = dict.fromkeys(VISIT_SECONDS, 0.0)


def fetch(node, path):
    with build_opener(ProxyHandler({})).open(f"http://{node.http}/{path}") as answer:
        return answer.read().decode()


def counters(node, family):
    found = re.findall(family + r'\{\w+="(\S+)"\} (\S+)', fetch(node, "metrics"))
    return Counter({name: float(count) for name, count in found})


def collectors_seconds(node):
    return counters(node, "collector_cpu_seconds_total")


def let_run(node, seconds):
    for _ in range(2 * seconds):
        time.sleep(0.5)
        if node.hardware:
            node.hardware.move()
        for path, period in VISIT_SECONDS.items():
            if time.monotonic() >= next_visits[path]:
                next_visits[path] = time.monotonic() + period
                fetch(node, path)


def totals(agent, relay):
    return {
        "agent": usage.own_cpu_seconds(agent),
        "helpers": usage.children_cpu_seconds(agent),
        "tracepoints": usage.tracepoint_seconds(agent),
        "bytes": relay.bytes_relayed,
        "switches": usage.context_switches(),
        "seconds": time.monotonic(),
    }


def memory(agent, field="Rss"):
    helpers = 0
    for pid in descendants(agent):
        with suppress(OSError, TypeError):  # py-spy comes and goes.
            if b"nvml_helper" in Path(f"/proc/{pid}/cmdline").read_bytes():
                helpers += usage.memory_mib(pid, field)
    return usage.memory_mib(agent, field), helpers


def course(values):
    """Up to seven readings at even intervals, from the first to the last."""
    places = sorted({round(sixth * (len(values) - 1) / 6) for sixth in range(7)})
    return ", ".join(f"{values[place]:.1f}" for place in places)


def rates(old, new):
    return {key: (new[key] - old[key]) / (new["seconds"] - old["seconds"]) for key in new}


def cpu_percent(rate):
    return 100 * (rate["agent"] + rate["helpers"] + rate["tracepoints"])


def during_an_incident(node, relay, agent, pids):
    for pid in pids:
        os.kill(pid, signal.SIGUSR1)
    with usage.timing_bpf():
        before = totals(agent, relay)
        let_run(node, INCIDENT_SECONDS)
        percent = cpu_percent(rates(before, totals(agent, relay)))
    print(f"  CPU while steps take half as long again: {percent:.2f}%")
    return percent


def measure(node, kind, relay, minutes):
    node.start_others(kind.others)
    agent = node.start_agent().process.pid
    let_run(node, 1)
    start = usage.own_cpu_seconds(agent)
    let_run(node, 10)
    idle = (usage.own_cpu_seconds(agent) - start) / 10
    print(f"  Before the job: {idle:.2%} of one core, and {memory(agent)[0]:.0f} MiB resident")
    pids = node.start_job(kind.ranks)
    let_run(node, WARM_UP_SECONDS)
    before, probed = collectors_seconds(node), counters(node, "uprobe_seconds_total")
    with usage.timing_bpf():
        marks, sizes = [totals(agent, relay)], [memory(agent)]
        heaps = [sum(memory(agent, "Anonymous"))]  # The kernel may evict files, and hide a leak.
        for _ in range(max(round(minutes * 60 / ROUND_SECONDS), 2)):
            let_run(node, ROUND_SECONDS)
            marks.append(totals(agent, relay))
            sizes.append(memory(agent))
            heaps.append(sum(memory(agent, "Anonymous")))
    rounds = list(itertools.starmap(rates, itertools.pairwise(marks)))

    def rate(*keys, form=".2%", unit=1):
        return with_interval([sum(map(each.get, keys)) / unit for each in rounds], form)

    print(f"  CPU, of one core: {rate('agent', 'helpers', 'tracepoints')}")
    for part in ("agent", "helpers", "tracepoints"):
        print(f"    {part}: {rate(part)}")
    seconds = marks[-1]["seconds"] - marks[0]["seconds"]
    dearest = (collectors_seconds(node) - before).most_common(6)
    print("    dearest collectors:", ", ".join(f"{n} {s / seconds:.2%}" for n, s in dearest))
    probes = (counters(node, "uprobe_seconds_total") - probed).most_common(8)
    shares = (f"{name} {spent / seconds / kind.ranks:.3%}" for name, spent in probes)
    print("  Probes, of a rank's time, if every hit were single-stepped:", ", ".join(shares))
    print(f"  Context switches a second on the node: {rate('switches', form='.0f')}")
    print(f"  Traffic, both ways: {rate('bytes', form='.1f', unit=1000)} kB/s")
    own, helper = sizes[-1]
    print(f"  Resident: {own:.0f} MiB, and {helper:.0f} MiB in the NVML helper")
    print(f"    both, from the start to the end: {course([sum(both) for both in sizes])} MiB")
    print(f"    of which heaps, not files: {course(heaps)} MiB")
    print(f"  BPF maps: {usage.maps_mib(agent):.0f} MiB")
    findings = node.namespace.anomalies()
    print(f"  Findings about this healthy job: {len(findings)}")
    for finding in findings:
        print(f"    {finding.get('status', {}).get('summary')}")
    return {
        "cpuPercent": round(statistics.fmean(map(cpu_percent, rounds)), 2),
        "memoryMiB": round(max(map(sum, sizes)), 1),
        "memoryGrowthMiB": round(heaps[-1] - heaps[0], 1),
        "bpfMapsMiB": round(usage.maps_mib(agent), 1),
        "incidentCpuPercent": round(during_an_incident(node, relay, agent, pids), 2),
        "minutes": round(seconds / 60, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=1.5, help="for each node")
    parser.add_argument("--nodes", nargs="+", choices=NODES, default=NODES)
    arguments, cpus = parser.parse_args(), os.sched_getaffinity(0)
    figures = {}
    prepare()
    os.sched_setaffinity(0, cpus)  # Nothing is pinned on such a node.
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as (cluster, relay):
        for name in arguments.nodes:
            print((kind := NODES[name]).title)
            with Node(Path(folder, name), cluster, relay, gpus=kind.gpus, gpm=kind.gpm) as node:
                figures[name] = measure(node, kind, relay, arguments.minutes)
    if HEADLINE in figures:
        FIGURES.parent.mkdir(parents=True, exist_ok=True)
        FIGURES.write_text(json.dumps({**figures[HEADLINE], "nodes": figures}, indent=2))


if __name__ == "__main__":
    main()
