"""Reports each NCCL collective, send and receive, and asks NCCL's RAS service about a quiet job.

The probes may cost a process 0.3% of its time. Past that they are detached for a while, calls go
unreported, and sequence numbers stop being absolute. They also stay away from a process whose
process groups are being read and are busy. A call only queues work, so this cannot see how long a
collective takes on the device, nor the collectives that a CUDA graph replays.
"""

from gpusleuth_agent.collectors.comms.nccl.collector import NcclCollector

COLLECTOR = NcclCollector
