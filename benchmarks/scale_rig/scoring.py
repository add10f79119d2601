"""Sets what was reported against what was planted."""

from typing import NamedTuple

from scale_rig.nodes import RANKS_PER_NODE

_AFTERMATH = 3.0


class Score(NamedTuple):
    planted: int
    found: list  # For each that was named with its cause and culprit: it, and what first did so.
    misnamed: list  # Given another cause or culprit at any time, even if it was also found.
    wrong_rank: list  # Those of them that blamed an innocent rank.
    false: list


def _culprit_of(job, planted):
    """A link's fault belongs to a node, and to no rank."""
    rank = None if planted.fault.rank is None else planted.rank
    return rank, job.nodes[planted.rank // RANKS_PER_NODE].name


def score(jobs, reports):
    """A report is its time in the run and a finding, and whatever else the caller adds."""
    by_name, found, misnamed, false = {job.id.name: job for job in jobs}, {}, {}, {}
    belongs_to, wrong_rank = {}, {}
    for report in reports:
        at, finding, *_ = report
        job, status = by_name[finding.job.name], finding.status
        during = (
            p for p in job.timeline.planted if 0 < at - p.start < p.fault.seconds + _AFTERMATH
        )
        if (planted := belongs_to.setdefault(finding.name, next(during, None))) is None:
            false.setdefault(finding.name, report)
            continue
        key, (rank, node) = (job.id, planted.start), _culprit_of(job, planted)
        said = status.cause, status.culprit.rank, status.culprit.node
        if said == (planted.fault.cause, rank, node):
            found.setdefault(key, (planted, report))
        else:
            misnamed.setdefault(key, (planted, report))
        if status.culprit.rank not in (None, rank):
            wrong_rank.setdefault(key, (planted, report))
    return Score(
        sum(len(job.timeline.planted) for job in jobs),
        list(found.values()),
        list(misnamed.values()),
        list(wrong_rank.values()),
        list(false.values()),
    )
