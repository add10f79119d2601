"""Asks every cause about the suspect ranks, and settles on a verdict."""

import dataclasses
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.ranks import Ranks
from gpusleuth_controller.diagnosis.hypotheses import Context, Depth, Hypothesis, culprit_in_common
from gpusleuth_controller.diagnosis.slowdown.devices import Devices, devices_of
from gpusleuth_controller.diagnosis.slowdown.links import SETTLED_SECONDS
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.shortlist import FEW_RANKS, shortlist
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Slowdown
from gpusleuth_core.findings import Alternative, Cause, Culprit
from gpusleuth_core.plugins import modules_in

_OTHERS_EXAMINED = 3
_FELT_BY_ALL = (Cause.NIC_CONTENTION, Cause.NETWORK_FAULT)
SLOW_THE_LOADER = (Cause.CPU_THROTTLED, Cause.DISK_IO, Cause.MEMORY_PRESSURE)
_OF_THE_HOST = (*SLOW_THE_LOADER, Cause.CPU_INTERFERENCE, Cause.DATA_LOADER_STALL, Cause.PYTHON_GC)

_Examiner = Callable[[Context], Hypothesis | None]


class Verdict(NamedTuple):
    context: Context  # Of the most suspect rank.
    culprit: Culprit
    stands_out: bool  # The other ranks wait for it.
    hypothesis: Hypothesis | None
    confidence: int
    alternatives: list[Alternative]
    also: Hypothesis | None = None  # A second fault, on another rank.

    @property
    def cause(self) -> Cause:
        return self.hypothesis.cause if self.hypothesis else Cause.UNKNOWN

    @property
    def is_measured(self) -> bool:
        return bool(self.hypothesis and self.hypothesis.is_measured)


@cache
def _examiners(only_indicated: bool) -> list[_Examiner]:
    modules = modules_in("gpusleuth_controller.diagnosis.slowdown.causes")
    return [
        each.examine for each in modules if hasattr(each, "HAS_INDICATORS") or not only_indicated
    ]


def _hypotheses(context: Context, *, only_indicated: bool = False) -> list[Hypothesis]:
    return _hypotheses_by(_examiners(only_indicated), context)


def _hypotheses_by(examiners: Sequence[_Examiner], context: Context) -> list[Hypothesis]:
    if context.slowdown.lost_per_step <= 0:
        return []
    is_held = context.slowdown.is_held_alike
    hypotheses = [
        hypothesis
        for examine in examiners
        if (hypothesis := examine(context))
        if context.has_baseline
        or hypothesis.is_by_outsider
        or (is_held and hypothesis.cause is Cause.CPU_THROTTLED)
    ]
    hypotheses += [] if context.has_baseline else _beside_a_peers_past(examiners, context)
    return (
        [_within_the_hosts_part(context, each) for each in hypotheses]
        if context.devices
        else hypotheses
    )


def _within_the_hosts_part(context: Context, hypothesis: Hypothesis) -> Hypothesis:
    """A host that runs ahead of its GPU can lose much time and delay nothing."""
    if hypothesis.cause not in _OF_THE_HOST or context.slowdown.is_held_alike:
        return hypothesis
    if hypothesis.blames_nobody:  # Each host adds its part.
        parts = (max(each.host_part(), 0) for each in (context, *context.others))
        return hypothesis._replace(explained=min(hypothesis.explained, sum(parts)))
    return hypothesis._replace(explained=min(hypothesis.explained, context.host_part()))


def _beside_a_peers_past(examiners: Sequence[_Examiner], context: Context) -> list[Hypothesis]:
    """Host faults of a rank that was unheard whenever the job was healthy."""
    past = next((other.before for other in context.others if other.has_baseline), None)
    if past is None or context.peer:
        return []
    # Only a pipeline's first stage reads its input, so its peers' use of the disk says nothing.
    causes = (Cause.PYTHON_GC,) if context.rank.is_stage else (Cause.PYTHON_GC, *SLOW_THE_LOADER)
    beside = dataclasses.replace(context, borrowed=past)
    hypotheses = (examine(beside) for examine in examiners)
    return [each for each in hypotheses if each and each.cause in causes]


def rests_on_one_sample(verdict: Verdict) -> bool:
    """One stall can fall in a spell of a slow processor, and is then not the cause of the spell."""
    context, hypothesis = verdict.context, verdict.hypothesis
    if hypothesis is None or len(context.slowdown.samples) < 2:
        return False
    accusers = [
        each for each in _examiners(False) if (k := each(context)) and k.cause is hypothesis.cause
    ]

    def holds_without(sample: Sample) -> bool:
        slowdown = dataclasses.replace(context.slowdown, left_out=sample)
        return any(
            other.cause is hypothesis.cause
            and other.explained >= thresholds.SURVIVING_SHARE * min(hypothesis.explained, 1)
            for other in _hypotheses_by(accusers, dataclasses.replace(context, slowdown=slowdown))
        )

    return not all(map(holds_without, context.slowdown.samples))


def _hidden_faults(contexts: Sequence[Context]) -> list[Hypothesis]:
    """Those of ranks that would delay the job too, but for a slower one."""

    def growth(context: Context) -> float:
        before, during = context.before.own_time(), context.during.own_time()
        return during - before if before and during and not context.stands_out else 0

    slowed = heapq.nlargest(_OTHERS_EXAMINED, contexts, key=growth)
    return [
        hypothesis
        for context in slowed
        if growth(context) > thresholds.SMALLEST_SHARE * context.slowdown.usual
        for hypothesis in _hypotheses(context)
        if hypothesis.is_measured and hypothesis.cause not in _FELT_BY_ALL
        if hypothesis.explained * context.slowdown.lost_per_step > growth(context) / 2
    ]


def _confidence(hypothesis: Hypothesis) -> int:
    correlation = 0.5 if hypothesis.correlation is None else max(hypothesis.correlation, 0)
    return round(98 * math.sqrt(min(max(hypothesis.explained, 0), 1)) * (0.7 + 0.3 * correlation))


def _stated(confidence: int) -> int:
    """A cause that has convicted has also beaten the others, and is wrong about half as often."""
    return (100 + confidence) // 2


def _standing(hypothesis: Hypothesis) -> tuple[int, int, float]:
    return hypothesis.depth, _confidence(hypothesis), hypothesis.explained


def _convictions(
    hypotheses: Sequence[tuple[Context, Hypothesis]],
) -> list[tuple[Context, Hypothesis]]:
    """Those that account for enough alone or, failing that, two faults on one rank together."""
    timely = [
        (context, hypothesis)
        for context, hypothesis in hypotheses
        if hypothesis.correlation is None
        or hypothesis.correlation >= thresholds.WEAKEST_CORRELATION
    ]
    alone = [
        (context, hypothesis)
        for context, hypothesis in timely
        if hypothesis.explained >= thresholds.CONVICTING_SHARE
    ]
    if any(hypothesis.is_measured for _, hypothesis in alone):
        return alone
    parts = [
        (c, k) for c, k in timely if k.is_measured and k.explained >= thresholds.SMALLEST_SHARE
    ]

    by_rank = defaultdict(list)
    for context, hypothesis in parts:
        by_rank[context.rank].append(hypothesis)

    def jointly(context: Context) -> float:
        own = by_rank[context.rank]
        # A phase and the reason for its length are the same time, told twice.
        is_told_twice = any(k.cause in SLOW_THE_LOADER for k in own)
        return sum(k.explained for k in own if not (is_told_twice and k.depth is Depth.PHASE))

    together = [(c, k) for c, k in parts if jointly(c) >= thresholds.JOINT_SHARE]
    return together or [(c, k) for c, k in parts if _is_all_but_the_processor(c, k)] or alone


def _is_all_but_the_processor(context: Context, hypothesis: Hypothesis) -> bool:
    """A host fault that is grave by itself, while the processor has slowed as well."""
    is_grave = hypothesis.explained * (context.slowdown.ratio - 1) >= thresholds.GRAVE_FAULT
    computing = (context.extra_computing() or 0) / context.slowdown.lost_per_step
    is_the_rest = hypothesis.explained + computing >= thresholds.WHOLE_SHARE
    return context.stands_out and hypothesis.cause in SLOW_THE_LOADER and is_grave and is_the_rest


def judge_slowdown(
    slowdown: Slowdown, kind: int, ranks: Ranks, blamed: Culprit | None = None
) -> Verdict:
    """`blamed` is the culprit of the open finding."""
    devices = devices_of(slowdown, ranks)
    verdict = _judge(slowdown, kind, ranks, blamed, devices)
    if not devices or verdict.is_measured or slowdown.age < SETTLED_SECONDS or not ranks.has_stages:
        return verdict
    # Once no GPU or link is found, a measured cause may stand against a stage whose GPU was busy.
    second = _judge(slowdown, kind, ranks, blamed, dataclasses.replace(devices, doubts_stages=True))
    return second if second.is_measured else verdict


def _judge(
    slowdown: Slowdown, kind: int, ranks: Ranks, blamed: Culprit | None, devices: Devices | None
) -> Verdict:
    """Ranks that only wait are not blamed: their troubles delay nothing."""
    listed = shortlist(slowdown, kind, ranks, blamed, devices)
    groups, peer = (listed.suspects, listed.sampled, listed.leads, listed.others), listed.peer
    contexts = {
        rank: Context(rank, slowdown, kind, peer, devices=devices, position=ranks.positions[rank])
        for histories in groups
        for rank in histories
    }
    suspects, sampled, leads, others = ([contexts[t] for t in histories] for histories in groups)
    is_few = len(ranks) <= FEW_RANKS
    for context in contexts.values():
        context.cohort = [*sampled, *others, *suspects[: None if is_few else 1]]
    for suspect in suspects:
        suspect.stands_out = True
    hypotheses = [
        (context, hypothesis) for context in suspects for hypothesis in _hypotheses(context)
    ]
    hypotheses += _common_hypotheses(sampled) if len(leads) < len(ranks) else []
    for lead in leads:
        known = {hypothesis.cause for context, hypothesis in hypotheses if context is lead}
        found = _hypotheses(lead, only_indicated=not is_few)
        hypotheses += [(lead, hypothesis) for hypothesis in found if hypothesis.cause not in known]
    examined = [*suspects, *others[:_OTHERS_EXAMINED]] if suspects else sampled
    return _settle(examined, suspects, hypotheses, ranks.heard(slowdown.end))


def _common_hypotheses(sampled: Sequence[Context]) -> list[tuple[Context, Hypothesis]]:
    """They stand for a whole job, so what only one of them suffers is chance."""
    first = _hypotheses(sampled[0]) if sampled else []
    if not any(hypothesis.explained >= thresholds.SMALLEST_SHARE for hypothesis in first):
        return []
    hypotheses = [(sampled[0], hypothesis) for hypothesis in first]
    hypotheses += [
        (context, hypothesis) for context in sampled[1:] for hypothesis in _hypotheses(context)
    ]
    grave = Counter(k.cause for _, k in hypotheses if k.explained >= thresholds.SMALLEST_SHARE)
    return [(context, k) for context, k in hypotheses if 2 * grave[k.cause] > len(sampled)]


def _settle(
    contexts: Sequence[Context],
    suspects: Sequence[Context],
    hypotheses: list[tuple[Context, Hypothesis]],
    ranks: int,
) -> Verdict:
    """`cases` are those that were examined, of so many ranks that are heard."""
    hypotheses.sort(key=lambda pair: _standing(pair[1]), reverse=True)
    if lacks_ranks := ranks < contexts[0].rank.member.world_size:
        hypotheses = [(c, k) for c, k in hypotheses if not (_is_loose(k) and _waits_too(c))]
    convictions = _convictions(hypotheses)
    if convictions:
        context, best = convictions[0]
        comparable = best.explained / 2
        alike = [(c, k) for c, k in convictions if (k.cause, k.depth) == (best.cause, best.depth)]
        if (strongest := max(alike, key=lambda pair: pair[1].strength))[1].strength > best.strength:
            context, best = strongest
        faintest = thresholds.FAINTER_LINK * best.strength
        guilty = [c for c, k in alike if k.explained > comparable and k.strength > faintest] or [
            context
        ]
        histories = [c.rank for c in (guilty if best.is_local else context.cohort)]
        histories += [rank for rank in best.fellows if rank not in histories]
        if best.nic and context.devices:  # A node's GPUs share its ports, whichever feels it most.
            nodes = {rank.node for rank in histories}
            histories = [
                rank for node in sorted(nodes) for rank in context.devices.ranks.by_node[node]
            ]
        culprit = culprit_in_common(histories)
        # Of a part of the job, what those in sight have in common means nothing.
        if best.blames_nobody or (lacks_ranks and not best.is_local):
            culprit = Culprit()
        if culprit.node:
            culprit = replace(culprit, nic=best.nic, gpu=best.gpu if len(guilty) == 1 else None)
        confidence = min(_stated(_confidence(best)), best.most_confidence)
        verdict = Verdict(context, culprit, bool(suspects), best, confidence, [])
    else:
        suspects = [suspect for suspect in suspects if not (lacks_ranks and _waits_too(suspect))]
        culprit = culprit_in_common([each.rank for each in suspects if not each.is_crowded_out])
        likeliest = (
            suspects[0] if suspects else max(contexts, key=lambda c: c.extra_computing() or 0)
        )
        confidence = 50 if suspects else 30
        verdict = Verdict(likeliest, culprit, bool(suspects), None, confidence, [])
    hidden = sorted(_hidden_faults(contexts) if suspects else [], key=_standing, reverse=True)
    alternatives = _alternatives(verdict, [*(k for _, k in hypotheses), *hidden])
    return verdict._replace(alternatives=alternatives, also=next(iter(hidden), None))


def _is_loose(hypothesis: Hypothesis) -> bool:
    return hypothesis.is_local and hypothesis.depth <= Depth.PHASE


def _waits_too(context: Context) -> bool:
    """Then a rank that is out of sight may be slower still."""
    return context.extra_waiting() > thresholds.SMALLEST_SHARE * context.slowdown.lost_per_step


def _alternatives(verdict: Verdict, hypotheses: Sequence[Hypothesis]) -> list[Alternative]:
    """They share what confidence the verdict leaves."""
    # Beside a grave fault, a lesser one is still worth knowing if it costs a tenth of a usual step.
    smallest = thresholds.SMALLEST_SHARE / 2 / max(verdict.context.slowdown.ratio - 1, 1)
    is_whole = verdict.hypothesis and verdict.hypothesis.explained >= thresholds.WHOLE_SHARE
    is_told_already = is_whole and verdict.cause in SLOW_THE_LOADER
    others = {
        hypothesis.cause: _confidence(hypothesis)
        for hypothesis in reversed(hypotheses)
        if hypothesis.cause is not verdict.cause and hypothesis.explained >= smallest
        if not (hypothesis.depth is Depth.PHASE and is_told_already)
    }
    scale = (100 - verdict.confidence) / max(sum(others.values()), 100)
    ranked = sorted(others, key=others.__getitem__, reverse=True)
    return [Alternative(cause, max(round(others[cause] * scale), 1)) for cause in ranked]
