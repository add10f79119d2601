"""Ranks made their usual calls, but in orders that leave each waiting for another.

Convicts: every rank waits in a call that one of its members has not made. The culprits are those
who wait in a collective apart from a majority.

Acquits: a call that has all its members, which may yet finish, and a rank that is busy beside an
asynchronous call. A lost message can look the same, so the network is examined first.
"""

from collections import defaultdict
from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.reasons import Reason, names, whereabouts
from gpusleuth_controller.diagnosis.hangs.stall import has_excuse
from gpusleuth_controller.diagnosis.history.progress import Call
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.slowdown.shortlist import spread
from gpusleuth_core.columns.summariser import POINT_TO_POINT
from gpusleuth_core.findings import Cause

_MOST_EXAMINED = 128  # Ranks, once the hang has its finding.


def _none_can_finish(ranks: Sequence[RankHistory]) -> bool:
    calls = [call for rank in ranks for call in rank.progress.unfinished.values()]
    hindmost: dict[tuple[str, str], int] = {}
    for rank in ranks:
        for group, number in rank.progress.entered.items():
            hindmost[group] = min(hindmost.get(group, number), number)
    has_both_ends = {call.collective.operation for call in calls} >= POINT_TO_POINT

    def lacks_a_member(call: Call) -> bool:
        if call.collective.operation in POINT_TO_POINT:
            return not has_both_ends
        return call.is_comparable and hindmost.get(call.place[:2], call.place[2]) < call.place[2]

    return all(map(lacks_a_member, calls))


def deadlock(ranks: Sequence[RankHistory], *, is_known: bool) -> Reason | None:
    if not (all(rank.progress.unfinished for rank in ranks) and _none_can_finish(ranks)):
        return None
    if any(map(has_excuse, spread(ranks, _MOST_EXAMINED) if is_known else ranks)):
        return None
    by_call = defaultdict(list)
    for rank in ranks:
        by_call[str(max(rank.progress.unfinished.values(), key=lambda c: c.at))].append(rank)
    if len(by_call) < 2:
        return None
    (odd_call, odd), *_, (call, common) = sorted(by_call.items(), key=lambda pair: len(pair[1]))
    is_minority = len(odd) + len(common) == len(ranks) and len(odd) < len(common)
    # A rank that gathers from all the others waits apart from them, and is innocent.
    is_pairwise = any(
        each.collective.operation in POINT_TO_POINT for each in odd[0].progress.unfinished.values()
    )
    return Reason(
        Cause.COLLECTIVE_MISMATCH,
        odd if is_minority and not is_pairwise else [],
        confidence=85,
        clause=f"{names(odd)} waits in {odd_call}, and {names(common)} in {call}",
        chain=[*whereabouts(odd[0]), "every rank waits for a call that another cannot reach"],
        action="Make all ranks call their collectives in one order, and pair each recv with a "
        "send that comes first. The node is not to blame.",
    )
