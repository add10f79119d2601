"""A small DDP job for the virtual GPU. Rank 0 prints each step's number and seconds.

Usage: python -m virtual_gpu.ddp [STEPS]
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

WIDTH, TOKENS = 8192, 65536

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
like = {"device": device, "dtype": torch.bfloat16}
layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH, **like), nn.GELU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
    start = time.monotonic()
    optimizer.zero_grad()
    loss = model(torch.randn(TOKENS, WIDTH, **like)).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    if dist.get_rank() == 0:
        print(step, f"{time.monotonic() - start:.4f}", flush=True)
dist.destroy_process_group()
