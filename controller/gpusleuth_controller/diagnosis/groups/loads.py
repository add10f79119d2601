"""What a rank's GPU does in a window. What was not measured is None."""

import msgspec


class Load(msgspec.Struct, frozen=True, array_like=True, gc=False):
    utilization: float | None = None  # It is 1 while the GPU waits in a collective too.
    sm_activity: float | None = None
    power: float | None = None
    collective_share: float | None = None  # Of the time. Needs TORCH_NCCL_ENABLE_TIMING.
    is_shared: bool = False  # Another workload's kernels are part of it.
