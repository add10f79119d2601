"""A process outside the job ran kernels on the rank's GPU.

Convicts: the share of time in which other processes' kernels ran grew by about as much as the job
lost.

Acquits: a process that only holds memory or a context, and the job's own processes.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import gpu

HAS_INDICATORS = True


def examine(context: Context) -> Hypothesis | None:
    device = context.gpu
    used = context.change(gpu.NEIGHBOUR_UTILIZATION, device) if device else None
    if used is None or used.rise < context.while_busy(thresholds.GPU_NEIGHBOUR_RISE):
        return None
    named = [e.details for _, e in context.rank.events(gpu.NEIGHBOUR) if "pid" in e.details]
    taker = "a process of another workload"
    if named:
        taker = f"pid {named[-1]['pid']} {named[-1].get('owner', '')}".rstrip()
    return Hypothesis(
        Cause.GPU_CONTENTION,
        explained=used.rise / context.slowdown.lost_share,
        correlation=None,
        clause=f"{context.where} is sharing its GPU with {taker}",
        chain=[f"{taker} runs kernels on the GPU for {used.observed:.0%} of the time"],
        changes=[used],
        action=f"Stop or move {taker} (nvidia-smi on {context.rank.node} lists it). Check for pods "
        "that see GPUs without requesting them, and for time-slicing.",
        gpu=device,
        is_by_outsider=True,
    )
