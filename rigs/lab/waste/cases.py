"""Each flaw of job.py, with the right answer."""

from typing import NamedTuple

from gpusleuth_core.findings import Cause

BACKENDS = ("gloo", "nccl")


class Case(NamedTuple):
    flaw: str
    cause: Cause | None = None
    words: str = ""  # That its summary must have.
    backends: tuple[str, ...] = BACKENDS
    starts_later: bool = False
    has_culprit: bool = False  # The last rank.
    needs_cores: bool = False  # Even on virtual GPUs.

    @property
    def name(self):
        return self.flaw + "-later" * self.starts_later


_GPU, _CPU = ("nccl",), ("gloo",)
CASES = {
    case.name: case
    for case in (
        Case("no-workers", Cause.DATA_LOADER_STALL, "has no workers"),
        Case("few-workers", Cause.DATA_LOADER_STALL, "too few workers"),
        Case("slow-dataset", Cause.DATA_LOADER_STALL, "dataset is slow", _GPU),
        Case("restarts", Cause.DATA_LOADER_STALL, "workers restart"),
        Case("stage", Cause.WORKLOAD_IMBALANCE, "stage of rank 1 is longer"),
        Case("uneven", Cause.WORKLOAD_IMBALANCE, "a different rank is late"),
        Case("gc", Cause.PYTHON_GC, "in turns", needs_cores=True),
        Case(
            "launches", Cause.KERNEL_BLOCKED, "wait for the host to launch", _GPU, needs_cores=True
        ),
        Case("syncs", Cause.KERNEL_BLOCKED, "synchronises", _GPU),
        Case("exposed", Cause.KERNEL_BLOCKED, "not overlapped", _GPU),
        Case("checkpoints", Cause.DISK_IO, "checkpoints"),
        Case("gc", Cause.PYTHON_GC, "in turns", starts_later=True, needs_cores=True),
        Case("longer-sequences", Cause.WORKLOAD_IMBALANCE, "", BACKENDS, True, True),
        Case("python-work", Cause.WORKLOAD_IMBALANCE, "", _CPU, True, True),
        Case("tuned"),
        Case("tuned-loader"),
    )
}
