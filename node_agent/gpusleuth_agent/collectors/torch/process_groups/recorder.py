"""Reads one Flight Recorder. It cannot take the recorder's lock, so it checks what it has read."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpusleuth_agent.collectors.torch.process_groups.containers import (
    VECTOR_SIZE,
    WORD,
    Memory,
    Unreadable,
    map_length,
    require,
    words,
)
from gpusleuth_agent.collectors.torch.process_groups.layouts import (
    LAYOUTS,
    SMALL_VECTOR_HEAD,
    Entry,
    Layout,
)

MOST_ENTRIES = 8192  # Of a longer ring, only the newest are read.
MOST_GROUPS_EVER = 4096  # PyTorch never forgets a group.
_LARGEST_RING = 1 << 32
_LARGEST_COUNT = 1 << 48
_MOST_SIZES = 1 << 14
_MOST_IRREGULAR_MEMBERS = 4096
_STATUS = struct.Struct("<qqq")
_OWNERS = struct.Struct("<i")  # A shared_ptr's count, which follows its control block's vtable.
_PLAUSIBLE_NS = range(10**18, 4 * 10**18)


class Ring(NamedTuple):
    address: int
    capacity: int
    first_slot: int  # Of id 0. Resetting the recorder starts a new epoch, whose ids start anew.
    recorded: int
    epoch: int

    @property
    def oldest(self) -> int:
        return max(self.recorded - min(self.capacity, MOST_ENTRIES), 0)


class Status(NamedTuple):
    """The start of a ProcessGroupStatus: the numbers of three operations, or -1."""

    enqueued: int
    started: int
    completed: int


class Label(NamedTuple):
    name: bytes
    description: bytes


class Tensors(NamedTuple):
    sizes: list[list[int]]
    types: bytes


class Details(NamedTuple):
    title: bytes
    inputs: Tensors
    outputs: Tensors


def is_enabled(memory: Memory, address: int) -> bool:
    enabled, _ = switches = memory.read(address, 2)
    require(max(switches) <= 1)
    return bool(enabled)


def recognise(memory: Memory, address: int) -> "Recorder | None":
    """None until it has recorded something. Raises Unreadable if no known layout fits."""
    is_empty = False
    for layout in LAYOUTS:
        with suppress(Unreadable):
            recorder = Recorder(memory, address, layout)
            ring, _ = recorder.look()
            if ring.recorded:
                recorder.check(ring)
                return recorder
            is_empty = True
    require(is_empty)
    return None


class Recorder:
    def __init__(self, memory: Memory, address: int, layout: Layout) -> None:
        self._memory, self._address, self._layout = memory, address, layout
        self._statuses: dict[int, tuple[int, int]] = {}  # With their control blocks, by group id.
        self._groups_ever = 0
        self.labels_ever = 0

    def look(self) -> tuple[Ring, dict[int, Status]]:
        """The ring, and the status of each living group, which is no newer than the ring."""
        statuses, header = self._read_statuses()
        groups_ever = map_length(header, self._layout.recorder["statuses"].start)
        if groups_ever != self._groups_ever:
            items = self._memory.map_items(self._at("statuses"), 3 * WORD, MOST_GROUPS_EVER)
            found = [words(data, 0, 3) for _, data in items]
            self._statuses = {group: (status, block) for group, status, block in found}
            statuses, header = self._read_statuses()
            self._groups_ever = len(found)
            require(len(found) == map_length(header, self._layout.recorder["statuses"].start))
        self._statuses = {group: self._statuses[group] for group in statuses}
        self.labels_ever = map_length(header, self._layout.recorder["members"].start)
        return self._ring(header), statuses

    def _at(self, member: str) -> int:
        return self._address + int(self._layout.recorder[member].start)

    def _read_statuses(self) -> tuple[dict[int, Status], memoryview]:
        ranges = []
        for status, block in self._statuses.values():
            ranges += [(status, _STATUS.size), (block + WORD, _OWNERS.size)]
        data = self._memory.gather([*ranges, (self._address, self._layout.recorder_size)])
        statuses = {}
        for group in self._statuses:
            counts = Status._make(_STATUS.unpack_from(data))
            [owners] = _OWNERS.unpack_from(data, _STATUS.size)
            require(min(counts) >= -1 and max(counts) < _LARGEST_COUNT and owners >= 1)
            if owners > 1:  # Else only the recorder is left of a destroyed group.
                statuses[group] = counts
            data = data[_STATUS.size + _OWNERS.size :]
        return statuses, data

    def _ring(self, header: memoryview) -> Ring:
        layout = self._layout
        begin, end, _, capacity, next_slot, recorded, epoch = words(
            header, layout.recorder["entries"].start, 7
        )
        epoch *= layout.has_epochs
        length, rest = divmod(end - begin, layout.entry_size)
        require(header[0] == 1 and 0 < capacity <= _LARGEST_RING and next_slot <= capacity)
        require(not rest and min(recorded, capacity) <= length <= capacity)
        require(recorded < _LARGEST_COUNT and epoch < 1 << 15)
        first_slot = (next_slot - recorded) % capacity if epoch else 0
        return Ring(begin, capacity, first_slot, recorded, epoch)

    def check(self, ring: Ring) -> None:
        """That all of the newest entry makes sense, which it would not in another layout."""
        newest, _ = self.entries(ring, [range(ring.recorded - 1, ring.recorded)])
        require(newest and newest[0].created_ns in _PLAUSIBLE_NS)
        require(b":" in self.details(ring, newest[0].id).title)
        self.label(ring, newest[0].id)
        self.labels()

    def _address_of(self, ring: Ring, number: int) -> int:
        return ring.address + (ring.first_slot + number) % ring.capacity * self._layout.entry_size

    def _ranges(self, ring: Ring, runs: Iterable[range]) -> Iterator[tuple[int, int]]:
        for run in runs:
            before_wrap = min(len(run), ring.capacity - (ring.first_slot + run[0]) % ring.capacity)
            for part in filter(None, (run[:before_wrap], run[before_wrap:])):
                yield self._address_of(ring, part[0]), len(part) * self._layout.entry_size

    def entries(self, ring: Ring, runs: Sequence[range]) -> tuple[list[Entry], int]:
        """Of those rising ids, the ones still there, and the oldest id that the ring still held."""
        layout = self._layout
        runs = [kept for run in runs if (kept := range(max(run.start, ring.oldest), run.stop))]
        if not runs:
            return [], ring.oldest
        data = self._memory.gather(
            [*self._ranges(ring, runs), (self._address, layout.recorder_size)]
        )
        after = self._ring(data[-layout.recorder_size :])
        require((after.address, after.epoch) == (ring.address, ring.epoch))
        # The oldest slot may have been half rewritten.
        oldest = max(after.recorded + 1 - ring.capacity, ring.oldest)
        expected = [number for run in runs for number in run if number >= oldest]
        rows = list(layout.entry_format.iter_unpack(data[: -layout.recorder_size]))
        entries = list(map(Entry._make, rows[len(rows) - len(expected) :]))
        require([entry.id for entry in entries] == expected)
        require(all(e.is_transfer | e.has_duration | e.is_retired <= 1 for e in entries))
        require(all(e.collectives | e.transfers | e.operation_id < _LARGEST_COUNT for e in entries))
        return entries, oldest

    def _read_entry(self, ring: Ring, number: int) -> tuple[int, memoryview]:
        address = self._address_of(ring, number)
        data = self._memory.read(address, self._layout.entry_size)
        require(words(data, 0, 1) == (number,))
        return address, data

    def _require_unchanged(self, address: int, number: int) -> None:
        """An entry's id is overwritten before what it points to is freed."""
        require(self._memory.pointer(address) == number)

    def label(self, ring: Ring, number: int) -> Label:
        """Of the group of the entry with that id."""
        address, data = self._read_entry(ring, number)
        place = self._layout.entry["label"]
        label = self._label(address + place.start, data[place])
        self._require_unchanged(address, number)
        return label

    def _label(self, address: int, data: memoryview) -> Label:
        size = self._layout.string_size  # A std::tuple keeps its members in reverse.
        name = self._memory.string(address + size, data[size : 2 * size])
        return Label(name, self._memory.string(address, data[:size]))

    def details(self, ring: Ring, number: int) -> Details:
        address, data = self._read_entry(ring, number)
        places, memory = self._layout.entry, self._memory

        def numbers(member: str) -> list[int]:
            place = places[member]
            items, count, room = SMALL_VECTOR_HEAD.unpack_from(data[place])
            inline = data[place][SMALL_VECTOR_HEAD.size :]
            require(count <= room)
            if items == address + place.start + SMALL_VECTOR_HEAD.size:
                require(count * WORD <= len(inline))
                return list(words(inline, 0, count))
            return list(words(memory.read(items, count * WORD), 0, count))

        title = memory.string(address + places["title"].start, data[places["title"]])
        sides, lists = [Tensors([], b"")] * 2, ("input_dimensions", "output_dimensions", "sizes")
        if all(SMALL_VECTOR_HEAD.unpack_from(data[places[m]])[1] <= _MOST_SIZES for m in lists):
            sizes, used = numbers("sizes"), 0
            for index, side in enumerate(("input", "output")):
                types = memory.vector(data[places[f"{side}_types"]], 1, _MOST_SIZES)
                sides[index] = Tensors([], bytes(types))
                for dimensions in numbers(f"{side}_dimensions"):
                    sides[index].sizes.append(sizes[used : (used := used + dimensions)])
                require(len(sides[index].sizes) == len(types))
            require(used == len(sizes))
        self._require_unchanged(address, number)
        return Details(title, *sides)

    def labels(self) -> dict[Label, memoryview]:
        """Of every group that the process has been in, with what `members` takes."""
        size = 2 * self._layout.string_size
        items = self._memory.map_items(self._at("members"), size + VECTOR_SIZE, MOST_GROUPS_EVER)
        return {self._label(address, data): data[size:] for address, data in items}

    def members(self, vector: memoryview, world_limit: int) -> Sequence[int]:
        """Empty for a very large group whose ranks follow no rule."""
        ranks = self._memory.vector(vector, WORD, world_limit).cast("Q")
        if len(ranks) > 1 and ranks[0] < ranks[1] <= ranks[-1] < world_limit:
            run = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
            if len(run) == len(ranks) and ranks == array("Q", run):
                return run
        if len(ranks) > _MOST_IRREGULAR_MEMBERS:
            return ()
        require(max(ranks, default=0) < world_limit and len(set(ranks)) == len(ranks))
        return array("I", ranks)

    def last_enqueued_name(self, group: int) -> bytes:
        address = self._statuses[group][0] + _STATUS.size
        return self._memory.string(address, self._memory.read(address, self._layout.string_size))
