"""For collectors whose reads can block: sysfs, cgroup files and netlink all wait for locks."""

import queue
import threading
import time
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.agent import WINDOW_NS
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.sampler import SLOW_SECONDS, Read
from gpusleuth_agent.runtime.window import Window

_STUCK_SECONDS = 5


class SamplingCollector(Collector):
    """Takes a sample on the sampler's thread, shortly before each window ends.

    A sample that is late goes into the next window. With no rank to watch, none is taken.
    """

    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._sampler = node.sampler
        self._results: queue.SimpleQueue[Window | Exception] = queue.SimpleQueue()
        self._sampling = threading.Lock()
        self._ordered_at: float | None = None
        self._is_resting, self._is_slow = True, False
        self._cpu_seconds = 0.0
        resources.callback(self._close)

    def sample(self, window: Window) -> None:
        """On the thread. The window's processes are all ranks, and there is at least one."""
        raise NotImplementedError

    def rest(self) -> None:
        """On the thread, when the last rank has gone: close files and forget counters."""
        raise NotImplementedError

    def collect(self, window: Window) -> None:
        if self._ordered_at is not None:
            if self._results.empty():
                return
            result, self._ordered_at = self._results.get(), None
            if isinstance(result, Exception):
                raise result
            window.extend(result)
        self._order(window.end_ns, window.ranks)

    def _order(self, start_ns: int, ranks: list[Process]) -> None:
        if ranks or not self._is_resting:
            self._is_resting, self._ordered_at = not ranks, time.monotonic()
            window = Window(start_ns, start_ns + WINDOW_NS, ranks)
            read = partial(self._read, window)
            self._sampler.order(Read(window.end_ns, window.end_ns + WINDOW_NS, read, self._is_slow))

    def _read(self, window: Window) -> None:
        if not self._sampling.acquire(blocking=False):  # It has been closed.
            return
        began, spent = time.monotonic(), time.thread_time()
        result: Window | Exception = window
        try:
            if window.processes:
                self.sample(window)
            else:
                self.rest()
        except Exception as error:
            result = error
        self._is_slow = time.monotonic() - began > SLOW_SECONDS
        self._cpu_seconds += time.thread_time() - spent
        self._sampling.release()
        self._results.put(result)

    def _close(self) -> None:
        if self._sampling.acquire(timeout=1):  # A read that hangs must not keep the agent alive.
            self.rest()

    def is_blind(self) -> bool:
        is_late = self._ordered_at and time.monotonic() - self._ordered_at > _STUCK_SECONDS
        return bool(is_late and self._results.empty())

    def health(self) -> Health:
        if self.is_blind():
            reason = f"A read has not returned for over {_STUCK_SECONDS} s"
            return Health(State.DEGRADED, reason, "look in the kernel log for a stuck driver")
        return Health()

    def helper_cpu_seconds(self) -> float:
        return self._cpu_seconds


class Increases:
    """Turns counters that only grow into amounts."""

    def __init__(self) -> None:
        self._last: dict[Hashable, int] = {}

    def since_last(self, key: Hashable, value: int | None) -> int | None:
        """None at first, for a value that could not be read, and after a reset or a wrap."""
        if value is None:
            return None
        last, self._last[key] = self._last.get(key), value
        return value - last if last is not None and value >= last else None
