"""The batches that slowdowns are compared with, kept through a takeover or a lost agent.

A snapshot has no raw signals, and without healthy ones most causes cannot be named.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import msgspec
from google.protobuf.message import DecodeError

from gpusleuth_controller.diagnosis.history.windows import History
from gpusleuth_controller.diagnosis.slowdown.cohorts import Cohort
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Reference
from gpusleuth_core.batches import Batch
from gpusleuth_core.columns.conversion import healthy_past_of_version_1

_VERSION = 2
_SHORTEST_SECONDS, _WHOLE_SECONDS = 4.0, 10.0
_MOST_BYTES = 16 << 20


class Span(NamedTuple):
    start: float
    needed_from: float  # What lies before only makes the comparison steadier.
    end: float

    @classmethod
    def of(cls, reference: Reference) -> Self:
        end, step = reference.end, 1.5 * reference.pace
        return cls(end - max(_WHOLE_SECONDS, step), end - max(_SHORTEST_SECONDS, step), end)


def next_baselines(cohort: Cohort) -> list[Span]:
    """What a new slowdown would be compared with."""
    detectors = cohort.detectors.values()
    if cohort.is_ready:
        return [Span.of(max((d.usual for d in detectors), key=lambda usual: usual.end))]
    # Its first baseline will be made of all that it has.
    known = (samples for d in detectors if (samples := d.learned or d.recent))
    return [Span(s[0].start, s[0].start, s[0].start + _WHOLE_SECONDS) for s in known]


def baselines(cohort: Cohort) -> list[Span]:
    references = [cohort.incident.reference] if cohort.incident else []
    usuals = (detector.usual for detector in cohort.detectors.values())
    references += [each.earlier for each in (*references, *usuals) if each.earlier]
    spans = *next_baselines(cohort), *map(Span.of, references)
    return [span for span in spans if span.end > 0]


def pack(history: History, spans: list[Span]) -> bytes:
    """The latest batches of the spans that fit, each with its offset."""
    stored, room = [], _MOST_BYTES
    for part in reversed(list(history.parts([(span.start, span.end) for span in spans]))):
        if (room := room - part.size) < 0:
            break
        stored.append((part.message().SerializeToString(), part.offset))
    return msgspec.msgpack.encode((_VERSION, stored[::-1])) if stored else b""


def unpack(data: bytes) -> Iterator[tuple[Batch, float]]:
    """Raises ValueError."""
    try:
        version, stored = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if version == 1:
            yield from healthy_past_of_version_1(bytes(stored))
        elif version == _VERSION:
            for batch, offset in msgspec.msgpack.decode(stored, type=list[tuple[bytes, float]]):
                yield Batch.FromString(batch), offset
        else:
            raise ValueError(f"it is of unknown version {version}")
    except (msgspec.DecodeError, DecodeError) as error:
        raise ValueError(f"it is unreadable ({error})") from error
