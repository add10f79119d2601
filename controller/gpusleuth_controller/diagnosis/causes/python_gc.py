"""Python's garbage collector paused the rank.

Convicts: its time in collections grew by about as much as the job lost. Only time on a CPU is
counted, so a neighbour cannot make collections look long.
"""

from gpusleuth_controller.diagnosis.cases import Case, Charge
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import python

_SMALLEST_RISE = 0.04


def examine(case: Case) -> Charge | None:
    paused = case.change(python.GC_PAUSED)
    if paused is None or paused.rise < case.while_busy(_SMALLEST_RISE):
        return None
    return Charge(
        Cause.PYTHON_GC,
        explained=paused.rise / case.slowdown.lost_share,
        correlation=case.correlation(python.GC_PAUSED),
        clause=f"{case.where} keeps pausing for Python's garbage collector",
        chain=[f"{case.name} collects garbage for {paused.observed:.0%} of the time"],
        changes=[paused, *case.changes(python.GC_LONGEST_PAUSE)],
        action="Call gc.freeze() after set-up, or gc.disable() and collect on all ranks at the "
        "same step. Look for code that keeps many small objects. The node is not to blame.",
    )
