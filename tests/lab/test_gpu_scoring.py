"""The GPU lab's scorer forgives no innocent rank, and its plans cover what its tables claim."""

import itertools
import math
from types import SimpleNamespace

import msgspec

from gpusleuth_core.findings import Cause, Culprit, Phase
from lab.gpu.plans import plans
from lab.gpu.scoring import outcomes
from lab.gpu.targets import targets
from lab.scoring import score
from lab.truth import Episode, Injection, Setting, Step
from support.lab_runs import fault, run, said

SLOW, STUCK = Cause.GPU_SLOW, Cause.GPU_STUCK


def judged(truth, *reports):
    return outcomes(truth, reports, score(truth, reports))


def test_a_wrong_rank_counts_though_it_was_corrected_or_came_long_after():
    corrected = said(21, SLOW, rank=0), said(23, SLOW)
    late = said(21, SLOW), said(45, SLOW, rank=0)
    for reports in (corrected, late):
        [outcome] = judged(run(fault(SLOW)), *reports)
        assert outcome.trial.is_right and len(outcome.wrong) == 1 and outcome.has_failed


def test_a_wrong_rank_counts_in_a_fault_too_weak_to_be_a_trial():
    [outcome] = judged(run(fault(SLOW, delay=0.05)), said(22, SLOW, rank=0))
    assert not outcome.trial and outcome.has_failed


def test_the_time_runs_until_the_rank_is_named():
    [unnamed] = judged(run(fault(SLOW)), said(21, SLOW, rank=None))
    [named] = judged(run(fault(SLOW)), said(21, SLOW, rank=None), said(24, SLOW))
    assert (unnamed.to_culprit, unnamed.wrong, unnamed.has_failed) == (math.inf, [], True)
    assert (named.to_culprit, named.has_failed) == (4, False)


def test_a_hang_that_becomes_two_findings_fails():
    [outcome] = judged(run(fault(STUCK)), said(22, STUCK), said(27, Cause.RANK_EXITED, "second"))
    assert outcome.trial.is_right and outcome.finding_count == 2 and outcome.has_failed


def test_the_end_of_an_earlier_finding_is_not_held_against_the_next_fault():
    second = Episode([Injection("fault", SLOW, 0, 0.5)], "steady", 31, 38, 0.5)
    reports = said(22, SLOW), said(32, SLOW, phase=Phase.RESOLVED), said(33, SLOW, "next", 0)
    assert not any(outcome.has_failed for outcome in judged(run(fault(SLOW), second), *reports))


def test_a_links_fault_is_its_nodes_and_no_ranks():
    def blaming(**culprit):
        report = said(22, Cause.NETWORK_FAULT)
        status = msgspec.structs.replace(report.status, culprit=Culprit(**culprit))
        link = Episode([Injection("link", Cause.NETWORK_FAULT, None, 0.5, 1)], "steady", 20, 27, 1)
        return judged(run(link), report._replace(status=status))[0]

    assert not blaming(node="node1").has_failed
    assert not blaming(node="node0").is_named
    assert blaming(node="node1", rank=1).wrong


def test_one_late_hang_misses_its_target_and_so_does_what_was_not_measured():
    def met(*named_at):
        hang = Episode([Injection("stuck-gpu", STUCK, 1, 0.5, 0, True)], "hang", 20, 40, 9)
        truth = msgspec.structs.replace(
            run(hang), steps=[Step("", 0, 0.3)], setting=Setting("all", [0, 1], False, "H100")
        )
        recorded = SimpleNamespace(name="gpu-1-00", truth=truth, arrivals=[])
        pairs = [(recorded, judged(truth, said(at, STUCK))[0]) for at in named_at]
        return {target.what.split()[0] for target in targets(pairs) if target.is_met}

    assert met(28, 29, 30) == {"Right", "Wrong", "Longest", "Hangs"}
    assert met(28, 29, 31) == {"Right", "Wrong", "Hangs"}


def test_a_seed_fixes_a_campaign_that_covers_every_job_and_setting():
    campaign = list(itertools.islice(plans("gpu", 7), 6))
    assert campaign == list(itertools.islice(plans("gpu", 7), 6))
    assert campaign != list(itertools.islice(plans("gpu", 8), 6))
    assert len({plan.workload for plan in campaign}) == 5
    assert len({(plan.setting.waiting, plan.setting.timing) for plan in campaign}) == 6
    assert {plan.setting.model for plan in campaign} == {"H100", "A100"}
    for plan in campaign:
        finals = [episode.injections[0].is_final for episode in plan.episodes]
        assert finals.index(True) == len(finals) - 1
