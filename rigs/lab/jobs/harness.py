"""What all workloads share: a log of their own steps, and the faults that lie in a job's code."""

import itertools
import os
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from lab.orders import Orders

RANK = int(os.environ.get("RANK", 0))
DATA = Path(os.environ["LAB_DATA"])
_RUN = Path(os.environ["LAB_RUN"])
orders = Orders(_RUN / f"orders{RANK}")
_log = (_RUN / f"steps{RANK}").open("a", buffering=1)
_garbage = []

(_RUN / f"pid{RANK}").write_text(str(os.getpid()))
torch.set_num_threads(1)
torch.manual_seed(0)


def steps():
    """Counts until the step at which the lab has told all ranks to end."""
    for number in itertools.count(1):
        if 0 < orders["last_step"] < number:
            break
        yield number
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def timed(label):
    """Steps of one label do the same amount of work."""
    start = time.time()
    yield
    _log.write(f"{label} {start:.4f} {time.time():.4f}\n")


def churn():
    """Makes cyclic objects that live just long enough to reach the oldest generation."""
    global _garbage
    fresh = [[] for _ in range(int(orders["garbage"]))]
    fresh.append(fresh)
    _garbage = fresh


def forward(module, inputs):
    """Runs the module, on more rows than are needed if this rank was given extra work."""
    rows = len(inputs)
    if extra := round(orders["extra"] * rows):
        inputs = torch.cat([inputs, inputs[torch.arange(extra) % rows]])
    return module(inputs)[:rows]


def stray():
    """Just before a collective: on orders, calls another one, as a rank-dependent branch would."""
    if orders["stray"] == 1:
        dist.broadcast(torch.zeros(8), src=1 - RANK)
    elif orders["stray"] == 2:
        dist.all_gather([torch.zeros(8), torch.zeros(8)], torch.zeros(8))
    elif orders["stray"] == 3:
        dist.barrier()


def train(model, optimizer, inputs, labels):
    churn()
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(forward(model, inputs), labels)
    stray()
    loss.backward()
    optimizer.step()


def evaluate(model, batches):
    model.eval()
    with timed("evaluation"), torch.no_grad():
        right = sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in batches)
        dist.all_reduce(right)
    model.train()


def checkpoint(model, optimizer, ballast_bytes):
    """Rank 0 saves while the other waits. The ballast stands for a larger model's state."""
    with timed("checkpoint"):
        if RANK == 0:
            ballast = torch.ones(ballast_bytes, dtype=torch.uint8)
            with (DATA / "checkpoint").open("wb") as file:
                torch.save((model.state_dict(), optimizer.state_dict(), ballast), file)
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        dist.barrier()
