"""Turns a group's probes into places in one file."""

from collections.abc import Sequence
from typing import NamedTuple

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
    sizes = (s.size for probe in probes if probe.at is At.EXITS for s in symbols[probe.symbol])
    if sum(size for size in sizes if size <= _LARGEST_FUNCTION) > _MOST_CODE:
        raise BadElf("too much code to disassemble")
    # Aliases share an address, and one call must not count twice: the first probe listed wins.
    sites: dict[tuple[str, At, int], Site] = {}
    functions = {symbol: n for n, symbol in enumerate(dict.fromkeys(p.symbol for p in probes))}
    for probe in probes:
        found = (
            _usdt_sites(file, probe)
            if probe.at is At.USDT
            else (site for s in symbols[probe.symbol] for site in _function_sites(file, probe, s))
        )
        for site in found:
            function = functions[probe.symbol] % _FUNCTION_BITS
            key = probe.program, probe.at, site.offset
            sites.setdefault(key, site._replace(function=function))
            if len(sites) > _MOST_SITES:
                raise BadElf("too many places to probe")
    return list(sites.values())


def _function_sites(file: ElfFile, probe: Probe, symbol: Symbol) -> list[Site]:
    start = file.offset_of(symbol.address)
    if start is None or not symbol.is_function:
        return []
    if probe.at is not At.EXITS:
        return [Site(probe, start)]
    if symbol.size > _LARGEST_FUNCTION:
        return []
    from gpusleuth_agent.uprobes.exits import exit_offsets  # The disassembler is slow to import.

    return [
        Site(probe, start + at) for at in exit_offsets(file.read(start, symbol.size), file.machine)
    ]


def _usdt_sites(file: ElfFile, probe: Probe) -> list[Site]:
    return [
        Site(probe, offset, (usdt.semaphore and file.offset_of(usdt.semaphore)) or 0)
        for usdt in file.usdts()
        if usdt.name == probe.symbol and (offset := file.offset_of(usdt.address)) is not None
    ]
