"""The soak's accounting must be able to fail."""

from chaos.scripts import UNCOVERED, compare
from gpusleuth_core.findings import Cause, Culprit, timestamp
from support.services import full_finding


def status(start, end, **changes):
    times = {"started_at": timestamp(start), "resolved_at": end and timestamp(end)}
    return full_finding(detected_at=timestamp(start + 2), **times, **changes).status


def test_each_way_of_going_wrong_is_counted():
    expected = [status(start, start + 10) for start in (100, 200, 300, 400)]
    published = [
        status(1101, 1112),
        status(1200, 1204),
        status(1206, 1210),
        status(1300, 1310, cause=Cause.UNKNOWN),
        status(1500, 1510),
        status(1600, None),
    ]
    assert compare(expected, 1000, published) == {
        "expected": 4,
        "right": 2,
        "duplicated": 1,
        "vaguer": 1,
        "lost": 1,
        "false": 1,
        "left Active": 1,
    }


def test_an_uncovered_node_excuses_silence_and_vagueness_but_no_wrong_blame():
    expected = [status(start, start + 10) for start in (100, 200, 300, 400, 500)]
    published = [
        status(200, 210, cause=Cause.UNKNOWN, culprit=Culprit()),
        status(300, 310, culprit=Culprit(rank=0)),
        status(400, 410, cause=Cause.DISK_IO),
    ]
    outcomes = +compare(expected, 0, published, absences=[(90, 410), (505, 510)])
    assert outcomes == {"expected": 5, UNCOVERED: 2, "misblamed": 2, "lost": 1}


def test_a_finding_must_have_the_right_times_and_node():
    expected = [status(start, start + 30) for start in (100, 200, 300, 400, 500)]
    elsewhere = Culprit(rank=3, node="node-3")
    published = [
        status(100, 115, culprit=elsewhere),
        status(200, 245, culprit=elsewhere),
        status(315, 330, culprit=elsewhere),
        status(400, 430),
        status(502, 527, culprit=elsewhere),
    ]
    outcomes = +compare(expected, 0, published, nodes={"gpu-17": "node-3"})
    assert outcomes == {"expected": 5, "mistimed": 3, "misblamed": 1, "right": 1}
