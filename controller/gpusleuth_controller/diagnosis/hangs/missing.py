"""A rank never joined the others.

Convicts: before any collective has finished, some ranks wait to join, and another has not come
that far or has not been seen at all.

Acquits, for ten minutes: a rank that is still at work on its start-up.
"""

from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.reasons import Reason, activity_of, names, whereabouts
from gpusleuth_controller.diagnosis.hangs.stall import is_excused
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.findings import Cause, Culprit
from gpusleuth_core.signals import python
from gpusleuth_core.stacks import Activity

_NUMBERS_SHOWN = 5


def _is_joining(rank: RankHistory) -> bool:
    """NCCL's ranks meet only in their first collective."""
    progress = rank.progress
    is_starting = progress.stall is not None and progress.stall.history == python.STARTING
    is_first = is_starting and not progress.habits and not any(g.completed for g in progress.groups)
    activity = activity_of(rank)
    return activity is Activity.JOINING or (is_first and activity is Activity.COLLECTIVE)


def are_joining(ranks: Sequence[RankHistory]) -> bool:
    return any(map(_is_joining, ranks)) and not any(rank.has_stepped for rank in ranks)


def missing(ranks: Sequence[RankHistory], silence: float) -> Reason | None:
    late = [rank for rank in ranks if not _is_joining(rank)]
    world = max(rank.member.world_size for rank in ranks)
    unseen = sorted(set(range(world)).difference(rank.number for rank in ranks))
    if not (late or unseen) or (late and not unseen and is_excused(late, silence)):
        return None
    waiting = f"{len(ranks) - len(late)} of {world} ranks wait to join"
    if not unseen:
        action = f"See what pid {late[0].pid} on {late[0].node} is waiting for, and its log."
        chain = [*whereabouts(late[0]), waiting]
        return Reason(Cause.RANK_MISSING, late, 90, f"{names(late)} never joined", chain, action)
    numbers = ", ".join(map(str, unseen[:_NUMBERS_SHOWN]))
    more = f" (and {len(unseen) - _NUMBERS_SHOWN} more)" * (len(unseen) > _NUMBERS_SHOWN)
    is_one = len(unseen) == 1 and not late
    return Reason(
        Cause.RANK_MISSING,
        [],
        confidence=85 if is_one else 70,
        clause=f"rank {numbers} never joined" if is_one else f"not all of its {world} ranks joined",
        chain=[f"no watched process is rank {numbers}{more}", waiting],
        action="See whether that rank's pod has started and has opted in, and read its log. Check "
        "WORLD_SIZE against the number of processes.",
        place=Culprit(rank=unseen[0] if is_one else None),
    )
