"""A pipeline with a stage on each node, one forward one backward, and a replica for each GPU."""

import os
from collections import deque

import torch
import torch.distributed as dist
from torch import nn

from lab.gpu.jobs import harness

MICROBATCHES = 8
REPLICAS = int(os.environ["LOCAL_WORLD_SIZE"])
data_group, pipeline_group = harness.grid(REPLICAS)
stage, stages = pipeline_group.rank(), pipeline_group.size()
previous = harness.RANK - REPLICAS if stage > 0 else None
following = harness.RANK + REPLICAS if stage < stages - 1 else None
model = nn.Sequential(*(harness.Block() for _ in range(5)))


def exchange(peer, send=None, receive_like=None):
    """At either end of the pipeline there is no peer, and `receive_like` is given back."""
    if peer is None:
        return receive_like
    received = None if receive_like is None else torch.empty_like(receive_like)
    wanted = ((dist.isend, send), (dist.irecv, received))
    operations = [dist.P2POp(call, x, peer, pipeline_group) for call, x in wanted if x is not None]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return received


def forward_and_backward(batch):
    like, in_flight = batch[: len(batch) // MICROBATCHES], deque()

    def forward(inputs):
        inputs = inputs.detach().requires_grad_()
        in_flight.append((inputs, model(inputs)))
        return in_flight[-1][1].detach()

    def backward(gradient):
        inputs, outputs = in_flight.popleft()
        outputs.backward(gradient) if following else outputs.square().mean().backward()
        return inputs.grad

    warm_up = stages - 1 - stage
    for _ in range(warm_up):
        exchange(following, forward(exchange(previous, receive_like=like)))
    inputs = exchange(previous, receive_like=like)
    for left in reversed(range(MICROBATCHES - warm_up)):
        outputs = forward(inputs)
        gradient = backward(exchange(following, outputs, like))
        inputs = exchange(previous, gradient, like if left else None)
    for _ in range(warm_up):
        exchange(previous, backward(exchange(following, receive_like=like)))
    for weights in model.parameters():
        dist.all_reduce(weights.grad, group=data_group)
    return outputs.mean()


harness.train(model, 32768, forward_and_backward)
