"""The few numbers that are kept of every rank in every window."""

import struct
from math import nan
from typing import NamedTuple

_LARGEST = 65504.0  # Of a float16.


class Row(NamedTuple):
    """What was not measured is NaN."""

    steps: float = 0.0  # That ended, of one kind. The next two are seconds before the window's end.
    first: float = 0.0  # The start of the first.
    last: float = 0.0  # The end of the last.
    period: float = 0.0  # Their seconds in all. The next six add up to those in which it was busy.
    data: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    other: float = 0.0
    wait: float = 0.0
    blocked: float = 0.0  # Seconds of the window in which it waited for its device.
    utilization: float = nan  # Of its GPU. It is 1 while that waits in a collective too.
    sm_activity: float = nan
    power: float = nan
    collective_share: float = nan  # Of the time. Needs TORCH_NCCL_ENABLE_TIMING.
    indicator: float = 0.0  # See indicators.py.

    @property
    def own(self) -> float:
        return self.data + self.forward + self.backward + self.optimizer + self.other


COLUMN = {name: place for place, name in enumerate(Row._fields)}
ROW = struct.Struct(f"<{len(COLUMN)}e")


def encode(row: Row) -> bytes:
    return ROW.pack(*[_LARGEST if abs(value) > _LARGEST else value for value in row])


def decode(rows: bytes, position: int) -> Row:
    return Row._make(ROW.unpack_from(rows, position * ROW.size))
