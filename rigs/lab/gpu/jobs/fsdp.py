"""FSDP2 with activation checkpointing."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from lab.gpu.jobs import harness

# A real model's many small kernels fill the launch queue, which keeps the host's lead to a second
# or two. These stand for them.
SMALL_KERNELS = 28
scratch = torch.zeros(1024, **harness.LIKE)


class Checkpointed(harness.Block):
    def inner(self, inputs):
        for _ in range(SMALL_KERNELS):
            scratch.neg_()
        return super().inner(inputs)

    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


model = nn.Sequential(*(Checkpointed() for _ in range(4)))
for module in (*model, model):
    fully_shard(module)
harness.train(model, tokens=57344)
