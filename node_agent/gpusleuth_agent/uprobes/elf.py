"""Finds functions in an ELF file that a job supplied, and so cannot be trusted.

libtorch_cpu.so has 455,000 symbols, and parsing each takes half a minute. So this searches the
string table for the name, then the symbol table for that string's position. The file is read in
pieces and never mapped: a job could truncate a mapping under us.
"""

import operator
import os
import stat
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_HEADER = struct.Struct("<6s12xH12xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<IIQQ8xQ16x")
_SECTION = struct.Struct("<4xI16xQQI20x")
_LITTLE_ELF_64 = b"\x7fELF\x02\x01"
_MACHINES = {62: "EM_X86_64", 183: "EM_AARCH64"}
_LOAD = 1  # Of a segment's types.
_SYMTAB, _NOTE, _DYNSYM = 2, 7, 11  # Of a section's.
_SYMBOL = struct.Struct("<IBBHQQ")
_PIECE = _SYMBOL.size << 16
_LONGEST_NAME = 4096
_HOLE = bytes(_PIECE + _LONGEST_NAME)
_LARGEST_TABLE = 1 << 30
_MOST_HEADERS = 4096
_MOST_MATCHES = 64
_MOST_CLONES = 1024
_FUNCTION, _OBJECT = 2, 1


class BadElf(ValueError):
    pass


class Symbol(NamedTuple):
    name: str
    address: int
    size: int
    is_function: bool


class Usdt(NamedTuple):
    name: str  # provider:name
    address: int
    semaphore: int


class _Extent(NamedTuple):
    offset: int
    size: int


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int


def _open_regular(path: str) -> BinaryIO:
    """Opening a device can act on it, and the job can change what `path` is at any moment."""
    pinned = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(pinned).st_mode):
            raise BadElf("not a regular file")
        return open(f"/proc/self/fd/{pinned}", "rb")
    finally:
        os.close(pinned)


class ElfFile:
    def __init__(self, path: str) -> None:
        """Raises OSError or BadElf."""
        self._file = _open_regular(path)
        info = os.fstat(self._file.fileno())
        # Not the build id: one tenant could forge another's, and misplace probes in its job.
        self.identity = (info.st_dev, info.st_ino, info.st_size, info.st_ctime_ns)
        self.path = f"/proc/self/fd/{self._file.fileno()}"
        try:
            self._read_headers()
        except (OSError, BadElf, struct.error, IndexError) as error:
            self.close()
            raise BadElf(str(error)) from error

    def _read_headers(self) -> None:
        magic, machine, *starts, segment_size, segments, section_size, sections = _HEADER.unpack(
            self.read(0, _HEADER.size)
        )
        if magic != _LITTLE_ELF_64:
            raise BadElf("not a 64-bit little-endian ELF file")
        if max(sections, segments) > _MOST_HEADERS:
            raise BadElf("too many sections or segments")
        self.machine = _MACHINES.get(machine, "")

        def table(
            layout: struct.Struct, start: int, size: int, count: int
        ) -> list[tuple[int, ...]]:
            return [layout.unpack(self.read(start + i * size, layout.size)) for i in range(count)]

        rows = table(_SEGMENT, starts[0], segment_size, segments)
        self._segments = [_Segment(*row) for row in rows if row[0] == _LOAD]
        rows = table(_SECTION, starts[1], section_size, sections)
        extents = [_Extent(offset, min(size, _LARGEST_TABLE)) for _, offset, size, _ in rows]

        def of_type(kind: int) -> list[int]:
            return [i for i, row in enumerate(rows) if row[0] == kind]

        tables = of_type(_DYNSYM)[:1] + of_type(_SYMTAB)[:1]
        self._tables = [(extents[i], extents[rows[i][-1]]) for i in tables]  # With their strings.
        self._notes = [extents[i] for i in of_type(_NOTE)[:16]]

    def close(self) -> None:
        self._file.close()

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset) if offset < 1 << 62 else b""

    def offset_of(self, address: int) -> int | None:
        for segment in self._segments:
            if 0 <= address - segment.address < segment.size:
                return address - segment.address + segment.offset
        return None

    def load_bias(self, mapped_address: int, mapped_offset: int) -> int | None:
        """What to add to a symbol's address, in a process that maps this file's code there."""
        executable = 1
        code = next((s for s in self._segments if s.flags & executable), None)
        if code is None:
            return None
        return mapped_address - mapped_offset - code.address + code.offset

    def find(self, patterns: list[str]) -> dict[str, list[Symbol]]:
        """Defined symbols for each name, or prefix ending in *. Exported ones hide local ones."""
        found: dict[str, list[Symbol]] = {pattern: [] for pattern in patterns}
        for symbols, strings in self._tables:
            names = self._find_names(strings, [p for p in patterns if not found[p]])
            for position, symbol in self._find_symbols(symbols, names):
                for pattern in names[position][1]:
                    found[pattern].append(symbol)
        return found

    def _pieces(self, extent: _Extent, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
        for start in range(0, extent.size, _PIECE):
            piece = self.read(extent.offset + start, min(_PIECE + overlap, extent.size - start))
            if not piece or _HOLE.startswith(piece):  # A sparse file costs its maker nothing.
                return
            yield start, piece

    def _find_names(self, table: _Extent, patterns: list[str]) -> dict[int, tuple[str, list[str]]]:
        names: dict[int, tuple[str, list[str]]] = {}
        needles = {p: p[:-1].encode() if p.endswith("*") else p.encode() + b"\0" for p in patterns}
        room, tries = dict.fromkeys(patterns, _MOST_MATCHES), dict.fromkeys(patterns, _MOST_CLONES)
        for start, piece in self._pieces(table, _LONGEST_NAME) if patterns else ():
            for pattern, needle in needles.items():
                at = piece.find(needle)
                while 0 <= at < _PIECE and room[pattern] and tries[pattern]:
                    tries[pattern] -= 1
                    name = piece[at : at + _LONGEST_NAME].partition(b"\0")[0]
                    # Clones such as name.cold and name.isra.0 are not called as the function is.
                    if b"." not in name:
                        entry = names.setdefault(start + at, (name.decode(errors="replace"), []))
                        entry[1].append(pattern)
                        room[pattern] -= 1
                    at = piece.find(needle, at + 1)
        return names

    def _find_symbols(
        self, table: _Extent, names: dict[int, tuple[str, list[str]]]
    ) -> Iterator[tuple[int, Symbol]]:
        wanted = set(names)
        for _, piece in self._pieces(table) if names else ():
            if not wanted:
                return
            whole = memoryview(piece)[: len(piece) - len(piece) % _SYMBOL.size]
            positions = whole.cast("I")[:: _SYMBOL.size // 4]
            for position in wanted.intersection(positions):
                wanted.discard(position)
                index = operator.indexOf(positions, position)  # A list would fragment the heap.
                _, info, _, section, address, size = _SYMBOL.unpack_from(
                    piece, index * _SYMBOL.size
                )
                if section and info & 0xF in (_FUNCTION, _OBJECT):
                    is_function = info & 0xF == _FUNCTION
                    yield position, Symbol(names[position][0], address, size, is_function)

    def usdts(self) -> Iterator[Usdt]:
        for extent in self._notes:
            notes, at = self.read(extent.offset, min(extent.size, _PIECE)), 0
            while at + 12 <= len(notes):
                owner_size, size, _ = struct.unpack_from("<III", notes, at)
                start = at + 12 + (owner_size + 3 & ~3)
                body = notes[start : start + size]
                if notes[at + 12 : start] == b"stapsdt\0" and len(body) > 24:
                    address, _, semaphore = struct.unpack_from("<QQQ", body)
                    name = b":".join(body[24:].split(b"\0")[:2])
                    yield Usdt(name.decode(errors="replace"), address, semaphore)
                at = start + (size + 3 & ~3)
