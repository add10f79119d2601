"""Backlogs that come after diagnosis has gone on without them, and agents that return with none."""

# ruff: noqa: F811

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.worker.corrections import corrections
from gpusleuth_controller.worker.job_session import PATIENCE_SECONDS, JobSession, Tally
from gpusleuth_controller.worker.late_data import Room
from gpusleuth_core.findings import Cause, Culprit, Phase, Symptom, timestamp
from gpusleuth_core.signals import scheduler
from support.feeding import feed
from support.scenes import NODES, ONE_INCIDENT, Scene, client, scene  # noqa: F401
from support.services import full_finding
from support.simulated_job import JOB, SimulatedJob

CULPRIT = ["node-1"]
HUNG = [("Active", "Hang", "RankStalled", 1)]


def slow_spell(scene, **how):
    scene.run(10, **how)
    scene.job.ranks[1].data = 0.1
    scene.run(10, **how)
    scene.job.ranks[1].heal()
    scene.run(10, **how)


def hang(scene, **how):
    scene.job.is_stalled = True
    scene.job.ranks[0].call("all_reduce", 7, bytes=8)
    scene.job.ranks[1].signals = {scheduler.PROCESS_STOPPED: 1}
    scene.run(15, **how)


def resume(scene, **how):
    scene.job.is_stalled = False
    scene.job.ranks[1].heal()
    scene.run(5, **how)


def statuses(scene):
    return [finding.status for finding in scene.findings()]


@pytest.mark.parametrize("from_the_start", [False, True])
def test_an_incident_on_a_node_that_was_cut_off_is_told_as_if_it_had_not_been(
    client, from_the_start
):
    def outcome(cut_off):
        scene = Scene(client, cut_off=cut_off * from_the_start)
        slow_spell(scene, cut_off=cut_off)
        scene.run(3)
        assert scene.story() == [("Resolved", "Slowdown", "DataLoaderStall", 1)]
        assert not scene.held.awaits_backlog
        return [(s.started_at, s.resolved_at, s.summary) for s in statuses(scene)]

    assert outcome(CULPRIT) == outcome([])


def test_so_is_one_in_the_first_batches_of_a_node_that_say_nothing_of_their_wait(client):
    scene = Scene(client, cut_off=CULPRIT)
    slow_spell(scene, cut_off=CULPRIT)
    scene.agents_know_the_wait = False
    scene.run(3)
    assert scene.story() == [("Resolved", "Slowdown", "DataLoaderStall", 1)]


def test_a_hang_that_only_the_missing_node_could_show_is_found_afterwards(scene):
    scene.run(20, cut_off=CULPRIT)
    hang(scene, cut_off=CULPRIT)
    assert scene.story() == []
    scene.run(1)
    assert scene.story() == HUNG


def test_a_finding_that_lacked_its_culprit_gains_it_and_keeps_its_name(scene):
    scene.run(20, cut_off=CULPRIT)
    scene.job.ranks[1].data = 0.5
    scene.run(25, cut_off=CULPRIT)
    [vague] = scene.findings()
    assert (vague.status.cause, vague.status.culprit.rank) == ("Unknown", None)
    scene.run(1)
    assert scene.story() == [("Active", "Slowdown", "DataLoaderStall", 1)]
    scene.held = JobSession(scene.held.lease, taken_at=0)
    scene.recover()
    assert [(each.name, each.status.phase) for each in scene.findings()] == [
        (vague.name, "Resolved")
    ]


def test_a_job_that_ends_while_a_node_is_cut_off_is_looked_at_again_all_the_same(scene):
    slow_spell(scene, cut_off=CULPRIT)
    scene.held.finish(scene.job.now)
    assert scene.story() == [("Resolved", "Slowdown", "Unknown", None)]
    assert scene.held.awaits_backlog
    scene.run(0.5, dead=["node-0"])
    scene.held.finish(scene.job.now)
    assert scene.story() == [("Resolved", "Slowdown", "DataLoaderStall", 1)]
    assert not scene.held.awaits_backlog


def test_a_backlog_is_looked_at_as_it_comes_although_the_other_ranks_have_ended(scene):
    slow_spell(scene, cut_off=CULPRIT)
    scene.job.ranks[0].exit(code=0)
    scene.run(2, cut_off=CULPRIT)
    scene.run(0.5)
    assert scene.story() == [("Resolved", "Slowdown", "DataLoaderStall", 1)]


def test_a_worker_that_stops_first_looks_at_what_has_come_of_a_backlog(scene):
    slow_spell(scene, cut_off=CULPRIT)
    for batch, made_at in scene.backlogs["node-1"][:-8]:
        scene.deliver(batch, made_at)
    assert scene.story() == [("Resolved", "Slowdown", "Unknown", None)]
    scene.held.hand_over()
    assert scene.story() == [("Resolved", "Slowdown", "DataLoaderStall", 1)]


def test_a_job_whose_nodes_stop_a_moment_apart_waits_for_nothing(scene):
    scene.run(2, dead=CULPRIT)
    scene.held.finish(scene.job.now)
    assert not scene.held.awaits_backlog


def test_without_room_the_backlog_changes_nothing(client):
    def findings(how):
        scene = Scene(client, Tally(room=Room(size=5000)))
        slow_spell(scene, **{how: CULPRIT})
        assert not scene.held.awaits_backlog
        scene.run(3)
        return scene.findings()

    assert findings("cut_off") == findings("dead")


def test_an_agent_that_returns_without_a_backlog_ends_the_wait(scene):
    scene.run(20, dead=CULPRIT)
    assert scene.held.awaits_backlog
    scene.run(2)
    assert not scene.held.awaits_backlog


def test_a_backlog_is_still_diagnosed_after_its_silence_has_closed_the_findings(scene):
    scene.fall_ill()
    scene.run(8)
    scene.run(10, cut_off=NODES)
    scene.job.ranks[1].heal()
    scene.run(20, cut_off=NODES)
    hang(scene, cut_off=NODES)
    resume(scene, cut_off=NODES)
    scene.run(PATIENCE_SECONDS, cut_off=NODES)
    assert "stopped reporting" in statuses(scene)[0].summary
    scene.run(16)
    assert scene.story() == [*ONE_INCIDENT, ("Resolved", "Hang", "RankStalled", 1)]
    assert "stopped reporting" not in statuses(scene)[0].summary


@pytest.mark.parametrize("seconds_away", [2, 60])
def test_a_hang_outlasts_a_restart_of_all_its_agents(scene, seconds_away):
    hang(scene)
    scene.run(seconds_away, dead=NODES)
    scene.job.restart_agents()
    scene.run(60)
    assert scene.story() == HUNG
    assert statuses(scene)[0].impact.gpu_seconds_lost > 2 * (60 + seconds_away)
    resume(scene)
    assert scene.story() == [("Resolved", "Hang", "RankStalled", 1)]


def test_that_hang_closes_when_its_ranks_have_gone(scene):
    hang(scene)
    scene.job.restart_agents()
    scene.run(10)
    for rank in scene.job.ranks:
        rank.pid += 100
    scene.run(35)
    assert scene.story() == [("Resolved", "Hang", "RankStalled", 1)]


@pytest.mark.parametrize("straggles", [0, 14])
def test_a_successor_has_the_healthy_past_that_came_in_a_backlog(client, straggles):
    scene = Scene(client, nodes=(*NODES, "node-2"))

    def run(seconds, *cut_off):
        for _ in range(seconds // 2):
            scene.run(2, cut_off=cut_off)
            scene.held.save()

    run(40, "node-0", "node-2")
    scene.fall_ill()
    run(10, "node-0", "node-2")
    run(straggles, "node-2")
    run(20)
    scene.held = JobSession(scene.held.lease, taken_at=0)
    scene.job.ranks[1].heal()
    scene.job.ranks[0].data = 0.25
    run(16)
    assert scene.story() == [*ONE_INCIDENT, ("Active", "Slowdown", "DataLoaderStall", 0)]


def test_a_job_that_is_cut_off_stays_where_its_ranks_are_known(scene):
    """A full Redis keeps none of a silent job's batches, so a successor could not see it hang."""
    assert scene.held.may_move
    scene.run(4, cut_off=NODES)
    scene.held.is_cut_off = True
    assert not scene.held.may_move
    scene.run(2)
    assert scene.held.may_move


def test_a_hang_outlasts_a_successor_that_was_left_no_past(scene, client):
    hang(scene)
    scene.run(15)
    scene.held.save()
    client.delete(scene.keys.past, scene.keys.batches)
    scene.held = JobSession(scene.held.lease, taken_at=0)
    scene.run(60)
    assert scene.story() == HUNG


def test_a_slowdown_outlasts_a_restart_of_all_its_agents(scene):
    scene.fall_ill()
    scene.run(8)
    scene.run(60, dead=NODES)
    scene.job.restart_agents()
    scene.run(20)
    scene.recover()
    assert scene.story() == ONE_INCIDENT


def finding(name, start, end=None, **changes):
    phase = Phase.RESOLVED if end else Phase.ACTIVE
    times = {"started_at": timestamp(start), "resolved_at": end and timestamp(end)}
    return full_finding(name=name, phase=phase, **times, **changes)


def test_only_findings_of_one_sort_and_time_are_merged_and_the_rest_are_withdrawn():
    fault = {"symptom": Symptom.HARDWARE_FAULT, "cause": Cause.GPU_FAULT}
    told = [
        finding("same", 10, 20),
        finding("vague", 32, 40, cause=Cause.UNKNOWN),
        finding("unfounded", 70),
        finding("fault", 50, **fault),
    ]
    found = [
        finding("same", 10, 20),
        finding("earlier", 22, 28),
        finding("exact", 30, 41),
        finding("hang", 71, symptom=Symptom.HANG),
        finding("other-fault", 50, culprit=Culprit(node="elsewhere"), **fault),
        finding("fault", 50, **fault),
    ]
    news, names = corrections(*({f.name: f for f in each} for each in (told, found)), now=80)
    assert names == {"exact": "vague"}
    assert [(each.name, each.status.phase) for each in news] == [
        ("earlier", "Resolved"),
        ("vague", "Resolved"),
        ("hang", "Active"),
        ("other-fault", "Active"),
        ("unfounded", "Resolved"),
    ]
    assert "do not bear this out" in news[-1].status.summary


def test_a_renamed_finding_is_not_overwritten_by_one_that_is_born_with_that_name():
    def names(renamed_to=None):
        job, diagnoser, last_names = SimulatedJob(), Diagnoser(JOB), {}
        for rank, neighbour in ((1, 0), (1, 0.5), (1, 0), (0, 0.5)):
            job.ranks[rank].neighbour = neighbour
            for batch, at in job.arrivals(15):
                last_names |= {f.status.culprit.rank: f.name for f in feed(diagnoser, batch, at)}
            if renamed_to and rank == 1 and neighbour:
                diagnoser.publish_as({last_names[1]: renamed_to})
        return last_names

    own = names()
    assert names(renamed_to=own[0]) == {1: own[0], 0: own[1]}
