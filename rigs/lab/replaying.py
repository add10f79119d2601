"""A recorded run, with what today's diagnosis says of it."""

from typing import NamedTuple

import msgspec

from gpusleuth_cli.local.session import LocalSession
from gpusleuth_core.batches import Arrival
from gpusleuth_core.findings import Symptom
from gpusleuth_core.recordings import read_recording
from lab.scoring import Report, Score, score
from lab.truth import Truth


class Run(NamedTuple):
    name: str
    truth: Truth
    arrivals: list[Arrival]
    reports: list[Report]
    score: Score
    waste: list[Report]  # What the job has always lost, which is no fault of the lab's.


def replay(truth_path):
    name = truth_path.name.removesuffix(".truth.json")
    truth = msgspec.json.decode(truth_path.read_bytes(), type=Truth)
    arrivals = list(read_recording(truth_path.with_name(f"{name}.rec")))
    return diagnose(name, truth, arrivals)


def diagnose(name, truth, arrivals):
    reports, changed = [], []
    with LocalSession(on_change=lambda finding, earlier: changed.append(finding)) as session:
        for arrival in arrivals:
            session.receive(arrival)
            reports += [Report(arrival.at, finding.name, finding.status) for finding in changed]
            changed.clear()
    waste = [report for report in reports if report.status.symptom is Symptom.INEFFICIENCY]
    reports = [report for report in reports if report not in waste]
    return Run(name, truth, arrivals, reports, score(truth, reports), waste)
