"""The batches that the controller has yet to acknowledge, oldest first."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

BYTES_LIMIT = 32 << 20
SECONDS_LIMIT = 600.0


class Entry(NamedTuple):
    sequence: int
    data: bytes
    added_at: float
    job: Hashable = None


@dataclass
class _Share:
    size: int = 0
    sequences: OrderedDict[int, None] = field(default_factory=OrderedDict)


class Backlog:
    """Sequence numbers must rise. Past either limit, the oldest batches are dropped and counted.

    Room is made by the job that holds most, so that one job cannot push out the others' batches.
    """

    def __init__(self, bytes_limit: int = BYTES_LIMIT) -> None:
        self._bytes_limit = bytes_limit
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._shares: dict[Hashable, _Share] = {}
        self._bytes = 0
        self._changed = threading.Condition()
        self.dropped = 0
        self.is_sealed = False

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def size(self) -> int:
        return self._bytes

    def add(self, sequence: int, data: bytes, now: float, job: Hashable = None) -> None:
        with self._changed:
            self._entries[sequence] = Entry(sequence, data, now, job)
            share = self._shares.setdefault(job, _Share())
            share.sequences[sequence] = None
            share.size += len(data)
            self._bytes += len(data)
            while (surplus := self._surplus(now)) is not None:
                self.remove(surplus)
                self.dropped += 1
            self._changed.notify_all()

    def _surplus(self, now: float) -> int | None:
        oldest = next(iter(self._entries.values()), None)
        if oldest and now - oldest.added_at > SECONDS_LIMIT:
            return oldest.sequence
        if self._bytes > self._bytes_limit:
            return next(iter(max(self._shares.values(), key=lambda share: share.size).sequences))
        return None

    def remove(self, sequence: int) -> None:
        with self._changed:
            if entry := self._entries.pop(sequence, None):
                share = self._shares[entry.job]
                del share.sequences[sequence]
                if not share.sequences:
                    del self._shares[entry.job]
                share.size -= len(entry.data)
                self._bytes -= len(entry.data)
                self._changed.notify_all()

    def seal(self) -> None:
        """No more batches will come, so `next_after` stops waiting for them."""
        with self._changed:
            self.is_sealed = True
            self._changed.notify_all()

    def next_after(self, sequence: int, timeout: float) -> Entry | None:
        def has_one() -> bool:
            return next(reversed(self._entries), sequence) > sequence

        with self._changed:
            self._changed.wait_for(lambda: has_one() or self.is_sealed, timeout)
            if not has_one():
                return None
            return next(entry for entry in self._entries.values() if entry.sequence > sequence)

    def wait_empty(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._entries, timeout)
