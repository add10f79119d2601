"""A process outside the job ran kernels on the rank's GPU.

Convicts: the share of time in which other processes' kernels ran grew by about as much as the job
lost.

Acquits: a process that only holds memory or a context, and the job's own processes.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.cases import Case, Charge
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import gpu

HAS_INDICATORS = True


def examine(case: Case) -> Charge | None:
    device = case.gpu
    used = case.change(gpu.NEIGHBOUR_UTILIZATION, device) if device else None
    if used is None or used.rise < case.while_busy(thresholds.GPU_NEIGHBOUR_RISE):
        return None
    named = [e.details for _, e in case.trail.events(gpu.NEIGHBOUR) if "pid" in e.details]
    taker = "a process of another workload"
    if named:
        taker = f"pid {named[-1]['pid']} {named[-1].get('owner', '')}".rstrip()
    return Charge(
        Cause.GPU_CONTENTION,
        explained=used.rise / case.slowdown.lost_share,
        correlation=None,
        clause=f"{case.where} is sharing its GPU with {taker}",
        chain=[f"{taker} runs kernels on the GPU for {used.observed:.0%} of the time"],
        changes=[used],
        action=f"Stop or move {taker} (nvidia-smi on {case.trail.node} lists it). Check for pods "
        "that see GPUs without requesting them, and for time-slicing.",
        gpu=device,
        is_by_outsider=True,
    )
