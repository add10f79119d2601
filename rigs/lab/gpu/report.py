"""The GPU lab's results, as Markdown."""

import itertools
import re
from collections import defaultdict

from lab.gpu.scoring import outcomes
from lab.gpu.targets import targets
from lab.report import median, share, silence, table, words
from lab.scoring import healthy_seconds
from lab.truth import LEAST_DELAY

_CAMPAIGN = re.compile(r"gpu-\d+-")  # How the runs of the set `gpu` are named.
_COLUMNS = ["Right cause", "Wrong rank", "Unnamed", "Median time to name", "Extra findings"]


def _family(run, outcome):
    first, *others = outcome.episode.injections
    family = first.fault.partition("/")[0]
    return (
        " + ".join([family, *(other.fault for other in others)]) + ", to the end" * first.is_final
    )


_BREAKDOWNS = {
    "Fault": _family,
    "Kind of fault": lambda run, outcome: outcome.episode.injections[0].fault,
    "Ranks that synchronise": lambda run, outcome: run.truth.setting.waiting,
    "PyTorch's timing": lambda run, outcome: "on" if run.truth.setting.timing else "off",
    "GPU": lambda run, outcome: run.truth.setting.model,
    "Job": lambda run, outcome: run.truth.workload,
}


def _figures(some):
    """A wrong rank counts even in a fault that was too weak to be a trial."""
    trials = [outcome for outcome in some if outcome.trial]
    return (
        share(outcome.trial.is_right for outcome in trials),
        sum(bool(outcome.wrong) for outcome in some),
        sum(not (outcome.is_named or outcome.wrong) for outcome in trials),
        median(outcome.to_culprit for outcome in trials),
        sum(max(outcome.finding_count - 1, 0) for outcome in trials),
    )


def _breakdown(column, key_of, pairs):
    groups, false = defaultdict(list), defaultdict(dict)
    for run, outcome in pairs:
        groups[key_of(run, outcome)].append(outcome)
        false[key_of(run, outcome)][run.name] = len(run.score.false_findings)
    is_of_runs = "fault" not in column.lower()
    rows = [
        (key, *_figures(some), *[sum(false[key].values())] * is_of_runs)
        for key, some in sorted(groups.items())
    ]
    return table(column, [column, *_COLUMNS, *["False findings"] * is_of_runs], rows)


def _claim(report):
    return f"{words(report.status)}, {report.status.culprit.node or 'no node'}"


def _story(run, outcome):
    """Each change of claim, with its finding's number and the seconds since the fault began."""
    names = list(dict.fromkeys(report.name for report in outcome.reports))
    changes = itertools.groupby(
        outcome.reports, lambda r: (r.name, r.status.cause, r.status.culprit.rank)
    )
    return "; ".join(
        f"#{names.index(r.name) + 1} at +{r.at - outcome.episode.start:.1f} s: {_claim(r)}"
        for r in (next(same) for _, same in changes)
    ) or silence(run, outcome.episode.start)


def _failures(run, found):
    """Offsets count from the recording's first entry."""
    zero, setting = run.arrivals[0].at, run.truth.setting
    timing = "on" if setting.timing else "off"
    where = f"{run.name} ({setting.model}, sync {setting.synchronisers}, timing {timing})"
    for outcome in found:
        if outcome.has_failed:
            episode, first = outcome.episode, outcome.episode.injections[0]
            place = f"node{first.node}" if first.rank is None else f"rank {first.rank}"
            cost = "to the end" if first.is_final else f"{episode.delay:+.0%}"
            yield (
                where,
                f"{episode.start - zero:.1f} to {episode.end - zero:.1f}",
                f"{episode.title} on {place}, {cost}",
                "WRONG RANK: " * bool(outcome.wrong) + _story(run, outcome),
            )
    for report in run.score.false_findings:
        yield where, f"{report.at - zero:.1f}", "healthy", _claim(report)


def report(runs):
    """The text, and whether a campaign of the set `gpu` has met its targets."""
    found = {run.name: outcomes(run.truth, run.reports, run.score) for run in runs}
    pairs = [(run, outcome) for run in runs for outcome in found[run.name]]
    everything = [outcome for _, outcome in pairs]
    trials = sum(bool(outcome.trial) for outcome in everything)
    false = sum(len(run.score.false_findings) for run in runs)
    minutes = sum(healthy_seconds(run.truth) for run in runs) / 60
    disturbed = sum(run.truth.was_disturbed for run in runs)
    totals = [(*_figures(everything), f"{false} in {minutes:.1f} minutes")]
    failures = [row for run in runs for row in _failures(run, found[run.name])]
    parts = [
        "## On virtual GPUs",
        f"{trials} trials in {len(runs)} runs, in {disturbed} of which other processes were busy. "
        f"{len(everything) - trials} more spells are scored for wrong ranks alone: faults that "
        f"cost under {LEAST_DELAY:.0%}, and innocent ones that cost more.",
        table("In all", [*_COLUMNS, "False findings"], totals),
        *(_breakdown(column, key_of, pairs) for column, key_of in _BREAKDOWNS.items()),
        table("Failed trials, and false findings", ["Run", "Seconds", "Truth", "Said"], failures),
    ]
    if not (campaign := [(run, each) for run, each in pairs if _CAMPAIGN.match(run.name)]):
        return "\n\n".join(parts), True
    reached = targets(campaign)
    rows = [(*target[:3], "met" if target.is_met else "MISSED") for target in reached]
    parts.append(table("Targets", ["Figure", "Wanted", "Reached", "Verdict"], rows))
    return "\n\n".join(parts), all(target.is_met for target in reached)
