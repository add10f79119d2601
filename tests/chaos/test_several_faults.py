"""Real runs through outages and a takeover together, on a virtual clock."""

# ruff: noqa: F811

import random
from collections import Counter
from typing import NamedTuple

import pytest

from chaos.scripts import FAILURES, compare, describe, script_of
from chaos.virtual import published
from support.paths import ROOT
from support.scenes import NODES, client  # noqa: F401

LAB = ROOT / "tests/recordings/lab"
BOTH = (0, 1)
TRIALS = 240


class Outage(NamedTuple):
    """In seconds since the job's start."""

    start: float
    ends: dict[int, float]  # For each place that is cut off.
    is_redis_full: bool = False


def outcomes_of(client, recording, outages, takeover):
    def arrival_of(place, at):
        ends = (o.ends[place] for o in outages if o.start < at - zero < o.ends.get(place, 0))
        return next((zero + end for end in ends), at)

    def is_full(at):
        return any(o.is_redis_full and o.start < at - zero < min(o.ends.values()) for o in outages)

    script = script_of(recording)
    zero = script.batches[0][0]
    found = published(client, script, arrival_of, takeover and zero + takeover, is_full=is_full)
    outcomes = +compare(script.expected, 0, found, (), {node: node for node in NODES})
    if not outcomes.keys().isdisjoint(FAILURES):
        print(f"{recording.name}, {outages}, taken over at {takeover}:")
        print(*describe(script.expected, 0, found), sep="\n")
    return outcomes


CASES = {
    "cut off before its model is ready": (
        "sharded",
        [Outage(7, {0: 17.5, 1: 18}), Outage(34.5, {0: 48, 1: 47.5})],
        36,
    ),
    "taken over in the middle of a backlog": ("sharded", [Outage(1, {0: 58, 1: 59})], 68),
    "cut off in its first second": ("transformer", [Outage(0.4, {0: 15.6, 1: 16.3})], 25.5),
    "taken over while a first backlog waits": (
        "transformer",
        [Outage(0.9, {0: 22.5, 1: 19.3}), Outage(32.8, {0: 48, 1: 48.5})],
        32.9,
    ),
    "saved while one node's backlog overtakes another's": (
        "transformer",
        [Outage(10.346, {0: 20.986, 1: 23.82}), Outage(48.128, {0: 73.653, 1: 76.152})],
        80.103,
    ),
    "cut off just before a short hang is due": ("sharded", [Outage(84.5, {0: 102, 1: 101})], None),
    "a node returns just as a finding opens": ("pipeline", [Outage(11, {1: 49})], None),
    "a node returns between two incidents": ("sharded", [Outage(6, {1: 26})], None),
    "taken over after a second look that needs older batches": (
        "pipeline",
        [Outage(13, {0: 33.3})],
        56.7,
    ),
    "a cause shows only as its incident fades": ("sharded", [Outage(68.4, {0: 81, 1: 80})], None),
    "taken over after a full Redis had dropped its only healthy batches": (
        "pipeline",
        [Outage(10, {0: 33, 1: 34}, is_redis_full=True), Outage(59, {0: 83, 1: 84})],
        82,
    ),
    "an imbalance goes on while a node is cut off": (
        "sharded",
        [Outage(11.513, {0: 93.524, 1: 94.977}), Outage(107.417, {0: 124.862})],
        89.987,
    ),
    "taken over while a Redis is full that has only its first second": (
        "transformer",
        [Outage(1.2, {0: 43.3, 1: 43.15}, is_redis_full=True)],
        28.5,
    ),
    "taken over while Redis is full": (
        "pipeline",
        [Outage(10, {0: 33, 1: 34}, is_redis_full=True)],
        30,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_finding_is_right(client, case):
    name, outages, takeover = CASES[case]
    outcomes = outcomes_of(client, LAB / f"{name}.rec", outages, takeover)
    assert outcomes == {"expected": outcomes["expected"], "right": outcomes["expected"]}


def draw_outages(dice, seconds):
    start = dice.uniform(0, dice.choice([12, 60]))
    for _ in range(dice.randint(1, 3)):
        end = start + dice.uniform(*dice.choice([(5, 20), (20, 100)]))
        if end > seconds - 10:
            return
        places = dice.choice([BOTH, BOTH, (0,), (1,)])
        ends = {place: end + dice.uniform(0, 4) for place in places}
        yield Outage(start, ends, is_redis_full=places == BOTH and dice.random() < 0.5)
        start = end + dice.uniform(9, 29)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_successor_has_the_healthy_past_of_a_second_look(client):
    """A young job's is short, so that losing any of it shows."""
    total = Counter()
    for trial in range(TRIALS // 2):
        dice = random.Random(trial)
        name, start = dice.choice(["pipeline", "pipeline", "transformer"]), dice.uniform(1, 14)
        end = start + dice.uniform(17, 40)
        takeover, outage = end + dice.uniform(8, 30), Outage(start, {dice.choice(BOTH): end})
        total += outcomes_of(client, LAB / f"{name}.rec", [outage], takeover)
    print(dict(total))
    assert total["right"] and total.keys().isdisjoint(FAILURES)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_no_finding_is_lost_wrong_or_duplicated(client):
    total, recordings = Counter(), sorted(LAB.glob("*.rec"))
    for trial in range(TRIALS):
        recording, dice = recordings[trial % len(recordings)], random.Random(trial)
        if outages := list(draw_outages(dice, script_of(recording).seconds)):
            outage = dice.choice(outages)
            # A second look is in memory, so it is given the time to end.
            moments = [max(outage.ends.values()) + dice.uniform(2, 25)]
            if len(outage.ends) == len(BOTH):
                moments.append(dice.uniform(outage.start, min(outage.ends.values())))
            total += outcomes_of(client, recording, outages, dice.choice(moments))
    print(dict(total))
    assert total["right"] and total.keys().isdisjoint(FAILURES)
