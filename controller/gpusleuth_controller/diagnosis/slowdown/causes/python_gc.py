"""Python's garbage collector paused the rank, or all ranks in turns.

Convicts: time in collections grew by about as much as the job lost. Only time on a CPU is counted,
so a neighbour cannot make collections look long. Where other ranks collect more too, each makes
the rest wait in its turn: their pauses add up, and no rank or node is to blame.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import python


def examine(context: Context) -> Hypothesis | None:
    paused = context.change(python.GC_PAUSED)
    if paused is None or paused.rise < context.while_busy(thresholds.GC_RISE):
        return None
    rises = [
        other.rise(python.GC_PAUSED)
        for other in context.others
        if other.has_baseline and not other.peer
    ]
    others = [
        rise
        for rise in rises
        if rise > max(thresholds.GC_PEER_SHARE * paused.rise, thresholds.GC_RISE)
    ]
    hypothesis = Hypothesis(
        Cause.PYTHON_GC,
        explained=paused.rise / context.slowdown.lost_share,
        correlation=context.correlation(python.GC_PAUSED),
        clause=f"{context.where} keeps pausing for Python's garbage collector",
        chain=[f"{context.name} collects garbage for {paused.observed:.0%} of the time"],
        changes=[paused, *context.changes(python.GC_LONGEST_PAUSE)],
        action="Call gc.freeze() after set-up, or gc.disable() and collect on all ranks at the "
        "same step. Look for code that keeps many small objects. The node is not to blame.",
    )
    if not others:
        return hypothesis
    return hypothesis._replace(
        explained=min((paused.rise + sum(others)) / context.slowdown.lost_share, 1),
        correlation=None,
        clause="its ranks pause for Python's garbage collector in turns",
        chain=[f"a rank collects garbage for {paused.observed:.0%} of the time, and others too"],
        is_local=False,
        blames_nobody=True,
    )
