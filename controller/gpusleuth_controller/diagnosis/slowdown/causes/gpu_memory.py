"""The rank's GPU is out of memory, so its allocator keeps freeing and allocating again.

Convicts: allocations are refused more often than before, and the time in allocations and frees grew
by about as much as the job lost.

Acquits: memory that is merely full. Caching allocators keep it so.
"""

from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import cuda, gpu

HAS_INDICATORS = True


def examine(context: Context) -> Hypothesis | None:
    failures, spent = context.change(cuda.ALLOCATION_FAILURES), context.change(cuda.ALLOCATION_TIME)
    if failures is None or spent is None or failures.rise <= 0:
        return None
    return Hypothesis(
        Cause.GPU_MEMORY,
        explained=spent.rise / context.slowdown.lost_share,
        correlation=None,
        clause=f"{context.where} keeps running out of GPU memory",
        chain=[
            f"allocations on the GPU of {context.name} are refused",
            "the allocator empties its cache, which waits for the GPU, and tries again",
        ],
        changes=[failures, spent, *context.changes(gpu.NEIGHBOUR_MEMORY, subject=context.gpu)],
        action="Use a smaller batch or PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and check "
        "that no other process holds memory on the GPU.",
        gpu=context.gpu,
    )
