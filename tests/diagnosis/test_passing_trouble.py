"""Stolen CPUs and evicted pages: noise while they pass, and a cause once they last."""

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.findings import Cause, Phase
from gpusleuth_core.signals import host
from support.simulated_job import JOB, SimulatedJob


def claims(findings):
    return {(f.status.cause, f.status.culprit.node, f.status.culprit.rank) for f in findings}


@pytest.mark.parametrize("shares", [(0.6, 0.6), (0.6, 0), (0.2, 0), (0.8,)])
def test_a_burst_is_no_finding(learned, shares):
    job, diagnoser = learned(ranks=len(shares), seconds=15)
    for rank, share in zip(job.ranks, shares, strict=True):
        rank.stolen = share
    assert job.feed(diagnoser, 10) == []
    for rank in job.ranks:
        rank.heal()
    assert job.feed(diagnoser, 10) == []


def test_a_burst_that_slows_the_loader_is_no_loader_stall():
    job, diagnoser = SimulatedJob(ranks=2, step=0.04), Diagnoser(JOB)
    for rank in job.ranks:
        rank.data = 0.06
    assert job.feed(diagnoser, 15) == []
    for rank in job.ranks:
        rank.stolen, rank.data = 0.6, 0.06 / (1 - 0.6)
    assert job.feed(diagnoser, 10) == []


def test_lasting_mild_steal_on_one_rank_is_a_slower_processor(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[1].stolen = 0.25
    assert job.feed(diagnoser, 45) == []


@pytest.mark.parametrize(
    ("size", "robbed", "node", "rank"),
    [(4, [3], "node-1", 3), (4, [2, 3], "node-1", None), (12, [4, 5], "node-2", None)],
)
def test_lasting_heavy_steal_is_named_until_it_ends(learned, size, robbed, node, rank):
    job, diagnoser = learned(ranks=size, seconds=15)
    for number in robbed:
        job.ranks[number].stolen = 0.6
    findings = job.feed(diagnoser, 45)
    assert claims(findings) == {(Cause.CPU_INTERFERENCE, node, rank)}
    status = findings[-1].status
    assert status.phase is Phase.ACTIVE
    assert "hypervisor" in status.summary
    assert (status.evidence[0].signal, status.evidence[0].observed) == ("cpu.steal", 0.6)
    for each in job.ranks:
        each.heal()
    findings += job.feed(diagnoser, 8)
    assert len({finding.name for finding in findings}) == 1
    assert findings[-1].status.phase is Phase.RESOLVED


def test_a_fault_of_the_rank_is_named_at_once_and_kept_beside_steal(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[0].stolen = 0.3
    job.ranks[1].sleep, job.ranks[1].signals = 0.1, {host.IO_WAIT: 0.45}
    assert claims(job.feed(diagnoser, 4)) == {(Cause.DISK_IO, "node-0", 1)}
    assert claims(job.feed(diagnoser, 30)) == {(Cause.DISK_IO, "node-0", 1)}


def test_mild_steal_does_not_keep_a_neighbours_finding_open(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[1].neighbour, job.ranks[1].stolen = 0.5, 0.15
    job.feed(diagnoser, 20)
    job.ranks[1].neighbour = 0
    assert job.feed(diagnoser, 10)[-1].status.phase is Phase.RESOLVED


def test_a_burst_is_not_the_cause_of_an_older_slowdown(learned):
    job, diagnoser = learned(seconds=15)
    job.ranks[1].sleep = 0.05
    findings = job.feed(diagnoser, 25)
    job.ranks[1].stolen = 0.6
    assert claims(findings + job.feed(diagnoser, 5)) == {(Cause.UNKNOWN, "node-0", 1)}


def page_in(rank, seconds, is_blocked):
    rank.data = seconds
    rank.signals = {host.MAJOR_FAULTS: 1000, host.IO_WAIT: is_blocked * seconds / (0.105 + seconds)}


@pytest.mark.parametrize("is_blocked", [True, False], ids=["on the disk", "in the loader"])
def test_pages_that_are_read_back_once_are_no_finding(learned, is_blocked):
    job, diagnoser = learned(seconds=25)
    page_in(job.ranks[1], 0.03, is_blocked)
    assert job.feed(diagnoser, 10) == []
    job.ranks[1].heal()
    assert job.feed(diagnoser, 20) == []


@pytest.mark.parametrize(("seconds", "named_within"), [(0.03, 19), (0.1, 3)])
def test_paging_that_lasts_or_costs_much_is_named(learned, seconds, named_within):
    job, diagnoser = learned(seconds=25)
    page_in(job.ranks[1], seconds, is_blocked=True)
    findings = job.feed(diagnoser, named_within)
    assert claims(findings) == {(Cause.DISK_IO, "node-0", 1)}
    assert "page cache" in findings[-1].status.action


def test_a_cold_cache_at_the_start_is_named_only_if_it_stays_cold():
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    for rank in job.ranks:
        page_in(rank, 0.03 if rank.number == 1 else 0.005, is_blocked=True)
    assert job.feed(diagnoser, 14) == []
    assert claims(job.feed(diagnoser, 6)) == {(Cause.DISK_IO, "node-0", 1)}
