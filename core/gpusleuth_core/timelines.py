"""The small picture of its incident that a finding carries, so that it can be shown without Redis.

It travels in an annotation, as base64 of gzipped JSON: `kubectl describe` cuts an annotation to
one line, where it would print a status field's every number. Its size does not depend on how many
ranks the job has or on how long the incident lasts.
"""

import base64
import zlib

import msgspec

from gpusleuth_core.findings import Cause, Evidence

MOST_ROWS, MOST_COLUMNS = 40, 72
PHASES = ("data", "forward", "backward", "optimizer", "other", "wait")
_VERSION = 1
_GZIP = 16 + zlib.MAX_WBITS
_LARGEST_UNPACKED = 1 << 20
_YEAR_3000 = 32_503_680_000

Values = list[float | None]  # One for each column. None where nothing was measured.


class _Part(msgspec.Struct, rename="camel", frozen=True):
    pass


class Line(_Part, frozen=True):
    """One signal of the rank in focus."""

    signal: str
    subject: str | None
    unit: str
    values: Values


class Check(_Part, frozen=True):
    """What the telltale signal of a cause that was not named did on the rank in focus."""

    cause: Cause
    evidence: Evidence | None  # None where it was not measured.
    has_moved: bool = False


class Timeline(_Part, frozen=True, kw_only=True):
    """A long incident keeps its first columns and its last, so `times` may jump."""

    version: int = _VERSION
    width: float  # Of a column, in seconds.
    times: list[float]  # When each column starts, in Unix time.
    ranks: int
    focus: str  # The culprit or, where none is named, the rank that waited least.
    focus_row: str
    # The rest is in seconds per step. A row is one rank, or the slowest of a band of ranks.
    own_time: dict[str, Values]  # By row: time spent waiting neither for peers nor for the device.
    step: Values
    phases: dict[str, Values]
    peer_phases: dict[str, Values]  # The median of the other rows.
    signals: list[Line]
    checks: list[Check]

    def __post_init__(self) -> None:
        series = [self.step, *(line.values for line in self.signals)]
        for table in (self.own_time, self.phases, self.peer_phases):
            series += table.values()
        if not 0 < len(self.times) <= MOST_COLUMNS or len(self.own_time) > MOST_ROWS:
            raise ValueError("it has too many rows or columns")
        if any(len(values) != len(self.times) for values in series):
            raise ValueError("its rows differ in length")
        if not all(0 < time < _YEAR_3000 for time in (self.width, *self.times)):
            raise ValueError("it has no valid times")

    def packed(self) -> str:
        return base64.b64encode(zlib.compress(msgspec.json.encode(self), wbits=_GZIP)).decode()


class _Versioned(msgspec.Struct):
    version: int


def unpack(text: str) -> Timeline:
    """Raises ValueError, with a clause that says why."""
    try:
        data = zlib.decompressobj(_GZIP).decompress(base64.b64decode(text), _LARGEST_UNPACKED)
        if msgspec.json.decode(data, type=_Versioned).version == _VERSION:
            return msgspec.json.decode(data, type=Timeline)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise ValueError(f"it is damaged: {error}") from error
    raise ValueError("it was made by a later gpusleuth")
