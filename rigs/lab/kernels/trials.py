"""One trial: a fresh job, agent and diagnosis, two healthy windows, and then a fault or none.

Windows are short and follow each other at once. All else is as under `run --kernels`.
"""

import json
import sys
from contextlib import contextmanager
from typing import NamedTuple

from gpusleuth_core.findings import Cause
from support.children import child
from support.kernel_windows import INJECTED, observe_kernels
from virtual_gpu.machine import Machine

CAUSES = {
    "item": Cause.KERNEL_BLOCKED,
    "helper": Cause.KERNEL_BLOCKED,
    "overlap": Cause.KERNEL_SLOWED,
    "healthy": None,
}
_WINDOW, _PATIENCE = 0.6, 5  # Seconds, and windows.
_TWINS_WINDOWS = 3  # A finding takes two.


class Result(NamedTuple):
    kind: str
    seed: int
    is_right: bool
    slowdown: float  # By the job's own events.
    planted: dict | None
    statuses: list
    windows: list


@contextmanager
def bench(model, seed):
    with Machine(1, 1, model=model, seed=seed) as machine:
        command = sys.executable, "-m", "lab.kernels.job"
        with child(*command, env=machine.environment() | INJECTED) as job:
            yield machine, job


def _names(status, kind, planted):
    source = f"from {planted['operator']} in "
    return (
        status.cause is CAUSES[kind]
        and source in status.summary
        and planted["line"] in status.summary
        and ("Synchronize" in status.summary) == (kind == "item")
    )


def trial(machine, job, kind, seed):
    def ask(order):
        return json.loads(job.ask(order))

    ask(f"job {seed}")
    options = {"more": ["nvml", "cuda"], "host_root": machine.nodes[0].root}
    with observe_kernels(job.pid, _WINDOW, **options) as seen:
        seen.wait_windows(2)
        before, early = ask("pace"), list(seen.changes)
        planted = ask(f"plant {kind}")
        for _ in range(_PATIENCE if planted else _TWINS_WINDOWS):
            seen.wait_windows(1)
            if planted and any(" from aten::" in each.status.summary for each in seen.changes):
                break
        slowdown = ask("pace") / before - 1
    statuses = [change.status for change in seen.changes]
    is_right = not statuses
    if planted:
        is_one = len({(each.name, each.status.cause) for each in seen.changes}) == 1
        is_right = not early and is_one and _names(statuses[-1], kind, planted)
    return Result(kind, seed, is_right, slowdown, planted, statuses, seen.windows())
