"""A data-parallel job that waits for the stand-in GPU, and for an imagined fabric."""

import ctypes
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from lab.jobs import harness

_DEVICE_SECONDS, _FABRIC_SECONDS = 0.05, 0.01


driver = ctypes.CDLL(os.environ["LAB_CUDA"])


def launch(share_of_step):
    blocks = round(min(_DEVICE_SECONDS * share_of_step, 1000) * 1e6)  # A microsecond each.
    driver.cuLaunchKernel(ctypes.c_void_p(1), blocks, 1, 1, 1, 1, 1, 0, None, None, None)


class OnDevice(nn.Sequential):
    def forward(self, inputs):
        if refill := harness.orders["refill"]:  # As a caching allocator does when it is refused.
            launch(refill)
            driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 50))
            driver.cuMemFree_v2(None)
        launch(1 + harness.orders["device"])
        driver.cuCtxSynchronize()
        return super().forward(inputs)


def over_fabric(state, bucket):
    def arrive(reduced):
        time.sleep(_FABRIC_SECONDS + _DEVICE_SECONDS * harness.orders["fabric"])
        return reduced.value()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(arrive)


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(OnDevice(nn.Linear(64, 64), nn.Linear(64, 10)))
model.register_comm_hook(None, over_fabric)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in harness.steps():
    with harness.timed("train"):
        harness.train(model, optimizer, torch.randn(256, 64), torch.randint(10, (256,)))
