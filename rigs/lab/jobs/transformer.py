"""A data-parallel transformer with batches of varying size, evaluations and checkpoints."""

import itertools
import random

import torch
import torch.distributed as dist
from torch import nn

from lab.jobs import harness, inputs

_WIDTH, _TOKENS = 48, 64
_STEPS_PER_EVALUATION, _STEPS_PER_CHECKPOINT = 330, 240


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, _WIDTH)
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0, batch_first=True)
        self.encode = nn.TransformerEncoder(layer, 2)
        self.classify = nn.Linear(_WIDTH, 10)

    def forward(self, tokens):
        return self.classify(self.encode(self.embed(tokens.long())).mean(1))


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Classifier())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
sizes = random.Random(0)  # Buckets by length give all ranks the same size in a step.
shapes = ((sizes.choice((48, 64, 80)), _TOKENS) for _ in itertools.count())
for_loader, for_labels = itertools.tee(shapes)
batches = inputs.loader(for_loader, rows=1024, records=4)
held_back = [(torch.randint(256, (64, _TOKENS)), torch.randint(10, (64,)))] * 50
for step, (size, _) in zip(harness.steps(), for_labels, strict=False):
    with harness.timed(f"train-{size}"):
        harness.train(model, optimizer, *next(batches))
    if step % _STEPS_PER_EVALUATION == 0:
        harness.evaluate(model, held_back)
    if step % _STEPS_PER_CHECKPOINT == 0:
        harness.checkpoint(model, optimizer, 24 << 20)
