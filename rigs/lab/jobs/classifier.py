"""A one-process image server that reads each request's pictures first. Its load rises and falls."""

import math
import random
import time

import torch
from torch import nn

from lab.jobs import harness, inputs

_MEAN_RATE, _TIDE_SECONDS = 16, 23
_LONGEST_QUEUE = 0.3

layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
files = inputs.Files()
due = time.monotonic()
for _ in harness.steps():
    rate = _MEAN_RATE * (1 + 0.6 * math.sin(math.tau * due / _TIDE_SECONDS))
    due = max(due + random.expovariate(rate), time.monotonic() - _LONGEST_QUEUE)
    time.sleep(max(due - time.monotonic(), 0))
    size = random.choice((8, 16, 16, 24))
    with harness.timed(f"request-{size}"), torch.no_grad():
        images = files.fetch(rows=192, records=2, shape=(size, 3, 32, 32))
        harness.churn()
        model(images / 255).argmax(1).tolist()
