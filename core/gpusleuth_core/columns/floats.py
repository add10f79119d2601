"""Numbers to about four digits, in three planes of bytes, which compress to two bytes a number.

They are float32s with fewer bits of mantissa. With 12, whole numbers up to 8,192 stay exact.
"""

from array import array
from collections.abc import Iterable
from functools import cache

LARGEST = 1e30


@cache
def _keeping(bits: int) -> bytes:
    return bytes(byte >> 15 - bits << 15 - bits for byte in range(256))


def encode(values: Iterable[float], bits: int = 12) -> bytes:
    nudge = 1 + 2 ** -(bits + 2)  # So that dropping bits rounds to the nearest, near enough.
    data = array("f", [value * nudge for value in values]).tobytes()
    return data[3::4] + data[2::4] + data[1::4].translate(_keeping(bits))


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
