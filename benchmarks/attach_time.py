"""How long a PyTorch process waits for its probes: the node's first, and then the next rank.

PYTHONPATH=rigs:tests python benchmarks/attach_time.py [ROUNDS]
"""

import random
import sys
import time
from collections import defaultdict

from agent_rig import prepare
from agent_rig.intervals import with_interval

from gpusleuth_agent.discovery.targets import Descendants
from support.children import python_child
from support.observing import JOB, observe
from support.waiting import eventually

RANK = "import torch; print('ready'); input()"


class TimedTargets(Descendants):
    def __init__(self):
        super().__init__(JOB)
        self.noticed_at, self.arrivals = {}, []

    def members(self):
        while self.arrivals:
            self.add(pid := self.arrivals.pop())
            self.noticed_at[pid] = time.monotonic()
        return super().members()


def attach(seen, targets, pid):
    """Seconds until its steps and collectives are measured: since it came, and was noticed."""
    node = seen.agent.node
    groups = [group for group in node.uprobes.groups if group.name in ("steps", "gloo")]

    def is_measured():
        process = node.processes.by_pid.get(pid)
        return process and all(node.uprobes.is_measuring(group, process) for group in groups)

    time.sleep(random.random() / 2)  # Anywhere in a window.
    came_at = time.monotonic()
    targets.arrivals.append(pid)
    eventually(is_measured, "the probes", every=0.005)
    return time.monotonic() - came_at, time.monotonic() - targets.noticed_at[pid]


def main(count=10):
    prepare()
    times = defaultdict(list)
    with python_child(RANK) as first, python_child(RANK) as second:
        assert first.hear() == second.hear() == "ready"
        for _ in range(count):
            with observe(targets=(targets := TimedTargets())) as seen:
                for name, rank in (("first process", first), ("next rank", second)):
                    times[name].append(attach(seen, targets, rank.pid))
    for name, pairs in times.items():
        since_came, since_noticed = (
            with_interval(each, ".3f") for each in zip(*pairs, strict=True)
        )
        print(f"Attaching to the {name}: {since_noticed} s, or {since_came} s with finding it")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
