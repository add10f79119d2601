"""Real runs in which one of the two agents is not running for a while, on a virtual clock."""

# ruff: noqa: F811

import random
from collections import Counter

import pytest

from chaos.scripts import FAILURES, compare, describe, script_of
from chaos.virtual import published
from support.paths import ROOT
from support.scenes import NODES, client  # noqa: F401

LAB = ROOT / "tests/recordings/lab"
TRIALS = 240
RELEARNING_SECONDS = 15


def outcomes_of(client, recording, start, seconds, victim):
    def arrival_of(place, at):
        return None if place == victim and 0 < at - since < seconds else at

    script = script_of(recording)
    since = script.batches[0][0] + start
    found, absence = published(client, script, arrival_of), seconds + RELEARNING_SECONDS
    nodes = {node: node for node in NODES}
    outcomes = +compare(script.expected, 0, found, [(since, since + absence)], nodes)
    if not outcomes.keys().isdisjoint(FAILURES):
        print(f"{recording.name}, node {victim} from {start} for {seconds} s:")
        print(*describe(script.expected, 0, found), sep="\n")
    return outcomes


CASES = {
    "a finding keeps its cause while its culprit is unheard": ("pipeline", 55.2, 14.3, 0),
    "another rank's cause does not replace it": ("sharded", 14, 33.7, 1),
    "a finding does not outlast its cause for an unheard one": ("sharded", 20.6, 20.8, 0),
    "a rank that returns has the baseline that it was last in": ("sharded", 47.5, 20.2, 0),
    "a rank that was unheard as the job stopped has not stalled": ("transformer", 53.2, 11.6, 1),
    "a slow loader is not blamed while its rank waits too": ("sharded", 3.4, 16.7, 1),
    "a rank that was never heard while healthy has its peer's past": ("pipeline", -5, 15.2, 0),
    "a rank is not blamed without a cause while it waits too": ("transformer", 42.2, 46.3, 1),
    "nor in the seconds before its silent peer is forgotten": ("sharded", 140.7, 21, 1),
    "retransmits do not take the blame as a slowdown fades": ("sharded", 105.995, 24.33, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_was_not_measured_is_missed(client, case):
    name, *absence = CASES[case]
    outcomes = outcomes_of(client, LAB / f"{name}.rec", *absence)
    assert outcomes["right"] and outcomes.keys().isdisjoint(FAILURES)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("is_late", [False, True], ids=["in the first 90 s", "later"])
def test_whenever_it_is_away(client, is_late):
    total, recordings = Counter(), sorted(LAB.glob("*.rec"))
    for trial in range(TRIALS // 4 if is_late else TRIALS):
        dice, recording = random.Random(trial), recordings[trial % len(recordings)]
        start, seconds = dice.uniform(0, dice.choice([20, 90])), dice.uniform(5, 40)
        if is_late:  # Only this recording is so long.
            recording, start = LAB / "sharded.rec", dice.uniform(90, 155)
        total += outcomes_of(client, recording, start, seconds, dice.randrange(2))
    print(dict(total))
    assert total["right"] and total.keys().isdisjoint(FAILURES)
