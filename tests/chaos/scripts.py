"""Recordings of real runs, spread over two nodes, and what an undisturbed diagnosis finds there."""

from collections import Counter
from functools import cache
from typing import NamedTuple

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import FeatureBatch, JobId
from gpusleuth_core.findings import seconds_of
from gpusleuth_core.recordings import read_recording

PLACES = 2


class Script(NamedTuple):
    batches: list[tuple[float, int, bytes]]  # With their times and places.
    expected: list

    def timed(self):
        return ((at, place, FeatureBatch.FromString(data)) for at, place, data in self.batches)


@cache
def script_of(recording):
    places, batches, findings, diagnoser = {}, [], {}, None
    for arrival in (each for each in read_recording(recording) if each.HasField("batch")):
        diagnoser = diagnoser or Diagnoser(JobId.of(arrival.batch))
        ranks = arrival.batch.ranks
        here = [places.setdefault(rank.pid, len(places) % PLACES) for rank in ranks]
        for place in range(PLACES):
            batch = FeatureBatch.FromString(arrival.batch.SerializeToString())
            del batch.ranks[:]
            batch.ranks.extend(rank for rank, at in zip(ranks, here, strict=True) if at == place)
            batch.node, batch.sequence = f"node-{place}", len(batches)
            batches.append((arrival.at, place, batch.SerializeToString()))
            findings |= {each.name: each for each in diagnoser.feed(batch, arrival.at)}
    findings |= {each.name: each for each in diagnoser.finish(batches[-1][0])}
    return Script(batches, [finding.status for finding in findings.values()])


def compare(expected, shift, published):
    """Counts outcomes. A published finding belongs to the expected one that it overlaps most."""

    def overlap(wanted, status):
        start = max(seconds_of(wanted.started_at) + shift, seconds_of(status.started_at))
        return min(seconds_of(wanted.resolved_at) + shift, seconds_of(status.resolved_at)) - start

    outcomes, matches = Counter(expected=len(expected)), [[] for _ in expected]
    for status in published:
        if status.resolved_at is None:
            outcomes["left Active"] += 1
            continue
        overlaps = [overlap(wanted, status) for wanted in expected]
        if max(overlaps, default=-1) < 0:
            outcomes["false"] += 1
        else:
            matches[overlaps.index(max(overlaps))].append((status.cause, status.culprit.rank))
    for wanted, found in zip(expected, matches, strict=True):
        is_right = (wanted.cause, wanted.culprit.rank) in found
        outcomes["right" if is_right else "another cause or rank" if found else "lost"] += 1
        outcomes["duplicated"] += max(len(found) - 1, 0)
    return outcomes
