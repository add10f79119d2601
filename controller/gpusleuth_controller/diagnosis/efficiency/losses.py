"""What a period lost, and to what. A loss is what the job would gain if only that were mended.

On CPUs a step lasts as long as its busiest rank, so a part's cost is how much sooner that rank
would finish without it. A GPU job's hosts run ahead, so their waits cost no more than the time for
which the GPUs had nothing to run, and ranks are compared by the size of their matrix products.
"""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from gpusleuth_controller.diagnosis.efficiency.periods import Period, mean
from gpusleuth_controller.diagnosis.efficiency.rows import stage_of
from gpusleuth_controller.diagnosis.tables.stragglers import long_stages, taking_turns
from gpusleuth_controller.diagnosis.tables.timings import Floats, Group, Timings, timings_of
from gpusleuth_core.signals import host, loaders

_FEWEST_WORKS, _FEWEST_OF_A_STAGE = 6, 3  # To tell their scatter, and only their level.
_MORE_WORK = 1.1
_UNEVEN = 0.2  # The standard deviation of the steps' work, over its mean.
_WELL_USED = 0.8  # Of the multiprocessors, while a GPU computes. NVIDIA's DCGM asks for as much.
_OF_COLLECTIVES = 0.15  # NCCL's kernels take 8 to 32 multiprocessors of about 130.
_OVERLAPPABLE = 2 / 3  # Of the computing, the backward pass.
_NEVER_BLOCKED = 0.02


class Kind(StrEnum):
    LOADER = "loader"
    RESTARTS = "restarts"
    GC = "gc"
    STAGE = "stage"
    TURNS = "turns"
    LAUNCHES = "launches"
    SYNCS = "syncs"
    EXPOSED = "exposed"
    CHECKPOINTS = "checkpoints"


class Loss(NamedTuple):
    share: float  # Of the period.
    figures: dict[str, float]  # For the wording.
    ranks: tuple[int, ...] = ()  # Of a long stage.


Losses = dict[Kind, Loss]


def _latest(times: Floats) -> float:
    """In a mean step, on the rank that has most of it."""
    return mean(np.fmax.reduce(times, axis=0))


def _idle(period: Period) -> Floats:
    """By rank, the share of the period in which its GPU had nothing to run, during plain steps."""
    if period.utilization is None:
        return np.full(len(period.rows), float(period.rate("blocked") < _NEVER_BLOCKED))
    stepping = mean(period.lengths[period.is_plain]) * period.weight
    paused = period.usual * float((~period.is_plain).sum()) / period.seconds
    return np.maximum(min(stepping + paused, 1) - period.utilizations, 0)


def _cost(period: Period, part: Floats) -> float:
    part = part[:, period.is_plain]
    if not period.is_on_gpus:
        own = (period.busy - period.wait)[:, period.is_plain]
        return (_latest(own) - _latest(own - part)) * period.weight
    shares = np.array([mean(row) for row in part]) * period.weight
    felt = np.minimum(_idle(period) / np.maximum(shares, 1e-9), 1)
    idle, own = shares * felt, mean(shares * felt)
    # Pauses that overlap on the hosts can still idle the GPUs in turns, while the others wait.
    out_of_turn = _latest(part) * period.weight - mean(shares)
    waited = min(in_collectives(period) or 0, float(idle.sum()) - own, out_of_turn)
    return max(_latest(part * felt[:, None]) * period.weight, own + waited)


def _loader(period: Period) -> Loss:
    waits = np.array([mean(row) for row in period.data[:, period.is_plain]])
    loading = [rows for rows, wait in zip(period.rows, waits, strict=True) if wait > 0]
    figures = {"data": mean(waits[waits > 0]), "worker_cpus": period.rate("worker_cpu")}
    figures["worker_cpus"] *= len(period.rows) / max(len(loading), 1)
    levels = loading[0].levels if loading else {}
    if loaders.WORKERS.name in levels:
        cpus = levels.get(loaders.CPUS.name, 1), levels.get(host.CPU_LIMIT.name, np.inf)
        figures |= {"workers": levels[loaders.WORKERS.name], "cpus": min(cpus)}
    return Loss(_cost(period, period.data), figures)


def _gc(period: Period) -> Loss:
    figures = {"gc": mean(period.gc), "latest": _latest(period.gc)}
    return Loss(_cost(period, period.gc) if figures["gc"] else 0, figures)


def _own_times(period: Period) -> Floats | None:
    """By rank and step, without what has a loss of its own."""
    if not period.is_on_gpus:
        own = period.busy - period.wait - period.data - period.gc
        return np.asarray(own[:, period.is_plain])
    count = min(len(rows.works) for rows in period.rows)
    if count < (_FEWEST_OF_A_STAGE if period.ranks[0].is_stage else _FEWEST_WORKS):
        return None
    # Ranks' products are counted in different steps, but any pairing is as uneven as the real one.
    works = np.array([rows.works[-count:] for rows in period.rows], float)
    busy = mean(period.lengths[period.is_plain]) * (period.utilization or 1)
    if not period.ranks[0].is_stage:
        return np.asarray(works * busy / _latest(works))
    passes, stages = max(period.rows[0].backward_passes, 1), _stages(period)
    whole = sum(mean(works[group.members]) for group in stages) + (passes - 1) * _latest(works)
    return np.asarray(works * busy * passes / whole)


def _stages(period: Period) -> list[Group]:
    members: dict[object, list[int]] = {}
    for position, rank in enumerate(period.ranks):
        members.setdefault(stage_of(rank), []).append(position)
    return [Group(None, np.array(positions)) for positions in members.values()]


def _timings(period: Period, own: Floats, groups: list[Group]) -> Timings:
    numbers = [rank.number for rank in period.ranks]
    lengths = np.full(own.shape[1], mean(period.lengths[period.is_plain]))
    passes = max(rows.backward_passes for rows in period.rows)
    return timings_of(numbers, groups, own, np.ones_like(own), lengths, passes)


def _long_stage(period: Period, own: Floats) -> Losses:
    timings = _timings(period, own, _stages(period))
    if not (found := long_stages(timings)):
        return {}
    groups, delay = found
    long = [position for group in groups for position in group.members.tolist()]
    works = [float(np.median(rows.works or [0])) for rows in period.rows]
    others = [work for position, work in enumerate(works) if position not in long]
    has_more_work = min(works[position] for position in long) > _MORE_WORK * np.median(others) > 0
    share = delay.lost / delay.steps * period.weight
    share -= 0 if has_more_work else period.rate("run_delay")
    is_proven = has_more_work or len(long) > 1
    figures = {"own": delay.own, "usual": delay.usual, "is_proven": float(is_proven)}
    return {Kind.STAGE: Loss(share, figures, tuple(sorted(timings.ranks[i] for i in long)))}


def _turns(period: Period, own: Floats) -> Losses:
    timings = _timings(period, own, [Group(None, np.arange(len(own)))])
    works = np.concatenate([rows.works for rows in period.rows])
    spread = float(works.std() / works.mean()) if len(works) >= _FEWEST_WORKS else 0.0
    # Only where most steps are late is it not jitter, unless the batches are seen to differ.
    delay = taking_turns(timings, 0) if spread > _UNEVEN else taking_turns(timings)
    if not delay:
        return {}
    share = delay.lost / own.shape[1] * period.weight
    # Ranks that queue for a CPU are late in turns too, whatever their input.
    share -= 0 if spread > share else period.rate("run_delay")
    return {Kind.TURNS: Loss(share, {"own": delay.own, "usual": delay.usual, "spread": spread})}


def _imbalance(period: Period) -> Losses:
    own = _own_times(period) if len(period.rows) > 1 else None
    if own is None or not np.isfinite(own).any():
        return {}
    is_piped = any(rank.is_stage for rank in period.ranks)
    return (_long_stage if is_piped else _turns)(period, own)


def _starvation(period: Period) -> Losses:
    """The GPUs' idle time that no other loss accounts for."""
    if period.utilization is None:
        return {}
    known = mean((period.data + period.gc)[:, period.is_plain]) * period.weight
    idle, blocked = max(mean(_idle(period)) - known, 0), period.rate("blocked")
    figures = {
        "utilization": period.utilization,
        "blocked": blocked,
        "run_delay": period.rate("run_delay"),
    }
    # Without its waits, the host would have queued that much of the next work meanwhile.
    syncs = min(idle, blocked)
    return {Kind.SYNCS: Loss(syncs, figures), Kind.LAUNCHES: Loss(idle - syncs, figures)}


def _waited_in(period: Period, pauses: float) -> float:
    """Of that share of the period, the part in which the GPUs were in use, waiting for one rank."""
    idle = 1 - (period.utilization or 0) - mean(_idle(period))
    return max(pauses - max(idle, 0), 0)


def in_collectives(period: Period) -> float | None:
    """The share of the period in which the GPUs ran only collectives, outside checkpoints."""
    use, activity = period.utilization, period.level("sm_activity")
    collectives = period.level("collective_share") or period.level("wire")
    if use is None or activity is None or not collectives:
        return None
    if activity >= _WELL_USED * use:
        return 0.0
    share = min(collectives, (use - activity) / (1 - _OF_COLLECTIVES))
    return max(share - _waited_in(period, period.checkpoint_seconds / period.seconds), 0)


def waits_for_peers(period: Period, losses: Losses) -> float:
    """A GPU whose peer is late waits in a collective, and counts as busy."""
    late = sum(losses[kind].share for kind in (Kind.STAGE, Kind.TURNS) if kind in losses)
    late += _waited_in(period, losses[Kind.RESTARTS].share)
    for kind, part in ((Kind.LOADER, period.data), (Kind.GC, period.gc)):
        idle = min(mean(part) * period.weight, mean(_idle(period)))  # A queue hides the rest.
        late += max(losses[kind].share - idle, 0)
    return max(late, 0)


def _exposed(period: Period, losses: Losses) -> Losses:
    if not (exposed := in_collectives(period)) or any(t.is_stage for t in period.ranks):
        return {}
    computing = (period.utilization or 0) - exposed
    # Communication holds up every GPU. What one of them is spared, the others wait for it.
    least = (
        float(period.levels("collective_share").min())
        if period.level("collective_share")
        else exposed
    )
    share = min(exposed - waits_for_peers(period, losses), least, _OVERLAPPABLE * computing)
    figures = {"exposed": exposed, "activity": period.level("sm_activity") or 0}
    return {Kind.EXPOSED: Loss(share, figures)}


def _plain(share: float, figures: dict[str, float], ranks: tuple[int, ...]) -> Loss:
    """A snapshot cannot hold numpy's numbers."""
    plain = {name: float(figure) for name, figure in figures.items()}
    return Loss(float(np.clip(np.nan_to_num(share), 0, 1)), plain, ranks)


def losses_in(period: Period) -> Losses:
    restarts = float(period.restarts.sum()) * period.steps / max(len(period.lengths), 1)
    longest = float(period.restarts.max(initial=0))
    losses = {
        Kind.CHECKPOINTS: Loss(period.checkpoint_seconds / period.seconds, {}),
        Kind.RESTARTS: Loss(restarts / period.seconds, {"pause": longest}),
    }
    if period.is_plain.any():
        losses |= {Kind.LOADER: _loader(period), Kind.GC: _gc(period)}
        losses |= _imbalance(period) | _starvation(period)
        losses |= _exposed(period, losses)
    return {kind: _plain(*loss) for kind, loss in losses.items()}
