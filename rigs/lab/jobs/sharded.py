"""A tensor-parallel MLP: each rank holds half of each block, and they sum up in both passes."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from lab.jobs import harness, inputs

_ROWS, _WIDTH, _HIDDEN = 768, 24, 640


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.Linear(_WIDTH, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN, bias=False))
        self.shard = nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.Linear(_HIDDEN, _WIDTH))

    def forward(self, features):
        entering = features.clone()
        entering.register_hook(summed)
        part = harness.forward(self.shard, entering)
        return features + part + (summed(part.detach()) - part.detach())


dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(128, _WIDTH), Block(), Block(), nn.Linear(_WIDTH, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
batches = inputs.loader(itertools.repeat((_ROWS, 128)), rows=1024, records=4)
for _ in harness.steps():
    with harness.timed("train"):
        features, labels = next(batches)
        harness.churn()
        loss = nn.functional.cross_entropy(model(features / 255), labels)
        harness.stray()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
