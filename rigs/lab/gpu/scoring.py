"""Adds to the lab's scoring whom each finding blamed, at any time in its life.

A link's fault belongs to a node and to no rank. Naming that node is right, and naming any rank is
wrong.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from lab.scoring import Report, Trial, is_healthy_at, news_in
from lab.truth import Episode


class Outcome(NamedTuple):
    episode: Episode
    trial: Trial | None  # None for a fault that cost too little to be one.
    reports: list[Report]  # All that was said of it.

    @property
    def wrong(self):
        """The reports that name an innocent rank."""
        culprit = self.episode.injections[0].rank
        return [r for r in self.reports if r.status.culprit.rank not in (None, culprit)]

    def _names_culprit(self, status):
        injection = self.episode.injections[0]
        if injection.rank is None:
            return status.culprit.node == f"node{injection.node}"
        return status.culprit.rank == injection.rank

    @property
    def is_named(self):
        """Whether the finding's last word names the culprit."""
        return bool(self.trial.said) and self._names_culprit(self.trial.said)

    @property
    def to_culprit(self):
        times = (report.at for report in self.reports if self._names_culprit(report.status))
        return min(times) - self.episode.start if self.is_named else math.inf

    @property
    def finding_count(self):
        return len({report.name for report in self.reports})

    @property
    def has_failed(self):
        if not self.trial:
            return bool(self.wrong)
        is_found = self.trial.is_right and self.is_named and self.finding_count == 1
        return bool(self.wrong) or not is_found


def _changes(history, start, until):
    """Like `news_in`, but a link's finding that moves to another node says something new too."""
    node = next((r.status.culprit.node for r in reversed(history) if r.at < start), None)
    moved = [r for r in history if start <= r.at < until and r.status.culprit.node != node]
    return news_in(history, start, until) or moved


def outcomes(truth, reports, score):
    """One for each fault. What is said until the next fault begins is taken to be about it."""
    histories = defaultdict(list)
    for report in reports:
        histories[report.name].append(report)
    faults = [episode for episode in truth.episodes if not episode.is_innocent]
    trials = {trial.episode.start: trial for trial in score.trials}
    found = []
    for episode, until in zip(faults, [e.start for e in faults[1:]] + [math.inf], strict=False):
        said = [
            report
            for history in histories.values()
            # One that opened after this fault, in healthy time, is a false finding instead.
            if history[0].at < episode.start or not is_healthy_at(truth, history[0].at)
            for report in _changes(history, episode.start, until)
        ]
        said.sort(key=lambda report: report.at)
        found.append(Outcome(episode, trials.get(episode.start), said))
    return found
