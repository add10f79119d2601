"""Measures the CPU time that goes to received packets, on the node and at each rank's expense.

It costs two tracepoints per softirq, which return at once for all but NET_RX. It cannot tell whose
packets they were: on a veth or the loopback, a sender does the receiver's work on its own CPU. It
cannot see threaded NAPI, busy polling or RDMA, none of which use the softirq.
"""

import time
from contextlib import ExitStack
from ctypes import c_uint32

from gpusleuth_agent.bpf.stalls import StallCollector
from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals.network import NET_RX, NET_RX_ON_RANK


class SoftirqCollector(StallCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        bpf = node.kernel.load(__file__, resources, entries={"receiving_ongoing": 1})
        super().__init__(bpf, "receiving", NET_RX_ON_RANK)
        self._node = bpf.map("node", c_uint32, Timeline)
        self._reader = TimelineReader(time.monotonic_ns())

    def collect(self, window: Window) -> None:
        super().collect(window)
        if window.processes and (timeline := self._node.get(0)):
            self._reader.report(timeline, window.end_ns, window.node, NET_RX)


COLLECTOR = SoftirqCollector
