"""Adds a job's periods up into its summary."""

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from gpusleuth_controller.diagnosis.efficiency.losses import (
    Kind,
    Losses,
    in_collectives,
    waits_for_peers,
)
from gpusleuth_controller.diagnosis.efficiency.periods import Period, mean
from gpusleuth_core.summaries import Seconds, StepSeconds, Summary

_BIN = math.log(1.01)
_HANG = 3  # Times the usual step.
_ON_GPUS = ("compute", "wait", "data", "host")
_NO_USE = "The GPUs' use was not measured, so these are the hosts' times."
_NO_PHASES = "Only PyTorch's steps have phases, so a wait for data would not be seen."
_NO_WAITS = (
    "A GPU counts as busy while it waits in a collective. Telling that apart takes GPM (Hopper or"
    " later), and RDMA ports or TORCH_NCCL_ENABLE_TIMING=1."
)


def _host_parts(period: Period) -> dict[str, float]:
    """Seconds of a mean step. Restarts of workers are waits for data."""
    plain = period.is_plain if period.is_plain.any() else ~period.is_plain
    names = "data", "forward", "backward", "optimizer", "wait"
    parts = {name: mean(getattr(period, name)[:, plain]) for name in names}
    parts["other"] = max(mean(period.busy[:, plain]) - sum(parts.values()), 0)
    parts["data"] += mean(period.restarts) * period.is_plain.any()
    return parts


def _gpu_parts(period: Period, host: Mapping[str, float], losses: Losses) -> dict[str, float]:
    step, each = sum(host.values()), period.seconds / period.steps
    evaluating = period.evaluation_seconds / period.seconds
    busy = min((period.utilization or 0) * each * (1 - evaluating), step)
    late = waits_for_peers(period, losses) if Kind.LOADER in losses else 0
    wait = min(max(in_collectives(period) or 0, late) * each, busy)
    data = min(host["data"], step - busy)
    return dict(zip(_ON_GPUS, (busy - wait, wait, data, step - busy - data), strict=True))


def _add(totals: dict[str, float], parts: Mapping[str, float], times: float) -> None:
    for name, seconds in parts.items():
        totals[name] = totals.get(name, 0) + float(seconds * times)


class Ledger(msgspec.Struct):
    ranks: int = 0
    steps: float = 0.0
    lengths: dict[int, int] = {}  # How many steps there were of each, in bins of 1%.
    host: dict[str, float] = {}  # Seconds, by part.
    gpu: dict[str, float] = {}
    seconds: float = 0.0
    start_up: float = 0.0
    evaluation: float = 0.0
    checkpoints: float = 0.0
    idle: float = 0.0
    useful: float = 0.0
    note: str = ""
    median: float = 0.0

    def add(self, period: Period, losses: Losses, slowed: float | None) -> None:
        """`slowed` is by how many times an incident lengthened the steps, if there was one."""
        self.seconds += period.seconds
        self.evaluation += period.evaluation_seconds
        self.checkpoints += period.checkpoint_seconds
        self.useful += period.evaluation_seconds * (period.utilization or 1)
        if not period.steps:
            return
        self.steps += period.steps
        self.idle += period.idle_seconds
        bins = np.round(np.log(np.maximum(period.lengths, 1e-9)) / _BIN).astype(int)
        for number, count in zip(*np.unique(bins, return_counts=True), strict=True):
            self.lengths[int(number)] = self.lengths.get(int(number), 0) + int(count)
        self.median, host = self.quantile(0.5) or 0.0, _host_parts(period)
        has_hang = slowed and period.lengths.max() > _HANG * period.usual
        counted = 0 if has_hang else period.steps  # It says nothing of where a step's time goes.
        _add(self.host, host, counted)
        if period.utilization is None:
            computing = sum(host.values()) - host["data"] - host["wait"] - mean(period.gc)
            has_phases = host["forward"] or host["backward"]
            self.note = _NO_USE if period.is_on_gpus else "" if has_phases else _NO_PHASES
        else:
            parts = _gpu_parts(period, host, losses)
            _add(self.gpu, parts, counted)
            computing = parts["compute"]
            is_known = not period.ranks[0].communicates or in_collectives(period) is not None
            self.note = "" if is_known else _NO_WAITS
        # A step that holds a hang did no more than any other.
        needed = mean(np.minimum(period.lengths, _HANG * period.usual)) / (slowed or 1)
        self.useful += float(max(min(computing, needed), 0) * period.steps)

    def quantile(self, share: float) -> float | None:
        left = share * sum(self.lengths.values())
        for number in sorted(self.lengths):
            if (left := left - self.lengths[number]) <= 0:
                return float(f"{math.exp(number * _BIN):.3g}")
        return None

    def summary(self, unaccounted: float) -> Summary:
        """`unaccounted` is the time for which the job has now made no step."""
        total, host = self.start_up + self.seconds + unaccounted, sum(self.host.values())
        is_on_gpus = sum(self.gpu.values()) > host / 2
        parts = self.gpu if is_on_gpus else self.host
        whole = sum(parts.values())
        is_measured = self.steps and self.note not in (_NO_USE, _NO_PHASES)
        spent = total, self.start_up, self.evaluation, self.checkpoints, self.idle
        return Summary(
            ranks=self.ranks,
            steps=round(self.steps),
            step_seconds=StepSeconds(self.quantile(0.5), self.quantile(0.99)),
            shares={name: round(seconds / whole, 4) for name, seconds in parts.items() if whole},
            seconds=Seconds(*(round(seconds, 2) for seconds in spent)),
            device="GPU" if is_on_gpus or self.note == _NO_USE else "CPU",
            useful=round(min(self.useful / total, 1), 3) if is_measured else None,
            notes=[self.note] * bool(self.note),
        )
