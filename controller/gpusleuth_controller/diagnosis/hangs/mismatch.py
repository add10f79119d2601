"""Ranks called collectives that do not belong together.

Convicts: calls with the same number in the same group differ in operation or size, or every rank
waits and no two wait in the same place. The culprits are the minority or, in a tie, those whose
call is the less usual one for them.
"""

from collections import defaultdict
from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.reasons import Reason, is_waiting, names, whereabouts
from gpusleuth_controller.diagnosis.history.progress import Call
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.findings import Cause

_SAME_SIZE_ON_ALL = ("all_reduce", "broadcast", "reduce")
ACTION = (
    "Look for a collective behind a condition that differs between ranks, or for tensors of "
    "different shapes. TORCH_DISTRIBUTED_DEBUG=DETAIL checks every call. The node is not to blame."
)
_Party = list[tuple[RankHistory, Call]]


def _parties(ranks: Sequence[RankHistory]) -> list[_Party]:
    places: defaultdict[object, defaultdict[tuple[str, int], _Party]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank in ranks:
        progress = rank.progress
        calls = [*progress.unfinished.values(), *progress.latest.values(), progress.failed]
        for place, call in {c.place: c for c in calls if c and c.is_comparable}.items():
            operation = call.collective.operation
            size = call.collective.bytes if operation in _SAME_SIZE_ON_ALL else 0
            places[place][operation, size].append((rank, call))
    for parties in places.values():
        operations = {operation for operation, _ in parties}
        sizes = {size for _, size in parties} - {0}
        if len(operations) > 1 or len(sizes) > 1:
            return list(parties.values())
    return []


def _deadlocked(ranks: Sequence[RankHistory]) -> list[_Party]:
    """Everyone waits, and some wait in a call that they have never finished before."""
    if not all(rank.progress.unfinished and is_waiting(rank) for rank in ranks):
        return []
    calls = [(rank, max(rank.progress.unfinished.values(), key=lambda c: c.at)) for rank in ranks]
    strange = [(t, call) for t, call in calls if not t.progress.habits[call.form]]
    usual = [(t, call) for t, call in calls if t.progress.habits[call.form]]
    is_apart = strange and usual and not {c.place for _, c in strange} & {c.place for _, c in usual}
    return [strange, usual] if is_apart else []


def mismatch(ranks: Sequence[RankHistory]) -> Reason | None:
    if not (parties := _parties(ranks) or _deadlocked(ranks)):
        return None

    def standing(party: _Party) -> tuple[int, int]:
        return len(party), sum(rank.progress.habits[call.form] for rank, call in party)

    odd, *_, common = sorted(parties, key=standing)
    culprits, others = [rank for rank, _ in odd], [rank for rank, _ in common]
    return Reason(
        Cause.COLLECTIVE_MISMATCH,
        culprits if standing(odd) < standing(common) else [],
        confidence=95,
        clause=f"{names(culprits)} called {odd[0][1]}, and {names(others)} called {common[0][1]}",
        chain=[*whereabouts(culprits[0]), "calls that do not match can never complete"],
        action=ACTION,
    )
