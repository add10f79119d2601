"""Puts the backlogs that agents send after an outage back in the order in which they were made.

Each agent comes back at its own moment, with minutes of batches. Diagnosed as they arrive, one
node's whole outage would pass before the next node's began, and ranks would be compared with peers
from another time. So when a backlog starts, the job's batches are held until the other agents have
had time to return. Then each goes to diagnosis at the time at which it was due.

One late node holds nothing up if the others have gone on reporting.
"""

from typing import NamedTuple

from gpusleuth_core.backoff import LONGEST_SECONDS
from gpusleuth_core.batches import FeatureBatch

_LATE_SECONDS = 3.0
_WINDOW_SECONDS = 1.0  # Nodes' windows do not end together.
_LONGEST_PATIENCE = 3 * LONGEST_SECONDS  # For an agent to give up on one attempt and make the next.
_LONGEST_HOLD_SECONDS = 45.0
_MOST_HELD_BYTES = 128 << 20
_LONGEST_WAIT_SECONDS = 3600.0


class Timed(NamedTuple):
    due: float
    batch: FeatureBatch


class CatchUp:
    def __init__(self, reached: float) -> None:
        """Times are Redis's. `reached` is that of the last batch that was diagnosed."""
        self._reached = reached
        self._held: list[Timed] = []
        self._bytes = 0
        self._since = self._until = 0.0

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def add(self, batch: FeatureBatch, size: int, arrived_at: float) -> list[Timed]:
        """Returns what can be diagnosed now."""
        waited = min(batch.waited_ms / 1000, _LONGEST_WAIT_SECONDS)
        due = arrived_at - waited
        if not self._held:
            self._since = self._until = arrived_at
        if waited > _LATE_SECONDS and due > self._reached - _WINDOW_SECONDS:
            # Agents' waits double, so none is away for much longer than the outage has lasted.
            self._until = max(self._until, arrived_at + min(waited, _LONGEST_PATIENCE))
        self._held.append(Timed(due, batch))
        self._bytes += size
        return self.release(arrived_at)

    def release(self, now: float) -> list[Timed]:
        until = min(self._until, self._since + _LONGEST_HOLD_SECONDS)
        if not self._held or (now < until and self._bytes <= _MOST_HELD_BYTES):
            return []
        held, self._held, self._bytes = _in_order(self._held), [], 0
        self._reached = max(self._reached, held[-1].due)
        return held


def _in_order(held: list[Timed]) -> list[Timed]:
    """By time, but never against an agent's own numbers: diagnosis drops what seems overtaken."""
    due: dict[tuple[str, str], float] = {}
    numbered, ordered = sorted(held, key=lambda each: (each.batch.sequence, each.due)), []
    # Backwards, because time in transit can make a batch seem later than it was, never earlier.
    for at, batch in reversed(numbered):
        agent = batch.node, batch.agent_run
        due[agent] = min(at, due.get(agent, at))
        ordered.append(Timed(due[agent], batch))
    ordered.reverse()  # Ties stay in this order.
    return sorted(ordered, key=lambda each: each.due)
