"""To and from the form that recordings have, and that Redis had in version 1."""

from collections.abc import Iterator, Sequence

import lz4.block
import msgspec

from gpusleuth_core.batches import BATCH_VERSION, TICK_NS, Batch, FeatureBatch, Measurements
from gpusleuth_core.columns import roster, steps
from gpusleuth_core.columns.readings import NODE, Decoded
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.validation import flaw


def stored_batch(data: bytes, summarisers: Summarisers) -> Batch:
    """An entry of a job's stream. Raises DecodeError or ValueError."""
    if (batch := Batch.FromString(data)).version == BATCH_VERSION:
        if reason := flaw(window := FeatureBatch.FromString(data)):
            raise ValueError(reason)
        return summarisers.summarise(window)
    return batch


class _HealthyWindow(msgspec.Struct):
    node: str
    start_ns: int
    end_ns: int
    offset: float
    shared: bytes
    ranks: dict[int, tuple[bytes, float]] = {}


def healthy_past_of_version_1(data: bytes) -> Iterator[tuple[Batch, float]]:
    summarisers = Summarisers()
    for each in msgspec.msgpack.decode(data, type=list[_HealthyWindow]):
        window = FeatureBatch(node=each.node, start_ns=each.start_ns, end_ns=each.end_ns)
        window.shared.ParseFromString(each.shared)
        for packed, _ in each.ranks.values():
            try:
                window.ranks.add().ParseFromString(lz4.block.decompress(packed))
            except lz4.block.LZ4BlockError as error:
                raise ValueError(f"it is unreadable ({error})") from error
        yield summarisers.summarise(window), each.offset


def _add_signals(place: Measurements, decoded: Decoded, position: int, batch: Batch) -> None:
    exact = {(reading.signal, reading.subject) for reading in place.readings}
    ticks = (batch.end_ns - batch.start_ns) // TICK_NS
    for name in decoded.names:
        readings, runs, estimates = decoded[name]
        for subject, value in readings.get(position, ()):
            if (name, subject) not in exact:
                is_estimate = (position, subject) in estimates
                place.readings.add(signal=name, subject=subject, value=value, estimated=is_estimate)
        for run in runs.get(position, ()):
            start_ns, values = batch.start_ns + run.first_tick * TICK_NS, run.values(ticks)
            place.series.add(signal=name, subject=run.subject, start_ns=start_ns, values=values)


def expand(batch: Batch, positions: Sequence[int] | None = None) -> FeatureBatch:
    """With those of its ranks, or all. It lacks routine calls, UNSENT signals and faint shapes."""
    members, rest, kernels = map(roster.parse, (batch.roster, batch.rest, batch.kernels))
    signals, times = (
        Decoded(batch.readings, batch.subjects),
        steps.decode(batch.steps, len(members.ranks)),
    )
    window = FeatureBatch(
        version=BATCH_VERSION,
        job=batch.job,
        node=batch.node,
        agent_run=batch.agent_run,
        sequence=batch.sequence,
        start_ns=batch.start_ns,
        end_ns=batch.end_ns,
        shared=rest.shared,
    )
    _add_signals(window.shared, signals, NODE, batch)
    for position in range(len(members.ranks)) if positions is None else positions:
        rank = window.ranks.add(steps=[step.message(batch.end_ns) for step in times[position]])
        for part in (members, rest, kernels):
            for its in part.ranks[position : position + 1]:
                rank.MergeFrom(its)
        _add_signals(rank.measurements, signals, position, batch)
    return window
