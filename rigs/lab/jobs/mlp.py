"""A data-parallel MLP that loads its own batches from a mapped table."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from lab.jobs import harness, inputs

dist.init_process_group("gloo")
hidden = [layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*hidden, nn.Linear(128, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = inputs.loader(itertools.repeat((6144, 128)), rows=768)
for _ in harness.steps():
    with harness.timed("train"):
        features, labels = next(batches)
        harness.train(model, optimizer, features / 255, labels)
