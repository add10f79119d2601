"""BPF maps, with keys and values as ctypes objects."""

import ctypes
import errno
from collections.abc import Iterator
from ctypes import byref
from typing import Any, Generic, TypeAlias, TypeVar

from gpusleuth_agent.bpf.libbpf import checked, library

CData: TypeAlias = "ctypes._SimpleCData[Any] | ctypes.Structure | ctypes.Array[Any]"
Key = TypeVar("Key", bound=CData)
Value = TypeVar("Value", bound=CData)

_PER_CPU_TYPES = (5, 6, 10)
_BATCH = 256


def possible_cpus() -> int:
    return checked(library().libbpf_num_possible_cpus())


class Map(Generic[Key, Value]):
    """A key may be given as a plain int. A per-CPU map's value is `value * possible_cpus()`."""

    def __init__(self, handle: int, key: type[Key], value: type[Value]) -> None:
        self._bpf = bpf = library()
        self._key, self._value = key, value
        self._make_key: Any = key
        self._fd = checked(bpf.bpf_map__fd(handle))
        self._capacity = bpf.bpf_map__max_entries(handle)
        value_size = bpf.bpf_map__value_size(handle)
        if bpf.bpf_map__type(handle) in _PER_CPU_TYPES:
            value_size = -(-value_size // 8) * 8 * possible_cpus()
        sizes = (bpf.bpf_map__key_size(handle), value_size)
        if sizes != (ctypes.sizeof(key), ctypes.sizeof(value)):
            raise TypeError(f"{key.__name__} and {value.__name__} must have sizes {sizes}")

    def _pointer(self, key: Key | int) -> Any:
        return byref(self._make_key(key) if isinstance(key, int) else key)

    def get(self, key: Key | int) -> Value | None:
        value, make = self._value(), self._make_key
        pointer = byref(make(key) if isinstance(key, int) else key)
        return None if self._bpf.bpf_map_lookup_elem(self._fd, pointer, byref(value)) else value

    def put(self, key: Key | int, value: Value) -> None:
        checked(self._bpf.bpf_map_update_elem(self._fd, self._pointer(key), byref(value), 0))

    def discard(self, key: Key | int) -> None:
        self._bpf.bpf_map_delete_elem(self._fd, self._pointer(key))

    def all_keys(self) -> list[Key]:
        keys: list[Key] = []
        for _ in range(2 * self._capacity):  # A map that keeps changing could be walked for ever.
            key = self._key()
            previous = byref(keys[-1]) if keys else None
            if self._bpf.bpf_map_get_next_key(self._fd, previous, byref(key)):
                break
            keys.append(key)
        # The walk starts over when the kernel deletes the key that it stands on.
        return list({bytes(key): key for key in keys}.values())

    def items(self) -> Iterator[tuple[Key, Value]]:
        for key in self.all_keys():
            if (value := self.get(key)) is not None:
                yield key, value

    def take_all(self) -> Iterator[tuple[Any, Any]]:
        """Empties a hash map, hundreds of entries at a time. Plain numbers come as ints."""
        place, resume_at = ctypes.c_uint32(), None
        while True:
            keys, values = (self._key * _BATCH)(), (self._value * _BATCH)()
            count = ctypes.c_uint32(_BATCH)
            result = self._bpf.bpf_map_lookup_and_delete_batch(
                self._fd, resume_at, byref(place), keys, values, byref(count), None
            )
            if result != -errno.ENOENT:  # Which says that these are the last.
                checked(result)
            yield from zip(keys[: count.value], values[: count.value], strict=True)
            if result:
                return
            resume_at = byref(place)
