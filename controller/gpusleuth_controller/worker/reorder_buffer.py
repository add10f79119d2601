"""Merges the batches of a job's nodes into the order in which they were made.

After an outage each agent comes back at its own moment, with minutes of batches, and behind a
frozen or overloaded replica some run late while the others go on. Diagnosed as they arrive, ranks
would be compared with peers from another time, or judged without the culprit. So a batch is held
until every node has nearly reached its time, and then goes to diagnosis as of when it was due.

A node that stays away is waited for only once. A later backlog is reprocessed.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from gpusleuth_controller.worker.senders import Sender, waited
from gpusleuth_core.backoff import LONGEST_SECONDS
from gpusleuth_core.batches import Batch
from gpusleuth_core.columns import states

_LEAD_SECONDS = 0.9  # Of one node over another: a window, and some jitter.
LATE_SECONDS = 3.0
_LONGEST_PATIENCE = 3 * LONGEST_SECONDS  # For an agent to give up on one attempt and make the next.
_PATIENCE_IN_A_HANG = 10.0  # The others come on time and stand still, so it may well be dead.
_LONGEST_HOLD_SECONDS = 45.0
_MOST_HELD_BYTES = 128 << 20
_FORGOTTEN_SECONDS = 3600.0


class Timed(NamedTuple):
    due: float
    batch: Batch


class _Held(NamedTuple):
    due: float
    number: int
    batch: Batch
    size: int
    arrived_at: float


class ReorderBuffer:
    """Times are Redis's."""

    def __init__(
        self, on_late: Callable[[float, Batch, float], object] = lambda *late: None
    ) -> None:
        """`on_late` sees each batch that is too late while it is whole, between its two times."""
        self._on_late = on_late
        self._absent: list[str] = []
        self._senders: dict[str, Sender] = {}
        self._awaited: set[str] = set()
        self._slowest: list[tuple[float, str]] = []  # A heap. Outdated entries go when on top.
        self._held: list[_Held] = []  # A heap.
        self._cursors: OrderedDict[int, bytes] = OrderedDict()
        self._numbers, self._bytes = itertools.count(), 0
        self._first, self._reached, self._strangers_until = inf, -inf, -inf
        self._has_guessed_times = False
        self.newest = -inf
        self._has_stopped = False

    def __len__(self) -> int:
        return len(self._held)

    @property
    def cursor(self) -> bytes | None:
        """The place in the stream before the first batch that is held."""
        return next(iter(self._cursors.values()), None)

    @property
    def _knows_the_nodes(self) -> bool:
        return self._reached - self._first > 2 * _LEAD_SECONDS

    @property
    def has_more_to_come(self) -> bool:
        return any(self._senders[node].has_more_to_say for node in self._awaited)

    def is_awaited(self, node: str) -> bool:
        return node in self._awaited

    def take_absent(self) -> list[str]:
        """The nodes that were given up on since the last call, though their ranks had not ended."""
        absent, self._absent = self._absent, []
        return absent

    def began_too_late(self, batch: Batch, arrived_at: float) -> bool:
        """The batch is older than the very first seemed to be, so those had lain in a socket."""
        is_older = arrived_at - waited(batch) < self._first - LATE_SECONDS < inf
        return is_older and not (self._knows_the_nodes or self._held)

    def recall(self, batch: Batch, arrived_at: float) -> None:
        """Of a batch that another worker has diagnosed."""
        self._reach(self._note(batch, arrived_at))

    def add(self, batch: Batch, size: int, arrived_at: float, cursor: bytes) -> list[Timed]:
        """`cursor` is the place just before the batch. Returns what can be diagnosed now."""
        due = self._note(batch, arrived_at)
        if not self._knows_the_nodes:
            if waited(batch) > LATE_SECONDS:
                # Agents' waits double, so none is away for much longer than the outage has lasted.
                until = arrived_at + min(waited(batch), _LONGEST_PATIENCE)
                self._strangers_until = max(self._strangers_until, until)
                self._has_guessed_times = self._first == inf
        elif due < self._reached - LATE_SECONDS and batch.node not in self._awaited:
            self._on_late(due, batch, arrived_at)
            # Its peers' steps of that time have been judged. Its faults and exits are still news.
            batch.states = states.without_steps(batch.states)
        heapq.heappush(
            self._held, _Held(due, number := next(self._numbers), batch, size, arrived_at)
        )
        self._cursors[number] = cursor
        self._bytes += size
        return self.release(arrived_at)

    def _note(self, batch: Batch, arrived_at: float) -> float:
        if (sender := self._senders.get(node := batch.node)) is None:
            sender = self._senders[node] = Sender()
        before, due = sender.due, sender.due_time(batch, arrived_at)
        is_back = node not in self._awaited and due > self._reached - _LEAD_SECONDS
        if is_back or (node in self._awaited and sender.due > before):
            self._awaited.add(node)
            heapq.heappush(self._slowest, (sender.due, node))
        if due >= self.newest:
            first = states.decode(batch.states)
            is_stall = not batch.waited_ms and bool(first.stalled & 1)
            self._has_stopped = is_stall or (self._has_stopped and not first.stepped & 1)
        self.newest = max(self.newest, due)
        return due

    def _reach(self, due: float) -> None:
        self._first, self._reached = min(self._first, due), max(self._reached, due)

    def release(self, now: float) -> list[Timed]:
        if self._has_guessed_times and not self._awaits_strangers(self._held[0], now):
            self._correct_times()
        released = []
        while self._held and not self._must_wait(self._held[0], now):
            due, number, batch, size, _ = heapq.heappop(self._held)
            del self._cursors[number]
            self._bytes -= size
            self._reach(due)
            released.append(Timed(due, batch))
        return released

    def _correct_times(self) -> None:
        """A job that is first heard in a backlog shows its nodes' clocks only at the end of it."""
        senders, self._has_guessed_times = self._senders, False
        self._held = sorted(
            each._replace(due=senders[each.batch.node].corrected(each.batch, each.due))
            for each in self._held
        )
        for sender in senders.values():
            sender.due = sender.corrected(sender.batch, sender.due)
        self._slowest = sorted((senders[node].due, node) for node in self._awaited)
        self.newest = max(each.due for each in self._held)

    def _may_wait(self, first: _Held, now: float) -> bool:
        return now - first.arrived_at < _LONGEST_HOLD_SECONDS and self._bytes <= _MOST_HELD_BYTES

    def _awaits_strangers(self, first: _Held, now: float) -> bool:
        return now < self._strangers_until and self._may_wait(first, now)

    def _must_wait(self, first: _Held, now: float) -> bool:
        if self._awaits_strangers(first, now):
            return True
        may_wait = self._may_wait(first, now)
        while self._slowest and self._slowest[0][0] < first.due - _LEAD_SECONDS:
            due, node = self._slowest[0]
            if node in self._awaited and (sender := self._senders[node]).due == due:
                patience = _PATIENCE_IN_A_HANG if self._has_stopped else _LONGEST_PATIENCE
                is_expected = now - max(sender.heard_at, first.arrived_at) < patience
                is_expected = is_expected and due > self._reached - _LONGEST_PATIENCE
                if may_wait and is_expected and sender.has_more_to_say:
                    return True
                self._give_up_on(node, first.due)
            heapq.heappop(self._slowest)
        return False

    def _give_up_on(self, node: str, now: float) -> None:
        self._awaited.remove(node)
        self._absent += [node] * self._senders[node].has_more_to_say
        if len(self._senders) > 2 * len(self._awaited):
            recent = now - _FORGOTTEN_SECONDS
            self._senders = {
                name: sender
                for name, sender in self._senders.items()
                if name in self._awaited or sender.due > recent
            }
