"""Recordings: every batch that a diagnosis received, with the time at which it did.

A recording is a gzip stream of a header line and then Arrival messages, each after its length in
four bytes. It is flushed after each, so one whose writer was killed reads up to that moment.
"""

import gzip
import io
import logging
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from gpusleuth_core.batches import BATCH_VERSION, Arrival
from gpusleuth_core.errors import BadInput
from gpusleuth_core.vetting import flaw, weed

log = logging.getLogger(__name__)

_MAGIC = b"gpusleuth recording "
_HEADER = _MAGIC + b"1\n"
_LENGTH = struct.Struct("<I")
_LARGEST_ENTRY = 16 << 20
_YEAR_3000 = 32_503_680_000


def _open(path: Path, resources: ExitStack) -> io.BufferedIOBase:
    """Browsers and archive tools unpack gzip files unasked, so both forms are read."""
    file = resources.enter_context(path.open("rb"))
    is_packed = file.peek(2)[:2] == b"\x1f\x8b"
    return resources.enter_context(gzip.GzipFile(fileobj=file)) if is_packed else file


def is_recording(path: Path) -> bool:
    with suppress(OSError, EOFError, zlib.error), ExitStack() as resources:
        return _open(path, resources).read(len(_MAGIC)) == _MAGIC
    return False


def _framed(arrival: Arrival) -> bytes:
    entry = arrival.SerializeToString()
    return _LENGTH.pack(len(entry)) + entry


def pack(arrivals: Iterable[Arrival]) -> bytes:
    """A whole recording. The same arrivals give the same bytes."""
    return gzip.compress(b"".join([_HEADER, *map(_framed, arrivals)]), compresslevel=6, mtime=0)


class Recorder:
    def __init__(self, path: Path) -> None:
        """Replaces an earlier recording, but no other file."""
        try:
            if path.is_file() and path.stat().st_size and not is_recording(path):
                raise BadInput(f"{path} exists and is not a recording; choose another name.")
            self._file = gzip.GzipFile(path, "wb", compresslevel=6)
            self._file.write(_HEADER)
            self._file.flush()
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}.") from error

    def add(self, arrival: Arrival) -> None:
        self._file.write(_framed(arrival))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def read_recording(path: Path) -> Iterator[Arrival]:
    """Checks the header at once, and the entries as they are read."""
    foreign = BadInput(f"{path} is not a gpusleuth recording; make one with --record.")
    with ExitStack() as resources:
        try:
            file = _open(path, resources)
            header = file.readline(2 * len(_HEADER))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise foreign from error
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
        if not header.startswith(_MAGIC):
            raise foreign
        if header != _HEADER:
            is_later = re.fullmatch(rb"([2-9]|[1-9][0-9]+)\n", header.removeprefix(_MAGIC))
            raise _from_later(path) if is_later else BadInput(f"{path} has a damaged first line.")
        return _entries(file, path, resources.pop_all())


def _from_later(path: Path) -> BadInput:
    return BadInput(f"{path} was recorded by a later gpusleuth; upgrade to read it.")


def _whole(data: bytes, size: int) -> bytes:
    if len(data) < size:
        raise EOFError
    return data


def _entries(file: io.BufferedIOBase, path: Path, resources: ExitStack) -> Iterator[Arrival]:
    batches = values = 0
    with resources:
        try:
            while prefix := file.read(_LENGTH.size):
                (length,) = _LENGTH.unpack(_whole(prefix, _LENGTH.size))
                if length > _LARGEST_ENTRY:
                    raise DecodeError(f"an entry is larger than {_LARGEST_ENTRY >> 20} MiB")
                arrival = Arrival.FromString(_whole(file.read(length), length))
                if not 0 < arrival.at < _YEAR_3000:
                    raise DecodeError("an entry has no valid time")
                if arrival.HasField("batch"):
                    if arrival.batch.version > BATCH_VERSION:
                        raise _from_later(path)
                    if flaw(arrival.batch):
                        batches += 1
                        continue
                    values += weed(arrival.batch)
                yield arrival
        except EOFError:
            log.warning("%s was cut short, so only its beginning is replayed.", path)
        except (DecodeError, OSError, zlib.error) as error:
            raise BadInput(f"{path} is damaged ({error}).") from error
    if batches or values:
        skipped = f"{batches} malformed batches and {values} unknown or impossible values"
        log.warning("Skipped %s of %s.", skipped, path)
