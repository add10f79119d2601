"""Where a rank has got to: what it last finished, what it waits in, and how it ended."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusleuth_core.batches import Collective, Event, Rank
from gpusleuth_core.signals import cuda, gloo, python, scheduler

_MOST_TRACKED = 256
_LAUNCHES = (cuda.LAUNCHES.name, cuda.GRAPH_LAUNCHES.name)
_LINE_NUMBER = re.compile(r":\d+")
POINT_TO_POINT = ("send", "recv")


class Call(NamedTuple):
    at: float
    collective: Collective

    @property
    def place(self) -> tuple[str, str, int]:
        """Where `is_comparable`, the members' calls with the same place belong together."""
        return self.collective.backend, self.collective.communicator, self.collective.sequence

    @property
    def is_comparable(self) -> bool:
        call = self.collective
        is_numbered = call.communicator_is_global and call.sequence_is_absolute
        return is_numbered and call.operation not in POINT_TO_POINT

    @property
    def form(self) -> tuple[str, str, int]:
        return self.collective.communicator, self.collective.operation, self.collective.bytes

    def __str__(self) -> str:
        call = self.collective
        if call.operation in POINT_TO_POINT:
            return f"{call.operation} with peer {call.peer} in group {call.communicator}"
        size = f" of {call.bytes:,} bytes" if call.bytes else ""
        return f"{call.operation}{size} (number {call.sequence} in group {call.communicator})"


class Exit(NamedTuple):
    at: float
    code: int | None
    signal: str | None

    def __str__(self) -> str:
        return f"was killed by {self.signal}" if self.signal else f"exited with code {self.code}"


@dataclass
class Progress:
    moved_at: float = 0.0
    unfinished: dict[tuple[object, ...], Call] = field(default_factory=dict)
    latest: dict[tuple[str, str], Call] = field(default_factory=dict)  # In each communicator.
    entered: dict[tuple[str, str], int] = field(default_factory=dict)
    habits: Counter[tuple[str, str, int]] = field(default_factory=Counter)
    failed: Call | None = None
    stack: str = ""
    looks_alike: int = 0  # At its stack, in a row, that found it in the same functions.
    exit: Exit | None = None

    @property
    def functions(self) -> str:
        return _LINE_NUMBER.sub("", self.stack)

    def update(self, rank: Rank, offset: float, end: float) -> None:
        launches = (r.value for r in rank.measurements.readings if r.signal in _LAUNCHES)
        finished = [self._note(Call(c.arrival_ns / 1e9 + offset, c)) for c in rank.collectives]
        if rank.steps or any(finished) or any(launches):
            self.moved_at, self.stack, self.looks_alike = end, "", 0
        if rank.steps:  # Whatever began before a whole step is not what it waits in.
            start = rank.steps[-1].start_ns / 1e9 + offset
            self.unfinished = {key: c for key, c in self.unfinished.items() if c.at > start}
            self.failed = self.failed if self.failed and self.failed.at > start else None
        for reading in rank.measurements.readings:
            if reading.signal == gloo.COLLECTIVES_ENTERED.name and 0 <= reading.value < 2**63:
                self._enter(("gloo", reading.subject), int(reading.value))
        for event in rank.measurements.events:
            self._note_event(event, rank.pid, event.at_ns / 1e9 + offset)

    def _note(self, call: Call) -> bool:
        """Says whether the call finished well."""
        collective = call.collective
        key = (*call.place, collective.operation, collective.peer)
        is_over = collective.HasField("waited_ns")
        self.unfinished.pop(key, None)
        if not is_over and len(self.unfinished) < _MOST_TRACKED:
            self.unfinished[key] = call
        if collective.error:
            self.failed = self.failed or call
        elif is_over and (call.form in self.habits or len(self.habits) < _MOST_TRACKED):
            self.habits[call.form] += 1
        if call.is_comparable and self._enter(call.place[:2], collective.sequence):
            self.latest[call.place[:2]] = call
        return is_over and not collective.error

    def _enter(self, communicator: tuple[str, str], sequence: int) -> bool:
        has_room = communicator in self.entered or len(self.entered) < _MOST_TRACKED
        if is_latest := has_room and sequence >= self.entered.get(communicator, 0):
            self.entered[communicator] = sequence
        return is_latest

    def _note_event(self, event: Event, pid: int, at: float) -> None:
        details = dict(event.details)
        if event.signal == python.STUCK_STACK.name:
            before, self.stack = self.functions, details.get("stack", "")
            self.looks_alike = self.looks_alike + 1 if before and before == self.functions else 1
        elif event.signal == scheduler.PROCESS_EXIT.name and event.subject == str(pid):
            code = int(details["code"]) if details.get("code", "").isdecimal() else None
            self.exit = Exit(at, code, details.get("signal_name") or details.get("signal"))
