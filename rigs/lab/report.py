"""The lab's results, as Markdown."""

import math
from collections import Counter, defaultdict

from threadpoolctl import threadpool_limits

from lab import peers
from lab.replaying import diagnose
from lab.scoring import healthy_seconds, is_healthy_at, wilson, windows
from lab.truth import LEAST_DELAY

_SUDDEN = ("steady", "pair")  # The shapes that have an onset to count from.
_CONFIDENCE_BANDS = ((0, 69), (70, 79), (80, 89), (90, 100))


def table(heading, columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return f"### {heading}\n\n" + "\n".join(f"| {' | '.join(map(str, x))} |" for x in lines)


def share(outcomes):
    outcomes = list(outcomes)
    if not outcomes:
        return "no trials"
    right, count = sum(outcomes), len(outcomes)
    low, high = wilson(right, count)
    return f"{right}/{count} = {right / count:.0%} ({low:.0%} to {high:.0%})"


def median(seconds):
    """A miss counts as infinitely late."""
    seconds = sorted(seconds)
    middle = seconds[len(seconds) // 2] if seconds else math.inf
    return f"{middle:.1f} s" if middle < math.inf else "-"


def _latency(seconds, limit):
    return f"median {median(seconds)}; within {limit} s: {share(s <= limit for s in seconds)}"


def _trials(runs):
    return [trial for run in runs for trial in run.score.trials]


def _truth(trial):
    return trial.episode.causes[0] if len(trial.episode.causes) == 1 else "Two at once"


def _said(trial):
    return str(trial.said.cause) if trial.said else "Nothing"


def _figures(runs):
    trials = _trials(runs)
    ranked = [trial for trial in trials if trial.has_culprit]
    named = [trial for trial in trials if trial.has_peers and trial.named_rank is not None]
    sudden = [trial for trial in trials if trial.episode.shape in _SUDDEN]
    hangs = [trial for trial in trials if trial.episode.shape == "hang"]
    false = sum(len(run.score.false_findings) for run in runs)
    minutes = sum(healthy_seconds(run.truth) for run in runs) / 60
    rows = {
        "Right cause": share(trial.is_right for trial in trials),
        "Right rank, when one is named": share(trial.has_right_rank for trial in named),
        "Right rank, of all trials with peers": share(trial.has_right_rank for trial in ranked),
        "Onset to detection, sudden slowdowns": _latency([t.to_detection for t in sudden], 5),
        "Onset to cause, sudden slowdowns": _latency([t.to_cause for t in sudden], 6),
        "Onset to cause, hangs and exits": _latency([t.to_cause for t in hangs], 15),
        "False findings": f"{false} in {minutes:.1f} healthy and innocent minutes",
        "Extra findings with a wrong cause, during faults": sum(len(r.score.strays) for r in runs),
        "Extra findings with the right cause": sum(trial.repeats for trial in trials),
        "Right only after naming a wrong cause": sum(trial.was_revised for trial in trials),
    }
    return table("Figures, with 95% Wilson intervals", ["Figure", "Result"], rows.items())


def _breakdown(heading, column, keyed_trials):
    groups = defaultdict(list)
    for key, trial in keyed_trials:
        groups[key].append(trial)
    rows = [
        (
            key,
            share(trial.is_right for trial in trials),
            f"{sum(t.has_right_rank for t in ranked)}/{len(ranked)}" if ranked else "-",
            median(trial.to_cause for trial in trials),
            f"{min(delays):.0%} to {max(delays):.0%}" if delays else "stopped",
        )
        for key, trials in sorted(groups.items())
        for ranked in [[trial for trial in trials if trial.has_culprit]]
        for delays in [[t.episode.delay for t in trials if t.episode.shape != "hang"]]
    ]
    columns = [column, "Right cause", "Right rank", "Median time to cause", "Real delay"]
    return table(heading, columns, rows)


def _confusion(trials):
    counts = Counter((_truth(trial), _said(trial)) for trial in trials)
    truths = sorted({truth for truth, _ in counts})
    sayings = sorted({said for _, said in counts}, key=lambda said: (said not in truths, said))
    rows = [(truth, *(counts[truth, said] or "" for said in sayings)) for truth in truths]
    return table("Confusion matrix", ["Truth \\ said", *sayings], rows)


def _calibration(runs):
    claims = [(t.said, t.said.cause in t.episode.causes) for t in _trials(runs) if t.said]
    claims += [(status, False) for trial in _trials(runs) for status in trial.retracted]
    claims += [(r.status, False) for x in runs for r in x.score.false_findings + x.score.strays]
    claims = [(status.confidence, right) for status, right in claims if status.cause != "Unknown"]
    rows = [
        (f"{low} to {high}", f"{sum(stated) / len(stated):.0f}", share(rights))
        for low, high in _CONFIDENCE_BANDS
        if (band := [claim for claim in claims if low <= claim[0] <= high])
        for stated, rights in [zip(*band, strict=True)]
    ]
    return table("Confidence", ["Stated", "Mean", "Right cause"], rows)


def _detection_row(name, runs, alarms_of):
    lags, false = defaultdict(list), 0
    for run in runs:
        raised = alarms_of(run)
        false += sum(is_healthy_at(run.truth, at) for at in raised)
        for episode, until in windows(run.truth):
            if episode.is_trial:
                first = min((at for at in raised if episode.start <= at < until), default=math.inf)
                lags[episode.shape].append(first - episode.start)
    hangs = lags.pop("hang", [])
    slowdowns = share(lag < math.inf for some in lags.values() for lag in some)
    sudden = median(lag for shape in _SUDDEN for lag in lags[shape])
    return name, slowdowns, sudden, share(lag < math.inf for lag in hangs), false


def _openings(run):
    return list({report.name: report.at for report in reversed(run.reports)}.values())


def _comparison(runs):
    rows = [_detection_row("gpusleuth", runs, _openings)]
    with threadpool_limits(1):
        for name, peer in peers.PEERS.items():
            rows.append(_detection_row(name, runs, lambda r, p=peer: peers.alarms(p, r.arrivals)))
    columns = ["Detector", "Slowdowns found", "Median time", "Hangs and exits", "False alarms"]
    return table("Detection on the same recordings", columns, rows)


def _ablation_row(name, runs):
    slowdowns = [trial for trial in _trials(runs) if trial.episode.shape != "hang"]
    return (
        name,
        share(trial.is_right for trial in slowdowns),
        median(trial.to_cause for trial in slowdowns),
        sum(len(run.score.false_findings) for run in runs),
        sum(len(run.score.strays) for run in runs) + sum(trial.repeats for trial in slowdowns),
    )


def ablation(runs):
    """The same recordings through the whole diagnosis, with less and less of its model."""
    rows = [_ablation_row("The mixture", runs)]
    for name, without in peers.ABLATIONS.items():
        with without():
            again = [diagnose(run.name, run.truth, run.arrivals) for run in runs]
        rows.append(_ablation_row(name, again))
    columns = ["Model", "Right cause", "Median time to cause", "False findings", "Extra findings"]
    return table("Slowdowns without the mixture", columns, rows)


def words(status):
    rank = "no rank" if status.culprit.rank is None else f"rank {status.culprit.rank}"
    others = "".join(f", or {alternative.cause}" for alternative in status.alternatives)
    return f"{status.symptom}, {status.cause} ({status.confidence}{others}), {rank}"


def silence(run, at):
    latest = {report.name: report.status for report in run.reports if report.at < at}
    still_open = [words(status) for status in latest.values() if status.phase == "Active"]
    return f"Nothing new; still open: {'; '.join(still_open)}" if still_open else "Nothing"


def _mistakes(run):
    """Offsets count from the recording's first entry."""
    zero, truth = run.arrivals[0].at, run.truth
    for trial in run.score.trials:
        if not trial.is_right or (trial.has_peers and not trial.has_right_rank):
            episode = trial.episode
            said = trial.said and f"{words(trial.said)}, after {trial.to_detection:.1f} s"
            yield (
                f"{episode.start - zero:.1f} to {episode.end - zero:.1f}",
                f"{episode.title} on rank {episode.injections[0].rank}, {episode.delay:+.0%}",
                said or silence(run, episode.start),
            )
    for report in run.score.false_findings:
        moment = report.at - 2, report.at
        outside, stolen = truth.load(*moment)
        loads = f"outsiders {outside:.2f} and steal {stolen:.2f} cores"
        circumstances = f"healthy; last 2 s {truth.delay(*moment):+.0%}, {loads}"
        yield f"{report.at - zero:.1f}", circumstances, words(report.status)
    for report in run.score.strays:
        yield f"{report.at - zero:.1f}", "a fault that has its own finding", words(report.status)


def _section(heading, runs, is_quick):
    trials = _trials(runs)
    weak = sum(bool(e.causes) and not e.is_trial for run in runs for e in run.truth.episodes)
    costly = sum(not (e.causes or e.is_innocent) for run in runs for e in run.truth.episodes)
    yield f"## {heading}"
    yield (
        f"{len(trials)} trials in {len(runs)} runs. Not scored: {weak} faults that cost under "
        f"{LEAST_DELAY:.0%}, and {costly} bursts, meant to be innocent, that cost more."
    )
    yield _figures(runs)
    yield _breakdown("By cause", "Truth", ((_truth(trial), trial) for trial in trials))
    yield _breakdown("By shape", "Shape", ((trial.episode.shape, trial) for trial in trials))
    by_workload = ((run.truth.workload, trial) for run in runs for trial in run.score.trials)
    yield _breakdown("By workload", "Workload", by_workload)
    yield _confusion(trials)
    yield _calibration(runs)
    if not is_quick:
        yield _comparison(runs)
    mistakes = [(run.name, *mistake) for run in runs for mistake in _mistakes(run)]
    yield table("Misses and false findings", ["Recording", "Seconds", "Truth", "Said"], mistakes)


def _left_out(runs):
    """Shown all the same, so that leaving them out can hide nothing."""
    rows = [
        (
            run.name,
            f"{run.truth.load(run.truth.start, run.truth.end)[0]:.2f}",
            f"{sum(trial.is_right for trial in run.score.trials)}/{len(run.score.trials)}",
            len(run.score.false_findings),
        )
        for run in runs
    ]
    columns = ["Recording", "Cores used by outsiders", "Right cause", "False findings"]
    return table("Other processes were busy", columns, rows)


def report(runs, is_quick=False):
    kept = [run for run in runs if not run.truth.was_disturbed]
    parts = list(_section("Real faults", kept, is_quick)) if kept else []
    if disturbed := [run for run in runs if run.truth.was_disturbed]:
        parts += ["## Runs left out", _left_out(disturbed)]
    return "\n\n".join(parts)
