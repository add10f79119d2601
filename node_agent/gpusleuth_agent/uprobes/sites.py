"""Turns a group's probes into places in one file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpusleuth_agent.uprobes.disassembly import places_in
from gpusleuth_agent.uprobes.elf import BadElf, ElfFile, Symbol
from gpusleuth_agent.uprobes.groups import At, Probe

_LARGEST_FUNCTION = 1 << 18
_MOST_CODE = 4 << 20  # To disassemble in one file.
_MOST_SITES = 1024
_FUNCTION_BITS = 64
_DECODED = (At.EXITS, At.START)
# x86 Linux emulates a push of a register and a relative jump or call (arch/x86/kernel/uprobes.c).
# It single-steps other instructions, which in a virtual machine takes ten times as long.
_EMULATED = re.compile(rb"\x41?[\x50-\x57]|[\xe8\xe9\xeb\x70-\x7f]|\x0f[\x80-\x8f]")
_MARK_THEN_PUSH = re.compile(rb"\xf3\x0f\x1e\xfa\x41?[\x50-\x57]")  # endbr64 changes nothing.


class Site(NamedTuple):
    probe: Probe
    offset: int
    semaphore: int = 0  # The offset of a USDT's switch, which the kernel turns on while attached.
    function: int = 0  # Which bit of its gate's `called` a hit sets. Functions may share one.
    is_stepped: bool = True


def find_sites(file: ElfFile, probes: Sequence[Probe]) -> list[Site]:
    """Raises BadElf for a file that would take far more work or probes than a real one."""
    symbols = file.find(list({probe.symbol for probe in probes if probe.at is not At.USDT}))
    places = _places(
        file, {(p.at, s) for p in probes if p.at in _DECODED for s in symbols[p.symbol]}
    )
    # Aliases share an address, and one call must not count twice: the first probe listed wins.
    sites: dict[tuple[str, At, int], Site] = {}
    functions = {symbol: n for n, symbol in enumerate(dict.fromkeys(p.symbol for p in probes))}
    for probe in probes:
        found = (
            _usdt_sites(file, probe)
            if probe.at is At.USDT
            else (
                _site(file, probe, start + at)
                for symbol in symbols[probe.symbol]
                if (start := _start_of(file, symbol)) is not None
                for at in places.get((probe.at, symbol), () if probe.at is At.EXITS else (0,))
            )
        )
        for site in found:
            function = functions[probe.symbol] % _FUNCTION_BITS
            key = probe.program, probe.at, site.offset
            sites.setdefault(key, site._replace(function=function))
            if len(sites) > _MOST_SITES:
                raise BadElf("too many places to probe")
    return list(sites.values())


def _start_of(file: ElfFile, symbol: Symbol) -> int | None:
    return file.offset_of(symbol.address) if symbol.is_function else None


def _site(file: ElfFile, probe: Probe, offset: int) -> Site:
    if file.machine != "EM_X86_64":
        return Site(probe, offset)
    code = file.read(offset, 6)
    if _MARK_THEN_PUSH.match(code):
        return Site(probe, offset + 4, is_stepped=False)
    return Site(probe, offset, is_stepped=not _EMULATED.match(code))


def _places(file: ElfFile, wanted: set[tuple[At, Symbol]]) -> dict[tuple[At, Symbol], list[int]]:
    starts = {(at, s): _start_of(file, s) for at, s in wanted if s.size <= _LARGEST_FUNCTION}
    if sum(symbol.size for _, symbol in starts) > _MOST_CODE:
        raise BadElf("too much code to disassemble")
    codes = {
        (at, symbol): (at, file.read(start, symbol.size))
        for (at, symbol), start in starts.items()
        if start is not None
    }
    return dict(zip(codes, places_in(list(codes.values()), file.machine), strict=True))


def _usdt_sites(file: ElfFile, probe: Probe) -> list[Site]:
    return [
        Site(probe, offset, (usdt.semaphore and file.offset_of(usdt.semaphore)) or 0)
        for usdt in file.usdts()
        if usdt.name == probe.symbol and (offset := file.offset_of(usdt.address)) is not None
    ]
