"""What all GPU jobs share: the training loop, its log, and the faults that lie in a job's code."""

import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lab.orders import Orders

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
LIKE = {"device": DEVICE, "dtype": torch.bfloat16}
WIDTH = 4096
_FEATURES = 512
_TIMEOUT = timedelta(seconds=15)
_RUN = Path(os.environ["LAB_RUN"])
_SYNCHRONISES = str(RANK) in os.environ["LAB_SYNCHRONISERS"].split()
_orders = Orders(_RUN / f"orders{RANK}")

torch.cuda.set_device(DEVICE)
torch.optim.SGD([torch.zeros(1)])  # Its imports take seconds, which the watchdog must not count.
_store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), WORLD, RANK == 0)
dist.init_process_group(
    "nccl", store=_store, rank=RANK, world_size=WORLD, timeout=_TIMEOUT, device_id=DEVICE
)


def grid(columns):
    """With the ranks laid out in rows, the groups of this rank's row and of its column."""
    rows = [list(range(first, first + columns)) for first in range(0, WORLD, columns)]
    return [
        dist.new_subgroups_by_enumeration(groups, timeout=_TIMEOUT)[0]
        for groups in (rows, [*map(list, zip(*rows, strict=True))])
    ]


def _take_order(name):
    value = _orders[name]
    if value:
        _orders[name] = 0
    return value


class Block(nn.Module):
    """A transformer's feed-forward block, or one of the `shards` into which it is cut."""

    def __init__(self, shards=1):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, **LIKE)
        self.up = nn.Linear(WIDTH, 4 * WIDTH // shards, **LIKE)
        self.down = nn.Linear(4 * WIDTH // shards, WIDTH, **LIKE)

    def inner(self, inputs):
        if seconds := _take_order("sleep"):
            time.sleep(seconds)
        return self.down(nn.functional.gelu(self.up(inputs)))

    def forward(self, inputs):
        return inputs + self.inner(self.norm(inputs))


class _Batches(IterableDataset):
    def __init__(self, tokens):
        self._batch = torch.empty(tokens, _FEATURES, dtype=torch.bfloat16, pin_memory=True)

    def __iter__(self):
        while True:
            if _orders["fetch"]:  # A slow remote store.
                time.sleep(_orders["fetch"])
            yield self._batch


def _churn():
    """Makes cyclic objects that live long enough to reach the oldest generation."""
    until, garbage = time.monotonic() + _orders["garbage"], []
    while time.monotonic() < until:
        garbage.append([[garbage] for _ in range(2000)])


def _crowd_memory(streams):
    """Each stream has a cache of its own, so the allocator must give one up to fill the other."""
    for stream in streams if _orders["refill"] else ():
        with torch.cuda.stream(stream):
            torch.empty(int(_orders["refill"]), dtype=torch.uint8, device=DEVICE)


def _share_metrics(loss, losses):
    calls = [lambda: dist.all_reduce(loss), lambda: dist.all_gather(losses, loss)]
    if _take_order("skip"):
        del calls[0]
    if _take_order("swap"):
        calls.reverse()
    for call in calls:
        call()


def train(model, tokens, forward_and_backward=None):
    """`tokens` is the batch on an H100. A slower GPU gets less, for about the same step time."""

    def usual(inputs):
        loss = model(inputs).square().mean()
        loss.backward()
        return loss

    if "A100" in torch.cuda.get_device_name():
        tokens = tokens * 7 // 16
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    losses, streams = (
        list(torch.zeros(WORLD, 1, **LIKE)),
        [torch.cuda.Stream(), torch.cuda.Stream()],
    )
    with (_RUN / f"steps{RANK}").open("a", buffering=1) as log:
        start = time.time()
        for batch in DataLoader(_Batches(tokens), batch_size=None):
            _churn()
            _crowd_memory(streams)
            inputs = batch.to(DEVICE, non_blocking=True).repeat(1, WIDTH // _FEATURES)
            loss = (forward_and_backward or usual)(inputs).detach().reshape(1)
            _share_metrics(loss, losses)
            optimizer.step()
            optimizer.zero_grad()
            if _SYNCHRONISES:
                loss.item()
            log.write(f"train {start:.3f} {(start := time.time()):.3f}\n")
