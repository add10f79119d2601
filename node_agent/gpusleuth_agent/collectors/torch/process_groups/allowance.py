"""Bounds the agent's time that a pod can take by filling its memory with what is dear to read."""

import threading
import time
from collections.abc import Sequence

from gpusleuth_agent.collectors.torch.process_groups.containers import Memory, require

_CORE_SHARE, _BURST_SECONDS = 0.1, 2.0


class Allowance:
    def __init__(self) -> None:
        self.searching = threading.Lock()  # Its libraries are searched one at a time.
        self._debt = 0.0

    @property
    def is_spent(self) -> bool:
        return self._debt >= _BURST_SECONDS

    def spend(self, seconds: float) -> None:
        self._debt += seconds

    def earn(self, elapsed: float) -> None:
        self._debt = max(self._debt - _CORE_SHARE * elapsed, 0)


class MeteredMemory(Memory):
    """Charges its thread's CPU time at every read, and is unreadable once that is spent."""

    def __init__(self, pid: int, allowance: Allowance) -> None:
        super().__init__(pid)
        self._allowance, self._charged = allowance, time.thread_time()

    def gather(self, ranges: Sequence[tuple[int, int]]) -> memoryview:
        before, self._charged = self._charged, time.thread_time()
        self._allowance.spend(self._charged - before)
        require(not self._allowance.is_spent)
        return super().gather(ranges)
