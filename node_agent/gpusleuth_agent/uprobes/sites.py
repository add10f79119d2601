"""Turns a group's probes into places in one file."""

from collections.abc import Sequence
from typing import NamedTuple

from gpusleuth_agent.uprobes.disassembly import exits_of
from gpusleuth_agent.uprobes.elf import BadElf, ElfFile, Symbol
from gpusleuth_agent.uprobes.groups import At, Probe

_LARGEST_FUNCTION = 1 << 18
_MOST_CODE = 4 << 20  # To disassemble in one file.
_MOST_SITES = 1024
_FUNCTION_BITS = 64


class Site(NamedTuple):
    probe: Probe
    offset: int
    semaphore: int = 0  # The offset of a USDT's switch, which the kernel turns on while attached.
    function: int = 0  # Which bit of its gate's `called` a hit sets. Functions may share one.


def find_sites(file: ElfFile, probes: Sequence[Probe]) -> list[Site]:
    """Raises BadElf for a file that would take far more work or probes than a real one."""
    symbols = file.find(list({probe.symbol for probe in probes if probe.at is not At.USDT}))
    exits = _exits(file, {s for p in probes if p.at is At.EXITS for s in symbols[p.symbol]})
    # Aliases share an address, and one call must not count twice: the first probe listed wins.
    sites: dict[tuple[str, At, int], Site] = {}
    functions = {symbol: n for n, symbol in enumerate(dict.fromkeys(p.symbol for p in probes))}
    for probe in probes:
        found = (
            _usdt_sites(file, probe)
            if probe.at is At.USDT
            else (
                Site(probe, start + at)
                for symbol in symbols[probe.symbol]
                if (start := _start_of(file, symbol)) is not None
                for at in (exits.get(symbol, ()) if probe.at is At.EXITS else (0,))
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


def _exits(file: ElfFile, symbols: set[Symbol]) -> dict[Symbol, list[int]]:
    starts = {s: _start_of(file, s) for s in symbols if s.size <= _LARGEST_FUNCTION}
    if sum(symbol.size for symbol in starts) > _MOST_CODE:
        raise BadElf("too much code to disassemble")
    codes = {s: file.read(start, s.size) for s, start in starts.items() if start is not None}
    return dict(zip(codes, exits_of(list(codes.values()), file.machine), strict=True))


def _usdt_sites(file: ElfFile, probe: Probe) -> list[Site]:
    return [
        Site(probe, offset, (usdt.semaphore and file.offset_of(usdt.semaphore)) or 0)
        for usdt in file.usdts()
        if usdt.name == probe.symbol and (offset := file.offset_of(usdt.address)) is not None
    ]
