"""Squares what reprocessing found with what users were told, so an incident keeps its name."""

from collections.abc import Mapping
from math import inf

from msgspec.structs import replace

from gpusleuth_core.findings import Ending, Finding, Outcome, Phase, Status, Symptom, seconds_of

_WITHDRAWN = Ending(
    Outcome.RECOVERED, "A missing node's reports have come, and do not bear this out."
)
_OF_PACE = {Symptom.SLOWDOWN, Symptom.TAIL_LATENCY}


def _start(status: Status) -> float:
    return seconds_of(status.started_at) if status.started_at else -inf


def _end(status: Status) -> float:
    return seconds_of(status.resolved_at) if status.resolved_at else inf


def _may_be_one(first: Status, second: Status) -> bool:
    if Symptom.INEFFICIENCY in (first.symptom, second.symptom):
        return False  # Its name does not depend on when it began.
    if Symptom.HARDWARE_FAULT in (first.symptom, second.symptom):
        is_alike = (first.symptom, first.culprit) == (second.symptom, second.culprit)
    else:
        is_alike = (first.symptom in _OF_PACE) == (second.symptom in _OF_PACE)
    return is_alike and _start(first) <= _end(second) and _start(second) <= _end(first)


def corrections(
    told: Mapping[str, Finding], found: Mapping[str, Finding], now: float
) -> tuple[list[Finding], dict[str, str]]:
    """What to publish, and the names under which some of `found` go on."""
    pairs = sorted(
        (abs(_start(old.status) - _start(new.status)), new.name, old.name)
        for old in told.values()
        if old.name not in found
        for new in found.values()
        if new.name not in told and _may_be_one(old.status, new.status)
    )
    names: dict[str, str] = {}
    for _, new_name, old_name in pairs:
        if new_name not in names and old_name not in names.values():
            names[new_name] = old_name
    truth = {(name := names.get(n, n)): replace(each, name=name) for n, each in found.items()}
    withdrawn = [
        finding.resolved(now, _WITHDRAWN)
        for name, finding in told.items()
        if name not in truth and finding.status.phase is Phase.ACTIVE
    ]
    return [each for name, each in truth.items() if each != told.get(name)] + withdrawn, names
