"""Sets what was reported against what was planted."""

from typing import NamedTuple

_AFTERMATH = 3.0


class Score(NamedTuple):
    planted: int
    found: list  # For each that was named with its cause and rank: it, and what first did so.
    misnamed: list  # Given another cause or rank at any time, even if it was also found.
    false: list


def score(jobs, reports):
    """A report is its time in the run and a finding, and whatever else the caller adds."""
    by_name, found, misnamed, false = {job.id.name: job for job in jobs}, {}, {}, {}
    belongs_to = {}
    for report in reports:
        at, finding, *_ = report
        job, status = by_name[finding.job.name], finding.status
        during = (p for p in job.planted if 0 < at - p.start < p.fault.seconds + _AFTERMATH)
        if (planted := belongs_to.setdefault(finding.name, next(during, None))) is None:
            false.setdefault(finding.name, report)
        elif (status.cause, status.culprit.rank) == (planted.fault.cause, planted.rank):
            found.setdefault((job, planted.start), (planted, report))
        else:
            misnamed.setdefault((job, planted.start), report)
    return Score(
        sum(len(job.planted) for job in jobs),
        list(found.values()),
        list(misnamed.values()),
        list(false.values()),
    )
