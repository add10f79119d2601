"""What is kept of an incident replays to the same verdict, and stays within its limits."""

from gpusleuth_cli.local.session import LocalSession
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.publish.recording_keeper import surplus
from gpusleuth_controller.worker import excerpts
from gpusleuth_controller.worker.excerpts import Excerpts
from gpusleuth_core.batches import JobId
from gpusleuth_core.recordings import read_recording
from support.feeding import feed
from support.paths import ROOT
from support.simulated_job import JOB, SimulatedJob


def follow(arrivals, diagnoser):
    kept = []
    following = Excerpts(kept.append)
    for batch, at in arrivals:
        following.follow(feed(diagnoser, batch, at), diagnoser.shown)
    return kept


def verdicts(recording, folder):
    (folder / "excerpt.rec").write_bytes(recording.data)
    with LocalSession() as session:
        for arrival in read_recording(folder / "excerpt.rec"):
            session.receive(arrival)
    return [(each.status.cause, each.status.culprit) for each in session.findings.values()]


def neighbour(job, *spells):
    for job.ranks[-3].neighbour, seconds in spells:
        yield from job.arrivals(seconds)


def test_a_healthy_job_leaves_nothing():
    assert follow(SimulatedJob().arrivals(12), Diagnoser(JOB)) == []


def test_of_a_large_job_it_holds_the_culprit_and_a_few_peers(tmp_path):
    job = SimulatedJob(ranks=24, per_node=8, step=0.25)
    first, whole = follow(neighbour(job, (0, 25), (0.5, 40)), Diagnoser(JOB))
    status = first.finding.status
    for recording in (first.recording(), whole.recording()):
        assert (recording.ranks, recording.job_ranks) == (8, 24)
        assert verdicts(recording, tmp_path) == [(status.cause, status.culprit)]
    assert 20 + 30 <= whole.recording().seconds < 25 + 35  # Before it opened, and after.


def test_to_fit_it_gives_up_the_aftermath_and_then_peers(monkeypatch, tmp_path):
    job = SimulatedJob(ranks=8, step=0.25)
    excerpt = follow(neighbour(job, (0, 14), (0.5, 12), (0, 6)), Diagnoser(JOB))[-1]
    shapes = []
    while recording := excerpt.recording():
        shapes.append((recording.ranks, recording.seconds))
        monkeypatch.setattr(excerpts, "BYTES_LIMIT", len(recording.data) - 1)
        smallest = recording
    assert [ranks for ranks, _ in shapes] == [8, 8, 4, 3, 2] and shapes[1][1] < shapes[0][1]
    assert [culprit.rank for _, culprit in verdicts(smallest, tmp_path)] == [5]


def test_a_successor_does_not_replace_the_start_with_the_middle():
    job, diagnoser = SimulatedJob(), Diagnoser(JOB)
    assert follow(neighbour(job, (0, 14), (0.5, 5)), diagnoser)
    successor = Diagnoser.restore(JOB, diagnoser.snapshot())
    assert follow(neighbour(job, (0.5, 12), (0, 6)), successor) == []
    assert successor.findings == []


def test_an_excerpt_of_a_real_run_replays_to_its_verdict(tmp_path):
    path = ROOT / "tests" / "recordings" / "fast-steps.rec"
    arrivals = [a for a in read_recording(path) if a.batch.ranks]
    diagnoser = Diagnoser(JobId.of(arrivals[0].batch))
    excerpt = follow(((each.batch, each.at) for each in arrivals), diagnoser)[-1]
    status = excerpt.finding.status
    assert verdicts(excerpt.recording(), tmp_path) == [(status.cause, status.culprit)]


def test_a_busy_namespace_makes_room_from_its_own_recordings():
    owners = ["quiet", "busy", "busy", "other", "busy", "busy"]
    items = [
        {"metadata": {"namespace": namespace, "creationTimestamp": str(age)}}
        for age, namespace in enumerate(owners)
    ]
    assert list(surplus(items, 6)) == []
    assert list(surplus(items, 2)) == [items[1], items[2], items[4], items[0]]


def test_of_recordings_made_in_one_second_the_one_just_written_stays():
    items = [
        {"metadata": {"namespace": namespace, "name": name, "creationTimestamp": "0"}}
        for namespace, name in (("a", "new"), ("a", "old"), ("b", "new"))
    ]
    assert list(surplus(items, 1, newest=("a", "new"))) == items[1:]
