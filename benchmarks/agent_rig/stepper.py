"""One DDP rank that makes a step of about 100 ms for each line it reads, and prints its time.

The lines "profile" and "stop" start and stop torch.profiler instead. The arguments are the device,
the batch, and the model's layers and width.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

DEVICE, TOKENS = sys.argv[1], 64
BATCH, LAYERS, WIDTH = map(int, sys.argv[2:])

torch.set_num_threads(1)
backend = dist.Backend.default_device_backend_map[DEVICE]
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
parts = nn.Embedding(256, WIDTH), nn.TransformerEncoder(layer, LAYERS), nn.Linear(WIDTH, 256)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*parts).to(DEVICE))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
texts = torch.randint(256, (TOKENS,)).expand(10**7, TOKENS)
batches = iter(torch.utils.data.DataLoader(texts, BATCH))
print("ready")
for line in map(str.strip, sys.stdin):
    start = time.perf_counter()
    if line == "profile":
        profiler = torch.profiler.profile()
        profiler.start()
    elif line == "stop":
        profiler.stop()
    else:
        tokens = next(batches).to(DEVICE)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        loss.item()
    print(time.perf_counter() - start)
