"""Learns from a build of NCCL its version, and where it keeps a communicator's rank and size.

No argument gives the rank of a split, nor of a communicator that is older than the probes. The
structure is private and changes with every release, but ncclCommUserRank and ncclCommCount each
end by copying one field out, so their code says where it is. Nothing is run.
"""

import re
from contextlib import closing, suppress
from typing import NamedTuple

from gpusleuth_agent.discovery.procfs import MappedFile
from gpusleuth_agent.uprobes.disassembly import listings_of
from gpusleuth_agent.uprobes.elf import BadElf, ElfFile, Symbol

_FUNCTIONS = ["ncclGetVersion", "ncclCommUserRank", "ncclCommCount"]
_LARGEST_FUNCTION = 1 << 14
_VERSIONS = range(20900, 100000)

_CONSTANT = re.compile(r"^mov .*, #?(0x[0-9a-f]+)$", re.MULTILINE)
# A load from a structure whose value is stored through a pointer within three instructions.
_X86_COPY = re.compile(
    r"^mov (\w+), dword ptr \[(?!rip|rsp)\w+ \+ (0x\w+)\]\n"
    r"(?:.*\n){0,2}?mov dword ptr \[\w+\], \1$",
    re.MULTILINE,
)
_ARM_COPY = re.compile(
    r"^(?:add (x\d+), x\d+, #(\w+), lsl #12\n(?:.*\n){0,2}?)?"
    r"ldr (w\d+), \[(x\d+), #(\w+)\]\n(?:.*\n){0,2}?str \3, \[x\d+\]$",
    re.MULTILINE,
)


class Build(NamedTuple):
    version: int | None = None  # 22907 for 2.29.7.
    rank_offset: int | None = None  # The size lies right after the rank.


def _code(file: ElfFile, symbols: list[Symbol]) -> bytes:
    start = file.offset_of(symbols[0].address) if symbols else None
    return b"" if start is None else file.read(start, min(symbols[0].size, _LARGEST_FUNCTION))


def _copied_offset(listing: str) -> int | None:
    offsets = {int(offset, 0) for _, offset in _X86_COPY.findall(listing)} | {
        (int(high, 0) << 12 if high else 0) + int(low, 0)
        for raised, high, _, base, low in _ARM_COPY.findall(listing)
        if raised in ("", base)
    }
    return offsets.pop() if len(offsets) == 1 else None


def build_in(file: ElfFile) -> Build | None:
    """None for a file without NCCL. Code that could be read in two ways gives no answer."""
    found = file.find(_FUNCTIONS)
    if not any(found.values()):
        return None
    functions = tuple(_code(file, found[name]) for name in _FUNCTIONS)
    get_version, get_rank, get_size = listings_of(functions, file.machine)
    versions = {n for text in _CONSTANT.findall(get_version) if (n := int(text, 0)) in _VERSIONS}
    rank, size = _copied_offset(get_rank), _copied_offset(get_size)
    return Build(
        versions.pop() if len(versions) == 1 else None,
        rank if rank is not None and size == rank + 4 else None,
    )


def build_among(libraries: list[MappedFile]) -> Build:
    """Nothing is known of a process that has loaded two builds that differ."""
    builds = set()
    for library in libraries:
        with suppress(OSError, BadElf), closing(ElfFile(library.handle)) as file:
            if build := build_in(file):
                builds.add(build)
    return builds.pop() if len(builds) == 1 else Build()
