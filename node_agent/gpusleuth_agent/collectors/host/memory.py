"""Measures the time that a rank and its helpers spend reclaiming memory, and their major faults.

Its tracepoints run only while some thread reclaims. Faults come from the process table, so it
misses those that a helper makes in the window in which it ends. It cannot see compaction, or the
work of kswapd, which delays no thread directly.
"""

from collections import Counter
from contextlib import ExitStack

from gpusleuth_agent.bpf.stalls import StallCollector
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals.host import CGROUP_RECLAIM, DIRECT_RECLAIM, MAJOR_FAULTS


class MemoryCollector(StallCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        bpf = node.kernel.load(__file__, resources)
        # The kernel skips a program that another thread of the CPU was preempted in.
        super().__init__(bpf, "reclaim", CGROUP_RECLAIM, DIRECT_RECLAIM, longest_ns=5 * SECOND_NS)
        self._processes = node.processes
        self._faults: dict[Process, dict[tuple[int, int], int]] = {}

    def collect(self, window: Window) -> None:
        super().collect(window)
        before, self._faults = self._faults, {rank: {} for rank in window.ranks}
        faults: Counter[Process] = Counter()
        for process in self._processes.by_pid.values() if self._faults else ():
            rank = process.helper_of or process
            if rank in self._faults:
                identity, count = (process.pid, process.stat.started), process.stat.major_faults
                self._faults[rank][identity] = count
                if rank in before:  # A new helper starts from none.
                    faults[rank] += count - before[rank].get(identity, 0)
        for rank, count in faults.items():
            window.rank(rank).reading(MAJOR_FAULTS, count)


COLLECTOR = MemoryCollector
