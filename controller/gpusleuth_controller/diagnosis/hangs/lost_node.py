"""A node or a pod was lost while the other ranks need it.

Convicts: the cluster evicted or preempted a pod whose ranks then ended, or a node fell silent just
as the job stopped, and every rank that is still heard waits or has lost a connection.

Acquits: an agent that said that it was stopping, and one that fell silent while the job went on,
unless Kubernetes has lost its node too. That is lost coverage, and if the job then stops, nothing
is known of the reason.
"""

from collections.abc import Callable, Sequence
from functools import partial

from gpusleuth_controller.diagnosis.hangs.reasons import Reason, names
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import Cause, DeathReason, Symptom

_TAKEN = {"Evicted": DeathReason.EVICTED, "Preempted": DeathReason.PREEMPTED}
_SURVIVORS = "the other ranks cannot go on without it"


def _has_finished(rank: RankHistory) -> bool:
    ended = rank.progress.exit
    return ended is not None and ended.code == 0 and not ended.was_asked


def disrupted(gone: Sequence[RankHistory], disruptions: Sequence[Disruption]) -> Reason | None:
    """`gone` have ended or are no longer heard."""
    reasons = {(each.pod, each.node): each.reason for each in disruptions}
    hit = [t for t in gone if (t.member.pod, t.node) in reasons and not _has_finished(t)]
    if not hit:
        return None
    pod, node = hit[0].member.pod, hit[0].node
    if (taken := _TAKEN.get(reasons[pod, node])) is None:
        silent = [rank for rank in hit if not rank.progress.exit]
        return _lost(silent, 98, "Kubernetes says that {} is not ready".format) if silent else None
    clause = f"pod {pod} on {node} was {taken.lower()}"
    remedy = "a higher priority" if taken is DeathReason.PREEMPTED else "a PodDisruptionBudget"
    action = f"Restart the job. The pod's events say why; {remedy} may prevent it."
    chain = [clause, f"{names(hit)} has gone, and {_SURVIVORS}"]
    return Reason(
        Cause.NODE_LOST, hit, 98, clause, chain, action, symptom=Symptom.CRASH, death=taken
    )


def _lost(silent: Sequence[RankHistory], confidence: int, sign: Callable[[str], str]) -> Reason:
    node = silent[0].node
    clause = f"{names(silent)} has been lost with its node"
    action = f"Check {node} (kubectl describe node, its console), and restart the job without it."
    about = partial(_lost, confidence=confidence, sign=sign)
    chain = [sign(node), _SURVIVORS]
    return Reason(Cause.NODE_LOST, silent, confidence, clause, chain, action, about=about)


def vanished(silent: Sequence[RankHistory], since: float, leeway: float) -> Reason | None:
    """For a job whose other ranks all wait or have failed. It stopped at `since`."""
    sudden = [t for t in silent if not t.home.is_unwatched and abs(t.heard_until - since) <= leeway]
    return _lost(sudden, 85, "{} fell silent as the job stopped".format) if sudden else None


def out_of_sight(silent: Sequence[RankHistory]) -> Reason:
    who = names(silent) if silent else "some of its ranks"
    clause = f"every rank that is watched waits, and nothing is heard of {who}"
    action = "See that an agent runs on each of the job's nodes, and that all its pods opted in."
    return Reason(Cause.UNKNOWN, [], 40, clause, [clause], action)
