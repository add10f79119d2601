"""Decides whether a slowdown with no known cause is worth a finding.

On a shared machine a healthy job's pace moves by a quarter or more, because the processor itself
gets slower: a busy sibling thread, a shared cache, the hypervisor. So without a cause the bar is
high, and it comes down only where the processor's speed cannot be the reason.
"""

import math

from gpusleuth_controller.diagnosis.cases import Case
from gpusleuth_controller.diagnosis.slowdowns import Slowdown
from gpusleuth_controller.diagnosis.tuning import Sensitivity
from gpusleuth_core.signals import scheduler, steps

_SHORTEST_SECONDS = 4.0
_FEWEST_SAMPLES = 4
_SPREADS = 4


def is_large(slowdown: Slowdown, spread: float, bar: Sensitivity) -> bool:
    return (
        slowdown.seconds >= _SHORTEST_SECONDS
        and len(slowdown.samples) >= _FEWEST_SAMPLES
        and slowdown.ratio >= max(bar.ratio_without_cause, math.exp(_SPREADS * spread))
    )


def is_the_jobs_doing(case: Case) -> bool:
    """All its ranks compute more on purpose, or a server spends longer between its requests."""
    lost = case.slowdown.lost_per_step
    # A server that polls never sleeps, so a lighter load looks like longer handling.
    if case.rise(steps.HANDLING) - case.per_step_waiting_for_device() > lost / 2:
        return True
    return case.work_growth / case.work_excess() >= case.slowdown.ratio**0.6


def may_be_the_processor(case: Case, bar: Sensitivity) -> bool:
    """The lost time was spent computing, or withheld by the hypervisor."""
    if case.slowdown.ratio >= bar.ratio_beyond_any_processor:
        return False
    if (computing := case.extra_computing()) is None:
        return not case.has_baseline
    stolen = max(case.rise(scheduler.CPU_STEAL), 0) * case.slowdown.pace
    return computing + stolen >= case.slowdown.lost_per_step / 2
