"""Recordings of real runs, spread over two nodes, and what an undisturbed diagnosis finds there."""

import math
import time
from collections import Counter
from functools import cache
from typing import NamedTuple

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.slowdown.explain import SLOW_THE_LOADER
from gpusleuth_core.batches import SECOND_NS, Arrival, FeatureBatch, JobId
from gpusleuth_core.findings import Cause, Symptom, seconds_of
from gpusleuth_core.recordings import read_recording
from support.feeding import feed

PLACES = 2
UNCOVERED = "missed or vaguer while an agent was not running"
FAILURES = ("lost", "vaguer", "misblamed", "mistimed", "duplicated", "false", "left Active")
TOLERANCE_SECONDS = 10  # For a finding's start and end.
_OUTLASTED_THE_JOB = "when the job ended"


class Script(NamedTuple):
    batches: list[tuple[float, int, bytes]]  # With their times and places.
    expected: list

    @property
    def seconds(self):
        return self.batches[-1][0] - self.batches[0][0]

    def timed(self):
        return ((at, place, FeatureBatch.FromString(data)) for at, place, data in self.batches)


def _farewell(last):
    """A recording may stop while ranks live. An agent goes on until they have gone."""
    batch = FeatureBatch(version=last.batch.version, job=last.batch.job)
    batch.agent_run, batch.start_ns = last.batch.agent_run, last.batch.end_ns
    batch.end_ns = batch.start_ns + SECOND_NS // 2
    return Arrival(at=last.at + 0.5, batch=batch)


@cache
def script_of(recording):
    places, batches, findings, diagnoser = {}, [], {}, None
    arrivals = [each for each in read_recording(recording) if each.HasField("batch")]
    for arrival in (*arrivals, _farewell(arrivals[-1])):
        diagnoser = diagnoser or Diagnoser(JobId.of(arrival.batch))
        ranks = arrival.batch.ranks
        here = [places.setdefault(rank.pid, len(places) % PLACES) for rank in ranks]
        for place in range(PLACES):
            batch = FeatureBatch.FromString(arrival.batch.SerializeToString())
            del batch.ranks[:]
            batch.ranks.extend(rank for rank, at in zip(ranks, here, strict=True) if at == place)
            batch.node, batch.sequence = f"node-{place}", len(batches)
            batches.append((arrival.at, place, batch.SerializeToString()))
            findings |= {each.name: each for each in feed(diagnoser, batch, arrival.at)}
    findings |= {each.name: each for each in diagnoser.finish(batches[-1][0])}
    return Script(batches, [finding.status for finding in findings.values()])


def compare(expected, shift, published, absences=(), nodes=None):
    """Counts outcomes. A published finding belongs to an expected one that it overlaps.

    `absences` are the spans in which one of the job's agents was not running, so that nothing was
    measured. An incident that begins there may be missed, or told without its cause or rank, and
    one that reaches into it may have other times. Nobody else may be blamed for it.
    `nodes` has the node that stood for each of the script's.
    """

    def is_unmeasured(first, last):
        start, end = seconds_of(first) + shift, seconds_of(last) + shift
        return any(start < until and end > since for since, until in absences)

    def overlap(wanted, status):
        start = max(seconds_of(wanted.started_at) + shift, seconds_of(status.started_at))
        return min(seconds_of(wanted.resolved_at) + shift, seconds_of(status.resolved_at)) - start

    def error(wanted, status, moment):
        return seconds_of(getattr(status, moment)) - seconds_of(getattr(wanted, moment)) - shift

    def fit(wanted, status):
        """Incidents overlap: a slowdown stays Active through a hang."""
        alike = wanted.cause == status.cause, wanted.culprit.rank == status.culprit.rank
        return alike[0], all(alike), -abs(error(wanted, status, "started_at"))

    def is_timely(wanted, status):
        start, end = (error(wanted, status, moment) for moment in ("started_at", "resolved_at"))
        # A slowdown cannot be seen to end while its job hangs.
        first, last = sorted(seconds_of(wanted.resolved_at) + by for by in (0, end))
        for hang in (e for e in expected if e.symptom is Symptom.HANG and e is not wanted):
            common = min(last, seconds_of(hang.resolved_at)) - max(
                first, seconds_of(hang.started_at)
            )
            end -= math.copysign(max(common, 0), end)
        # The services hear of a job's end later than its recording does.
        end = min(end, 0) if _OUTLASTED_THE_JOB in wanted.summary else end
        is_close = max(abs(start), abs(end)) <= TOLERANCE_SECONDS
        return is_close or is_unmeasured(wanted.started_at, wanted.resolved_at)

    def outcome(wanted, found):
        truth = wanted.cause, wanted.culprit.rank, (nodes or {}).get(wanted.culprit.node)
        blames = [(s.cause, s.culprit.rank, nodes and s.culprit.node) for s in found]
        if truth in blames:
            return "right" if is_timely(wanted, found[blames.index(truth)]) else "mistimed"
        # A finding may begin with where the time went, and say why a few seconds later.
        vague = Cause.UNKNOWN, None, *[Cause.DATA_LOADER_STALL] * (wanted.cause in SLOW_THE_LOADER)
        for blame in blames:
            if any(b not in (t, *vague) for b, t in zip(blame, truth, strict=True)):
                return "misblamed"
        if is_unmeasured(wanted.started_at, (found and wanted.diagnosed_at) or wanted.detected_at):
            return UNCOVERED
        return "vaguer" if found else "lost"

    outcomes, matches = Counter(expected=len(expected)), [[] for _ in expected]
    for status in published:
        if status.resolved_at is None:
            outcomes["left Active"] += 1
            continue
        fits = {
            n: fit(each, status) for n, each in enumerate(expected) if overlap(each, status) >= 0
        }
        if fits:
            matches[max(fits, key=fits.get)].append(status)
        else:
            outcomes["false"] += 1
    for wanted, found in zip(expected, matches, strict=True):
        outcomes[outcome(wanted, found)] += 1
        outcomes["duplicated"] += max(len(found) - 1, 0)
    return outcomes


def describe(expected, shift, published):
    for side, statuses, by in (("expected", expected, shift), ("published", published, 0)):
        for status in sorted(statuses, key=lambda status: status.started_at):
            span = (status.started_at, status.detected_at, status.resolved_at or status.started_at)
            start, found, end = (clock(seconds_of(at) + by) for at in span)
            blame = f"{status.cause} of rank {status.culprit.rank}"
            yield f"  {side:9} {start} to {end}, found at {found}: {blame}"


def clock(at):
    return time.strftime("%T", time.localtime(at))
