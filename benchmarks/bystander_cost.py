"""What the agent costs processes that did not opt in, while it watches another on their node.

PYTHONPATH=rigs:tests python benchmarks/bystander_cost.py [ROUNDS]
"""

import json
import statistics
import sys

from agent_rig import prepare
from agent_rig.intervals import with_interval

from support.children import child
from support.cuda_standins import launch_loop
from support.light_rank import light_rank, run
from support.namespaces import network_namespace
from support.observing import observe
from support.patches import patched_pages
from support.paths import CACHE

LAUNCHES = 100_000
HOT_PATHS = """
import socket
ping, pong, datagrams = os.pipe(), os.pipe(), socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("127.0.0.1", 9000))
if os.fork() == 0:
    while os.write(pong[1], os.read(ping[0], 1)):
        pass

def switch():
    os.write(ping[1], b"x"), os.read(pong[0], 1)

def packet():
    datagrams.sendto(b"x", ("127.0.0.1", 9000)), datagrams.recv(1)

def microseconds(work):
    def once():
        start = time.perf_counter()
        for _ in range(200):
            work()
        return (time.perf_counter() - start) * 5000
    return min(once() for _ in range(300))  # Short, so that some meet no other load.
"""


def microseconds(launcher, other):
    launching = min(float(launcher.ask(f"{LAUNCHES} 0 0").split()[0]) for _ in range(5))
    return {
        "A launch, through the very files that are probed in the job": launching / LAUNCHES * 1e6,
        "A context switch with its wake-up": run(other, "microseconds(switch)") / 2,
        "A datagram through a qdisc": run(other, "microseconds(packet)"),
    }


def main(count=8):
    pinned, pairs, patched = ("taskset", "-c", prepare()), [], []
    with (
        network_namespace() as network,
        network.shaped("lo", "100gbit", 1 << 20),
        light_rank(HOT_PATHS, (*network.prefix, *pinned)) as other,
        child(*pinned, launch_loop()) as bystander,
        child(launch_loop()) as job,
    ):
        assert bystander.hear() == job.hear() == "ready"
        for _ in range(count):
            without = microseconds(bystander, other)
            with observe(job.pid) as seen:
                seen.wait_attached(job.pid, "cuda.launches")
                seen.as_rank(job.pid)
                pairs.append((without, microseconds(bystander, other)))
                patched.append((patched_pages(job.pid), patched_pages(bystander.pid)))
    in_job, in_bystander = map(max, zip(*patched, strict=True))
    print(f"Pages of code with a uprobe: {in_job} in the job, {in_bystander} in the bystander")
    figures = {}
    for name in pairs[0][0]:
        alone = statistics.fmean(without[name] for without, _ in pairs)
        more = [beside[name] - without[name] for without, beside in pairs]
        added, figures[name] = with_interval(more, ".3f"), round(statistics.fmean(more), 3)
        print(f"{name}: {alone:.3f} µs, and {added} µs more beside the agent")
    (CACHE / "bench").mkdir(parents=True, exist_ok=True)
    (CACHE / "bench/bystander_cost.json").write_text(json.dumps({"addedUs": figures}, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
