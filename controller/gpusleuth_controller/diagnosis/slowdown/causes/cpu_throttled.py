"""The rank's own CPU limit held it back.

Convicts: its threads were ready to run while its cgroup had used up its quota, for about as long as
the job lost.

Acquits: a limit that is not reached, or that holds back only helpers while the rank has its data.
"""

import math

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.cases import Case, Charge
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, scheduler, steps


def examine(case: Case) -> Charge | None:
    throttled = case.change(host.THROTTLED)
    if throttled is None or throttled.rise < case.while_busy(thresholds.THROTTLING_RISE):
        return None
    # Per step, because the wait for a CPU that it always had is a smaller share of a longer step.
    queued = case.per_step(scheduler.RUN_DELAY) / (case.during.mean(steps.DURATION) or math.inf)
    held_up = max(queued, 0) + max(case.share_of_time(steps.DATA), 0)
    limit = case.during.mean(host.CPU_LIMIT)
    its_limit = "its CPU limit" if limit is None else f"its CPU limit of {limit:.3g}"
    return Charge(
        Cause.CPU_THROTTLED,
        explained=min(throttled.rise, held_up) / case.slowdown.lost_share,
        correlation=case.correlation(host.THROTTLED),
        clause=f"{case.where} is held back by {its_limit}",
        chain=[
            f"{case.name} uses up {its_limit} in each period",
            f"the kernel stops it for {min(throttled.observed, 1):.0%} of the time",
        ],
        changes=[throttled, *case.changes(host.THROTTLED_PERIODS)],
        action="Raise or remove the container's CPU limit, or run fewer threads and loader "
        "workers. Moving to another node will not help.",
    )
