"""Holds what was said against what was done. It sees findings, and nothing else of a diagnosis."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusleuth_core.findings import Cause, Phase, Status
from lab.truth import Episode

GRACE = 5.0  # For so long after a fault, a finding may still be about it.


class Report(NamedTuple):
    """One line of `--out`: a finding as it stood from `at` on."""

    at: float
    name: str
    status: Status


@dataclass
class Trial:
    episode: Episode
    has_peers: bool
    said: Status | None = None  # The last word of the finding that stood longest.
    is_right: bool = False
    to_detection: float = math.inf
    to_cause: float = math.inf
    retracted: list[Status] = field(default_factory=list)  # Wrong causes before the right one.
    repeats: int = 0  # Further findings with a true cause.

    @property
    def was_revised(self):
        return bool(self.retracted)

    @property
    def has_culprit(self):
        """Only then can a rank be right or missed."""
        return self.has_peers and self.episode.injections[0].rank is not None

    @property
    def named_rank(self):
        return self.said.culprit.rank if self.said else None

    @property
    def has_right_rank(self):
        return self.named_rank == self.episode.injections[0].rank


@dataclass
class Score:
    trials: list[Trial] = field(default_factory=list)
    false_findings: list[Report] = field(default_factory=list)  # Opened in healthy time.
    strays: list[Report] = field(default_factory=list)  # During a fault, beside its own finding.


def windows(truth):
    """Each episode that is not innocent, and until when what is said is taken to be about it."""
    nexts = [episode.start for episode in truth.episodes[1:]] + [math.inf]
    return [
        (episode, min(episode.end + GRACE, following))
        for episode, following in zip(truth.episodes, nexts, strict=False)
        if not episode.is_innocent
    ]


def is_healthy_at(truth, at):
    return not any(episode.start <= at < until for episode, until in windows(truth))


def healthy_seconds(truth):
    start = truth.steps[0].start
    return truth.end - start - sum(min(until, truth.end) - e.start for e, until in windows(truth))


def _claim(report):
    return report.status.cause, report.status.culprit.rank


def news_in(history, start, until):
    """A finding's reports in that time, from the first that says something new."""
    claim = next((_claim(report) for report in reversed(history) if report.at < start), None)
    within = [report for report in history if start <= report.at < until]
    first = next((n for n, report in enumerate(within) if _claim(report) != claim), len(within))
    return within[first:]


def _standing(reports, until):
    return (reports[-1].at if reports[-1].status.phase is Phase.RESOLVED else until) - reports[0].at


def _judge(episode, until, histories, truth, score):
    trial = Trial(episode, has_peers=truth.ranks > 1)
    score.trials.append(trial)
    told = [news for history in histories if (news := news_in(history, episode.start, until))]
    if not told:
        return
    main, *others = sorted(told, key=lambda reports: -_standing(reports, until))
    causes, trial.said = set(episode.causes), main[-1].status
    trial.to_detection = min(reports[0].at for reports in told) - episode.start
    named = {reports[-1].status.cause for reports in told}
    named |= {alternative.cause for alternative in trial.said.alternatives}
    # Of two faults at once, one must be the cause, and the other must at least be mentioned.
    trial.is_right = trial.said.cause in causes and causes <= named
    if trial.is_right:
        right_at = next(report.at for report in main if report.status.cause in causes)
        trial.to_cause = right_at - episode.start
        firsts = {report.status.cause: report.status for report in reversed(main)}
        trial.retracted = [
            s for cause, s in firsts.items() if cause not in {*causes, Cause.UNKNOWN}
        ]
    strays = [reports[-1] for reports in others if reports[-1].status.cause not in causes]
    score.strays += strays
    trial.repeats = max(len(others) - len(strays) - (len(causes) - 1), 0)


def score(truth, reports):
    histories, result = defaultdict(list), Score()
    for report in reports:
        histories[report.name].append(report)
    for episode, until in windows(truth):
        if episode.is_trial:
            _judge(episode, until, histories.values(), truth, result)
    result.false_findings = [h[0] for h in histories.values() if is_healthy_at(truth, h[0].at)]
    return result


def wilson(right, count, z=1.96):
    """The 95% interval of a share."""
    middle = (right + z * z / 2) / (count + z * z)
    half = z * math.sqrt(right * (count - right) / count + z * z / 4) / (count + z * z)
    return max(middle - half, 0.0), min(middle + half, 1.0)
