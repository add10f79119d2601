"""Knows one process's communicators: their names, its place in them, and their sequence numbers.

Members share no pointer, so a name is made from what all of them pass to the constructor: the
unique id, or the parent and how many splits came before.
"""

import hashlib
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from gpusleuth_agent.collectors.comms.nccl.functions import Event, Kind

_MOST_KEPT = 4096  # A job can call with any pointer that it likes.
_MOST_DEVICES = 64  # MOST_DEVICES in collector.bpf.c
_LARGEST_SIZE = 1 << 22
_POINTER_BYTES = 8

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def put_bounded(table: dict[_Key, _Value], key: _Key, value: _Value) -> None:
    table[key] = value
    if len(table) > _MOST_KEPT:
        del table[next(iter(table))]


def _name(*parts: object) -> str:
    return hashlib.blake2s(repr(parts).encode(), digest_size=6).hexdigest()


@dataclass
class Communicator:
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    is_global: bool = False
    is_absolute: bool = False  # No call on it has been missed.
    rank: int | None = None
    size: int | None = None
    places_process: bool = True  # False where the process holds every rank.
    children_known: bool = False  # No split or shrink of it has been missed.
    children: Counter[object] = field(default_factory=Counter)
    _counts: dict[object, int] = field(default_factory=dict)

    def place(self, rank: int, size: int) -> None:
        if 0 <= rank < size <= _LARGEST_SIZE:
            self.rank, self.size = rank, size

    def next_sequence(self, operation: str, peer: int | None) -> int:
        """Collectives share one count. The nth send to a peer meets that peer's nth receive."""
        key = None if peer is None else (operation, peer)
        count = self._counts.get(key, 0) + 1
        if count == 1 and len(self._counts) > 2 * (self.size or _MOST_KEPT):
            return 0  # There are not that many peers, so NCCL will refuse it.
        self._counts[key] = count
        return count

    def child_name(self, series: object, *parts: object) -> str | None:
        self.children[series] += 1
        known = self.is_global and self.children_known
        return _name(self.name, series, self.children[series], *parts) if known else None


class Communicators:
    def __init__(self) -> None:
        self._by_pointer: dict[int, Communicator] = {}
        self._awaited: dict[int, Communicator] = {}
        self._uses_of_id: dict[tuple[int, int], int] = {}

    def at(self, pointer: int) -> Communicator:
        if pointer not in self._by_pointer:
            put_bounded(self._by_pointer, pointer, Communicator())
        return self._by_pointer[pointer]

    def construct(self, event: Event) -> Communicator:
        """A constructor was called. Its result gets a pointer when it is delivered."""
        made = Communicator(is_absolute=True, children_known=True)
        parent = self.at(event.communicator) if event.communicator else Communicator()
        name = None
        made.place(event.rank, event.size)
        match event.kind:
            case Kind.INIT_RANK | Kind.INIT_SCALABLE:
                # With NCCL_COMM_ID set, every communicator of a job has the same id.
                use = (event.value, event.rank)
                put_bounded(self._uses_of_id, use, self._uses_of_id.get(use, 0) + 1)
                name = _name(event.value, event.size, self._uses_of_id[use])
            case Kind.SPLIT:
                name = parent.child_name("split", event.number)
            case Kind.SHRINK:
                # Only those who stay call it, so each set of survivors counts for itself.
                name = parent.child_name((event.number, event.value))
            case Kind.GROW if parent.rank is not None:
                # Old members need not hold the id and new ones have no parent: no name suits both.
                made.place(parent.rank, event.size)
            case Kind.INIT_ALL:
                for rank in range(min(event.size, _MOST_DEVICES)):
                    member = Communicator(made.name, True, True, rank, event.size, False, True)
                    put_bounded(self._awaited, event.destination + rank * _POINTER_BYTES, member)
                return made
        if name:
            made.name, made.is_global = name, True
        made.places_process = parent.places_process
        put_bounded(self._awaited, event.destination, made)
        return made

    def deliver(self, destination: int, pointer: int, *, late: bool) -> None:
        made = self._awaited.pop(destination, None)
        # By the time of a later call, the caller may have put another communicator there.
        if made and not (late and pointer in self._by_pointer):
            put_bounded(self._by_pointer, pointer, made)

    def destroy(self, pointer: int) -> Communicator:
        return self._by_pointer.pop(pointer, None) or Communicator()

    def calls_were_missed(self) -> None:
        for communicator in (*self._by_pointer.values(), *self._awaited.values()):
            communicator.is_absolute = False

    def lifetimes_were_missed(self) -> None:
        """Any pointer may now belong to another communicator."""
        self._by_pointer.clear()
        self._awaited.clear()
