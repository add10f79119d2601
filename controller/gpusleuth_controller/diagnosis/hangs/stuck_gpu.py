"""A rank's GPU has stopped short of a collective.

Convicts: its context has failed, it alone has not started the collective, its host waits for it
with no collective queued, or it alone does not look like a GPU that waits.

Acquits: a host that merely waits in another call than its peers do.
"""

from collections.abc import Iterable, Sequence

from gpusleuth_controller.diagnosis.groups.loads import Load
from gpusleuth_controller.diagnosis.groups.stuck import find_stuck
from gpusleuth_controller.diagnosis.hangs.errors import cuda_fault
from gpusleuth_controller.diagnosis.hangs.reasons import Reason, names, whereabouts
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.hypotheses import Change
from gpusleuth_core.findings import Cause


def load_of(rank: RankHistory) -> Load:
    return rank.progress.last_load or Load()


def stuck_gpus(
    culprits: Sequence[RankHistory], sign: str, awaited: str = "", *changes: Change
) -> Reason:
    first, others = culprits[0], [f"the other GPUs wait in {awaited}"] * bool(awaited)
    state = f"never reached {awaited}" if awaited else "is stuck"
    return Reason(
        Cause.GPU_STUCK,
        culprits,
        confidence=90,
        clause=f"the GPU of {names(culprits)} {state}",
        chain=[f"that GPU {sign}", *whereabouts(first), *others],
        action=f"See which kernel pid {first.pid} on {first.node} is in (cuda-gdb, info cuda "
        "kernels), then restart the job. If the same GPU sticks again, drain its node.",
        gpu=first.gpu if len(culprits) == 1 else None,
        changes=changes,
        about=lambda some: stuck_gpus(some, sign, awaited, *changes),
    )


def odd_gpu(
    members: Sequence[RankHistory],
    others: Iterable[RankHistory],
    awaited: str,
    enqueued: Sequence[int] = (),
) -> Reason | None:
    """All `members` may be in the same collective, and the `others` wait elsewhere."""
    if failed := {rank: name for rank in members if (name := cuda_fault(rank))}:
        return stuck_gpus(list(failed), f"has failed with {next(iter(failed.values()))}", awaited)
    loads = dict(enumerate(map(load_of, members)))
    reasons = [
        stuck_gpus([members[s.rank]], s.sign, awaited, Change(s.signal, s.waiting, s.value))
        for s in find_stuck(loads, list(map(load_of, others)), dict(enumerate(enqueued)))
    ]
    return reasons[0]._replace(others=reasons[1:]) if reasons else None
