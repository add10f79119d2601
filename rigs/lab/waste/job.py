"""A data- or pipeline-parallel job with one flaw, which the lab switches off or on in mid-run.

Usage: job BACKEND FLAW SIZE SPELL..., where SIZE, from 0 to 1, is how bad the flaw is. A SPELL is
`flawed` or `mended`, and lasts until the step that the lab orders.
"""

import contextlib
import gc
import itertools
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lab.orders import Orders

BACKEND, FLAW, SIZE, SPELLS = *sys.argv[1:3], float(sys.argv[3]), sys.argv[4:]
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU, RUN = BACKEND == "nccl", Path(os.environ["LAB_RUN"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
LIKE = {"device": DEVICE, "dtype": torch.bfloat16 if ON_GPU else torch.float32}
WIDTH, TOKENS, STEP = (4096, 16384, 0.085) if ON_GPU else (128, 2048, 0.11)  # Roughly, in seconds.
EXTRA = STEP * (0.5 + 1.5 * SIZE)  # What the flaw adds to a step.
MICROBATCHES, EPOCH = 8, 24
LEAD = 4  # Steps that a host may run ahead. A real model's many kernels would fill the queue.
orders, draw = Orders(RUN / "orders0"), random.Random(f"{RANK} {SIZE}")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
if ON_GPU:
    torch.cuda.set_device(DEVICE)
    TOKENS = TOKENS * 13 // 32 if "A100" in torch.cuda.get_device_name() else TOKENS
dist.init_process_group(BACKEND)
marked_step = contextlib.nullcontext
if "LAB_TRACEML" in os.environ:  # For the benchmark: TraceML must be told where a step is.
    import traceml_ai

    traceml_ai.init(mode="auto")
    marked_step = traceml_ai.trace_step


def blocks(count):
    pairs = (((WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)) for _ in range(count))
    return nn.Sequential(*(nn.Linear(*shape, **LIKE) for pair in pairs for shape in pair))


def spin(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        sum(range(1000))


class Batches(Dataset):
    def __init__(self, length=1 << 20, fetch=0.0, opening=0.0):
        self._length, self._fetch, self._opening = length, fetch, opening

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        time.sleep(self._fetch + self._opening)
        self._opening = 0
        return index


def loader(is_flawed):
    dataset, options = Batches(), {}
    if FLAW == "no-workers":
        dataset, options = (
            Batches(fetch=EXTRA + STEP * ON_GPU),
            {"num_workers": 0 if is_flawed else 4},
        )
    elif FLAW == "few-workers":
        dataset, options = Batches(fetch=STEP + EXTRA), {"num_workers": 1 if is_flawed else 5}
    elif FLAW == "slow-dataset":
        dataset, options = Batches(fetch=8 * (STEP + EXTRA) * is_flawed), {"num_workers": 8}
        options["in_order"] = False
    elif FLAW == "restarts":
        dataset = Batches(EPOCH, opening=EPOCH * (STEP + EXTRA) / 3)
        options = {"num_workers": 2, "persistent_workers": not is_flawed}
    elif FLAW == "tuned-loader":
        dataset, options = Batches(EPOCH, STEP), {"num_workers": 3, "persistent_workers": True}
    return DataLoader(dataset, batch_size=None, **options)


def pipeline_step(stages, is_flawed):
    """All forward, then all backward. The last stage has more layers until that is mended."""
    extra = (2 + round(SIZE)) * is_flawed * (1 if RANK == WORLD - 1 else -1)
    stage, kept = stages[: 2 * (4 + extra)], []
    for _ in range(MICROBATCHES):
        inputs = torch.ones(TOKENS // MICROBATCHES, WIDTH, **LIKE)
        if RANK:
            dist.recv(inputs, RANK - 1)
        kept.append((inputs.requires_grad_(), stage(inputs)))
        if not RANK:
            dist.isend(kept[-1][1].detach(), RANK + 1).wait()
    for inputs, outputs in kept:
        gradient = torch.ones_like(outputs)
        if not RANK:
            dist.recv(gradient, RANK + 1)
        outputs.backward(gradient)
        if RANK:
            dist.send(inputs.grad, RANK - 1)


def tokens(is_flawed):
    if FLAW == "uneven" and is_flawed:  # The mean is the same.
        return round(TOKENS * (1 + draw.choice((-1, 1)) * draw.uniform(0.5 + SIZE / 4, 0.9)))
    if FLAW == "longer-sequences" and is_flawed and RANK == WORLD - 1:
        return round(TOKENS * (1.5 + SIZE / 2))
    return TOKENS


def data_parallel_step(model, number, is_flawed):
    inputs = torch.ones(tokens(is_flawed), WIDTH, **LIKE)
    if FLAW == "launches":  # Small pieces, with Python between them.
        for piece in inputs.chunk(4 if is_flawed else 1):
            spin((STEP + EXTRA / 2) / 4 * is_flawed)
            with model.no_sync():
                model(piece).square().mean().backward()
        return
    if FLAW == "exposed" and is_flawed:
        with model.no_sync():
            model(inputs).square().mean().backward()
        for weights in model.parameters():
            dist.all_reduce(weights.grad)
        return
    loss = model(inputs).square().mean()
    loss.backward()
    if FLAW == "syncs":
        if is_flawed:
            loss.item()
        time.sleep(STEP * (0.4 + 0.3 * SIZE))  # Logging, which a GPU with a queue does not feel.
    elif FLAW == "python-work" and is_flawed and RANK == WORLD - 1:
        spin(STEP * (0.5 + SIZE / 2))
    elif FLAW == "gc" and is_flawed and number % WORLD == RANK:
        until = time.monotonic() + EXTRA + STEP * ON_GPU  # A GPU hides a step of it.
        while time.monotonic() < until:
            gc.collect()
    if FLAW == "gc" and ON_GPU:
        loss.item()


def save(state):
    if RANK == 0:
        with (Path(os.environ["LAB_DISK"]) / f"checkpoint{os.getpid()}").open("wb") as file:
            for _ in range(8):  # A remote store, which takes its time.
                torch.save(state, file)
                time.sleep(EPOCH * (STEP + EXTRA) / 24)
            os.fsync(file.fileno())
        os.unlink(file.name)
    dist.barrier()


def main():
    model = blocks(7 if FLAW == "stage" else 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model = model if FLAW == "stage" else nn.parallel.DistributedDataParallel(model)
    gc.freeze()
    model.heap = [[] for _ in range(200_000 * (FLAW == "gc"))]  # Work for a collection.
    numbers, state, queued = itertools.count(1), torch.ones(1 << 20), []
    with (RUN / f"steps{RANK}").open("a", buffering=1) as log:
        start = time.time()
        for is_flawed in (spell == "flawed" for spell in SPELLS):
            batches = itertools.chain.from_iterable(itertools.repeat(loader(is_flawed)))
            for number, _ in zip(numbers, batches, strict=False):
                with marked_step(model):
                    if FLAW == "stage":
                        pipeline_step(model, is_flawed)
                    else:
                        data_parallel_step(model, number, is_flawed)
                    optimizer.step()
                    optimizer.zero_grad()
                if FLAW == "checkpoints" and is_flawed and not number % EPOCH:
                    save(state)
                if ON_GPU:
                    queued.append(torch.cuda.current_stream().record_event())
                    if len(queued) == LEAD:
                        queued.pop(0).synchronize()
                log.write(f"{is_flawed} {start:.4f} {(start := time.time()):.4f}\n")
                if number == orders["last_step"]:
                    break


main()
dist.destroy_process_group()
