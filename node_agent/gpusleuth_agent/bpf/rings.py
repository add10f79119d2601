"""Reads a BPF ring buffer whose events all have one size.

libbpf would call back into Python for each event, and map the buffer twice over. The layout is in
the kernel's Documentation/bpf/ringbuf.rst.
"""

import ctypes
import mmap
import threading
from typing import Any, Generic

from gpusleuth_agent.bpf.libbpf import checked, library
from gpusleuth_agent.bpf.maps import Value

_PAGE = mmap.PAGESIZE
_HEADER = 8  # Its first word is the event's size, with a flag on top until the event is whole.


class Ring(Generic[Value]):
    def __init__(self, handle: int, event: type[Value]) -> None:
        self._fd = checked(library().bpf_map__fd(handle))
        self._capacity = library().bpf_map__max_entries(handle)
        self._copy: Any = event.from_buffer_copy
        self._size = ctypes.sizeof(event)
        self._stride = _HEADER + -(-self._size // 8) * 8
        self._consumer = memoryview(mmap.mmap(self._fd, _PAGE)).cast("Q")
        self._map(_PAGE)  # The events are mapped with the first, which many rings never get.
        self._fence = threading.Lock()
        self._fence.acquire()

    def _map(self, size: int) -> None:
        """The producer's page comes first, and then the events."""
        self._pages = memoryview(mmap.mmap(self._fd, size, prot=mmap.PROT_READ, offset=_PAGE))
        self._producer = self._pages.cast("Q")

    def fileno(self) -> int:
        return self._fd

    def drain(self) -> list[Value]:
        start, end = self._consumer[0], self._producer[0]
        if start == end:
            return []
        sizes = memoryview(self._read(start, end)).cast("I")[:: self._stride // 4].tolist()
        whole = len(sizes)
        if sizes.count(self._size) < whole:
            whole = next(index for index, size in enumerate(sizes) if size != self._size)
            if not sizes[whole] >> 31:
                raise TypeError(f"An event has {sizes[whole]} bytes, not {self._size}")
        end = start + whole * self._stride
        data = self._read(start, end)  # Again: an event is valid only after its header is.
        self._order_memory()
        self._consumer[0] = end
        return [self._copy(data, at) for at in range(_HEADER, len(data), self._stride)]

    def _read(self, start: int, end: int) -> bytes:
        self._order_memory()
        if len(self._pages) == _PAGE:
            self._map(_PAGE + self._capacity)
        first = _PAGE + start % self._capacity
        data = bytes(self._pages[first : first + end - start])
        return data + self._pages[_PAGE : _PAGE + end - start - len(data)]

    def _order_memory(self) -> None:
        """arm64 reorders loads, but none across a release that an acquire follows."""
        self._fence.release()
        self._fence.acquire()

    def close(self) -> None:
        self._consumer.release()
        self._producer.release()
        self._pages.release()
