"""Tensor parallelism within each node, as Megatron does it, and DDP across the nodes.

Usage: tensor TOKENS PIECES, where each all-reduce of activations goes in that many pieces.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from lab.gpu.jobs import harness

TOKENS, PIECES = map(int, sys.argv[1:])
SHARDS = int(os.environ["LOCAL_WORLD_SIZE"])
tensor_group, data_group = harness.grid(SHARDS)


def summed(values):
    for piece in values.chunk(PIECES):
        dist.all_reduce(piece, group=tensor_group)
    return values


class Enter(torch.autograd.Function):
    forward = staticmethod(lambda context, inputs: inputs)
    backward = staticmethod(lambda context, gradient: summed(gradient))


class Leave(torch.autograd.Function):
    forward = staticmethod(lambda context, outputs: summed(outputs))
    backward = staticmethod(lambda context, gradient: gradient)


class Shard(harness.Block):
    def inner(self, inputs):
        return Leave.apply(super().inner(Enter.apply(inputs)))


model = nn.Sequential(*(Shard(SHARDS) for _ in range(8)))
harness.train(nn.parallel.DistributedDataParallel(model, process_group=data_group), TOKENS)
