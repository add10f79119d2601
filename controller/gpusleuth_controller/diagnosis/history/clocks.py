"""Puts every node's monotonic times on the receiver's clock, and drops batches already seen.

Nodes' wall clocks are never read, so they may differ or jump. The batch that travelled fastest
gives the best estimate of a node's offset. If the receiver's clock jumps ahead, every batch seems
late by the same amount from then on, which no backlog does.
"""

from collections.abc import Iterable, Iterator
from math import inf

import msgspec

from gpusleuth_core.batches import SECOND_NS, Batch, FeatureBatch

_DRIFT = 1e-4  # How fast two clocks may part, in seconds per second.
_FORGOTTEN_AFTER = 3600.0
_JUMP, _JITTER, _STEADY_SECONDS = 5.0, 1.0, 5.0


class _AgentClock(msgspec.Struct):
    offset: float
    sequence: int
    heard_at: float
    lateness: float = 0.0
    late_since: float = 0.0


def _agent_of(batch: Batch | FeatureBatch) -> str:
    return f"{batch.node}/{batch.agent_run}"


class Clocks(msgspec.Struct):
    agents: dict[str, _AgentClock] = {}
    have_parted: bool = False  # The times that they give are early, and will stay so.

    def offset_for(self, batch: Batch | FeatureBatch, now: float) -> float | None:
        """What to add to the batch's times, in seconds. None for a duplicate or a late batch."""
        key, offset = _agent_of(batch), now - batch.end_ns / SECOND_NS
        if (clock := self.agents.get(key)) is None:
            if len(self.agents).bit_count() == 1:  # Not for each of a large job's agents.
                recent = now - _FORGOTTEN_AFTER
                self.agents = {k: c for k, c in self.agents.items() if c.heard_at > recent}
            self.agents[key] = _AgentClock(offset, batch.sequence, now)
            return offset
        if batch.sequence <= clock.sequence:
            return None
        drifted = clock.offset + _DRIFT * (now - clock.heard_at) * (now > clock.heard_at)
        clock.offset = offset if offset < drifted else drifted
        clock.sequence, clock.heard_at = batch.sequence, now
        if abs(offset - clock.offset - clock.lateness) > _JITTER:
            clock.lateness, clock.late_since = offset - clock.offset, now
        self.have_parted = clock.lateness > _JUMP and now - clock.late_since > _STEADY_SECONDS
        return clock.offset

    def end_of(self, batch: Batch) -> float:
        """On the receiver's clock. Infinity if its agent is unknown."""
        clock = self.agents.get(_agent_of(batch))
        return batch.end_ns / SECOND_NS + clock.offset if clock else inf

    def has_had(self, batch: Batch) -> bool:
        clock = self.agents.get(_agent_of(batch))
        return clock is not None and batch.sequence <= clock.sequence

    def has_restarted(self, batch: Batch) -> bool:
        is_new = _agent_of(batch) not in self.agents
        return is_new and any(key.startswith(f"{batch.node}/") for key in self.agents)

    def already_fed(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, float]]:
        """Each of them once, with its offset."""
        sequences: dict[str, int] = {}
        for batch in batches:
            clock = self.agents.get(key := _agent_of(batch))
            if clock and sequences.get(key, -1) < batch.sequence <= clock.sequence:
                sequences[key] = batch.sequence
                yield batch, clock.offset
