"""A batch's readings and series, by columns.

Most series are all but zero, and are sent as their means. One that is large enough to be part of a
cause keeps its 100 Hz shape, so the detail on a suspect comes with the first batch that needs it.
"""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain, pairwise
from math import inf
from operator import add, itemgetter
from typing import NamedTuple

from google.protobuf.message import DecodeError

from gpusleuth_core.batches import TICK_NS, Measurements, Series
from gpusleuth_core.columns import floats
from gpusleuth_core.columns.packing import pack, unpack
from gpusleuth_core.columns.unsent import UNSENT
from gpusleuth_core.features_pb2 import Readings
from gpusleuth_core.signals import Form, all_signals, python, scheduler, steps
from gpusleuth_core.validation import is_timely

# The least mean of a series on which a cause rests. The job's summary counts every long collection.
_SHAPED_FROM = 0.04
_SHAPED_OTHERWISE = {
    python.GC_PAUSED.name: 0.01,
    scheduler.NEIGHBOUR_DELAY.name: 0.06,
    scheduler.RUN_DELAY.name: inf,
}
_NAMED_FROM = 0.025  # Seconds for which a neighbour held a rank's CPU.
_CPU_TAKEN, _OPERATOR_CALLS = scheduler.CPU_TAKEN.name, steps.OPERATOR_CALLS.name
NODE = -1
_LEVELS = 7  # Of a shape. The mean is exact.


class Value(NamedTuple):
    name: str
    subject: str
    value: float
    is_estimate: bool


_value = partial(tuple.__new__, Value)  # Three times as quick.


class Run(NamedTuple):
    """A series. Without a shape, it is level throughout its window."""

    subject: str
    mean: float
    first_tick: int = 0
    shape: bytes = b""

    def values(self, ticks_of_window: int) -> list[float]:
        if not (total := sum(self.shape)):
            return [self.mean] * ticks_of_window
        unit = self.mean * len(self.shape) / total
        return [unit * level for level in self.shape]


@cache
def codes() -> dict[str, int]:
    """From the name alone, so that stored batches outlast changes to the list of signals."""
    return {name: zlib.crc32(name.encode()) & 0xFFFF for name in all_signals()}


_Entry = tuple[int, str, float, bool, tuple[int, bytes] | None]  # From its owner to its shape.


def _abridged(readings: Mapping[str, list[Value]]) -> Iterator[Value]:
    """Names take more room than numbers. Only the busiest neighbour's is needed."""
    takers = [each for each in readings.get(_CPU_TAKEN, ()) if each.subject != scheduler.OWN_JOB]
    yield from (each for each in takers if each.subject.startswith("("))
    neighbours = (each for each in takers if not each.subject.startswith("("))
    if (busiest := max(neighbours, key=itemgetter(2), default=None)) and busiest[2] >= _NAMED_FROM:
        yield busiest
    if calls := readings.get(_OPERATOR_CALLS):
        yield calls[0]._replace(subject="", value=sum(each.value for each in calls))


class Encoder:
    """Takes the node's measurements, and then each rank's."""

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self._span, self._owner, self.skipped = (start_ns, end_ns), -1, 0
        self._columns: defaultdict[str, list[_Entry]] = defaultdict(list)
        self.means: dict[str, float] = {}  # Of the series that were last added.

    def add(self, place: Measurements) -> list[Value]:
        """Returns those of its readings that can be true."""
        self._owner = owner = self._owner + 1
        known, largest, columns, sound = codes(), floats.LARGEST, self._columns, []
        self.means, apart = {}, defaultdict[str, list[Value]](list)
        for reading in place.readings[:]:
            name, value = reading.signal, reading.value
            if name not in known or not -largest < value < largest:
                self.skipped += 1
                continue
            sound.append(each := _value((name, reading.subject, value, reading.estimated)))
            if name in (_CPU_TAKEN, _OPERATOR_CALLS):
                apart[name].append(each)
            elif name not in UNSENT:
                columns[name].append((owner, each[1], value, each[3], None))
        for name, subject, value, is_estimate in _abridged(apart):
            columns[name].append((owner, subject, value, is_estimate, None))
        for series in place.series[:]:
            self._add_series(series)
        return sound

    def _add_series(self, series: Series) -> None:
        if series.signal in UNSENT:
            return
        values, start_ns, shape = series.values[:], series.start_ns, None
        mean, signal = sum(values) / (len(values) or 1), all_signals().get(series.signal)
        is_possible = abs(mean) < floats.LARGEST and is_timely(start_ns, len(values), *self._span)
        if not (signal and is_possible):
            self.skipped += 1
            return
        if mean >= _SHAPED_OTHERWISE.get(signal.name, _SHAPED_FROM):
            scale, first_tick = _LEVELS / max(values), round((start_ns - self._span[0]) / TICK_NS)
            shape = first_tick, bytes([int(x * scale + 0.5) if x > 0 else 0 for x in values])
        self.means[signal.name] = mean
        if values:
            self._columns[signal.name].append((self._owner, series.subject, mean, False, shape))

    def encode(self) -> tuple[bytes, bytes]:
        """The readings, and apart from them, since text compresses otherwise, their subjects."""
        if not (entries := list(chain.from_iterable(self._columns.values()))):
            return b"", b""
        owners, subjects, values, estimates, shapes = zip(*entries, strict=True)
        places = {subject: 2 * n for n, subject in enumerate(dict.fromkeys(("", *subjects)))}
        shaped = {place: shape for place, shape in enumerate(shapes) if shape}
        message = Readings(
            signals=array("H", map(codes().__getitem__, self._columns)).tobytes(),
            counts=map(len, self._columns.values()),
            owners=owners,
            keys=map(add, map(places.__getitem__, subjects), estimates),
            values=floats.encode(values),
            shaped=shaped,
            first_ticks=[first_tick for first_tick, _ in shaped.values()],
            shapes=[shape for _, shape in shaped.values()],
        )
        return pack(message.SerializeToString()), pack(
            Readings(subjects=places).SerializeToString()
        )


class Column(NamedTuple):
    """One signal's, by the position of the rank. The node is at NODE."""

    readings: dict[int, list[tuple[str, float]]]  # Each after its subject.
    runs: dict[int, list[Run]]
    estimates: set[tuple[int, str]]


_NO_COLUMN = Column({}, {}, set())


class Decoded:
    def __init__(self, data: bytes, subjects: bytes) -> None:
        """Raises ValueError."""
        try:
            self._message = message = Readings.FromString(unpack(data) + unpack(subjects))
        except DecodeError as error:
            raise ValueError(f"the readings of a batch are damaged: {error}") from error
        if not len(message.shaped) == len(message.first_ticks) == len(message.shapes):
            raise ValueError("the series of a batch do not add up")
        edges = pairwise(accumulate(message.counts[:], initial=0))
        self._edges = dict(zip(array("H", message.signals), edges, strict=False))
        self._values, self._subjects = floats.decode(message.values), message.subjects[:]
        self._columns: dict[str, Column] = {}

    @property
    def names(self) -> list[str]:
        return [name for name, code in codes().items() if code in self._edges]

    def __getitem__(self, name: str) -> Column:
        if (column := self._columns.get(name)) is None:
            edges = self._edges.get(codes().get(name, -1))
            column = self._columns[name] = self._read(name, *edges) if edges else _NO_COLUMN
        return column

    def _read(self, name: str, first: int, last: int) -> Column:
        column, message, subjects = Column({}, {}, set()), self._message, self._subjects
        is_series = all_signals()[name].form is Form.SERIES
        shaped = message.shaped[:] if is_series else ()
        each = message.owners[first:last], message.keys[first:last], self._values[first:last]
        for place, (owner, key, value) in enumerate(zip(*each, strict=False), first):
            if key // 2 >= len(subjects) or not abs(value) < floats.LARGEST:
                continue
            subject = subjects[key // 2]
            if not is_series:
                column.readings.setdefault(owner - 1, []).append((subject, value))
                if key % 2:
                    column.estimates.add((owner - 1, subject))
            elif place in shaped:
                at = shaped.index(place)
                run = Run(subject, value, message.first_ticks[at], message.shapes[at])
                column.runs.setdefault(owner - 1, []).append(run)
            else:
                column.runs.setdefault(owner - 1, []).append(Run(subject, value))
        return column


class Signals(NamedTuple):
    """Those of one rank, or of its node."""

    decoded: Decoded
    position: int

    def readings(self, name: str) -> Sequence[tuple[str, float]]:
        return self.decoded[name].readings.get(self.position, ())

    def runs(self, name: str) -> Sequence[Run]:
        return self.decoded[name].runs.get(self.position, ())

    def is_estimate(self, name: str) -> bool:
        return any(position == self.position for position, _ in self.decoded[name].estimates)
