"""Faults planted in real traces. GPUSLEUTH_TEST_SEED moves the long tests to other seeds."""

import os
from dataclasses import replace

import pytest

from support.planting import FAULTS
from support.splicing import Splicer
from support.trials import (
    TRACES,
    real_timeline,
    run_spliced_trial,
    run_trial,
    statuses_of_timelines,
)

DDP, RESNET = "a100-ddp-rank0.json.gz", "v100-resnet50-workers4.json.gz"
FIRST_SEED = int(os.environ.get("GPUSLEUTH_TEST_SEED", 3000))  # The rules were tuned below 3000.


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("trace", [DDP, RESNET])
def test_a_sample_of_planted_faults_is_found(trace, seed, tmp_path):
    verdict = run_trial(trace, seed, tmp_path)
    assert verdict.right, verdict.trial
    assert verdict.false_findings == []


@pytest.mark.parametrize("shift", ["clock", "launches"])
@pytest.mark.parametrize("place", [0, 300, -1])
@pytest.mark.parametrize("trace", [DDP, RESNET])
def test_an_item_in_every_step_needs_no_baseline(trace, place, shift):
    splicer = Splicer(real_timeline(trace))
    for step in splicer.steps:
        splicer.sync(step[place], 0.03 * splicer.step_time, shift)
    [found] = statuses_of_timelines(splicer.timeline())
    assert found.cause == "KernelBlocked" and "from aten::item" in found.summary


@pytest.mark.parametrize("steps", [slice(1, 2), slice(None)], ids=["once", "in every step"])
@pytest.mark.parametrize("fault", FAULTS)
def test_in_a_folder_the_rank_is_named_and_not_those_that_wait_for_it(fault, steps):
    late, peer = (Splicer(real_timeline(DDP)) for _ in range(2))
    for step in late.steps[steps]:
        cause, *names = getattr(late, fault)(step[200], 0.1 * late.step_time, "launches")
        peer.late_peer(step[200], 0.1 * late.step_time)
    ranks = [replace(each.timeline(), rank=rank) for rank, each in enumerate([peer, late, peer])]
    [found] = statuses_of_timelines(*ranks)
    assert (found.cause, found.culprit.rank) == (cause, 1)
    assert all(name in found.summary for name in names)
    assert "which waits" in found.chain[-1]


def test_an_occasional_wait_of_the_baseline_is_not_blamed_beside_a_fault():
    verdict = run_spliced_trial("two-of-128-ranks/rank-0.json.gz", 2024)
    assert (verdict.right, verdict.false_findings) == (True, [])


def assert_nineteen_in_twenty(verdicts):
    missed = [verdict.trial for verdict in verdicts if not verdict.right]
    false = [verdict for verdict in verdicts if verdict.false_findings]
    print(f"{len(verdicts)} trials, {len(missed)} missed, {len(false)} with a false finding")
    print(*missed, *false, sep="\n")
    assert len(missed) <= 0.05 * len(verdicts)
    assert len(false) <= 0.01 * len(verdicts)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_planted_faults_are_found_classed_and_attributed(tmp_path):
    seeds = range(FIRST_SEED, FIRST_SEED + 42)
    assert_nineteen_in_twenty([run_trial(t, seed, tmp_path) for t in TRACES for seed in seeds])


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_so_are_those_of_a_second_planter():
    seeds = range(FIRST_SEED, FIRST_SEED + 60)
    assert_nineteen_in_twenty([run_spliced_trial(t, seed) for t in TRACES for seed in seeds])
