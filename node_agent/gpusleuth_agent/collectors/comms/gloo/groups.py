"""One process's Gloo groups: what they are called, and how far each has got."""

import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpusleuth_agent.collectors.comms.gloo.calls import Call
from gpusleuth_agent.discovery.memory import read_memory
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_core.batches import Collective

_WORLD = "0"
_MOST_GROUPS = 64
_COUNTER_SEARCH_START = 128  # As in calls.bpf.c.
_SAMPLES_TO_TRUST = 3
_MEMBERSHIP = struct.Struct("<8xQii")  # References, rank and size, as in `struct backend`.


class _Group(NamedTuple):
    identity: tuple[bytes, int, int]
    communicator: Collective


class Groups:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._by_address: dict[int, _Group] = {}
        self._unnamed = 0
        self._counter_places = ~0
        self._sequences: set[int] = set()
        self.all_plausible = True

    @property
    def are_in_use(self) -> bool:
        return bool(self._by_address)

    def saw_creation(self, call: Call) -> None:
        self._by_address.pop(call.group, None)
        self._process.saw_communicator(call.rank, call.size)

    def message(self, call: Call) -> Collective:
        group = self._by_address.get(call.group)
        if group is None or group.identity != (call.name, call.rank, call.size):
            group = self._add(call)
        if len(self._sequences) < _SAMPLES_TO_TRUST and call.is_collective:
            self._sequences.add(call.sequence)
            self._counter_places &= call.counter_places
        return call.message(group.communicator)

    def _add(self, call: Call) -> _Group:
        name = call.group_name
        self._unnamed += name is None
        communicator = Collective(
            backend="gloo",
            communicator=name or f"unnamed-{self._unnamed}",
            communicator_is_global=name is not None,
        )
        self._process.saw_work()
        if call.is_plausible:
            communicator.rank, communicator.size = call.rank, call.size
            # A place in a subgroup is not a rank, even while no larger group has been seen.
            if name in (_WORLD, None):
                self._process.saw_communicator(call.rank, call.size)
        else:
            self.all_plausible = False
        if len(self._by_address) >= _MOST_GROUPS:
            del self._by_address[next(iter(self._by_address))]
        group = _Group((call.name, call.rank, call.size), communicator)
        self._by_address[call.group] = group
        return group

    def counter_reader(self) -> Callable[[], dict[str, int]] | None:
        """An errand that reads how many collectives each group has entered, with no probe.

        The counter's place is learnt: it is the first word that matched several collectives' tags.
        """
        places = self._counter_places
        if len(self._sequences) < _SAMPLES_TO_TRUST or not places:
            return None
        offset = _COUNTER_SEARCH_START + 4 * ((places & -places).bit_length() - 1)
        return partial(_read_counters, self._process.pid, dict(self._by_address), offset)


def _read_counters(pid: int, groups: dict[int, _Group], offset: int) -> dict[str, int]:
    counters = {}
    for address, (identity, communicator) in groups.items():
        memory = read_memory(pid, address, offset + 4)
        if len(memory) == offset + 4:
            references, *membership = _MEMBERSHIP.unpack_from(memory)
            # A destroyed group's memory is still there to read.
            if 0 < references & 0xFFFFFFFF < 1 << 16 and tuple(membership) == identity[1:]:
                counters[communicator.communicator] = int.from_bytes(memory[offset:], "little")
    return counters
