"""The rank has begun to wait for its GPU in mid-step, so the GPU's queue runs dry.

Convicts: it synchronises more often per step than it did, and its time in those waits grew by about
as much as a step lost.

Acquits: longer waits with no more of them, which is a slower GPU or a late peer, and more waits
that leave the GPU as busy as before. A measured fault of the GPU comes first.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Context, Depth, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import Signal, cuda, steps

HAS_INDICATORS = True


def _per_step(time_range: TimeRange, signal: Signal) -> float | None:
    """Over the windows that measured it, or probes that came back on would look like a rise."""
    amounts = [
        (value, frame.end - frame.start)
        for frame in time_range.frames
        for _, value in frame.signals.readings(signal.name)
    ]
    if not amounts or not (duration := time_range.mean(steps.DURATION)):
        return None
    return duration * sum(value for value, _ in amounts) / sum(span for _, span in amounts)


def examine(context: Context) -> Hypothesis | None:
    before, during = (
        _per_step(time_range, cuda.SYNCS) for time_range in (context.before, context.during)
    )
    if before is None or during is None:
        return None
    if context.devices and context.devices.was_kept_busy(context.position):
        return None
    if during < max(before + thresholds.SYNCS_RISE, before * thresholds.SYNCS_GROWTH):
        return None
    waited = 0.0
    for signal in (cuda.SYNC_WAIT, cuda.COPY_WAIT):  # `.item()` waits inside its copy.
        earlier, later = (
            _per_step(time_range, signal) for time_range in (context.before, context.during)
        )
        waited += 0 if earlier is None or later is None else later - earlier
    return Hypothesis(
        Cause.KERNEL_BLOCKED,
        explained=waited / context.slowdown.lost_per_step,
        correlation=None,
        clause=f"{context.where} has begun to synchronise with its GPU more often",
        chain=[
            f"{context.name} synchronises {during:.0f} times a step, and did so {before:.0f} times",
            "each wait empties the GPU's queue, so the next kernels start late",
        ],
        changes=context.changes(cuda.SYNCS, cuda.SYNC_WAIT, cuda.COPY_WAIT),
        action="Look for a new .item(), .cpu(), print or branch on a GPU tensor in the step. "
        "Kernel windows or gpusleuth trace show which kernel it blocks. The node is not to blame.",
        depth=Depth.PHASE,
    )
