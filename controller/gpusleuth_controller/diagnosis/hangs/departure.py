"""A rank ended before its job was done.

Convicts: it failed, or it ended in any way while the others needed it: afterwards their collectives
failed or went on waiting. Ranks that fail with the same error share the blame. SIGTERM is no excuse
if it came to one rank or pod alone, and the others failed without being told to stop.

Acquits: a job whose ranks all end well, or that was told to stop, unless it was killed for lack of
memory. So does a wait that the rank gave up, or a connection that it lost: it is then a victim.
"""

import re
from collections.abc import Sequence

from gpusleuth_controller.diagnosis.hangs.deaths import (
    account_of,
    death_of,
    has_counted_a_kill,
    killed_for_memory_at,
)
from gpusleuth_controller.diagnosis.hangs.errors import cuda_fault
from gpusleuth_controller.diagnosis.hangs.reasons import (
    Reason,
    activity_of,
    is_waiting,
    names,
    was_waiting,
)
from gpusleuth_controller.diagnosis.hangs.stall import AMONG_PEERS, has_excuse
from gpusleuth_controller.diagnosis.history.progress import Call, Exit
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.stalls import is_by_a_peer
from gpusleuth_core.findings import Cause, DeathReason, Symptom

_CLOCK_ERROR = 0.25
_MAY_END_A_WAIT = re.compile(r"Time[dD]?[oO]ut|^Dist|::")  # Classes of exception.
_TOLD_ALONE = (
    "Find what told it to stop, and not the other ranks: a deleted pod, a failed liveness probe, "
    "or a daemon such as earlyoom. Then restart the job."
)


def _precedence(ended: Exit) -> float:
    """A launcher stops the others in answer to a failure, so in doubt the failure came first."""
    return ended.at + _CLOCK_ERROR * ended.was_asked


def _refused_call(rank: RankHistory) -> Call | None:
    """Once its watchdog has aborted, any call is refused."""
    call = rank.progress.failed
    return call if call and call.is_refused and not rank.progress.has_aborted else None


def is_victim(rank: RankHistory) -> bool:
    has_failed = rank.progress.failed is not None and not _refused_call(rank)
    return has_failed or is_by_a_peer(rank.progress.death)


def _ends(ranks: Sequence[RankHistory]) -> list[tuple[Exit, RankHistory]]:
    """The first comes first."""
    ends = [(end, rank) for rank in ranks if (end := rank.progress.exit)]
    return sorted(ends, key=lambda pair: _precedence(pair[0]))


def _is_left_waiting(rank: RankHistory) -> bool:
    """A wait through PyTorch's store is no collective, and shows only in the stack."""
    is_leaving = rank.progress.exit or "destroy_process_group" in rank.progress.stack
    stands_among_peers = not is_leaving and activity_of(rank) in AMONG_PEERS
    return is_waiting(rank) or (stands_among_peers and not has_excuse(rank))


def _suffers(rank: RankHistory, first: Exit) -> bool:
    ended = rank.progress.exit
    if rank.first_heard_at > first.at + _CLOCK_ERROR:  # It belongs to the next attempt.
        return False
    if ended is None:
        return is_victim(rank) or _is_left_waiting(rank)
    if ended.code == 0 or (ended.signal and ended.signal == first.signal):
        return False
    return is_victim(rank) or (ended.code, ended.signal) != (first.code, first.signal)


def _has_its_own_reason(rank: RankHistory) -> bool:
    """Its last stack may be old, and a call may be open while it does something else."""
    if (death := rank.progress.death) is None:
        return False
    if death.reason is DeathReason.EXCEPTION:
        return not _MAY_END_A_WAIT.search(death.exception)
    return death.reason not in (DeathReason.NCCL_ERROR, DeathReason.CUDA_ERROR)


def has_given_up(ranks: Sequence[RankHistory], overdue_at: float) -> bool:
    """The first to end only answered a long wait, or a connection that no exit accounts for."""
    ends = _ends(ranks)
    first, rank = ends[0]
    if first.was_asked or not (first.signal == "SIGABRT" or first.code):
        return False
    if is_victim(rank):  # A culprit that raised takes longer to end than its peers take to notice.
        return all(is_victim(t) or (end.was_asked and end.at > first.at) for end, t in ends)
    is_own_fault = _refused_call(rank) or _has_its_own_reason(rank)
    return first.at > overdue_at and was_waiting(rank) and not is_own_fault


def _killed_for_memory(ends: Sequence[tuple[Exit, RankHistory]]) -> list[RankHistory]:
    """The kernel may kill a whole container. It chooses one process, and logs that one first.

    Without its log, any of those that were killed in that cgroup may be the one.
    """
    killed = [(end, rank) for end, rank in ends if end.signal == "SIGKILL"]
    times = {t: at for _, t in killed if (at := killed_for_memory_at(t, t.pid)) is not None}
    logged = sorted(times, key=times.__getitem__)
    return logged or [rank for end, rank in killed if has_counted_a_kill(rank, end)]


def _pod(rank: RankHistory) -> tuple[str, str]:
    return rank.node, rank.member.pod


def _was_told_alone(ranks: Sequence[RankHistory], first: Exit, culprit: RankHistory) -> bool:
    """A cancellation reaches every pod. Ctrl-C and a closed terminal are always meant as one.

    Only each pod's first end counts, because its launcher answers a failure by stopping the rest.
    """
    if "SIGTERM" not in (first.after, first.signal):
        return False
    pods = {_pod(rank) for rank in ranks}
    others = [t for t in ranks if t is not culprit]
    if len(pods) > 1:
        pods.remove(_pod(culprit))
    firsts = {_pod(t): (end, t) for end, t in reversed(_ends(others))}
    return pods <= firsts.keys() and all(
        is_victim(rank) and not end.was_asked for end, rank in map(firsts.__getitem__, pods)
    )


def _has_failed_by_itself(
    ranks: Sequence[RankHistory], first: Exit, culprit: RankHistory, is_overdue: bool
) -> bool:
    """With no victim to show for it. A crash on the way out, after the work is done, is none."""
    if first.was_asked or first.signal == "SIGKILL":
        return False
    others = [rank.progress.exit for rank in ranks if rank is not culprit]
    if culprit.progress.death:  # The others may be about to raise the same.
        return is_overdue or all(others)
    return all(e and e.code != 0 for e in others)


def _after_the_work(ranks: Sequence[RankHistory], is_overdue: bool) -> Reason | None:
    """Some have finished, and one that still had work to do, such as the last save, has failed."""
    rest = [t for t in ranks if not (t.progress.exit and t.progress.exit.code == 0)]
    ends = _ends(rest)
    is_explained = any(_has_its_own_reason(t) for _, t in ends) or _killed_for_memory(ends)
    return departure(rest, is_overdue) if is_explained else None


def departure(ranks: Sequence[RankHistory], is_overdue: bool) -> Reason | None:
    """An end that was asked for counts only if the others wait too long, or fail untold."""
    if not (ends := [(end, rank) for end, rank in _ends(ranks) if not is_victim(rank)]):
        return None
    first, culprit = ends[0]
    killed = _killed_for_memory(ends)
    culprit = killed[0] if culprit in killed else culprit
    death = None if first.code == 0 else death_of(culprit, culprit.progress.exit or first)
    is_told = death and culprit.progress.death
    alike = [t for _, t in ends if t is not culprit and is_told and t.progress.death == death]
    if culprit in killed and killed_for_memory_at(culprit, culprit.pid) is None:
        alike = killed[1:]
    is_told_alone = _was_told_alone(ranks, first, culprit)
    if is_told_alone:  # With the rest of its pod.
        alike = [t for end, t in ends[1:] if end.was_asked and _pod(t) == _pod(culprit)]
    victims = [t for t in ranks if t is not culprit and t not in alike and _suffers(t, first)]
    if first.was_asked:
        victims = [t for t in victims if is_told_alone or (is_overdue and is_waiting(t))]
    elif first.code == 0:
        victims = [t for t in victims if is_victim(t) or (is_overdue and _is_left_waiting(t))]
    if not (victims or alike or culprit in killed):
        if first.code == 0 and not first.was_asked:
            return _after_the_work(ranks, is_overdue)
        if not _has_failed_by_itself(ranks, first, culprit, is_overdue):
            return None
        alike = [t for end, t in ends if t is not culprit and end.code != 0]
    culprits = [culprit, *alike]
    how, action = account_of(first, death)
    error, failed = cuda_fault(culprit), victims[0].progress.failed if victims else None
    chain = [f"its GPU failed with {error}"] if error else []
    refused = _refused_call(culprit)
    when = (
        f"after NCCL refused {refused}"
        if refused
        else "before any collective of its own had failed"
    )
    chain.append(f"{names(culprits)} {how}, {when}")
    if victims:
        chain.append(
            f"{names(victims)} then failed in {failed}" if failed else "the others cannot go on"
        )
        action += " The other ranks' errors only follow from it."
    if first.was_asked and culprit not in killed:
        how += f" after {first.after}" * bool(first.after and first.after != first.signal)
        action = _TOLD_ALONE
    elif first.code == 0:
        action = (
            "See why it left early: ranks with unequal numbers of batches are the usual reason."
        )
    return Reason(
        Cause.RANK_EXITED,
        culprits,
        confidence=95,
        clause=f"{names(culprits)} {how}",
        chain=chain if ranks[1:] else [*chain[:-1], f"it {first}"],
        action=action,
        symptom=Symptom.CRASH,
        death=death.reason if death else None,
    )
