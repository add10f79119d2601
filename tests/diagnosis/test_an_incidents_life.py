import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.findings import Cause, Phase
from gpusleuth_core.signals import host
from support.feeding import feed
from support.simulated_job import JOB


def test_it_stays_one_finding_however_long_it_lasts_and_then_resolves(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.5
    updates = job.feed(diagnoser, 300)
    assert {finding.status.phase for finding in updates} == {Phase.ACTIVE}
    assert len(updates) <= 31
    job.ranks[1].heal()
    last = job.feed(diagnoser, 6)[-1]
    assert {finding.name for finding in updates} == {last.name}
    status = last.status
    assert (status.phase, status.cause) == (Phase.RESOLVED, Cause.CPU_INTERFERENCE)
    assert status.impact.gpu_seconds_lost == pytest.approx(4 * 300 * 0.49, rel=0.05)
    assert status.impact.slowdown_percent == pytest.approx(95, abs=8)
    assert status.started_at < status.detected_at <= status.diagnosed_at < status.resolved_at
    assert diagnoser.findings == []


def test_the_next_incident_is_another_finding(learned):
    job, diagnoser = learned()
    culprits = {}
    for rank in job.ranks[:2]:
        rank.neighbour = 0.5
        job.feed(diagnoser, 6)
        rank.heal()
        culprits |= {f.name: f.status.culprit.rank for f in job.feed(diagnoser, 6)}
    assert list(culprits.values()) == [0, 1]


def test_it_resolves_though_the_machine_has_got_slower_meanwhile(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.5
    job.feed(diagnoser, 10)
    job.speed = 0.7
    job.ranks[1].heal()
    assert job.feed(diagnoser, 8)[-1].status.phase is Phase.RESOLVED
    assert job.feed(diagnoser, 60) == []


def test_a_lesser_fault_that_outlasts_it_does_not_rewrite_it(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.6
    findings = job.feed(diagnoser, 11)
    job.ranks[1].neighbour, job.ranks[2].data = 0, 0.03
    first, second = {f.name: f.status for f in findings + job.feed(diagnoser, 12)}.values()
    assert (first.phase, first.cause) == (Phase.RESOLVED, Cause.CPU_INTERFERENCE)
    assert first.impact.slowdown_percent == pytest.approx(143, abs=12)
    assert (second.phase, second.cause) == (Phase.ACTIVE, Cause.DATA_LOADER_STALL)


def test_a_mild_fault_that_comes_and_goes_is_soon_one_finding(learned):
    job, diagnoser = learned(ranks=2, seconds=15)
    findings = []
    for _ in range(7):
        job.ranks[1].neighbour = 0.2
        findings += job.feed(diagnoser, 4)
        job.ranks[1].heal()
        findings += job.feed(diagnoser, 12)
    assert len({finding.name for finding in findings}) == 3
    assert findings[-1].status.phase is Phase.ACTIVE
    assert job.feed(diagnoser, 60)[-1].status.phase is Phase.RESOLVED


def test_it_follows_a_neighbour_that_moves(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.5
    [first] = job.feed(diagnoser, 6)
    job.ranks[1].neighbour, job.ranks[2].neighbour = 0, 0.5
    last = job.feed(diagnoser, 8)[-1]
    assert (last.name, last.status.culprit.rank) == (first.name, 2)


@pytest.mark.parametrize("ending", ["finish", "tick"])
def test_it_resolves_when_the_job_ends_or_falls_silent(learned, ending):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.5
    job.feed(diagnoser, 6)
    assert diagnoser.tick(job.now + 5) == []
    [finding] = getattr(diagnoser, ending)(job.now + 40)
    assert finding.status.phase is Phase.RESOLVED


def test_a_silent_job_has_no_coverage(learned):
    job, diagnoser = learned()
    diagnoser.tick(job.now + 15)
    assert diagnoser.coverage().ranks_seen == 0


@pytest.mark.parametrize(("absence", "is_kept"), [(90, True), (700, False)])
def test_a_lone_ranks_model_outlasts_its_agents_replacement(learned, absence, is_kept):
    job, diagnoser = learned(ranks=1, seconds=12)
    job.silent_nodes = {"node-0"}
    job.feed(diagnoser, absence)
    diagnoser.tick(job.now)
    job.silent_nodes = set()
    assert job.feed(diagnoser, 1) == []
    assert diagnoser.coverage().model_ready == is_kept


def test_a_snapshot_carries_it_over_unchanged(learned):
    job, diagnoser = learned()
    job.ranks[1].neighbour = 0.5
    [opened] = job.feed(diagnoser, 6)
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    assert diagnoser.findings == [opened]
    updates = job.feed(diagnoser, 20)
    job.ranks[1].heal()
    updates += job.feed(diagnoser, 6)
    assert {(f.name, f.status.cause, f.status.culprit.rank) for f in updates} == {
        (opened.name, Cause.CPU_INTERFERENCE, 1)
    }
    assert [f.status.phase for f in updates[-2:]] == [Phase.ACTIVE, Phase.RESOLVED]


@pytest.mark.parametrize("data", [b"", b"\x80\x04pickle", b"\x81\xa7version\x01"])
def test_anything_but_a_snapshot_is_refused(data):
    with pytest.raises(ValueError, match="snapshot"):
        Diagnoser.restore(JOB, data)


def test_duplicate_batches_change_nothing(learned):
    (job, once), (_, twice) = learned(), learned()
    job.ranks[1].neighbour = 0.5
    arrivals = list(job.arrivals(15))
    expected = [f for batch, at in arrivals for f in feed(once, batch, at)]
    assert expected
    assert [
        f for batch, at in arrivals for _ in range(2) for f in feed(twice, batch, at)
    ] == expected


def test_a_backlog_is_diagnosed_at_the_times_when_it_happened(learned):
    (job, prompt), (_, delayed) = learned(), learned()
    job.ranks[1].neighbour = 0.5
    arrivals = list(job.arrivals(20))
    expected = next(f for batch, at in arrivals for f in feed(prompt, batch, at)).status
    status = next(f for batch, _ in arrivals for f in feed(delayed, batch, job.now + 1)).status
    assert (status.culprit, status.cause) == (expected.culprit, expected.cause)
    assert status.started_at[:20] == expected.started_at[:20]


def test_a_slow_loader_whose_reason_shows_later_stays_one_finding(learned):
    job, diagnoser = learned()
    job.ranks[2].data = 0.1
    findings = job.feed(diagnoser, 6)
    assert findings[-1].status.cause == "DataLoaderStall"
    job.ranks[2].signals = {host.IO_WAIT: 0.5}
    findings += job.feed(diagnoser, 12)
    assert (findings[-1].status.cause, len({each.name for each in findings})) == ("DiskIO", 1)
