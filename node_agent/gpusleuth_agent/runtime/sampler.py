"""One thread for the reads that can block, shortly before each window ends.

Waking a thread costs more than most of those reads. But one that is slow must not delay the others,
so it gets a thread for itself, and a thread that is stuck is replaced.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gpusleuth_core.batches import SECOND_NS

SLOW_SECONDS = 0.02
_LEAD_NS = 70_000_000
_STUCK_NS = 50_000_000


class Read(NamedTuple):
    end_ns: int  # Of its window.
    next_end_ns: int
    run: Callable[[], None]  # It must not raise.
    is_slow: bool


class Sampler:
    def __init__(self) -> None:
        self._reads: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._busy_since: dict[threading.Thread, int] = {}
        self._start()

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._thread.start()

    def order(self, read: Read) -> None:
        if read.is_slow:
            threading.Thread(target=self._read_apart, args=[read], daemon=True).start()
        else:
            self._reads.put(read)

    def supervise(self) -> None:
        """Call it in every window."""
        now = time.monotonic_ns()
        if now - self._busy_since.get(self._thread, now) > _STUCK_NS:
            self._start()

    def stop(self) -> None:
        self._stopping.set()
        self._reads.put(None)

    def _run(self) -> None:
        thread = threading.current_thread()
        while self._thread is thread and (read := self._reads.get()):
            if not self._sleep_until(read.end_ns):
                return
            self._busy_since[thread] = time.monotonic_ns()
            read.run()
            del self._busy_since[thread]
            if self._reads.empty():  # So that the next orders do not wake it as well.
                self._sleep_until(read.next_end_ns)

    def _read_apart(self, read: Read) -> None:
        if self._sleep_until(read.end_ns):
            read.run()

    def _sleep_until(self, end_ns: int) -> bool:
        """False if the agent is stopping."""
        return not self._stopping.wait((end_ns - _LEAD_NS - time.monotonic_ns()) / SECOND_NS)
