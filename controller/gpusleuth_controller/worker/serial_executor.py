"""Runs tasks one after another, and in another thread only when one of them holds the line up.

Python threads that all compute spend much of their time handing the interpreter to each other, and
starve the one that takes batches. So a line that is merely long gets no more threads.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from math import inf
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")

HELD_UP_SECONDS = 0.04


class SerialExecutor(Generic[_Key, _Result]):
    """A task has a key and no Future, which would cost more than a small job's turn."""

    def __init__(self, pool: Executor, clock: Callable[[], float] = time.monotonic) -> None:
        self._pool, self._clock = pool, clock
        self._waiting: deque[tuple[_Key, Callable[[], _Result]]] = deque()
        self._finished: deque[tuple[_Key, _Result | Exception]] = deque()
        self._latest: Future[None] | None = None
        self._shift = 0  # Of the thread that takes tasks. Earlier ones only finish their own.
        self._moved_at = -inf

    def add(self, key: _Key, task: Callable[[], _Result]) -> None:
        self._waiting.append((key, task))

    def finished(self) -> Iterator[tuple[_Key, _Result | Exception]]:
        """Gives each task's outcome once."""
        while self._finished:
            yield self._finished.popleft()

    def urge(self) -> None:
        """Sets a thread to whatever waits, unless one is getting on with it. Call it often."""
        is_queued = self._latest and not (self._latest.running() or self._latest.done())
        if self._waiting and not is_queued and self._clock() - self._moved_at >= HELD_UP_SECONDS:
            self._shift, self._moved_at = self._shift + 1, self._clock()
            self._latest = self._pool.submit(self._work_off, self._shift)

    def _work_off(self, shift: int) -> None:
        while shift == self._shift:
            try:
                key, task = self._waiting.popleft()
            except IndexError:
                self._moved_at = -inf
                return
            self._moved_at = self._clock()
            try:
                self._finished.append((key, task()))
            except Exception as error:
                self._finished.append((key, error))
