"""Reads libstdc++'s containers in another process, which may be changing or forging them."""

import struct
from collections.abc import Iterator, Sequence

from gpusleuth_agent.discovery.memory import read_ranges

WORD = 8
MAP_SIZE, UNORDERED_MAP_SIZE, VECTOR_SIZE = 48, 56, 24
# std::string holds short text itself, except in the ABI from before C++11, where it is a pointer.
STRING_SIZE, OLD_STRING_SIZE = 32, 8

_LONGEST_STRING = 1024
_TREE_NODE = struct.Struct("<I4xQQQ")  # Colour, parent, left and right. The value follows.


class Unreadable(Exception):
    """The memory does not hold what it should: it changed meanwhile, or has another layout."""


def require(is_sound: object) -> None:
    if not is_sound:
        raise Unreadable


def words(data: memoryview, offset: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}Q", data, offset)


def map_length(data: memoryview, offset: int) -> int:
    return words(data, offset + MAP_SIZE - WORD, 1)[0]


class Memory:
    def __init__(self, pid: int) -> None:
        self._pid = pid

    def gather(self, ranges: Sequence[tuple[int, int]]) -> memoryview:
        if (data := read_ranges(self._pid, ranges)) is None:
            raise Unreadable
        return data

    def read(self, address: int, size: int) -> memoryview:
        return self.gather([(address, size)])

    def pointer(self, address: int) -> int:
        return words(self.read(address, WORD), 0, 1)[0]

    def string(self, address: int, data: memoryview) -> bytes:
        """`data` is the std::string at that address, and its size tells the ABI."""
        if len(data) == OLD_STRING_SIZE:
            [text] = words(data, 0, 1)
            length, capacity = words(self.read(text - 3 * WORD, 2 * WORD), 0, 2)
        else:
            text, length, capacity = words(data, 0, 3)
            if text == address + 2 * WORD:
                require(length < 2 * WORD and not data[2 * WORD + length])
                return bytes(data[2 * WORD :][:length])
        require(length <= min(capacity, _LONGEST_STRING))
        content = self.read(text, length + 1)
        require(not content[length])
        return bytes(content[:length])

    def vector(self, data: memoryview, item_size: int, most: int) -> memoryview:
        begin, end, capacity = words(data, 0, 3)
        require(begin <= end <= min(capacity, begin + most * item_size))
        require(not (end - begin) % item_size)
        return self.read(begin, end - begin)

    def map_items(self, address: int, size: int, most: int) -> Iterator[tuple[int, memoryview]]:
        """The address and bytes of each key-value pair of a std::map, in no order."""
        head = address + WORD
        _, _, root, _, _, remaining = words(self.read(address, MAP_SIZE), 0, 6)
        require(remaining <= most)
        level, step = [(root, head)] if root else [], _TREE_NODE.size + size
        while level:
            require((remaining := remaining - len(level)) >= 0)
            nodes, below = self.gather([(node, step) for node, _ in level]), []
            for index, (node, parent) in enumerate(level):
                data = nodes[index * step :][:step]
                colour, above, left, right = _TREE_NODE.unpack_from(data)
                require(colour <= 1 and above == parent)
                below += [(child, node) for child in (left, right) if child]
                yield node + _TREE_NODE.size, data[_TREE_NODE.size :]
            level = below
        require(not remaining)

    def unordered_map_items(
        self, address: int, size: int, most: int
    ) -> Iterator[tuple[int, memoryview]]:
        _, _, node, count = words(self.read(address, 4 * WORD), 0, 4)
        require(count <= most)
        for _ in range(count):
            data = self.read(node, WORD + size)
            yield node + WORD, data[WORD:]
            [node] = words(data, 0, 1)
        require(not node)
