"""DistributedDataParallel, whose all-reduces overlap the backward pass."""

from torch import nn

from lab.gpu.jobs import harness

model = nn.Sequential(*(harness.Block() for _ in range(6)))
harness.train(nn.parallel.DistributedDataParallel(model), tokens=24576)
