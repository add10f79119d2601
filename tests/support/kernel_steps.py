"""Kernel windows of a made-up step, for tests of pure diagnosis."""

import random
from functools import cache

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import KernelWindow
from support.feeding import feed
from support.simulated_gpu_job import SimulatedGpuJob
from support.simulated_job import JOB, SimulatedJob

_LAYERS, _KERNEL_TIME, _CALL_TIME = 20, 5000, 20


class _Device:
    """A host that queues work, and streams that run it in order. Times are microseconds."""

    def __init__(self, seed):
        self.window, self.host, self.free = KernelWindow(intact_until=2**31 - 1), 0.0, 0.0
        self._random, self._last, self._correlation = random.Random(seed), (0, 0), 0

    def record(self, kind, name, lane, start, duration):
        window = self.window
        if name not in window.names:
            launch = {"grid": [80, 1, 1], "block": [256, 1, 1]} if kind == window.KERNEL else {}
            window.shapes.add(kind=kind, name=len(window.names), **launch)
            window.names.append(name)
        now = self._correlation, round(10 * start)
        window.shape.append(list(window.names).index(name))
        window.lane.append(lane)
        window.correlation_step.append(now[0] - self._last[0])
        window.start_step.append(now[1] - self._last[1])
        window.duration.append(round(10 * duration))
        self._last = now

    def call(self, name, duration=_CALL_TIME):
        self._correlation += 1
        self.record(KernelWindow.CALL, name, 1, self.host, duration)
        self.host += duration

    def launch(self, name, duration, stream=7):
        self.call("cudaLaunchKernel")
        start, duration = max(self.free + 1, self.host), duration * self._random.uniform(0.99, 1.01)
        self.record(KernelWindow.KERNEL, name, stream, start, duration)
        if stream == 7:
            self.free = start + duration

    def synchronise(self, then_pause):
        self.call("cudaStreamSynchronize", max(self.free - self.host, 0) + 5)
        self.host += then_pause


def kernel_window(
    seed=0, *, sync=None, rival=0, helper=0, loader=0, clock=1.0, work="layer", slow_layer=0
):
    """Eight steps of 100 ms, each ending in a synchronisation. Faults are what they cost."""
    device = _Device(seed)
    for _ in range(8):
        for layer in range(_LAYERS):
            duration = _KERNEL_TIME / clock + slow_layer * (layer == 3)
            if layer == 9 and sync is not None:
                device.synchronise(sync)
            if layer == 9 and helper:
                device.launch("permute", helper)
            if layer == 9 and rival:
                duration += rival
                device.launch("background_gemm", duration, stream=9)
            device.launch(f"{work}_{layer:02}", duration)
        device.synchronise(loader)
    return device.window


_shared_window = cache(kernel_window)


class _WithKernels:
    """Every rank sends a window every two seconds, with the faults that its number has."""

    def __init__(self, **shape):
        super().__init__(**{"ranks": 2, "per_node": 1, **shape})
        self.faults, self.sends_windows = {}, True

    def arrivals(self, seconds):
        for batch, at in super().arrivals(seconds):
            for rank in batch.ranks if self.sends_windows and batch.sequence % 4 == 0 else ():
                faults = self.faults.get(rank.rank, {})
                rank.kernels.CopyFrom(_shared_window(batch.sequence, **faults))
                rank.kernels.start_ns = batch.end_ns - 10**9
            yield batch, at


class JobWithKernels(_WithKernels, SimulatedJob):
    pass


class GpuJobWithKernels(_WithKernels, SimulatedGpuJob):
    pass


def statuses_of(*windows, diagnoser=None):
    """The findings on one rank that gives these windows in turn."""
    diagnoser, found = diagnoser or Diagnoser(JOB), []
    for window, (batch, at) in zip(windows, SimulatedJob(ranks=1).arrivals(60), strict=False):
        batch.ranks[0].kernels.CopyFrom(window)
        batch.ranks[0].kernels.start_ns = batch.start_ns
        found += feed(diagnoser, batch, at)
    return [finding.status for finding in found]
