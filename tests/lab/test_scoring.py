"""The scorer must be as hard to please as its tables claim."""

import itertools
import math
from collections import Counter

import pytest
from scipy.stats import binomtest

from gpusleuth_core.findings import (
    Cause,
    Phase,
)
from lab.faults import FAULTS
from lab.plans import plans
from lab.scoring import healthy_seconds, score, wilson
from support.lab_runs import fault, run, said

QUOTA, GC, UNKNOWN = Cause.CPU_THROTTLED, Cause.PYTHON_GC, Cause.UNKNOWN


def test_detection_and_cause_are_timed_apart():
    (trial,) = score(run(fault(QUOTA)), [said(21.5, UNKNOWN), said(23, QUOTA)]).trials
    assert (trial.is_right, trial.has_right_rank, trial.was_revised) == (True, True, False)
    assert (trial.to_detection, trial.to_cause) == (1.5, 3)


@pytest.mark.parametrize(
    "reports",
    [
        [],
        [said(22, UNKNOWN)],
        [said(22, GC, alternatives=[QUOTA])],
        [said(22, QUOTA), said(26, GC)],
        [said(15, QUOTA), said(25, QUOTA)],
        [said(33, QUOTA)],
        [said(22, GC), said(28, QUOTA, "second")],
    ],
    ids=["silence", "unknown", "runner-up", "recanted", "too early", "too late", "second guess"],
)
def test_these_are_misses(reports):
    (trial,) = score(run(fault(QUOTA)), reports).trials
    assert not trial.is_right
    assert trial.to_cause == math.inf


def test_a_finding_that_lingers_earns_nothing_from_the_next_fault_unless_it_is_revised():
    truth = run(fault(QUOTA), fault(GC, start=33))
    lingering = [said(22, QUOTA), said(34, QUOTA)]
    assert score(truth, lingering).trials[1].said is None
    assert [t.is_right for t in score(truth, [*lingering, said(37, GC)]).trials] == [True, True]


def test_a_wrong_cause_that_was_taken_back_is_kept_once():
    reports = [said(21, UNKNOWN), said(22, GC), said(23, GC), said(24, QUOTA)]
    (trial,) = score(run(fault(QUOTA)), reports).trials
    assert (trial.is_right, [status.cause for status in trial.retracted]) == (True, [GC])


def test_silence_earns_no_rank_where_none_is_to_blame():
    episode = fault(QUOTA)
    assert score(run(episode), []).trials[0].has_culprit
    episode.injections[0].rank = None
    assert not score(run(episode), []).trials[0].has_culprit


def test_two_faults_at_once_must_both_be_mentioned():
    def is_right(*reports):
        return score(run(fault(QUOTA, GC)), reports).trials[0].is_right

    assert not is_right(said(22, GC))
    assert is_right(said(22, GC, alternatives=[QUOTA]))
    assert is_right(said(22, GC), said(23, QUOTA, "second"))


def test_extra_findings_during_a_fault_are_counted():
    result = score(run(fault(QUOTA)), [said(22, QUOTA), said(24, GC, "b"), said(25, QUOTA, "c")])
    assert [report.name for report in result.strays] == ["b"]
    assert result.trials[0].repeats == 1


def test_a_fault_that_did_not_bite_is_neither_a_trial_nor_healthy_time():
    truth = run(fault(QUOTA, delay=0.09))
    result = score(truth, [said(22, GC)])
    assert result.trials == result.false_findings == []
    assert healthy_seconds(truth) == 60 - 7 - 5


def test_a_finding_in_healthy_or_innocent_time_is_false_once():
    reports = [said(5, GC), said(9, GC, phase=Phase.RESOLVED), said(22, UNKNOWN, "second")]
    result = score(run(fault(None, delay=0.02)), reports)
    assert [report.at for report in result.false_findings] == [5, 22]


def test_the_real_delay_is_measured_against_the_seconds_nearby():
    def seconds_of(at):
        return (0.1 if at < 40 else 0.2) * (1.3 if 20 <= at < 27 else 1)

    assert run(fault(QUOTA), seconds_of=seconds_of).delay(20, 27) == pytest.approx(0.3, abs=0.01)


def test_a_job_that_never_steps_again_is_delayed():
    assert run(fault(QUOTA), until=20).delay(20, 27) > 10


def test_a_run_is_spoiled_by_busy_outsiders():
    assert run(outside_cores=0.3).was_disturbed
    assert not run(outside_cores=0.2).was_disturbed


@pytest.mark.parametrize(("right", "count"), [(0, 5), (7, 10), (143, 150), (20, 20)])
def test_intervals_agree_with_scipy(right, count):
    interval = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson(right, count) == pytest.approx(tuple(interval), abs=1e-4)


def test_a_seed_deals_the_same_campaign_with_every_cause_and_no_tuning_workload():
    campaign = list(itertools.islice(plans("heldout", 7), 36))
    assert campaign == list(itertools.islice(plans("heldout", 7), 36))
    assert campaign != list(itertools.islice(plans("heldout", 8), 36))
    turns = Counter(cause for plan in campaign for e in plan.episodes for cause in e.causes)
    assert turns.keys() == {fault.cause for fault in FAULTS.values()}
    assert min(turns.values()) >= 10
    tuned_on = {plan.workload for plan in itertools.islice(plans("tuning", 7), 36)}
    assert tuned_on.isdisjoint(plan.workload for plan in campaign)
