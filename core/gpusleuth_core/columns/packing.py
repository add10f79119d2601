"""Compresses the parts of a batch, each by itself."""

import threading

import zstandard

from gpusleuth_core.transport import BATCH_BYTES_LIMIT

_LEVEL = 6
_MAGIC = zstandard.FRAME_HEADER  # Left out, since five parts would each repeat it.
_LARGEST = 4 * BATCH_BYTES_LIMIT


class _Contexts(threading.local):
    """Making one takes longer than a part does."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(_LEVEL).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_contexts = _Contexts()


def pack(data: bytes) -> bytes:
    return _contexts.compress(data).removeprefix(_MAGIC) if data else b""


def unpack(part: bytes) -> bytes:
    """Raises ValueError."""
    if not part:
        return b""
    frame = _MAGIC + part
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= _LARGEST:
            raise ValueError(f"a part of a batch unpacks to more than {_LARGEST} bytes")
        return _contexts.decompress(frame)
    except zstandard.ZstdError as error:
        raise ValueError(f"a part of a batch is damaged: {error}") from error
