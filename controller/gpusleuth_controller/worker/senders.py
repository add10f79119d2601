"""When each batch was due at Redis, had nothing been in its way.

An agent says how long it kept a batch, but not how long that then lay in the socket of a frozen or
overloaded server. So the node's own clock is used, set by the batch that travelled fastest.
"""

from dataclasses import dataclass
from math import inf

from gpusleuth_core.batches import SECOND_NS, Batch
from gpusleuth_core.columns import states

_LONGEST_WAIT_SECONDS = 3600.0
_DRIFT = 1e-4  # How fast two clocks may part, in seconds per second.
# An agent leaves only so many batches unanswered, so only a burst from a server that wakes up has
# travelled for longer. If batches go on seeming that late, one of the two clocks has jumped.
_LONGEST_TRANSIT_SECONDS, _BURST_SECONDS = 20.0, 5.0


def waited(batch: Batch) -> float:
    return min(batch.waited_ms / 1000, _LONGEST_WAIT_SECONDS)


@dataclass
class Sender:
    batch: Batch | None = None  # Its latest.
    due: float = -inf
    heard_at: float = 0.0
    _offset: float = inf
    _late_since: float = inf

    def due_time(self, batch: Batch, arrived_at: float) -> float:
        end = batch.end_ns / SECOND_NS
        offset = arrived_at - waited(batch) - end
        if self.batch is None or batch.agent_run != self.batch.agent_run:
            self._offset = offset
        elif batch.sequence <= self.batch.sequence:
            return min(end + self._offset, self.due)
        is_late = offset - self._offset > _LONGEST_TRANSIT_SECONDS
        self._late_since = min(self._late_since, arrived_at) if is_late else inf
        if arrived_at - self._late_since > _BURST_SECONDS:
            self._offset = offset
        self._offset = min(offset, self._offset + _DRIFT * max(arrived_at - self.heard_at, 0))
        # Never earlier than the one before: diagnosis drops what seems overtaken.
        self.batch, self.due, self.heard_at = batch, max(end + self._offset, self.due), arrived_at
        return self.due

    def corrected(self, batch: Batch | None, due: float) -> float:
        """The time of an earlier batch, by what is known of the node's clock by now."""
        if batch is None or self.batch is None or batch.agent_run != self.batch.agent_run:
            return due
        return min(batch.end_ns / SECOND_NS + self._offset, due)

    @property
    def has_more_to_say(self) -> bool:
        """Not once its ranks have all ended."""
        marks = states.decode(self.batch.states if self.batch else b"")
        return marks.exited != marks.everyone
