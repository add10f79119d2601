"""A one-process recommender. Requests of three sizes come at random, in busy and slack spells."""

import random
import time

import torch
from torch import nn

from lab.jobs import harness, inputs

_RATES = (12, 20, 30)  # Requests a second.
_SPELL = 3.0
_LONGEST_QUEUE = 0.3  # Seconds; older requests are shed.

retrieve = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
rank = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 1))
files = inputs.Files()
due = spell_ends = time.monotonic()
for _ in harness.steps():
    if due >= spell_ends:
        rate, spell_ends = random.choice(_RATES), due + random.expovariate(1 / _SPELL)
    due = max(due + random.expovariate(rate), time.monotonic() - _LONGEST_QUEUE)
    time.sleep(max(due - time.monotonic(), 0))
    size = random.choice((512, 768, 1024))
    with harness.timed(f"request-{size}"), torch.inference_mode():
        candidates = retrieve(torch.ones(size, 256))
        features = files.fetch(rows=192, records=2, shape=(size, 256))
        harness.churn()
        harness.forward(rank, candidates + features / 255).topk(10, dim=0)
