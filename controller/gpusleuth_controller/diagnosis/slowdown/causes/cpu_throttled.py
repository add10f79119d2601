"""The rank's own CPU limit held it back.

Convicts: its threads were ready to run while its cgroup had used up its quota, for about as long as
the job lost.

Acquits: a limit that is not reached, or that holds back only helpers while the rank has its data.
"""

import math

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, scheduler, steps


def examine(context: Context) -> Hypothesis | None:
    throttled = context.change(host.THROTTLED)
    if throttled is None or throttled.rise < context.while_busy(thresholds.THROTTLING_RISE):
        return None
    # Per step, because the wait for a CPU that it always had is a smaller share of a longer step.
    queued = context.per_step(scheduler.RUN_DELAY) / (
        context.during.mean(steps.DURATION) or math.inf
    )
    held_up = max(queued, 0) + max(context.share_of_time(steps.DATA), 0)
    limit = context.during.mean(host.CPU_LIMIT)
    its_limit = "its CPU limit" if limit is None else f"its CPU limit of {limit:.3g}"
    return Hypothesis(
        Cause.CPU_THROTTLED,
        explained=min(throttled.rise, held_up) / context.slowdown.lost_share,
        correlation=context.correlation(host.THROTTLED),
        clause=f"{context.where} is held back by {its_limit}",
        chain=[
            f"{context.name} uses up {its_limit} in each period",
            f"the kernel stops it for {min(throttled.observed, 1):.0%} of the time",
        ],
        changes=[throttled, *context.changes(host.THROTTLED_PERIODS)],
        action="Raise or remove the container's CPU limit, or run fewer threads and loader "
        "workers. Moving to another node will not help.",
    )
