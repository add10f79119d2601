"""Two unequal pipeline stages that pass micro-batches by send and recv. The first has the data."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from lab.jobs import harness, inputs

_MICRO_BATCHES, _ROWS, _WIDTH, _PASSED = 4, 256, 512, 32


def stage(given, depth, made):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.GELU())]
    return nn.Sequential(nn.Linear(given, _WIDTH), *hidden, nn.Linear(_WIDTH, made))


def first_stage():
    features, _ = next(batches)
    outputs, sends = [], []
    for part in (features / 255).chunk(_MICRO_BATCHES):
        outputs.append(harness.forward(model, part))
        sends.append(dist.isend(outputs[-1].detach(), 1))
    for output, sent in zip(outputs, sends, strict=True):
        sent.wait()
        dist.recv(gradient := torch.empty_like(output), 1)
        output.backward(gradient)


def last_stage():
    parts = [torch.empty(_ROWS, _PASSED) for _ in range(_MICRO_BATCHES)]
    sends = []
    for part, arrival in zip(parts, [dist.irecv(part, 0) for part in parts], strict=True):
        arrival.wait()
        scores = harness.forward(model, part.requires_grad_())
        nn.functional.cross_entropy(scores, torch.randint(10, (_ROWS,))).backward()
        sends.append(dist.isend(part.grad, 0))
    for sent in sends:
        sent.wait()


dist.init_process_group("gloo")
if harness.RANK == 0:
    model, run_stage = stage(128, 2, _PASSED), first_stage
    batches = inputs.loader(itertools.repeat((_MICRO_BATCHES * _ROWS, 128)), rows=1024, records=4)
else:
    model, run_stage = stage(_PASSED, 2, 10), last_stage
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in harness.steps():
    with harness.timed("train"):
        harness.churn()
        optimizer.zero_grad()
        run_stage()
        squares = sum(weights.grad.square().sum() for weights in model.parameters())
        harness.stray()
        dist.all_reduce(squares)
        for weights in model.parameters():
            weights.grad /= squares.sqrt().clamp(min=1)
        optimizer.step()
