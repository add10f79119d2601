"""The agent's side of library/mailbox.h. The job can write anything there, at any moment.

It is read with pread, never mapped, so that the job cannot make the agent fault. Reaching it
through /proc works whatever namespaces the job has. Every function here may block.
"""

import ctypes
import fcntl
import os
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache
from itertools import chain, islice
from operator import sub
from pathlib import Path
from typing import NamedTuple

from gpusleuth_agent.collectors.gpu.kernels import origins
from gpusleuth_core.batches import KernelWindow

LIBRARY_NAME = "libgpusleuth_kernels"
LIBRARY = Path(__file__).with_name(f"{LIBRARY_NAME}.{platform.machine()}.so")
NAME = "gpusleuth-kernels-2"
_MOST_RECORDS, _MOST_SHAPES, _MOST_DEVICES = 65536, 4096, 16
_NAME_BYTES, _LONGEST_NAME = 256 << 10, 400
_MOST_ORIGINS = _MOST_FRAMES = _MOST_DESCRIPTORS = 4096
_WITH_ORIGINS = 1 << 31
_LATEST = 2**31 - 1
_PRINTABLE = bytes(byte if 32 <= byte < 127 else ord("?") for byte in range(256))
# conda's Python is built for so old a C library that it lacks these names, and memfd_create.
_GET_SEALS, _SEALS = 1034, 2 | 4  # F_GET_SEALS, F_SEAL_SHRINK and F_SEAL_GROW

_REQUEST, _HEADER = struct.Struct("2I"), struct.Struct("10I")
_DEVICE, _SHAPE, _RECORD = struct.Struct("6I"), struct.Struct("12IQ"), struct.Struct("5I")
_SHAPES_AT = _HEADER.size + _MOST_DEVICES * _DEVICE.size
_RECORDS_AT = _SHAPES_AT + _MOST_SHAPES * _SHAPE.size
_NAMES_AT = _RECORDS_AT + _MOST_RECORDS * _RECORD.size
_TRAILER, _TRAILER_AT = struct.Struct("3I"), _NAMES_AT + _NAME_BYTES
_NUMBERS_AT = _TRAILER_AT + _TRAILER.size
_ORIGINS_AT = _NUMBERS_AT + 2 * _MOST_RECORDS
_FRAMES_AT = _ORIGINS_AT + _MOST_ORIGINS * origins.ORIGIN.size
SIZE = _FRAMES_AT + _MOST_FRAMES * origins.FRAME.size + 4  # C pads it.


class Trouble(IntEnum):
    """The library's own states, and then what only the agent can tell."""

    STEPPED_ASIDE = 1
    NO_CUPTI = 2
    UNKNOWN_CUPTI = 3
    REFUSED = 4
    UNREADABLE = 5


class Attachment(IntEnum):
    """CUPTI's, after the latest window."""

    DETACHED = 0
    NEVER_DETACHED = 1
    NOT_SAFE_TO_DETACH = 2


class _Header(NamedTuple):
    serial: int
    milliseconds: int
    answered: int
    state: int
    record_count: int
    shape_count: int
    name_bytes: int
    dropped: int
    intact_until: int
    lost: int


@cache
def _memfd_device() -> int:
    with open(ctypes.CDLL(None).memfd_create(b"probe", 0), "rb") as probe:
        return os.fstat(probe.fileno()).st_dev


def find(pid: int) -> str | None:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in islice(entries, _MOST_DESCRIPTORS):
            with suppress(OSError):
                if os.readlink(entry.path) == f"/memfd:{NAME} (deleted)":
                    return entry.path
    return None


@contextmanager
def _opened(path: str) -> Iterator[int]:
    """The number may be another file's by now, which must not be opened, let alone written."""
    handle = os.open(path, os.O_PATH)
    try:
        pinned, status = f"/proc/self/fd/{handle}", os.fstat(handle)
        seen = status.st_dev, status.st_size, os.readlink(pinned)
        if seen != (_memfd_device(), SIZE, f"/memfd:{NAME} (deleted)"):
            raise ValueError("not a mailbox")
        descriptor = os.open(pinned, os.O_RDWR | os.O_NONBLOCK)
    finally:
        os.close(handle)
    try:
        if fcntl.fcntl(descriptor, _GET_SEALS) & _SEALS != _SEALS:
            raise ValueError("not sealed")
        yield descriptor
    finally:
        os.close(descriptor)


def _header(descriptor: int) -> _Header:
    return _Header(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0)))


def request(path: str, serial: int, seconds: float, with_origins: bool = False) -> Trouble | None:
    order = round(seconds * 1000) | _WITH_ORIGINS * with_origins
    try:
        with _opened(path) as descriptor:
            os.pwrite(descriptor, _REQUEST.pack(serial, order), 0)
    except (OSError, ValueError):
        return Trouble.UNREADABLE
    return None


def answer(path: str, serial: int) -> KernelWindow | Trouble | None:
    """None until the library has answered that request."""
    try:
        with _opened(path) as descriptor:
            header = _header(descriptor)
            if header.answered != serial:
                return Trouble(header.state) if header.state else None
            window = _window(descriptor, header)
            # Another agent may have asked for a window meanwhile.
            return window if _header(descriptor).answered == serial else None
    except (OSError, ValueError):
        return Trouble.UNREADABLE


def attachment(path: str) -> Attachment | None:
    with suppress(OSError, ValueError), _opened(path) as descriptor:
        return Attachment(_trailer(descriptor)[0])
    return None


def _trailer(descriptor: int) -> tuple[int, ...]:
    return _TRAILER.unpack(os.pread(descriptor, _TRAILER.size, _TRAILER_AT))


def _window(descriptor: int, header: _Header) -> KernelWindow:
    def table(at: int, count: int, most: int, size: int) -> bytes:
        if count > most:
            raise ValueError("too many entries")
        return os.pread(descriptor, count * size, at)

    window = KernelWindow(
        dropped=header.dropped, intact_until=header.intact_until, lost=header.lost
    )
    devices = os.pread(descriptor, _MOST_DEVICES * _DEVICE.size, _HEADER.size)
    for number, limits in enumerate(_DEVICE.iter_unpack(devices)):
        if limits[0]:
            fields = "multiprocessors", "threads", "registers", "shared_bytes", "major", "minor"
            window.devices.add(number=number, **dict(zip(fields, limits, strict=True)))
    _add_shapes(
        window,
        table(_SHAPES_AT, header.shape_count, _MOST_SHAPES, _SHAPE.size),
        table(_NAMES_AT, header.name_bytes, _NAME_BYTES, 1),
    )
    words = memoryview(table(_RECORDS_AT, header.record_count, _MOST_RECORDS, _RECORD.size))
    shape, lane, correlation, start, duration = (words.cast("I")[i::5].tolist() for i in range(5))
    if max(shape, default=-1) >= header.shape_count or max(start, default=0) > _LATEST:
        raise ValueError("a record is out of range")
    window.shape.extend(shape)
    window.lane.extend(lane)
    window.correlation_step.extend(map(sub, correlation, chain([0], correlation)))
    window.start_step.extend(map(sub, start, chain([0], start)))
    window.duration.extend(duration)
    _, origin_count, frame_count = _trailer(descriptor)
    if origin_count:
        origins.add_origins(
            window,
            table(_NUMBERS_AT, header.record_count, _MOST_RECORDS, 2),
            table(_ORIGINS_AT, origin_count, _MOST_ORIGINS, origins.ORIGIN.size),
            table(_FRAMES_AT, frame_count, _MOST_FRAMES, origins.FRAME.size),
        )
    return window


def _add_shapes(window: KernelWindow, shapes: bytes, text: bytes) -> None:
    names: dict[bytes, int] = {}
    for kind, device, at, length, *sizes, registers, shared, size in _SHAPE.iter_unpack(shapes):
        if length > _LONGEST_NAME or at + length > len(text):
            raise ValueError("a name is out of range")
        is_kernel = kind == KernelWindow.KERNEL
        window.shapes.add(
            kind=KernelWindow.Kind.Name(kind),
            name=names.setdefault(text[at : at + length], len(names)),
            device=device,
            grid=sizes[:3] if is_kernel else (),
            block=sizes[3:] if is_kernel else (),
            registers=registers,
            shared_bytes=shared,
            bytes=size,
        )
    if sum(map(len, names)) > _NAME_BYTES:
        raise ValueError("names overlap")
    window.names.extend(name.translate(_PRINTABLE).decode() for name in names)
