"""A node of eight ranks, eight GPUs and eight RDMA ports, and the batches that its agent sends.

Each rank plays a recorded one through its job's timeline: its steps, with noise of its own, and its
process groups. Its host signals come from its own place in any recording, and while the job is
healthy so do its GPU's and its port's, in the job's recording. So real bursts fall at different
times on every rank. In a fault, the culprit and its neighbours play the recorded culprit's node,
and all others the node that waited. Calls that probes sampled are left out.
"""

import math
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpusleuth_core.batches import (
    BATCH_VERSION,
    SECOND_NS,
    FeatureBatch,
    JobId,
    Measurements,
    ProcessGroup,
    Rank,
)
from gpusleuth_core.signals import gpu
from scale_rig.footage import PORT, Window, footage, nearest
from scale_rig.stops import add_sign
from scale_rig.timeline import Cut, Timeline

RANKS_PER_NODE = 8
WINDOW = 0.5
NOISE = 0.03  # The standard deviation of a phase or a collective's time, beyond the footage's.
_JITTER_SECONDS = 0.0003
_UPTIME = 100_000.0
_STEP_UNIT_NS = 1 << 14  # As the probes measure.
_IDENTITY_WINDOWS = 20
_PHASES = "data_ns", "forward_ns", "backward_ns", "communication_wait_ns", "optimizer_ns"
_COUNTS = "completed", "started", "enqueued"


class Job(NamedTuple):
    id: JobId
    first_node: int
    size: int  # In nodes.
    timeline: Timeline

    @property
    def nodes(self) -> list["Node"]:
        return [Node(self, index) for index in range(self.size)]


def node_name(number: int) -> str:
    return f"node-{number}"


class Node(NamedTuple):
    job: Job
    place: int  # In its job.

    @property
    def name(self) -> str:
        return node_name(self.job.first_node + self.place)

    @property
    def pod(self) -> str:
        return f"{self.job.id.name}-{self.place}"

    def batches(self, seconds: float) -> Iterator[tuple[float, FeatureBatch]]:
        """Each after the time at which it is due."""
        dice = np.random.default_rng([self.job.size, self.job.first_node + self.place])
        phase, host = self._phase(dice), _Donor.of_any(dice)
        side, agent_run = int(dice.integers(2)), dice.bytes(8).hex()
        first = self.place * RANKS_PER_NODE
        players = [_Player(self, first + n, side, phase, dice) for n in range(RANKS_PER_NODE)]
        for window in range(math.ceil(seconds / WINDOW)):
            batch = FeatureBatch(
                version=BATCH_VERSION,
                job=self.job.id.message(),
                node=self.name,
                agent_run=agent_run,
                sequence=window + 1,
                start_ns=_node_ns(window * WINDOW),
                end_ns=_node_ns((window + 1) * WINDOW),
            )
            end = (window + 1) * WINDOW + phase
            at_fault = [each for player in players if (each := player.play(batch, window, end))]
            source = at_fault[0] if at_fault else host.at(window)
            _merge(batch.shared, source.shared.get("host", b""), batch)
            yield end, batch

    def _phase(self, dice: np.random.Generator) -> float:
        """How far its clock lags. A culprit keeps the recorded windows, so series fit its steps."""
        timeline = self.job.timeline
        for cut in timeline.cuts:
            if cut.planted and cut.planted.rank // RANKS_PER_NODE == self.place:
                ends = timeline.recording.ends[cut.planted.fault.side]
                return (ends[nearest(ends, cut.start)] - cut.start + cut.at) % WINDOW
        return dice.uniform(0, WINDOW)


def _node_ns(seconds: float) -> int:
    return round((_UPTIME + seconds) * SECOND_NS)


def _merge(into: Measurements, part: bytes, batch: FeatureBatch) -> None:
    series, events, start = len(into.series), len(into.events), batch.start_ns
    into.MergeFromString(part)
    for each in into.series[series:]:
        each.start_ns += start
    for event in into.events[events:]:
        event.at_ns += start


class _Donor(NamedTuple):
    """A recorded rank's healthy windows, in a loop from some place."""

    windows: Sequence[Window]
    place: int
    rank: int  # On its side.

    @classmethod
    def of(cls, windows: Sequence[Window], rank: int, dice: np.random.Generator) -> "_Donor":
        return cls(windows, int(dice.integers(len(windows))), rank)

    @classmethod
    def of_any(cls, dice: np.random.Generator) -> "_Donor":
        recording = footage().recordings[dice.integers(len(footage().recordings))]
        side, rank = divmod(int(dice.integers(recording.truth.ranks)), recording.width)
        return cls.of(recording.healthy_windows[side], rank, dice)

    def at(self, window: int) -> Window:
        return self.windows[(self.place + window) % len(self.windows)]


class _Player:
    """One rank. `width` neighbours make up a copy of a recorded node."""

    def __init__(
        self, node: Node, number: int, side: int, phase: float, dice: np.random.Generator
    ) -> None:
        self._node, self._number, self._phase, self._dice = node, number, phase, dice
        self._timeline = timeline = node.job.timeline
        self._recording = recording = timeline.recording
        self._width, self._local = recording.width, number % recording.width
        self._sides = self._cast(side)
        self._steps = timeline.steps(tuple(s * self._width + self._local for s in self._sides))
        self._jitter = dice.normal(0, _JITTER_SECONDS, len(self._steps) + 1).tolist()
        self._host = _Donor.of_any(dice)
        self._devices = [_Donor.of(each, self._local, dice) for each in recording.healthy_windows]
        self._uuid = f"GPU-{uuid.UUID(bytes=dice.bytes(16))}"
        self._slot = number % RANKS_PER_NODE
        self._pci = f"0000:{0x1A + 0x10 * self._slot:02x}:00"
        self._next_step, self._counts = 0, dict[tuple[int, str], int]()

    def _is_at_fault(self, cut: Cut) -> bool:
        if not cut.planted:
            return False
        reach = RANKS_PER_NODE if cut.planted.fault.rank is None else self._width
        return cut.planted.rank // reach == self._number // reach

    def _cast(self, side: int) -> list[int]:
        """The recorded node that it plays in each cut. Before a fault, it is one that will wait."""
        sides = []
        if self._timeline.planted:
            side = 1 - self._timeline.planted[-1].fault.side
        for cut in reversed(self._timeline.cuts):
            side = 1 - cut.planted.fault.side if cut.planted else side
            sides.append(1 - side if self._is_at_fault(cut) else side)
        return sides[::-1]

    def play(self, batch: FeatureBatch, window: int, end: float) -> Window | None:
        """Adds itself to the batch. Gives the recorded window if that is a culprit's."""
        index = self._timeline.index_at(end - WINDOW / 2)
        cut, side = self._timeline.cuts[index], self._sides[index]
        at, windows = cut.recorded(end), self._recording.sides[side]
        source = windows[found := nearest(self._recording.ends[side], at)]
        other = windows[found + (1 if at > source.end else -1)]
        parts, is_at_fault = source.ranks[self._local], self._is_at_fault(cut)

        size = self._node.job.size * RANKS_PER_NODE
        rank = batch.ranks.add(
            pid=1000 + self._slot, rank=self._number, world_size=size, pod=self._node.pod
        )
        self._add_steps(rank, end)
        self._add_groups(rank, cut, source, other, (at - source.end) / (other.end - source.end))
        host = parts if is_at_fault else self._host.at(window).ranks[self._host.rank]
        names = self._recording.uuids[side * self._width + self._local], self._uuid.encode()
        _merge(rank.measurements, host.host + parts.work.replace(*names), batch)
        devices = source if cut.planted else self._devices[side].at(window)
        port = devices.shared.get(PORT, b"").replace(PORT.encode(), b"mlx5_%d" % self._slot)
        _merge(batch.shared, devices.ranks[self._local].gpu.replace(*names) + port, batch)
        if window % _IDENTITY_WINDOWS == 0:
            self._add_identity(batch)
        if cut.planted and cut.planted.rank == self._number and end > cut.planted.start:
            is_first = end - WINDOW <= cut.planted.start
            add_sign(cut.planted.fault, batch, rank, self._pci, is_first=is_first)
        return source if is_at_fault else None

    def _add_identity(self, batch: FeatureBatch) -> None:
        model = f"Virtual {self._recording.truth.setting.model}"
        details = {"index": str(self._slot), "mig": "False", "model": model, "pci": self._pci}
        batch.shared.events.add(
            signal=gpu.IDENTITY.name, subject=self._uuid, at_ns=batch.start_ns, details=details
        )

    def _add_steps(self, rank: Rank, until: float) -> None:
        while (number := self._next_step) < len(self._steps) and self._steps[number][1] <= until:
            (start, end, recorded), self._next_step = self._steps[number], number + 1
            start_ns, end_ns = (
                _node_ns(at + jitter - self._phase) // _STEP_UNIT_NS * _STEP_UNIT_NS
                for at, jitter in zip((start, end), self._jitter[number : number + 2], strict=True)
            )
            (step := rank.steps.add()).CopyFrom(recorded)
            step.start_ns, step.duration_ns = start_ns, end_ns - start_ns
            noise = self._dice.lognormal(0, NOISE, len(_PHASES)).tolist()
            parts = [getattr(recorded, name) * by for name, by in zip(_PHASES, noise, strict=True)]
            scale = min((end_ns - start_ns) / (sum(parts) or 1), 1) / _STEP_UNIT_NS
            for name, part in zip(_PHASES, parts, strict=True):
                setattr(step, name, int(part * scale) * _STEP_UNIT_NS)

    def _add_groups(
        self, rank: Rank, cut: Cut, source: Window, other: Window, share: float
    ) -> None:
        """As they stood that share of the way to the other window, with the same work queued."""
        lists = [each.ranks[n].groups for n in (self._local, 0) for each in (source, other)]
        for slot, (own, then, first, first_then) in enumerate(zip(*lists, strict=False)):
            (group := rank.groups.add()).CopyFrom(own)
            self._name_group(group, slot, rank.world_size)
            moved = 0 if own.unfinished else round((first_then.completed - first.completed) * share)
            for name in _COUNTS:
                if name != "started" or own.HasField(name):
                    here, there = getattr(own, name), getattr(then, name)
                    count = sorted((here, here + moved, there))[1] + cut.counts[slot]
                    self._counts[slot, name] = count = max(count, self._counts.get((slot, name), 0))
                    setattr(group, name, count)
            for queued in group.unfinished:
                queued.sequence += cut.counts[slot]
            if own.device_seconds:
                group.device_seconds *= self._dice.lognormal(0, NOISE)

    def _name_group(self, group: ProcessGroup, slot: int, size: int) -> None:
        """The whole job, the copy of a recorded node, or the ranks at its place in each copy."""
        copy, copies = self._number // self._width, size // self._width
        name, first, stride, count = (
            (0, 0, 1, size),
            (1 + copy, copy * self._width, 1, self._width),
            (1 + copies + self._local, self._local, self._width, copies),
        )[slot]
        group.name = str(name)
        del group.members[:]
        group.members.add(first=first, stride=stride, count=count)
