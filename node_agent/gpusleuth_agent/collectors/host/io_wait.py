"""Measures the time for which a rank's threads, and its helpers', are blocked on I/O.

It follows the threads rather than the disks, so it also sees network file systems, swap and I/O
limits. It costs a test of the state of each watched thread that leaves a
CPU. It cannot see I/O that a thread polls for (io_uring, GPUDirect Storage), a FUSE
request that it waits for interruptibly, or which file was read.
"""

from contextlib import ExitStack

from gpusleuth_agent.bpf.stalls import StallCollector
from gpusleuth_agent.runtime.node import Node
from gpusleuth_core.signals.host import HELPER_IO_WAIT, IO_WAIT, KERNEL_WAIT


class IoWaitCollector(StallCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        bpf = node.threads.part("io_wait")
        super().__init__(bpf, "sleep", IO_WAIT, HELPER_IO_WAIT, KERNEL_WAIT)


COLLECTOR = IoWaitCollector
