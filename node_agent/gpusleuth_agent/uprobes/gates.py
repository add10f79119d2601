"""The `gates` map of uprobe.h."""

import ctypes

from gpusleuth_agent.bpf.kernel import Kernel


class _Key(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint32), ("group", ctypes.c_uint32))


class Counts(ctypes.Structure):
    """`called` has a bit for each Site.function that was hit. A race can lose one for a while."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("hits", "generation", "alarm", "called", "stepped")
    )


class Gate:
    """Counts one group's hits in one process, and says whether its programs should measure."""

    def __init__(self, kernel: Kernel, pid: int, group: int) -> None:
        self._map = kernel.shared.map("gates", _Key, Counts)
        self._key = _Key(pid, group)
        self._map.put(self._key, Counts())

    def counts(self) -> Counts:
        return self._map.get(self._key) or Counts()

    def open(self, generation: int, alarm: int = 0) -> None:
        """At `alarm` hits in all, the group's number appears in the `alarms` ring."""
        value = self.counts()
        value.generation, value.alarm = generation, alarm
        self._map.put(self._key, value)

    def shut(self) -> None:
        self.open(0)

    def remove(self) -> None:
        self._map.discard(self._key)
