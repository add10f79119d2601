"""Measures, at 100 Hz, when a cgroup's CPU limit holds a rank or its helpers back.

It asks the scheduler itself, so the limit may sit on any ancestor, on cgroup v1 or v2. It costs a
few loads at each context switch and wake-up of a watched thread. Before Linux 6.18 it misses a
thread that was already queued behind another when their cgroup ran out.
"""

from contextlib import ExitStack

from gpusleuth_agent.bpf.stalls import StallCollector
from gpusleuth_agent.runtime.node import Node
from gpusleuth_core.signals.host import THROTTLED


class ThrottlingCollector(StallCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        super().__init__(node.threads.part("throttling"), "limit", THROTTLED)


COLLECTOR = ThrottlingCollector
