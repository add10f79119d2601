"""Recordings of real runs, so that accuracy cannot slip unnoticed and old recordings still open."""

from collections import defaultdict

import pytest

from gpusleuth_cli.inquiry import Inquiry
from gpusleuth_core.recordings import read_recording
from lab.replaying import replay
from support.paths import ROOT

RECORDINGS = ROOT / "tests" / "recordings"


def findings_of(recording):
    with Inquiry() as inquiry:
        for arrival in read_recording(recording):
            inquiry.receive(arrival)
    assert not inquiry.has_failed
    return [finding.status for finding in inquiry.findings.values()]


@pytest.mark.parametrize(
    ("workload", "faults"), [("pipeline", 6), ("transformer", 6), ("sharded", 11)]
)
def test_every_fault_of_a_lab_run_is_named_and_nothing_else(workload, faults):
    score = replay(RECORDINGS / "lab" / f"{workload}.truth.json").score
    assert [(trial.is_right, trial.has_right_rank) for trial in score.trials] == [
        (True, True)
    ] * faults
    assert score.false_findings + score.strays == []


def test_two_healthy_nccl_ranks_on_an_h100_agree_and_give_no_finding():
    recording, calls = RECORDINGS / "h100-nccl-healthy.rec", defaultdict(dict)
    for rank in (rank for arrival in read_recording(recording) for rank in arrival.batch.ranks):
        for call in rank.collectives:
            calls[rank.rank][call.communicator, call.sequence] = call.operation, call.bytes
    shared = calls[0].keys() & calls[1].keys()
    assert len(shared) > 1000 and len(calls[0].keys() ^ calls[1].keys()) <= 1
    assert all(calls[0][place] == calls[1][place] for place in shared)
    assert findings_of(recording) == []


def test_a_neighbour_of_a_job_with_3_ms_steps_whose_threads_wait_for_each_other():
    findings = findings_of(RECORDINGS / "fast-steps.rec")
    assert [(f.cause, f.culprit.rank) for f in findings] == [("CPUInterference", 1)]
