"""The recorded runs on virtual GPUs, cut into healthy stretches, faults and parts of batches.

Any of them lends its host signals, which depend little on the workload. A job's steps, process
groups, GPUs and ports all come from one of those whose two nodes do the same work.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpusleuth_core.batches import SECOND_NS, FeatureBatch, Measurements, ProcessGroup, Step
from gpusleuth_core.recordings import read_recording
from gpusleuth_core.signals import gpu
from lab.truth import Episode, Truth
from support.paths import ROOT

FOLDER = ROOT / "tests" / "recordings" / "gpu"
FAULT_SECONDS, STOP_SECONDS = 6.5, 11.0
PORT = "mlx5_0"  # The one that carries the collectives.
_HOST = ("io.", "memory.", "net.", "tcp.", "cgroup.throttled", "sched.cpu_taken")
_HOST += ("sched.run_delay", "sched.neighbour_delay")
_WARM_UP, _AFTERMATH, _MARGIN = 3.0, 2.0, 0.5
_SHORTEST_STRETCH = 3.0


class RankParts(NamedTuple):
    """Serialised Measurements, with times from their window's start, and the rank's groups."""

    host: bytes
    work: bytes
    gpu: bytes
    groups: Sequence[ProcessGroup]


class Window:
    """One batch of one recorded node."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._batch, self.end = batch, batch.end_ns / SECOND_NS

    def _split(self, whole: Measurements, part_of: Callable[[Any], object]) -> dict[object, bytes]:
        parts: dict[object, Measurements] = {}
        for kind in ("readings", "series", "events"):
            for item in getattr(whole, kind):
                part = parts.setdefault(part_of(item), Measurements())
                (copy := getattr(part, kind).add()).CopyFrom(item)
                if kind == "series":
                    copy.start_ns -= self._batch.start_ns
                elif kind == "events":
                    copy.at_ns -= self._batch.start_ns
        return {name: part.SerializeToString() for name, part in parts.items()}

    @cached_property
    def shared(self) -> dict[object, bytes]:
        """Under "host", PORT, or a GPU's UUID."""

        def part_of(item: Any) -> object:
            if item.signal.startswith(("gpu.", "rdma.")):
                return item.signal != gpu.IDENTITY.name and item.subject.partition(":")[0]
            return "host"

        return self._split(self._batch.shared, part_of)

    @cached_property
    def ranks(self) -> list[RankParts]:
        found = []
        for rank in sorted(self._batch.ranks, key=lambda rank: rank.rank):
            own = self._split(rank.measurements, lambda item: item.signal.startswith(_HOST))
            device = self.shared.get(_gpu_of(rank.measurements), b"")
            found.append(RankParts(own.get(True, b""), own.get(False, b""), device, rank.groups))
        return found


def _gpu_of(measurements: Measurements) -> str:
    return next((r.subject for r in measurements.readings if r.signal == gpu.IN_USE.name), "")


class Recording:
    """Times are seconds of the monotonic clock, which its nodes shared. A side is one of them."""

    def __init__(self, path: Path) -> None:
        self.name = path.stem
        truth_file = path.with_suffix(".truth.json")
        self.truth = truth = msgspec.json.decode(truth_file.read_bytes(), type=Truth)
        arrivals = [each for each in read_recording(path) if each.batch.ranks]
        self.unix_offset = min(each.at - each.batch.end_ns / SECOND_NS for each in arrivals)
        batches = [each.batch for each in arrivals]
        self.width = max(len(batch.ranks) for batch in batches)  # Ranks on a side.
        self.sides: list[list[Window]] = [[] for _ in range(truth.ranks // self.width)]
        self.steps: list[list[Step]] = [[] for _ in range(truth.ranks)]
        self.uuids: dict[int, bytes] = {}
        for batch in batches:
            if len(batch.ranks) == self.width and all(r.HasField("rank") for r in batch.ranks):
                self.sides[batch.ranks[0].rank // self.width].append(Window(batch))
                for rank in batch.ranks:
                    self.steps[rank.rank] += rank.steps
                    if uuid := _gpu_of(rank.measurements):
                        self.uuids[rank.rank] = uuid.encode()
        self.ends = [[window.end for window in side] for side in self.sides]
        self.starts = [[step.start_ns / SECOND_NS for step in steps] for steps in self.steps]
        self.healthy = list(self._healthy_ranges())

    def _healthy_ranges(self) -> Iterator[tuple[float, float]]:
        since = self.truth.steps[0].end + _WARM_UP
        for episode in (each for each in self.truth.episodes if not each.is_innocent):
            if since < episode.start - _MARGIN:
                yield since - self.unix_offset, episode.start - _MARGIN - self.unix_offset
            since = episode.end + _AFTERMATH

    @cached_property
    def stretches(self) -> list[list[float]]:
        """The longer healthy ranges, each as the starts of its steps."""
        return [
            [at for at in self.starts[0] if start <= at <= end]
            for start, end in self.healthy
            if end - start >= _SHORTEST_STRETCH
        ]

    @cached_property
    def healthy_windows(self) -> list[list[Window]]:
        """By side."""
        return [
            [w for w in side if any(start + _MARGIN <= w.end <= end for start, end in self.healthy)]
            for side in self.sides
        ]

    @property
    def is_uniform(self) -> bool:
        """Whether any rank could stand for any other."""
        setting = self.truth.setting
        return len(self.sides) == 2 and setting is not None and setting.waiting != "some"


class Fault(NamedTuple):
    name: str
    cause: str
    recording: Recording
    start: float
    end: float
    side: int
    rank: int | None  # On that side. None where a node is to blame.
    is_stop: bool
    is_final: bool  # The job does not go on.

    @property
    def seconds(self) -> float:
        return STOP_SECONDS if self.is_stop else FAULT_SECONDS


def _fault(recording: Recording, episode: Episode) -> Fault:
    injected = next(each for each in episode.injections if each.cause)
    start = episode.start - recording.unix_offset
    if injected.rank is None:
        side, rank = injected.node, None
    else:
        side, rank = divmod(injected.rank, recording.width)
    is_stop, is_final = episode.shape == "hang", episode is recording.truth.episodes[-1]
    end = start + min(episode.end - episode.start, STOP_SECONDS)
    return Fault(
        injected.fault, injected.cause, recording, start, end, side, rank, is_stop, is_final
    )


class Footage(NamedTuple):
    recordings: list[Recording]
    uniform: list[Recording]
    faults: list[Fault]  # That slow a job.
    stops: list[Fault]


@cache
def footage() -> Footage:
    recordings = [Recording(path) for path in sorted(FOLDER.glob("*.rec"))]
    uniform = [each for each in recordings if each.is_uniform]
    faults = [_fault(r, e) for r in uniform for e in r.truth.episodes if e.is_trial]
    slowdowns, stops = ([f for f in faults if f.is_stop == each] for each in (False, True))
    return Footage(recordings, uniform, slowdowns, stops)


def nearest(ordered: Sequence[float], value: float) -> int:
    after = min(bisect(ordered, value), len(ordered) - 1)
    return after - (after > 0 and value - ordered[after - 1] < ordered[after] - value)
