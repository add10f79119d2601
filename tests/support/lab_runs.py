"""Made-up runs of the lab, for tests of its scoring."""

from gpusleuth_core.findings import (
    Alternative,
    Culprit,
    Impact,
    Phase,
    Severity,
    Status,
    Symptom,
)
from lab.scoring import Report
from lab.truth import Episode, Injection, Load, Step, Truth


def fault(*causes, start=20, delay=0.5):
    injections = [Injection("fault", cause, 1, 0.5) for cause in causes]
    return Episode(injections, "steady", start, start + 7, delay)


def run(*episodes, seconds_of=lambda at: 0.1, until=60, outside_cores=0.0):
    steps, at = [], 0.0
    while at < until:
        steps.append(Step("train", at, at := at + seconds_of(at)))
    loads = [Load(0, 5, 0), Load(60, 5 + 60 * outside_cores, 0)]
    return Truth("mlp", 2, 0, 60, list(episodes), steps, loads)


def said(at, cause, name="first", rank=1, phase=Phase.ACTIVE, alternatives=()):
    status = Status(
        phase=phase,
        symptom=Symptom.SLOWDOWN,
        cause=cause,
        severity=Severity.WARNING,
        confidence=90,
        summary="",
        culprit=Culprit(rank=rank),
        impact=Impact(),
        chain=[],
        evidence=[],
        alternatives=[Alternative(each, 20) for each in alternatives],
        action="",
    )
    return Report(at, name, status)
