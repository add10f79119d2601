"""Eight PyTorch ranks with steps of about 100 ms, most of which they spend waiting for a device.

Each has two loader workers. With no arguments they are DDP over Gloo. Given the virtual libcudart
and libnccl, a step makes 1,000 launches, 20 polls, 4 all-reduces, 2 copies and a wait instead.
STEP_SECONDS sets another length of step, and SIGUSR1 slows a rank by half.
"""

import ctypes
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANKS = 8
device_seconds = float(os.environ.get("STEP_SECONDS", 0.1)) - 0.015

cuda = runpy.run_path(Path(__file__).parents[2] / "tests/jobs/cuda_calls.py")
call = cuda["call"]


def slow_down(*_):
    global device_seconds
    device_seconds *= 1.5


def use_gpu():
    launch, one = cuda["libraries"][0].cuLaunchKernel, ctypes.c_void_p(1)
    call("cudaMemcpyAsync", 0, 0, 1 << 20, 1, 0)
    for _ in range(4):
        for _ in range(250):
            launch(one, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        for _ in range(5):
            call("cudaEventQuery", "event")
        cuda["all_reduce"]("world", 6 << 20)
    call("cudaMemcpyAsync", 0, 0, 4, 2, 0)
    time.sleep(device_seconds)  # Eight spinning waits would leave the agent no CPU.
    call("cudaStreamSynchronize", 0)


def train(rank, meeting):
    signal.signal(signal.SIGUSR1, slow_down)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8)))
    if meeting:
        call("cudaSetDevice", rank)
        call("cudaEventCreate", "&event")
        call("ncclCommInitRank", "&world", RANKS, cuda["unique_id"](meeting), rank)
    else:
        dist.init_process_group("gloo", rank=rank, world_size=RANKS)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(range(10**9), 8, num_workers=2, collate_fn=len)
    for step, size in enumerate(loader):
        optimizer.zero_grad()
        model(torch.ones(size, 16)).square().mean().backward()
        use_gpu() if meeting else time.sleep(device_seconds)
        optimizer.step()
        if step == 0:
            os.write(1, b"%d\n" % os.getpid())


cuda["load"](*sys.argv[1:])
torch.optim.SGD([torch.zeros(1)])  # Its imports take seconds, so the ranks inherit them.
meeting = cuda["new_id"]() if sys.argv[1:] else None
torch.multiprocessing.start_processes(train, [meeting], RANKS, start_method="fork")
