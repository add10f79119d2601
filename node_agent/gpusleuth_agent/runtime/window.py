"""Where collectors put what they measured in one window, and how that becomes batches."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.rounding import significant
from gpusleuth_core.batches import (
    BATCH_VERSION,
    SECOND_NS,
    Collective,
    Event,
    FeatureBatch,
    JobId,
    KernelWindow,
    Measurements,
    ProcessGroup,
    Reading,
    Series,
    StackAnswer,
    Step,
)
from gpusleuth_core.signals import Signal

_DOUBLE = struct.Struct("<d")
_PLACEHOLDER = b"\xff" * 7 + b"\x3f"  # A number whose bytes no UTF-8 name can hold.


@lru_cache(maxsize=4096)
def _reading_around(signal: str, subject: str, estimated: bool) -> list[bytes]:
    """What comes before and after the value."""
    [value] = _DOUBLE.unpack(_PLACEHOLDER)
    reading = Reading(signal=signal, subject=subject, value=value, estimated=estimated)
    return Measurements(readings=[reading]).SerializeToString().split(_PLACEHOLDER)


@lru_cache(maxsize=64)
def _zeros(signal: str, subject: str, start_ns: int, ticks: int) -> bytes:
    """The values come last."""
    series = Series(signal=signal, subject=subject, start_ns=start_ns, values=[0] * ticks)
    return Measurements(series=[series]).SerializeToString()


class Sink:
    """Takes measurements. For something that could not be measured, call nothing.

    Encoded messages that are joined read as one. So it keeps bytes, which are far cheaper to fill
    in and to pass on than messages are.
    """

    def __init__(self) -> None:
        self.encoded: list[bytes] = []  # Readings and series.
        self.events: list[Event] = []

    def reading(
        self, signal: Signal, value: float, subject: str = "", *, estimated: bool = False
    ) -> None:
        if estimated or signal.unit == "s":
            value = significant(value)
        around = _reading_around(signal.name, subject, estimated)
        self.encoded.append(_DOUBLE.pack(value).join(around))

    def series(
        self, signal: Signal, start_ns: int, values: Sequence[float], subject: str = ""
    ) -> None:
        if ticks := len(values):
            head = _zeros(signal.name, subject, start_ns, ticks)[: -4 * ticks]
            self.encoded.append(head + struct.pack(f"<{ticks}f", *values))

    def zeros(self, signal: Signal, start_ns: int, ticks: int, subject: str = "") -> None:
        """A series in which nothing happened, as in most."""
        if ticks:
            self.encoded.append(_zeros(signal.name, subject, start_ns, ticks))

    def event(self, signal: Signal, at_ns: int, subject: str = "", /, **details: object) -> None:
        texts = {name: str(value) for name, value in details.items() if value is not None}
        self.events.append(Event(signal=signal.name, subject=subject, at_ns=at_ns, details=texts))

    def extend(self, other: "Sink") -> None:
        self.encoded += other.encoded
        self.events += other.events

    def write_to(self, measurements: Measurements) -> None:
        measurements.MergeFromString(b"".join(self.encoded))
        if self.events:
            measurements.events.extend(self.events)

    @property
    def measurements(self) -> Measurements:
        """A copy."""
        self.write_to(measurements := Measurements())
        return measurements


class RankSink(Sink):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.collectives: list[Collective] = []
        self.groups: list[ProcessGroup] = []
        self.kernels: KernelWindow | None = None


class Window:
    """From start_ns to end_ns on CLOCK_MONOTONIC, both whole ticks."""

    def __init__(self, start_ns: int, end_ns: int, processes: Iterable[Process]) -> None:
        self.start_ns = start_ns
        self.end_ns = end_ns
        # Candidates for a rank, including those that ended in this window.
        self.processes = {process.pid: process for process in processes}
        # Every job on the node receives this, so it must name no pod, pid or command.
        self.node = Sink()
        self.unclaimed = Sink()  # Faults of devices that no job uses.
        self.stacks: dict[JobId, StackAnswer] = {}
        self._jobs: defaultdict[JobId, Sink] = defaultdict(Sink)
        self._ranks: defaultdict[Process, RankSink] = defaultdict(RankSink)

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / SECOND_NS

    @property
    def ranks(self) -> list[Process]:
        return [process for process in self.processes.values() if process.is_rank]

    def job(self, job: JobId) -> Sink:
        """For what only this job may see, or only it needs."""
        return self._jobs[job]

    def rank(self, process: Process) -> RankSink:
        """What is put here is sent only if the process is a rank by the end of the window."""
        return self._ranks[process]

    def disown(self, process: Process) -> None:
        """Drops what was measured by its pid alone, for a process whose pid has been reused."""
        self.rank(process).encoded.clear()

    def extend(self, other: "Window") -> None:
        """Takes its readings, series and events."""
        self.node.extend(other.node)
        for job, sink in other._jobs.items():
            self._jobs[job].extend(sink)
        for process, sink in other._ranks.items():
            self._ranks[process].extend(sink)

    def batch(self, job: JobId) -> FeatureBatch:
        batch = FeatureBatch(
            version=BATCH_VERSION,
            job=job.message(),
            start_ns=self.start_ns,
            end_ns=self.end_ns,
            stacks=self.stacks.get(job),
        )
        self.node.write_to(batch.shared)
        self.job(job).write_to(batch.shared)
        for process in self.processes.values():
            if process.job != job:
                continue
            if not process.is_rank:
                batch.idle_pids.extend([] if process.helper_of else [process.pid])
            else:
                sink = self.rank(process)
                rank = batch.ranks.add(
                    pid=process.pid,
                    rank=process.rank,
                    world_size=process.world_size,
                    pod=process.pod,
                    steps=sink.steps,
                    collectives=sink.collectives,
                    kernels=sink.kernels,
                    groups=sink.groups,
                )
                sink.write_to(rank.measurements)
        return batch
