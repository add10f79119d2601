"""Divides the blame for a stop among culprits that do not depend on each other.

A few ranks that each keep the others waiting get a finding each. All the ranks of a node have that
node in common, and most of a job's ranks have the job in common, so those share one.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpusleuth_controller.diagnosis.hangs.reasons import Reason
from gpusleuth_controller.diagnosis.history.ranks import RankHistory, gpus_of
from gpusleuth_controller.diagnosis.hypotheses import culprit_in_common
from gpusleuth_core.findings import Culprit

MOST_FINDINGS = 8


def culprit_of(reason: Reason) -> Culprit:
    culprit = reason.place or culprit_in_common(reason.culprits)
    return replace(culprit, nic=reason.nic, gpu=reason.gpu)


def key_of(culprit: Culprit) -> str:
    return f"{culprit.node}/{culprit.pid}"


def _parts(reason: Reason, ranks: Sequence[RankHistory]) -> list[Reason]:
    if not (reason.about and 1 < len(reason.culprits) <= gpus_of(ranks) / 2):
        return [reason]
    sizes, by_node = Counter(rank.node for rank in ranks), defaultdict(list)
    for rank in reason.culprits:
        by_node[rank.node].append(rank)
    parts: list[list[RankHistory]] = []
    for node, histories in by_node.items():
        parts += [histories] if len(histories) == sizes[node] else [[rank] for rank in histories]
    return list(map(reason.about, parts)) if len(parts) <= MOST_FINDINGS else [reason]


def independent(reason: Reason, ranks: Sequence[RankHistory]) -> dict[str, Reason]:
    """By the key of each one's culprit."""
    reasons: dict[str, Reason] = {}
    for each in (reason, *reason.others[: MOST_FINDINGS - 1]):
        for part in _parts(each, ranks):
            reasons.setdefault(key_of(culprit_of(part)), part)
    return reasons
