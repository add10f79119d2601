"""Counts each rank's CUDA launches, copies, allocations and errors, and times its waits.

It probes the driver, and the runtime where that is a shared library or part of the executable. The
groups that can run hot may cost a process 0.3% of its time together; past that they are sampled.
They rest while the job keeps its pace (uprobes/schedule.py).
Calls only queue work, so it cannot see how long anything takes on the device, nor what a graph
holds, nor a wait that began while its probes were detached.
"""

from gpusleuth_agent.collectors.gpu.cuda.collector import CudaCollector

COLLECTOR = CudaCollector
