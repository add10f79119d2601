"""What a campaign of the set `gpu` must reach."""

import math
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from gpusleuth_core.batches import SECOND_NS

_SHORT_STEP = 1.0


class Target(NamedTuple):
    what: str
    wanted: str
    reached: str
    is_met: bool


def _at_least(what, value, least, form="{:,.0f}"):
    return Target(what, f"at least {form.format(least)}", form.format(value), value >= least)


def _at_most(what, value, most, form="{:,.0f}"):
    return Target(what, f"at most {form.format(most)}", form.format(value), value <= most)


def collectives_per_second(arrivals):
    """Of a typical rank in a healthy window: the upper quartile, since most have a fault."""
    latest, rates = {}, []
    for batch in (arrival.batch for arrival in arrivals):
        for rank in (rank for rank in batch.ranks if rank.groups):
            count, at = sum(group.enqueued for group in rank.groups), batch.end_ns / SECOND_NS
            before, then = latest.get(key := (batch.node, rank.pid), (count, at))
            latest[key] = count, at
            rates += [(count - before) / (at - then)] if at > then else []
    return sorted(rates)[len(rates) * 3 // 4] if rates else 0.0


def _has_short_steps(truth):
    return median(step.end - step.start for step in truth.steps) < _SHORT_STEP


def _changed_its_culprit(outcome):
    return len({report.status.culprit.rank for report in outcome.reports} - {None}) > 1


def targets(pairs):
    """`pairs` has each fault's run and outcome. What no trial measured is not met."""
    trials = [(run, outcome) for run, outcome in pairs if outcome.trial]
    tried, times = [outcome for _, outcome in trials], defaultdict(list)
    runs = {run.name: run for run, _ in trials}.values()
    for run, outcome in trials:
        times[outcome.episode.injections[0].fault.partition("/")[0]].append(outcome.to_culprit)
        # Where the evidence ties, naming no rank is right. The tables count those as unnamed.
        if outcome.episode.shape == "hang" and outcome.is_named and _has_short_steps(run.truth):
            times["hang"].append(outcome.to_culprit)
    settings = {(run.truth.setting.waiting, run.truth.setting.timing) for run in runs}
    right = sum(outcome.trial.is_right for outcome in tried) / max(len(tried), 1)
    ended = [outcome for outcome in tried if outcome.episode.injections[0].is_final]
    split = sum(each.finding_count != 1 or _changed_its_culprit(each) for each in ended)
    rate = max((collectives_per_second(run.arrivals) for run in runs), default=0)
    slow_gpu, hang = median(times["slow-gpu-20"] or [math.inf]), max(times["hang"] or [math.inf])
    return [
        _at_least("Trials", len(tried), 100),
        _at_least("Ways of waiting, with and without timing", len(settings), 6),
        _at_least("Right cause", right, 0.95, "{:.1%}"),
        _at_most("Wrong ranks", sum(bool(outcome.wrong) for _, outcome in pairs), 0),
        _at_most("Median time to name a GPU that is 20% slower", slow_gpu, 3, "{:.1f} s"),
        _at_most("Longest time to name a hang", hang, 10, "{:.1f} s"),
        _at_most("Hangs that the job's end splits or changes", split if ended else math.inf, 0),
        _at_least("Collectives a second, on a rank of the busiest job", rate, 2000),
    ]
