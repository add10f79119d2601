"""The `gates` map of uprobe.h."""

import ctypes

from gpusleuth_agent.bpf.kernel import Kernel


class _Key(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint32), ("group", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("hits", "generation", "alarm", "called"))


class Gate:
    """Counts one group's hits in one process, and says whether its programs should measure."""

    def __init__(self, kernel: Kernel, pid: int, group: int) -> None:
        self._map = kernel.shared.map("gates", _Key, _Value)
        self._key = _Key(pid, group)
        self._map.put(self._key, _Value())

    def _read(self) -> _Value:
        return self._map.get(self._key) or _Value()

    def hits(self) -> int:
        return int(self._read().hits)

    def called(self) -> int:
        """A bit for each Site.function that has been hit. One may be missed, until its next hit."""
        return int(self._read().called)

    def open(self, generation: int, alarm: int = 0) -> None:
        """At `alarm` hits in all, the group's number appears in the `alarms` ring."""
        value = self._read()
        value.generation, value.alarm = generation, alarm
        self._map.put(self._key, value)

    def shut(self) -> None:
        self.open(0)

    def remove(self) -> None:
        self._map.discard(self._key)
