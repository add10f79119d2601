"""All of a job's diagnosis that outlives its worker."""

from typing import Self

import msgspec

from gpusleuth_controller.diagnosis.efficiency.watch import EfficiencyWatch
from gpusleuth_controller.diagnosis.hangs.lone import LoneWatches
from gpusleuth_controller.diagnosis.hangs.watch import HangWatch
from gpusleuth_controller.diagnosis.hardware.memory_growth import MemoryWatch
from gpusleuth_controller.diagnosis.hardware.watch import HardwareWatch
from gpusleuth_controller.diagnosis.history.clocks import Clocks
from gpusleuth_controller.diagnosis.kernels.live.watch import KernelWatch
from gpusleuth_controller.diagnosis.migration import STATE_VERSION
from gpusleuth_controller.diagnosis.slowdown.cohorts import Cohort
from gpusleuth_controller.diagnosis.timelines.builder import Timelines
from gpusleuth_controller.diagnosis.tuning import Muting
from gpusleuth_core.batches import JobId


class State(msgspec.Struct):
    version: int
    clocks: Clocks
    cohorts: dict[str, Cohort]
    hang: HangWatch
    hardware: HardwareWatch
    kernels: KernelWatch
    muting: Muting = msgspec.field(default_factory=Muting)
    timelines: Timelines = msgspec.field(default_factory=Timelines)
    loss: HangWatch | None = None  # Of all its nodes at once.
    aliases: dict[str, str] = {}  # The names by which users know some findings, by their own.
    lone: LoneWatches = msgspec.field(default_factory=LoneWatches)
    memory: MemoryWatch = msgspec.field(default_factory=MemoryWatch)
    efficiency: EfficiencyWatch = msgspec.field(default_factory=EfficiencyWatch)

    @classmethod
    def new(cls, job: JobId) -> Self:
        watches = HangWatch(job), HardwareWatch(job), KernelWatch(job)
        return cls(STATE_VERSION, Clocks(), {}, *watches)

    def cohort(self, key: str, now: float) -> Cohort:
        if key not in self.cohorts:
            self.cohorts[key] = Cohort(self.hang.job, key, heard_at=now)
        return self.cohorts[key]
