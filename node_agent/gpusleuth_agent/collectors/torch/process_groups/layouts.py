"""Where the members of c10d::FlightRecorder and of its Entry lie, as in FlightRecorder.hpp."""

import platform
import struct
from typing import NamedTuple

from gpusleuth_agent.collectors.torch.process_groups.containers import (
    MAP_SIZE,
    OLD_STRING_SIZE,
    STRING_SIZE,
    UNORDERED_MAP_SIZE,
    VECTOR_SIZE,
    WORD,
)

_MUTEX_SIZE = 48 if platform.machine() == "aarch64" else 40
SMALL_VECTOR_HEAD = struct.Struct("<QII")  # Its items, their number, and the room for them.


class Entry(NamedTuple):
    """The members that are read of every entry, in the order in which they lie."""

    id: int
    group_id: int
    # The group's counts of each kind, with this operation.
    collectives: int
    transfers: int
    operation_id: int
    start_event: int
    end_event: int
    created_ns: int
    is_transfer: int  # A send or a receive.
    duration_ms: float
    has_duration: int
    is_retired: int

    @property
    def count_in_group(self) -> int:
        return self.collectives + self.transfers


def _place(members: list[tuple[str, int]]) -> tuple[dict[str, slice], int]:
    places, offset = {}, 0
    for name, size in members:
        places[name], offset = slice(offset, offset + size), offset + size
    return places, offset


class Layout:
    def __init__(self, string_size: int, has_threads: bool, has_epochs: bool) -> None:
        self.string_size, self.has_epochs = string_size, has_epochs
        self.recorder, self.recorder_size = _place(
            [
                ("switches", WORD),
                ("mutex", _MUTEX_SIZE),
                ("entries", VECTOR_SIZE),
                ("capacity", WORD),
                ("next", WORD),
                ("id", WORD),
                ("epoch", has_epochs * (WORD + UNORDERED_MAP_SIZE)),
                ("statuses", MAP_SIZE),
                ("members", MAP_SIZE),
            ]
        )
        self.entry, self.entry_size = _place(
            [
                ("id", WORD),
                ("epoch", has_epochs * WORD),
                ("group_id", WORD),
                ("label", 2 * string_size),
                ("collectives", WORD),
                ("transfers", WORD),
                ("operation_id", WORD),
                ("title", string_size),
                ("traceback", 2 * WORD),
                ("start_event", WORD),
                ("end_event", WORD),
                ("created_ns", WORD),
                ("timeout", WORD),
                ("is_transfer", 4),
                ("duration_ms", 4),
                ("has_duration", WORD),
                ("discoveries", 4 * WORD),
                ("input_dimensions", SMALL_VECTOR_HEAD.size + 4 * WORD),
                ("input_types", VECTOR_SIZE),
                ("output_dimensions", SMALL_VECTOR_HEAD.size + 4 * WORD),
                ("output_types", VECTOR_SIZE),
                ("sizes", SMALL_VECTOR_HEAD.size + 8 * WORD),
                ("thread", has_threads * (WORD + string_size)),
                ("is_retired", WORD),
            ]
        )
        self.entry_format = self._entry_format()

    def _entry_format(self) -> struct.Struct:
        codes = {"is_transfer": "B", "duration_ms": "f", "has_duration": "B", "is_retired": "B"}
        text = "<"
        for name in Entry._fields:
            text += f"{self.entry[name].start - struct.calcsize(text)}x{codes.get(name, 'Q')}"
        return struct.Struct(f"{text}{self.entry_size - struct.calcsize(text)}x")


# Entries name their thread from 2.8 on, and their epoch from 2.10. The wheel of 2.6 has the old
# ABI's strings, as a build from source may.
LAYOUTS = [
    Layout(string_size, has_threads, has_epochs)
    for string_size in (STRING_SIZE, OLD_STRING_SIZE)
    for has_threads, has_epochs in ((True, True), (True, False), (False, False))
]
