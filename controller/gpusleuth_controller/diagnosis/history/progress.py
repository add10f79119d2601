"""Where a rank has got to: what it last finished, what it waits in, and how it ended."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from gpusleuth_controller.diagnosis.groups.loads import Load
from gpusleuth_controller.diagnosis.history.frames import Frame
from gpusleuth_controller.diagnosis.history.stalls import Stall, death_of
from gpusleuth_core.batches import Collective, Event, ProcessGroup, Rank
from gpusleuth_core.columns.states import State
from gpusleuth_core.columns.summariser import POINT_TO_POINT
from gpusleuth_core.deaths import Death
from gpusleuth_core.signals import cuda, gloo, nccl, network, python, rdma, scheduler
from gpusleuth_core.validation import is_possible_call

_MOST_TRACKED = 256
_FORM = attrgetter("communicator", "operation", "bytes")
_LINE_NUMBER = re.compile(r":\d+")
_OWN_FAULTS = (1, 4, 5)  # ncclUnhandledCudaError, ncclInvalidArgument and ncclInvalidUsage.


class Call(NamedTuple):
    at: float
    collective: Collective

    @property
    def place(self) -> tuple[str, str, int]:
        """Where `is_comparable`, the members' calls with the same place belong together."""
        return self.collective.backend, self.collective.communicator, self.collective.sequence

    @property
    def is_refused(self) -> bool:
        """It failed on this rank, and never reached a peer."""
        return self.collective.backend == "nccl" and self.collective.error in _OWN_FAULTS

    @property
    def is_comparable(self) -> bool:
        call = self.collective
        is_numbered = call.communicator_is_global and call.sequence_is_absolute
        is_numbered = is_numbered and not self.is_refused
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
    after: str | None = None  # A signal that told it to stop.

    @property
    def was_asked(self) -> bool:
        return bool(self.after) or self.signal in ("SIGTERM", "SIGINT", "SIGHUP")

    def __str__(self) -> str:
        return f"was killed by {self.signal}" if self.signal else f"exited with code {self.code}"


def _kept(frame: Frame, call: Collective) -> Call | None:
    """A copy: a part of a batch keeps all of that in memory, and a rare group's call stays long."""
    if not is_possible_call(call, frame.part.end_ns):
        return None
    return Call(frame.time(call.arrival_ns), Collective.FromString(call.SerializeToString()))


@dataclass(slots=True)
class Progress:
    moved_at: float = 0.0
    unfinished: dict[tuple[object, ...], Call] = field(default_factory=dict)
    latest: dict[tuple[str, str], Call] = field(default_factory=dict)  # In each communicator.
    entered: dict[tuple[str, str], int] = field(default_factory=dict)
    counted_at: float = 0.0  # When its own counters were last read.
    habits: Counter[tuple[str, str, int]] = field(default_factory=Counter)  # Windows, by form.
    failed: Call | None = None
    stack: str = ""
    looks_alike: int = 0  # At its stack, in a row, that found it in the same functions.
    stall: Stall | None = None
    reported_at: float = 0.0  # When that was.
    exit: Exit | None = None
    death: Death | None = None
    is_stopped: bool = False
    resent_at: dict[str, float] = field(default_factory=dict)  # By signal.
    # These two outlive the rank, whose last window no longer has them.
    groups: Sequence[ProcessGroup] = ()
    last_load: Load | None = None
    read_at: float = 0.0  # When its groups last were.
    # Since it last moved: the errors' names by their codes, and RAS's latest answer with its time.
    cuda_errors: dict[str, str] = field(default_factory=dict)
    nccl_errors: dict[str, str] = field(default_factory=dict)
    looked_up: dict[tuple[str, str], str] = field(default_factory=dict)  # By signal and code.
    ras: tuple[float, list[dict[str, str]]] = (0.0, [])
    has_aborted: bool = False

    def __deepcopy__(self, memo: object) -> "Progress":
        """What its tables hold never changes."""
        own = copy(self)
        for name in self.__slots__:
            if isinstance(table := getattr(self, name), dict):
                setattr(own, name, table.copy())
        return own

    @property
    def functions(self) -> str:
        return _LINE_NUMBER.sub("", self.stack)

    @property
    def waits_on_host(self) -> bool:
        return any(call.collective.backend != "nccl" for call in self.unfinished.values())

    def skip(self, until: float) -> None:
        """It moved in frames that were left unread. What is known would make it seem behind."""
        self.unfinished, self.latest, self.entered, self.failed = {}, {}, {}, None
        self._note_movement(until, is_step=True)

    def update(self, frame: Frame, pid: int) -> None:
        rank = frame.rest
        for call in rank.collectives:
            self._note(frame, call)
        if (self.unfinished or self.failed) and frame.steps:
            # Whatever began before a whole step is not what it waits in.
            start = frame.steps[-1][0]
            self.unfinished = {key: c for key, c in self.unfinished.items() if c.at > start}
            self.failed = self.failed if self.failed and self.failed.at > start else None
        self._note_readings(frame, rank)
        if rank.groups and not self.has_aborted:  # What follows an abort says nothing of the wait.
            self.groups, self.read_at = rank.groups, frame.end
        if frame.has(State.MOVED):
            self._note_movement(frame.end, is_step=bool(frame.kind))
        for event in rank.measurements.events:
            self._note_event(event, pid, frame.time(event.at_ns))
        if not (self.exit or self.has_aborted):
            self.last_load = frame.load
        if not frame.kind and frame.events(nccl.RAS_STATUS.name):
            self.ras = frame.end, [dict(e.details) for e in frame.events(nccl.RAS_PROBLEM.name)]

    def _note_movement(self, at: float, *, is_step: bool) -> None:
        self.moved_at, self.stack, self.looks_alike, self.stall = at, "", 0, None
        if is_step:
            self.cuda_errors, self.nccl_errors, self.looked_up = {}, {}, {}
            self.has_aborted, self.ras = False, (0.0, [])

    def _note_readings(self, frame: Frame, rank: Rank) -> None:
        signals = frame.signals
        self.is_stopped = bool(signals.readings(scheduler.PROCESS_STOPPED.name))
        for reading in rank.measurements.readings:
            if reading.signal == gloo.COLLECTIVES_ENTERED.name and 0 <= reading.value < 2**63:
                self._enter(("gloo", reading.subject), int(reading.value))
                self.counted_at = frame.end
        calls = nccl.CALLS.name
        if frame.has(State.ON_GPU) and (not signals.readings(calls) or signals.is_estimate(calls)):
            # A number from before a gap would seem to be behind.
            self.entered = {group: n for group, n in self.entered.items() if group[0] != "nccl"}
        for name in (network.RETRANSMITS.name, rdma.ACK_TIMEOUTS.name):
            if any(count for _, count in frame.readings(name)):
                self.resent_at[name] = frame.end

    def _note(self, frame: Frame, call: Collective) -> None:
        self._note_outcome(frame, call)
        self._note_place(frame, call)
        is_well, form = call.HasField("waited_ns") and not call.error, _FORM(call)
        if is_well and (form in self.habits or len(self.habits) < _MOST_TRACKED):
            self.habits[form] += 1

    def _note_outcome(self, frame: Frame, call: Collective) -> None:
        key = call.backend, call.communicator, call.sequence, call.operation, call.peer
        self.unfinished.pop(key, None)
        is_open = not call.HasField("waited_ns") and len(self.unfinished) < _MOST_TRACKED
        if is_open and (kept := _kept(frame, call)):
            self.unfinished[key] = kept
        if call.error:
            self.failed = self.failed or _kept(frame, call)

    def _note_place(self, frame: Frame, call: Collective) -> None:
        kept, group = _kept(frame, call), (call.backend, call.communicator)
        if kept and kept.is_comparable and self._enter(group, call.sequence):
            self.latest[group] = kept

    def _enter(self, communicator: tuple[str, str], sequence: int) -> bool:
        has_room = communicator in self.entered or len(self.entered) < _MOST_TRACKED
        if is_latest := has_room and sequence >= self.entered.get(communicator, 0):
            self.entered[communicator] = sequence
        return is_latest

    def _note_stall(self, details: Mapping[str, str], at: float) -> None:
        before, self.stack = self.functions, details.get("stack", "")
        self.stall, self.reported_at = Stall.of(details), at
        is_alike = bool(before) and before == self.functions
        self.looks_alike = self.stall.looks or self.looks_alike * is_alike + 1
        if not self.moved_at and self.stall.history:  # It stopped before it was first heard.
            self.moved_at = at - self.stall.seconds

    def _note_event(self, event: Event, pid: int, at: float) -> None:
        details = dict(event.details)
        if event.signal == python.STUCK_STACK.name:
            self._note_stall(details, at)
        elif event.signal == scheduler.PROCESS_DEATH.name:
            self.death = death_of(details)
        elif event.signal == scheduler.PROCESS_EXIT.name and event.subject == str(pid):
            code = int(details["code"]) if details.get("code", "").isdecimal() else None
            signal = details.get("signal_name") or details.get("signal")
            self.exit = Exit(at, code, signal, details.get("after"))
            self.moved_at = self.moved_at or at
        elif event.signal == nccl.ABORT.name:
            self.has_aborted = True
        elif event.signal in (cuda.ERROR_LOOKED_UP.name, nccl.ERROR_LOOKED_UP.name):
            if len(self.looked_up) < _MOST_TRACKED and (number := details.get("code")):
                self.looked_up[event.signal, number] = details.get("name", f"error {number}")
        elif event.signal in (cuda.ERROR.name, nccl.ERROR.name):
            errors = self.cuda_errors if event.signal == cuda.ERROR.name else self.nccl_errors
            if len(errors) < _MOST_TRACKED and (number := details.get("code")):
                errors[number] = details.get("name", f"error {number}")
