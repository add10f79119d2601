"""The agent's CPU, memory and traffic on a node with eight healthy ranks.

PYTHONPATH=rigs:tests python benchmarks/agent_footprint.py [--minutes N] [--nodes cpu gpm pcie]
"""

import argparse
import itertools
import os
import re
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from agent_rig import prepare, usage
from agent_rig.intervals import with_interval
from agent_rig.node import Node, control_plane

from support.children import descendants

NODES = {
    "cpu": "8 ranks over Gloo, with no GPU",
    "gpm": "8 ranks on stand-in GPUs with GPM (Hopper and later), and 8 RDMA ports",
    "pcie": "8 ranks on stand-in GPUs with PCIe counters (before Hopper), and 8 RDMA ports",
}
WARM_UP_SECONDS = 30
ROUND_SECONDS = 15
VISIT_SECONDS = {"healthz": 10, "readyz": 10, "metrics": 30}  # A kubelet's, and Prometheus's.

next_visits = dict.fromkeys(VISIT_SECONDS, 0.0)


def fetch(node, path):
    with build_opener(ProxyHandler({})).open(f"http://{node.http}/{path}") as answer:
        return answer.read().decode()


def collectors_seconds(node):
    pattern = r'collector_cpu_seconds_total\{collector="(\w+)"\} (\S+)'
    return Counter({name: float(n) for name, n in re.findall(pattern, fetch(node, "metrics"))})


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


def measure(node, relay, minutes):
    agent = node.start_agent().process.pid
    let_run(node, 1)
    start = usage.own_cpu_seconds(agent)
    let_run(node, 10)
    idle = (usage.own_cpu_seconds(agent) - start) / 10
    print(f"  Before the job: {idle:.2%} of one core, and {memory(agent)[0]:.0f} MiB resident")
    node.start_job()
    let_run(node, WARM_UP_SECONDS)
    before = collectors_seconds(node)
    with usage.timing_bpf():
        marks, sizes = [totals(agent, relay)], [memory(agent)]
        heaps = [sum(memory(agent, "Anonymous"))]  # The kernel may evict files, and hide a leak.
        for _ in range(max(round(minutes * 60 / ROUND_SECONDS), 2)):
            let_run(node, ROUND_SECONDS)
            marks.append(totals(agent, relay))
            sizes.append(memory(agent))
            heaps.append(sum(memory(agent, "Anonymous")))
    rounds = [
        {key: (new[key] - old[key]) / (new["seconds"] - old["seconds"]) for key in new}
        for old, new in itertools.pairwise(marks)
    ]

    def rate(*keys, form=".2%", unit=1):
        return with_interval([sum(map(each.get, keys)) / unit for each in rounds], form)

    print(f"  CPU, of one core: {rate('agent', 'helpers', 'tracepoints')}")
    for part in ("agent", "helpers", "tracepoints"):
        print(f"    {part}: {rate(part)}")
    seconds = marks[-1]["seconds"] - marks[0]["seconds"]
    dearest = (collectors_seconds(node) - before).most_common(6)
    print("    dearest collectors:", ", ".join(f"{n} {s / seconds:.2%}" for n, s in dearest))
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=1.5, help="for each node")
    parser.add_argument("--nodes", nargs="+", choices=NODES, default=NODES)
    arguments, cpus = parser.parse_args(), os.sched_getaffinity(0)
    prepare()
    os.sched_setaffinity(0, cpus)  # Nothing is pinned on such a node.
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as (cluster, relay):
        for kind in arguments.nodes:
            print(NODES[kind])
            with Node(
                Path(folder, kind), cluster, relay, gpus=kind != "cpu", gpm=kind == "gpm"
            ) as node:
                measure(node, relay, arguments.minutes)


if __name__ == "__main__":
    main()
