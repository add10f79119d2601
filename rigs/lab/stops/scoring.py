"""Replays a round, job by job, and says what is wrong with each job's findings."""

from collections import defaultdict
from typing import NamedTuple

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import Phase, Symptom, seconds_of
from gpusleuth_core.recordings import read_recording
from lab.stops.cases import Case
from lab.stops.rounds import Trial, trials_of
from support.feeding import feed

_OPERATOR_SECONDS = 2  # For the cluster's word on a pod to reach the controller.
_FORGOTTEN_AFTER = 10
_TICKS = 10  # Half a second apart, as a controller goes on for a job that has fallen silent.
_STOPS = (Symptom.HANG, Symptom.CRASH)
# These jobs sleep through most of each step and share two cores, so such findings may be true.
_OF_PACE = (Symptom.SLOWDOWN, Symptom.TAIL_LATENCY, Symptom.INEFFICIENCY)


class Result(NamedTuple):
    case: Case
    trial: Trial
    seconds: float | None  # To its right finding.
    flaws: list[str]
    unscored: set[str]  # Its findings about its pace.

    @property
    def is_wrong_rank(self):
        return any(flaw.startswith("wrong rank") for flaw in self.flaws)


def _told(case, trial, arrivals, forgets_at=None):
    """Every state of the job's findings, each with its time."""
    job, told = JobId.of(arrivals[0].batch), []
    diagnoser, pod = Diagnoser(job), f"{trial.job}-{trial.node}"
    ticks = [(arrivals[-1].at + n / 2, None) for n in range(1, _TICKS + 1)]
    for at, batch in [*((each.at, each.batch) for each in arrivals), *ticks]:
        if forgets_at and at > forgets_at:
            diagnoser, forgets_at, told = Diagnoser(job), None, []
        if case.deed == "disrupt" and at > trial.began + _OPERATOR_SECONDS:
            diagnoser.note_disruptions([Disruption(pod, trial.node, case.reason)])
        told += [
            (at, each) for each in (feed(diagnoser, batch, at) if batch else diagnoser.tick(at))
        ]
    return told


def _is_right(case, trial, status):
    culprit = status.culprit
    is_named = (culprit.rank, culprit.pid) == (trial.rank, trial.pid)
    verdict = status.symptom, status.reason, is_named
    return status.cause in case.causes and verdict == (
        case.symptom,
        case.reason,
        case.has_one_culprit,
    )


def _judge(case, trial, told, began):
    if not case.causes:
        false = [f.status.summary for _, f in told if f.status.symptom not in _OF_PACE]
        return None, [f"false finding: {summary}" for summary in false[:1]]
    if not (told := [(at, finding) for at, finding in told if finding.status.symptom in _STOPS]):
        return None, ["no finding"]
    statuses = [finding.status for _, finding in told]
    last, flaws = statuses[-1], []
    if wrong := [s for s in statuses if s.culprit.rank not in (None, trial.rank)]:
        flaws += [f"wrong rank: {wrong[0].summary}"] * case.has_one_culprit
    if len({finding.name for _, finding in told}) > 1 or last.phase is Phase.RESOLVED:
        flaws.append("not one finding that stays open")
    if seconds_of(statuses[0].detected_at) < began - 1:
        flaws.append(f"false finding before it: {statuses[0].summary}")
    if not _is_right(case, trial, last):
        return None, [*flaws, f"{last.symptom}, {last.cause}, {last.reason}: {last.summary}"]
    seconds = next(at for at, finding in told if _is_right(case, trial, finding.status)) - began
    text = " ".join([last.summary, *last.chain, last.action])
    flaws += [f"took {seconds:.0f} s"] * (seconds > case.within)
    return seconds, flaws + [f"does not say {word!r}" for word in case.words if word not in text]


def score(path):
    by_job, results = defaultdict(list), []
    for arrival in read_recording(path):
        by_job[arrival.batch.job.name].append(arrival)
    for case, trial in trials_of(path):
        began = trial.began + _FORGOTTEN_AFTER * (case.deed == "forget")
        if not any(arrival.batch.ranks for arrival in by_job[trial.job]):
            results.append(Result(case, trial, None, ["none of its ranks was seen"], set()))
            continue
        told = _told(case, trial, by_job[trial.job], began if case.deed == "forget" else None)
        statuses = (finding.status for _, finding in told)
        unscored = {f"{s.symptom} ({s.cause})" for s in statuses if s.symptom in _OF_PACE}
        results.append(Result(case, trial, *_judge(case, trial, told, began), unscored))
    return results
