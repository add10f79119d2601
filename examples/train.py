"""An endless DDP job on random data, over NCCL where there is a GPU and else over Gloo.

It knows nothing of gpusleuth. Start it with torchrun, or with mpirun.
"""

import itertools
import os
import time
from pathlib import Path

import torch
from torch import distributed, nn

WIDTH = int(os.environ.get("WIDTH", "1024"))
PAUSE_SECONDS = float(os.environ.get("PAUSE_SECONDS", "0"))

for name, under_mpirun in {
    "RANK": "RANK",
    "WORLD_SIZE": "SIZE",
    "LOCAL_RANK": "LOCAL_RANK",
}.items():
    if value := os.environ.get(f"OMPI_COMM_WORLD_{under_mpirun}"):
        os.environ[name] = value
# So that you can stop this rank, and see what gpusleuth makes of it.
Path("/tmp/train.pid").write_text(str(os.getpid()))

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
model = nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, labels = torch.randn(WIDTH, WIDTH).to(device), torch.randint(10, (WIDTH,)).to(device)

for step in itertools.count():
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    time.sleep(PAUSE_SECONDS)
