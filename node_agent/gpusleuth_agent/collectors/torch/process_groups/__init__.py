"""Reads how far each rank's GPU has come in each of PyTorch's NCCL process groups.

PyTorch's Flight Recorder keeps every group's members and its latest operations. This reads them
from the rank's memory once a window, with no probe: the job is not stopped, and nothing is set in
it. A read is three system calls and half a millisecond, and 2 µs more for each new operation.

It needs the libraries' symbol tables and a recorder that is on, as it is by default from PyTorch
2.11. It cannot see collectives that a CUDA graph replays, nor those of callers other than PyTorch,
and it knows that an operation has finished only once PyTorch's watchdog does.
"""

from gpusleuth_agent.collectors.torch.process_groups.collector import ProcessGroupCollector

COLLECTOR = ProcessGroupCollector
