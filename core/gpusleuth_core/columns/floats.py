"""Numbers to about four digits, in three planes of bytes, which compress to two bytes a number.

They are float32s without the last 11 bits, so whole numbers up to 8,192 stay exact.
"""

from array import array
from collections.abc import Iterable

LARGEST = 1e30
_HALF_A_STEP = 1 + 2**-14  # So that dropping bits rounds to the nearest, near enough.
_KEPT_BITS = bytes(byte & 0xF8 for byte in range(256))


def encode(values: Iterable[float]) -> bytes:
    data = array("f", [value * _HALF_A_STEP for value in values]).tobytes()
    return data[3::4] + data[2::4] + data[1::4].translate(_KEPT_BITS)


def decode(planes: bytes) -> "array[float]":
    """Raises ValueError."""
    count, rest = divmod(len(planes), 3)
    if rest:
        raise ValueError("the numbers of a batch are cut short")
    data = bytearray(4 * count)
    data[3::4], data[2::4], data[1::4] = (
        planes[:count],
        planes[count : 2 * count],
        planes[2 * count :],
    )
    return array("f", data)
