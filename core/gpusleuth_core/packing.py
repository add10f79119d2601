"""Compresses each batch of a stream against the one before, which has nearly all the same names."""

import zstandard
from google.protobuf.message import DecodeError

from gpusleuth_core.errors import BadInput
from gpusleuth_core.features_pb2 import PackedBatch

_LEVEL = 1  # Higher ones gain under 7%, for up to three times the time.


class TooLarge(BadInput):
    pass


def _dictionary(previous: bytes) -> zstandard.ZstdCompressionDict | None:
    raw = zstandard.DICT_TYPE_RAWCONTENT
    return zstandard.ZstdCompressionDict(previous, dict_type=raw) if previous else None


class Packer:
    def __init__(self) -> None:
        self._previous = b""

    def pack(self, batch: bytes) -> bytes:
        """Gives a serialised PackedBatch."""
        compressor = zstandard.ZstdCompressor(_LEVEL, _dictionary(self._previous))
        self._previous = batch
        return PackedBatch(frame=compressor.compress(batch)).SerializeToString()


class Unpacker:
    def __init__(self, limit: int) -> None:
        self._limit, self._previous = limit, b""

    def unpack(self, message: bytes) -> bytes:
        """Raises BadInput, after which the rest of the stream cannot be read either."""
        try:
            frame = PackedBatch.FromString(message).frame
            if (size := zstandard.frame_content_size(frame)) > self._limit:
                raise TooLarge(f"A batch of {size} bytes is over the limit of {self._limit}.")
            decompressor = zstandard.ZstdDecompressor(_dictionary(self._previous))
            self._previous = decompressor.decompress(frame, allow_extra_data=False)
        except (DecodeError, zstandard.ZstdError) as error:
            raise BadInput(f"A message was not a PackedBatch ({error}).") from error
        return self._previous
