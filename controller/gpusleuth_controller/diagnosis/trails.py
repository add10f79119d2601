"""What each rank has reported lately. Batches are kept as they came, and read only when needed."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from gpusleuth_controller.diagnosis.progress import POINT_TO_POINT, Progress
from gpusleuth_core.batches import (
    SECOND_NS,
    Event,
    FeatureBatch,
    Measurements,
    Rank,
    Reading,
    Series,
    Step,
)
from gpusleuth_core.findings import Culprit
from gpusleuth_core.signals import Signal, gpu

_CLOCK_STEP = 0.25  # A larger correction of a node's clock would put frames out of order.
_FRAMES_WITH_GPU = 10
_LONGEST_GAP = 2.0
_Item = TypeVar("_Item", Reading, Series)


def _by_signal(*places: Iterable[_Item]) -> dict[str, list[_Item]]:
    index: dict[str, list[_Item]] = {}
    for item in itertools.chain(*places):
        index.setdefault(item.signal, []).append(item)
    return index


@dataclass(eq=False)
class Frame:
    """One rank's part of one batch, with what it shares. Times are the receiver's."""

    start: float
    end: float
    offset: float
    rank: Rank
    shared: Measurements

    def time(self, node_ns: int) -> float:
        return node_ns / SECOND_NS + self.offset

    @cached_property
    def steps(self) -> list[tuple[float, float, Step]]:
        """Each with its start and end."""
        return [
            (self.time(step.start_ns), self.time(step.start_ns + step.duration_ns), step)
            for step in self.rank.steps
            if step.duration_ns > 0
        ]

    @cached_property
    def readings(self) -> dict[str, list[Reading]]:
        return _by_signal(self.rank.measurements.readings, self.shared.readings)

    @cached_property
    def series(self) -> dict[str, list[Series]]:
        return _by_signal(self.rank.measurements.series, self.shared.series)


@dataclass(eq=False)
class Trail:
    node: str
    pid: int
    frames: list[Frame] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    first_heard_at: float = 0.0
    heard_at: float = 0.0
    has_stepped: bool = False
    followed_since: float = math.inf  # Its first step since it was last unheard.
    communicates: bool = False
    is_stage: bool = False  # Of a pipeline, so its work need not be like its peers'.

    @property
    def latest(self) -> Rank:
        return self.frames[-1].rank

    @property
    def culprit(self) -> Culprit:
        rank = self.latest
        number = rank.rank if rank.HasField("rank") else None
        return Culprit(rank=number, pod=rank.pod or None, node=self.node, pid=self.pid)

    @property
    def gpu(self) -> str | None:
        """The UUID of the one on which it holds most memory."""
        frames = self.frames[::-1][:_FRAMES_WITH_GPU]
        return next((r.subject for f in frames for r in f.readings.get(gpu.IN_USE.name, ())), None)

    def events(self, signal: Signal) -> Iterator[tuple[float, Event]]:
        for frame in self.frames:
            for event in (*frame.rank.measurements.events, *frame.shared.events):
                if event.signal == signal.name:
                    yield frame.time(event.at_ns), event

    def add(self, batch: FeatureBatch, rank: Rank, offset: float, now: float) -> Frame:
        if self.frames and self.frames[-1].offset - offset > _CLOCK_STEP:
            self.frames.clear()
        start, end = (ns / SECOND_NS + offset for ns in (batch.start_ns, batch.end_ns))
        if self.frames and start - self.frames[-1].end > _LONGEST_GAP:
            self.followed_since = math.inf
        if rank.steps:
            self.followed_since = min(self.followed_since, end)
        self.frames.append(Frame(start, end, offset, rank, batch.shared))
        self.heard_at = now
        self.progress.update(rank, offset, end)
        self.has_stepped |= bool(rank.steps)
        self.is_stage = self.is_stage or any(
            c.operation in POINT_TO_POINT for c in rank.collectives
        )
        self.communicates = (
            self.communicates
            or bool(rank.collectives)
            or any(step.communication_wait_ns for step in rank.steps)
        )
        return self.frames[-1]

    def keep(self, *spans: tuple[float, float]) -> None:
        """Drops the frames outside these spans, but never the latest."""
        self.frames[:-1] = [
            frame
            for frame in self.frames[:-1]
            if any(frame.end > start and frame.start < end for start, end in spans)
        ]


def gpus_of(ranks: Sequence[Trail]) -> int:
    """One per rank, counting those on nodes that are not heard from."""
    if not ranks[0].communicates:
        return 1
    return max(len(ranks), *(trail.latest.world_size for trail in ranks))
