"""Chooses the few ranks that stand for a job in a timeline, and reads their steps by column."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusleuth_controller.diagnosis.history.frames import Frame
from gpusleuth_controller.diagnosis.history.ranks import RankHistory, Ranks
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange, busy_ns
from gpusleuth_controller.diagnosis.hypotheses import name_of
from gpusleuth_core.batches import SECOND_NS, Step
from gpusleuth_core.findings import Culprit

BANDS = 32
MOST_READ = 256  # Ranks. A larger job has representatives.
_LATELY_SECONDS = 2.0
_LONGEST_GAP = 1.0


class Spent(NamedTuple):
    """Mean seconds per step. The phases are those of gpusleuth_core.timelines.PHASES."""

    data: float
    forward: float
    backward: float
    optimizer: float
    other: float
    wait: float
    step: float
    own: float


def unbroken_frames(rank: RankHistory) -> list[Frame]:
    """The latest seconds, without the older ones that are kept as baselines."""
    pairs = enumerate(itertools.pairwise(rank.frames), 1)
    gaps = [index for index, (one, later) in pairs if later.start - one.end > _LONGEST_GAP]
    return rank.frames[max(gaps, default=0) :]


def latest_steps(rank: RankHistory) -> Sequence[Step]:
    frame = rank.latest_steps
    return [step for _, _, step in frame.steps] if frame else []


def lateness(rank: RankHistory) -> float:
    """Its latest steps' mean time, less their waits."""
    row = frame.row if (frame := rank.latest_steps) else None
    return row.own / row.steps if row and row.steps > 0 else 0.0


def representatives(ranks: Ranks, culprit: Culprit, at: float) -> list[RankHistory]:
    """Of a large job: the culprit's node, and the first and the slowest rank of each band."""
    excerpt = ranks.excerpt([(at - _LATELY_SECONDS, math.inf)])
    own = np.nansum(excerpt["period"] - excerpt["wait"], axis=0)
    own /= np.nansum(excerpt["steps"], axis=0).clip(1)
    bands = ranks.numbers // math.ceil(max(ranks.gpus, ranks.numbers.max() + 1) / BANDS)
    members = (np.flatnonzero(bands == band) for band in range(BANDS))
    chosen = [
        ranks[n] for some in members if some.size for n in (some[0], some[own[some].argmax()])
    ]
    return list(dict.fromkeys([*chosen, *ranks.by_node.get(culprit.node or "", ())]))


def suspects(culprit: Culprit, ranks: Sequence[RankHistory]) -> list[RankHistory]:
    """The ranks that fit what is known of the culprit; all of them, if none does."""
    on_node = [rank for rank in ranks if rank.node == culprit.node]
    return [rank for rank in on_node if rank.pid == culprit.pid] or on_node or list(ranks)


def names_of(ranks: Sequence[RankHistory]) -> dict[RankHistory, str]:
    """In the ranks' order. A restarted rank has the name, and so the row, of the one before."""
    culprits = {rank: rank.culprit for rank in ranks}
    names = {rank: name_of(culprit) for rank, culprit in culprits.items()}
    # Replicas that do not communicate may each be rank 0.
    uses = Counter(names[rank] for rank in ranks if not rank.has_exited)
    order = sorted(ranks, key=lambda rank: (culprits[rank].rank or 0, rank.node, rank.pid))
    return {
        rank: names[rank] if uses[names[rank]] < 2 else f"{rank.node}/{rank.pid}" for rank in order
    }


def rows_of(names: dict[RankHistory, str], focus: RankHistory) -> dict[str, RankHistory]:
    """By label. A band of ranks shows the one in focus or else its slowest, so none can hide."""
    labels = names if len(set(names.values())) <= BANDS else _bands_of(names)
    rows: defaultdict[str, list[RankHistory]] = defaultdict(list)
    for rank, label in labels.items():
        rows[label].append(rank)
    return {
        label: focus if focus in row else max(row, key=_standing) for label, row in rows.items()
    }


def _bands_of(names: dict[RankHistory, str]) -> dict[RankHistory, str]:
    if all(name.startswith("rank ") for name in names.values()):
        noun, places = "ranks", {rank: rank.number for rank in names}
        count = max(max(rank.number + 1, rank.member.world_size) for rank in names)
    else:
        noun, places, count = "processes", {rank: n for n, rank in enumerate(names)}, len(names)
    size = math.ceil(count / BANDS)
    labels = [f"{noun} {first}-{min(first + size, count) - 1}" for first in range(0, count, size)]
    return {rank: labels[place // size] for rank, place in places.items()}


def _standing(rank: RankHistory) -> tuple[bool, float]:
    return not rank.has_exited, lateness(rank)


def spent_by_column(rank: RankHistory, columns: range, width: float) -> dict[int, Spent]:
    """A step counts in every column that it overlaps, by how much of it lies there."""
    sums: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * 7)
    frames = [frame for frame in rank.frames if frame.end + _LONGEST_GAP > columns.start * width]
    for start, end, step in (step for frame in frames for step in frame.steps):
        phases = (step.data_ns, step.forward_ns, step.backward_ns, step.optimizer_ns)
        parts = (1, busy_ns(step), step.communication_wait_ns, *phases)
        first, last = max(int(start // width), columns.start), int(end // width)
        for column in range(first, min(last + 1, columns.stop)):
            overlap = min(end, (column + 1) * width) - max(start, column * width)
            if overlap > 0:
                share = overlap / (end - start)
                sums[column] = [s + share * p for s, p in zip(sums[column], parts, strict=True)]
    whole = TimeRange(rank, columns.start * width, columns.stop * width, Step.TRAINING)
    has_device = whole.device_wait_share() > 0
    spent = {}
    for column, (count, *totals) in sums.items():
        duration, wait, data, forward, backward, optimizer = (
            max(total, 0) / count / SECOND_NS for total in totals
        )
        other = max(duration - wait - data - forward - backward - optimizer, 0)
        on_device = 0.0
        if has_device:
            time_range = TimeRange(rank, column * width, (column + 1) * width, Step.TRAINING)
            on_device = time_range.device_wait_share()
        own = max(duration * (1 - on_device) - wait, 0)
        spent[column] = Spent(data, forward, backward, optimizer, other, wait, duration, own)
    return spent
