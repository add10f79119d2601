"""Trains one drawn model after another. It obeys "job SEED", "plant KIND" and "pace".

"plant" answers with the line and the operator of the fault, and "pace" with the median step since
the last order, both as JSON.
"""

import inspect
import itertools
import json
import random
import time
from statistics import median

import torch
from torch import nn
from torch.nn import functional

from jobs.orders import listen

LIKE = {"device": "cuda", "dtype": torch.bfloat16}
SIDE, UPLOADS = torch.cuda.Stream(), torch.cuda.Stream()


# Each fault is one line, with the operator that PyTorch's profiler would give it.
def log_mean(values, job):
    job.logged = values.mean().item()  # aten::item


def clip_by_hand(values, job):
    job.logged = min(values.abs().max().item(), 1.0)  # aten::item


def read_corner(values, job):
    job.logged = values[0, 0].item()  # aten::item


def relayout(values, job):
    job.ballast.t().contiguous()  # aten::contiguous


def widen(values, job):
    job.ballast.float()  # aten::to


def rescale(values, job):
    job.ballast * 0.5  # aten::mul


def narrow_product(values, job):
    torch.mm(job.narrow, job.narrow.t())  # aten::mm


def wide_product(values, job):
    torch.mm(job.wide.t(), job.wide)  # aten::mm


def average(values, job):
    job.ballast.lerp_(job.ballast, 0.01)  # aten::lerp_


FAULTS = {
    "item": (log_mean, clip_by_hand, read_corner),
    "helper": (relayout, widen, rescale),
    "overlap": (narrow_product, wide_product, average),
}


class Block(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(width, **LIKE), draw.choice([nn.GELU, nn.SiLU])()
        self.up = nn.Linear(width, 4 * width, **LIKE)
        self.down = nn.Linear(4 * width, width, **LIKE)
        self.attends = draw.random() < 0.4

    def forward(self, values):
        if self.attends:
            heads = values.view(-1, 256, values.shape[1])
            values = (functional.softmax(heads @ heads.mT, -1) @ heads).view_as(values)
        return values + self.down(self.activation(self.up(self.norm(values))))


class Job:
    """Steps of 20 to 60 ms, with habits that cost time and are no fault."""

    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        width, depth = draw.choice([2048, 3072, 4096]), draw.randint(3, 8)
        tokens = draw.uniform(0.018, 0.04) * 620e12 / (48 * width**2 * depth)
        if "A100" in torch.cuda.get_device_name():
            tokens *= 0.4
        self.blocks = nn.ModuleList(Block(width, draw) for _ in range(depth))
        optimizer = draw.choice([torch.optim.AdamW, torch.optim.SGD])
        self.optimizer = optimizer(self.blocks.parameters(), lr=0.1)
        self.batch = torch.empty(max(round(tokens / 256), 1) * 256, 64, pin_memory=True)
        self.repeats, self.numbers = width // 64, itertools.count()
        self.reads_every = draw.choice([0, 0, 1, 7])
        self.prefetches, self.clips = draw.random() < 0.4, draw.random() < 0.4
        self.host_seconds = draw.uniform(0.004, 0.009)  # Hidden while the host runs ahead.
        self.fault, self.places, self.is_aside = None, (), False

    def plant(self, kind, step_seconds):
        draw, depth = self.draw, len(self.blocks)
        if (
            kind == "healthy"
        ):  # Half of the twins get a slower host, for which no kernel is to blame.
            self.host_seconds += draw.choice([0, draw.uniform(0.2, 1.2) * step_seconds])
            return None
        fault, self.is_aside = draw.choice(FAULTS[kind]), kind == "overlap"
        count = draw.randint(1, depth)
        if kind == "item":  # A wait costs what the host does next, so it goes before the most.
            self.places = {draw.randrange(2), *draw.sample(range(depth), count - 1)}
            self.places |= set(range(depth)) if self.reads_every == 1 else set()
        else:
            self.places = set(draw.sample(range(depth), count))
            self._size(fault, draw.uniform(0.12, 0.4) * step_seconds / count)
        self.fault = fault
        [_, source], first = inspect.getsourcelines(fault)
        line = f"{fault.__name__} (job.py:{first + 1})"
        return {"line": line, "operator": source.split("# ")[1].strip()}

    def _size(self, fault, seconds):
        scale = 64
        for _ in range(2):
            self.ballast = torch.empty(scale * 64, 8192, **LIKE)
            self.narrow = torch.empty(1024, scale * 512, **LIKE)
            self.wide = torch.empty(scale * 16, 4096, **LIKE)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(10**7)
            start.record()
            fault(None, self)
            end.record()
            end.synchronize()
            wanted = seconds * (2 if fault is narrow_product else 1)  # It takes half of the GPU.
            scale = max(round(scale * wanted * 1e3 / start.elapsed_time(end)), 1)

    def _misbehave(self, values):
        if not self.is_aside:
            self.fault(values, self)
            return
        SIDE.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(SIDE):
            self.fault(values, self)

    def step(self):
        with torch.cuda.stream(UPLOADS if self.prefetches else None):
            values = self.batch.to("cuda", non_blocking=True)
        if self.prefetches:
            torch.cuda.current_stream().wait_stream(UPLOADS)
        values = values.bfloat16().repeat(1, self.repeats)
        for number, block in enumerate(self.blocks):
            values = block(values)
            if number in self.places:
                self._misbehave(values.detach())
            if number < 2:
                time.sleep(self.host_seconds / 2 * random.uniform(0.8, 1.2))
        loss = values.square().mean()
        loss.backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.blocks.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.reads_every and next(self.numbers) % self.reads_every == 0:
            loss.item()


def main():
    orders, job, ends = listen(), None, []

    def pace():
        torch.cuda.synchronize()
        return median(a.elapsed_time(b) for a, b in itertools.pairwise(ends)) / 1e3

    while True:
        if not job or (not orders.empty() and len(ends) > 8):
            order, _, argument = orders.get().partition(" ")
            answer = None
            if order == "job":
                job = None
                torch.cuda.empty_cache()
                job = Job(int(argument))
                job.step()
            else:
                answer = job.plant(argument, pace()) if order == "plant" else pace()
            ends.clear()
            print(json.dumps(answer), flush=True)
        job.step()
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()


if __name__ == "__main__":
    main()
