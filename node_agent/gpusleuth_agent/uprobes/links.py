"""Attaches programs to places in a file, for one process."""

import ctypes
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64
from functools import partial

from gpusleuth_agent.bpf.libbpf import checked, library
from gpusleuth_agent.bpf.objects import UPROBE_MULTI, BpfObject
from gpusleuth_agent.uprobes.groups import At
from gpusleuth_agent.uprobes.sites import Site

Detach = Callable[[], object]

_BPF_SYSCALL = {"x86_64": 321, "aarch64": 280}
_LINK_CREATE = 28
_libc = ctypes.CDLL(None, use_errno=True)


class _MultiLink(ctypes.Structure):
    """union bpf_attr for BPF_LINK_CREATE. libbpf wraps it from 1.3, which Debian 12 lacks."""

    _fields_ = (
        ("program", c_uint32),
        ("target", c_uint32),
        ("attach_type", c_uint32),
        ("link_flags", c_uint32),
        ("path", c_char_p),
        ("offsets", ctypes.POINTER(c_uint64)),
        ("semaphores", ctypes.POINTER(c_uint64)),
        ("cookies", ctypes.POINTER(c_uint64)),
        ("count", c_uint32),
        ("on_return", c_uint32),
        ("pid", c_uint32),
    )


class _UprobeOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("semaphore", c_size_t),
        ("cookie", c_uint64),
        ("on_return", c_bool),
    )


def descriptors_for(sites: Sequence[Site], *, multi: bool) -> int:
    """With multi-uprobes, a program has a link for the functions in use and one for the rest."""
    return 2 * len({(s.probe.program, s.probe.at) for s in sites} if multi else sites)


def _cookie(group: int, site: Site) -> int:
    """As take_hit reads it. A return is never stepped, whatever its function starts with."""
    is_stepped = site.is_stepped and site.probe.at is not At.RETURN
    return group << 32 | is_stepped << 30 | site.function << 24 | site.probe.tag


def attach(
    bpf: BpfObject, sites: Sequence[Site], *, path: str, pid: int, group: int, multi: bool
) -> Iterator[Detach]:
    """Yields each link as it is made, so that the caller holds them all even if one fails."""
    by_program: defaultdict[tuple[int, bool], list[Site]] = defaultdict(list)
    for site in sites:
        by_program[bpf.programs[site.probe.program], site.probe.at is At.RETURN].append(site)
    for (program, on_return), own in by_program.items():
        cookies = [_cookie(group, site) for site in own]
        if multi:
            yield _attach_together(program, own, cookies, on_return, path.encode(), pid)
            continue
        for site, cookie in zip(own, cookies, strict=True):
            size = ctypes.sizeof(_UprobeOptions)
            options = ctypes.byref(_UprobeOptions(size, site.semaphore, cookie, on_return))
            link = library().bpf_program__attach_uprobe_opts(
                program, pid, path.encode(), site.offset, options
            )
            yield partial(library().bpf_link__destroy, checked(link))


def _attach_together(
    program: int, sites: list[Site], cookies: list[int], on_return: bool, path: bytes, pid: int
) -> Detach:
    words = c_uint64 * len(sites)
    link = _MultiLink(
        program=library().bpf_program__fd(program),
        attach_type=UPROBE_MULTI,
        path=path,
        offsets=words(*(site.offset for site in sites)),
        semaphores=words(*(site.semaphore for site in sites)),
        cookies=words(*cookies),
        count=len(sites),
        on_return=on_return,
        pid=pid,
    )
    number = _BPF_SYSCALL[platform.machine()]
    fd = checked(_libc.syscall(number, _LINK_CREATE, ctypes.byref(link), ctypes.sizeof(link)))
    return partial(os.close, fd)
