"""A rank never reached the collective in which the others wait.

Convicts: it is stopped, it has gone idle outside any collective, or it spins in one Python function
and calls no operator.

Acquits, for ten minutes: it is otherwise computing, writing or sending, or its stack says that it
is saving, evaluating or compiling.
"""

import re
from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.reasons import (
    Reason,
    is_stopped,
    is_waiting,
    lately,
    may_be_waiting,
    names,
    whereabouts,
)
from gpusleuth_controller.diagnosis.trails import Trail
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, network, scheduler, steps

LONGEST_EXCUSE = 600.0
_BUSY = 0.1  # Of one CPU.
_SENDING = 100_000  # Bytes per second.
# Not what stays on the stack throughout: a model's wrapper, or the main loop.
_CHORE = re.compile(
    r"^(?!checkpoint \(checkpoint\.py|compile_wrapper|\w*(train|fit)\w*_(and|with)_)"
    r"\w*(save|checkpoint|ckpt|upload|evaluat|validat|compil)",
    re.IGNORECASE | re.MULTILINE,
)
# Too common to excuse an idle rank, but enough for one that computes.
_PERHAPS_A_CHORE = re.compile(
    r"^\w*(eval|metric|score|export|dump|plot|load|generat|tokeni|preproc|shuffl|tun[ei]|warm)",
    re.IGNORECASE | re.MULTILINE,
)
_LOOKS_AT_A_LOOP = 3
_OPERATORS_SECONDS = 6.0  # They are reported every five.


def _is_spinning(trail: Trail) -> bool:
    stack = trail.progress.stack
    return (
        trail.progress.looks_alike >= _LOOKS_AT_A_LOOP
        and not _PERHAPS_A_CHORE.search(stack)
        and not lately(trail, _OPERATORS_SECONDS).mean(steps.OPERATOR_CALLS)
    )


def has_excuse(trail: Trail) -> bool:
    if is_stopped(trail):
        return False
    stretch = lately(trail)
    work = [host.IO_WAIT, host.HELPER_IO_WAIT, host.KERNEL_WAIT]
    work += [] if _is_spinning(trail) else [scheduler.CPU_TIME, scheduler.RUN_DELAY]
    return (
        stretch.mean(scheduler.CPU_TIME) is None  # Then nothing says that it is idle.
        or sum(stretch.mean(signal) or 0 for signal in work) > _BUSY
        or stretch.own_rate(network.SENT) > _SENDING
        or bool(_CHORE.search(trail.progress.stack))
    )


def is_busy_elsewhere(ranks: Sequence[Trail], silence: float) -> bool:
    """One of them has a reason to keep the others waiting."""
    return silence < LONGEST_EXCUSE and any(has_excuse(t) for t in ranks if not is_waiting(t))


def _is_behind(trail: Trail, furthest: dict[tuple[str, str], int]) -> bool:
    return any(number < furthest[group] for group, number in trail.progress.entered.items())


def stall(ranks: Sequence[Trail], since: float, silence: float) -> Reason | None:
    living = [trail for trail in ranks if not trail.progress.exit]
    waiting = dict.fromkeys(filter(is_waiting, living))
    furthest: dict[tuple[str, str], int] = {}
    for trail in living:
        for group, number in trail.progress.entered.items():
            furthest[group] = max(furthest.get(group, 0), number)

    def is_absent(trail: Trail) -> bool:
        is_counted = trail not in waiting and trail.progress.counted_at > trail.unheard[1]
        return (is_counted and _is_behind(trail, furthest)) or not may_be_waiting(trail, since)

    absent = list(filter(is_absent, living))
    stopped = [trail for trail in absent if is_stopped(trail)]
    if stopped and len(stopped) < len(living):
        absent = stopped
    elif behind := [trail for trail in absent if _is_behind(trail, furthest)]:
        absent = behind
    elif not waiting:
        return None
    if not absent or (silence < LONGEST_EXCUSE and any(map(has_excuse, absent))):
        return None
    calls = [call for trail in waiting for call in trail.progress.unfinished.values()]
    awaited = str(min(calls, key=lambda call: call.at)) if calls else "their next collective"
    state = "has been stopped by a signal or a debugger" if stopped else f"never reached {awaited}"
    return Reason(
        Cause.RANK_STALLED,
        absent,
        confidence=95 if stopped else 85,
        clause=f"{names(absent)} {state}",
        chain=[*whereabouts(absent[0]), f"the other ranks wait in {awaited}"],
        action=f"Send SIGCONT to pid {absent[0].pid}, and find out what stopped it."
        if stopped
        else f"See what pid {absent[0].pid} on {absent[0].node} is waiting for (py-spy dump), "
        "then restart the job.",
    )
