"""Real runs, with an incident every 13 s, through one fault at a time on a virtual clock."""

import random
from collections import Counter
from math import inf

import pytest

from chaos.scripts import FAILURES, clock, compare, describe, script_of
from chaos.virtual import published
from support.paths import ROOT
from support.servers import RedisServer

pytestmark = pytest.mark.long

RECORDINGS = sorted((ROOT / "tests/recordings/lab").glob("*.rec"))
TRIALS = 12
NODES = {name: name for name in ("node-0", "node-1")}

FAULTS = [
    "takeover",
    "outage",
    "outage from the start",
    "network outage from the start",
    "outage and takeover",
    "overload",
    "frozen replica",
    "agent cut off",
    "agent cut off from the start",
    "agent killed",
]
UNKNOWN_WAITS = {"overload": inf, "network outage from the start": 0}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_finding_is_lost_wrong_or_duplicated(tmp_path, fault):
    def arrival_of(place, at):
        end = start + seconds + 4 * ("outage" in fault and place == victim)
        if fault == "takeover" or not start < at < end:
            return at
        if fault == "overload":  # Each stream's delay creeps up, and then down again.
            return at + min(at - start, end - at, 10) * (0.8 if place == victim else 0.3)
        if "outage" not in fault and place != victim:
            return at
        return None if fault == "agent killed" else end

    total = Counter()
    with RedisServer(tmp_path) as server:
        for trial in range(TRIALS):
            script, dice = script_of(RECORDINGS[trial % len(RECORDINGS)]), random.Random(trial)
            start, victim = script.batches[0][0] + dice.uniform(15, 90), dice.randrange(2)
            start = script.batches[0][0] - 1 if "the start" in fault else start
            seconds = 11 if fault == "frozen replica" else dice.uniform(16, 40)
            takeover_at = start * ("takeover" in fault)
            unknown_waits = UNKNOWN_WAITS.get(fault, 2)
            found = published(server.client, script, arrival_of, takeover_at, unknown_waits)
            absences = [(start, start + seconds + 15)] * (fault == "agent killed")
            total += (outcomes := compare(script.expected, 0, found, absences, NODES))
            if any(outcomes[failure] for failure in FAILURES):
                print(f"Trial {trial}, from {clock(start)} for {seconds:.0f} s on node {victim}:")
                print(*describe(script.expected, 0, found), sep="\n")
    print(dict(total))
    assert total["right"] and total.keys().isdisjoint(FAILURES)
