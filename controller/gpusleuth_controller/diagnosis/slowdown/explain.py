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
from gpusleuth_controller.diagnosis.cases import Case, Charge, Depth, culprit_in_common
from gpusleuth_controller.diagnosis.history.trails import Ranks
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

_Examiner = Callable[[Case], Charge | None]


class Verdict(NamedTuple):
    case: Case  # Of the most suspect rank.
    culprit: Culprit
    stands_out: bool  # The other ranks wait for it.
    charge: Charge | None
    confidence: int
    alternatives: list[Alternative]
    also: Charge | None = None  # A second fault, on another rank.

    @property
    def cause(self) -> Cause:
        return self.charge.cause if self.charge else Cause.UNKNOWN

    @property
    def is_measured(self) -> bool:
        return bool(self.charge and self.charge.is_measured)


@cache
def _examiners(only_indicated: bool) -> list[_Examiner]:
    modules = modules_in("gpusleuth_controller.diagnosis.slowdown.causes")
    return [
        each.examine for each in modules if hasattr(each, "HAS_INDICATORS") or not only_indicated
    ]


def _charges(case: Case, *, only_indicated: bool = False) -> list[Charge]:
    return _charges_by(_examiners(only_indicated), case)


def _charges_by(examiners: Sequence[_Examiner], case: Case) -> list[Charge]:
    if case.slowdown.lost_per_step <= 0:
        return []
    is_held = case.slowdown.is_held_alike
    charges = [
        charge
        for examine in examiners
        if (charge := examine(case))
        if case.has_baseline
        or charge.is_by_outsider
        or (is_held and charge.cause is Cause.CPU_THROTTLED)
    ]
    charges += [] if case.has_baseline else _beside_a_peers_past(examiners, case)
    return [_within_the_hosts_part(case, each) for each in charges] if case.devices else charges


def _within_the_hosts_part(case: Case, charge: Charge) -> Charge:
    """A host that runs ahead of its GPU can lose much time and delay nothing."""
    if charge.cause not in _OF_THE_HOST or case.slowdown.is_held_alike:
        return charge
    if charge.blames_nobody:  # Each host adds its part.
        parts = (max(each.host_part(), 0) for each in (case, *case.others))
        return charge._replace(explained=min(charge.explained, sum(parts)))
    return charge._replace(explained=min(charge.explained, case.host_part()))


def _beside_a_peers_past(examiners: Sequence[_Examiner], case: Case) -> list[Charge]:
    """Host faults of a rank that was unheard whenever the job was healthy."""
    past = next((other.before for other in case.others if other.has_baseline), None)
    if past is None or case.peer:
        return []
    # Only a pipeline's first stage reads its input, so its peers' use of the disk says nothing.
    causes = (Cause.PYTHON_GC,) if case.trail.is_stage else (Cause.PYTHON_GC, *SLOW_THE_LOADER)
    beside = dataclasses.replace(case, borrowed=past)
    charges = (examine(beside) for examine in examiners)
    return [each for each in charges if each and each.cause in causes]


def rests_on_one_sample(verdict: Verdict) -> bool:
    """One stall can fall in a spell of a slow processor, and is then not the cause of the spell."""
    case, charge = verdict.case, verdict.charge
    if charge is None or len(case.slowdown.samples) < 2:
        return False
    accusers = [each for each in _examiners(False) if (k := each(case)) and k.cause is charge.cause]

    def holds_without(sample: Sample) -> bool:
        slowdown = dataclasses.replace(case.slowdown, left_out=sample)
        return any(
            other.cause is charge.cause
            and other.explained >= thresholds.SURVIVING_SHARE * min(charge.explained, 1)
            for other in _charges_by(accusers, dataclasses.replace(case, slowdown=slowdown))
        )

    return not all(map(holds_without, case.slowdown.samples))


def _hidden_faults(cases: Sequence[Case]) -> list[Charge]:
    """Those of ranks that would delay the job too, but for a slower one."""

    def growth(case: Case) -> float:
        before, during = case.before.own_time(), case.during.own_time()
        return during - before if before and during and not case.stands_out else 0

    slowed = heapq.nlargest(_OTHERS_EXAMINED, cases, key=growth)
    return [
        charge
        for case in slowed
        if growth(case) > thresholds.SMALLEST_SHARE * case.slowdown.usual
        for charge in _charges(case)
        if charge.is_measured and charge.cause not in _FELT_BY_ALL
        if charge.explained * case.slowdown.lost_per_step > growth(case) / 2
    ]


def _confidence(charge: Charge) -> int:
    correlation = 0.5 if charge.correlation is None else max(charge.correlation, 0)
    return round(98 * math.sqrt(min(max(charge.explained, 0), 1)) * (0.7 + 0.3 * correlation))


def _stated(confidence: int) -> int:
    """A cause that has convicted has also beaten the others, and is wrong about half as often."""
    return (100 + confidence) // 2


def _standing(charge: Charge) -> tuple[int, int, float]:
    return charge.depth, _confidence(charge), charge.explained


def _convictions(charges: Sequence[tuple[Case, Charge]]) -> list[tuple[Case, Charge]]:
    """Those that account for enough alone or, failing that, two faults on one rank together."""
    timely = [
        (case, charge)
        for case, charge in charges
        if charge.correlation is None or charge.correlation >= thresholds.WEAKEST_CORRELATION
    ]
    alone = [
        (case, charge) for case, charge in timely if charge.explained >= thresholds.CONVICTING_SHARE
    ]
    if any(charge.is_measured for _, charge in alone):
        return alone
    parts = [
        (c, k) for c, k in timely if k.is_measured and k.explained >= thresholds.SMALLEST_SHARE
    ]

    by_rank = defaultdict(list)
    for case, charge in parts:
        by_rank[case.trail].append(charge)

    def jointly(case: Case) -> float:
        own = by_rank[case.trail]
        # A phase and the reason for its length are the same time, told twice.
        is_told_twice = any(k.cause in SLOW_THE_LOADER for k in own)
        return sum(k.explained for k in own if not (is_told_twice and k.depth is Depth.PHASE))

    together = [(c, k) for c, k in parts if jointly(c) >= thresholds.JOINT_SHARE]
    return together or [(c, k) for c, k in parts if _is_all_but_the_processor(c, k)] or alone


def _is_all_but_the_processor(case: Case, charge: Charge) -> bool:
    """A host fault that is grave by itself, while the processor has slowed as well."""
    is_grave = charge.explained * (case.slowdown.ratio - 1) >= thresholds.GRAVE_FAULT
    computing = (case.extra_computing() or 0) / case.slowdown.lost_per_step
    is_the_rest = charge.explained + computing >= thresholds.WHOLE_SHARE
    return case.stands_out and charge.cause in SLOW_THE_LOADER and is_grave and is_the_rest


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
    cases = {
        trail: Case(trail, slowdown, kind, peer, devices=devices, position=ranks.positions[trail])
        for trails in groups
        for trail in trails
    }
    suspects, sampled, leads, others = ([cases[t] for t in trails] for trails in groups)
    is_few = len(ranks) <= FEW_RANKS
    for case in cases.values():
        case.cohort = [*sampled, *others, *suspects[: None if is_few else 1]]
    for suspect in suspects:
        suspect.stands_out = True
    charges = [(case, charge) for case in suspects for charge in _charges(case)]
    charges += _common_charges(sampled) if len(leads) < len(ranks) else []
    for lead in leads:
        known = {charge.cause for case, charge in charges if case is lead}
        found = _charges(lead, only_indicated=not is_few)
        charges += [(lead, charge) for charge in found if charge.cause not in known]
    examined = [*suspects, *others[:_OTHERS_EXAMINED]] if suspects else sampled
    return _settle(examined, suspects, charges, ranks.heard(slowdown.end))


def _common_charges(sampled: Sequence[Case]) -> list[tuple[Case, Charge]]:
    """They stand for a whole job, so what only one of them suffers is chance."""
    first = _charges(sampled[0]) if sampled else []
    if not any(charge.explained >= thresholds.SMALLEST_SHARE for charge in first):
        return []
    charges = [(sampled[0], charge) for charge in first]
    charges += [(case, charge) for case in sampled[1:] for charge in _charges(case)]
    grave = Counter(k.cause for _, k in charges if k.explained >= thresholds.SMALLEST_SHARE)
    return [(case, k) for case, k in charges if 2 * grave[k.cause] > len(sampled)]


def _settle(
    cases: Sequence[Case], suspects: Sequence[Case], charges: list[tuple[Case, Charge]], ranks: int
) -> Verdict:
    """`cases` are those that were examined, of so many ranks that are heard."""
    charges.sort(key=lambda pair: _standing(pair[1]), reverse=True)
    if lacks_ranks := ranks < cases[0].trail.member.world_size:
        charges = [(c, k) for c, k in charges if not (_is_loose(k) and _waits_too(c))]
    convictions = _convictions(charges)
    if convictions:
        case, best = convictions[0]
        comparable = best.explained / 2
        alike = [(c, k) for c, k in convictions if (k.cause, k.depth) == (best.cause, best.depth)]
        if (strongest := max(alike, key=lambda pair: pair[1].strength))[1].strength > best.strength:
            case, best = strongest
        faintest = thresholds.FAINTER_LINK * best.strength
        guilty = [c for c, k in alike if k.explained > comparable and k.strength > faintest] or [
            case
        ]
        trails = [c.trail for c in (guilty if best.is_local else case.cohort)]
        trails += [trail for trail in best.fellows if trail not in trails]
        if best.nic and case.devices:  # A node's GPUs share its ports, whichever feels it most.
            nodes = {trail.node for trail in trails}
            trails = [trail for node in sorted(nodes) for trail in case.devices.ranks.by_node[node]]
        culprit = culprit_in_common(trails)
        # Of a part of the job, what those in sight have in common means nothing.
        if best.blames_nobody or (lacks_ranks and not best.is_local):
            culprit = Culprit()
        if culprit.node:
            culprit = replace(culprit, nic=best.nic, gpu=best.gpu if len(guilty) == 1 else None)
        confidence = min(_stated(_confidence(best)), best.most_confidence)
        verdict = Verdict(case, culprit, bool(suspects), best, confidence, [])
    else:
        suspects = [suspect for suspect in suspects if not (lacks_ranks and _waits_too(suspect))]
        culprit = culprit_in_common([each.trail for each in suspects if not each.is_crowded_out])
        likeliest = suspects[0] if suspects else max(cases, key=lambda c: c.extra_computing() or 0)
        confidence = 50 if suspects else 30
        verdict = Verdict(likeliest, culprit, bool(suspects), None, confidence, [])
    hidden = sorted(_hidden_faults(cases) if suspects else [], key=_standing, reverse=True)
    alternatives = _alternatives(verdict, [*(k for _, k in charges), *hidden])
    return verdict._replace(alternatives=alternatives, also=next(iter(hidden), None))


def _is_loose(charge: Charge) -> bool:
    return charge.is_local and charge.depth <= Depth.PHASE


def _waits_too(case: Case) -> bool:
    """Then a rank that is out of sight may be slower still."""
    return case.extra_waiting() > thresholds.SMALLEST_SHARE * case.slowdown.lost_per_step


def _alternatives(verdict: Verdict, charges: Sequence[Charge]) -> list[Alternative]:
    """They share what confidence the verdict leaves."""
    # Beside a grave fault, a lesser one is still worth knowing if it costs a tenth of a usual step.
    smallest = thresholds.SMALLEST_SHARE / 2 / max(verdict.case.slowdown.ratio - 1, 1)
    is_whole = verdict.charge and verdict.charge.explained >= thresholds.WHOLE_SHARE
    is_told_already = is_whole and verdict.cause in SLOW_THE_LOADER
    others = {
        charge.cause: _confidence(charge)
        for charge in reversed(charges)
        if charge.cause is not verdict.cause and charge.explained >= smallest
        if not (charge.depth is Depth.PHASE and is_told_already)
    }
    scale = (100 - verdict.confidence) / max(sum(others.values()), 100)
    ranked = sorted(others, key=others.__getitem__, reverse=True)
    return [Alternative(cause, max(round(others[cause] * scale), 1)) for cause in ranked]
