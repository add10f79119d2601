"""A data-parallel CNN whose loader workers read from disk, with an evaluation and a checkpoint."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from lab.jobs import harness, inputs

_STEPS_PER_EPOCH = 350


def block(given, made):
    return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))


dist.init_process_group("gloo")
layers = [block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(1024, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loaded = inputs.loader(itertools.repeat((64, 3, 32, 32)), rows=4096, records=10, workers=2)
batches = ((images / 255, labels) for images, labels in loaded)
for step in harness.steps():
    with harness.timed("train"):
        harness.train(model, optimizer, *next(batches))
    if step % _STEPS_PER_EPOCH == 0:
        harness.evaluate(model, itertools.islice(batches, 30))
        harness.checkpoint(model, optimizer, 16 << 20)
