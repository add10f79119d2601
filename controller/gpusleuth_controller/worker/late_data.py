"""Diagnoses part of a job again, once a node that was missing has sent its backlog.

A job cannot wait for minutes for one agent, so its diagnosis goes on without that node, and may
miss the culprit. A copy of the diagnosis is left where the gap began, with every batch since. If
the backlog comes, the copy is given them all in their true order, and takes over.

All of this is in memory. A successor, or a job past the limits, just does without.
"""

import threading
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from math import inf
from operator import itemgetter
from weakref import WeakSet

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.worker.corrections import corrections
from gpusleuth_controller.worker.reorder_buffer import LATE_SECONDS
from gpusleuth_core.batches import SECOND_NS, Batch
from gpusleuth_core.findings import Finding, seconds_of

MOST_RANKS = 8192  # A larger job's batches would fill the room within seconds.
ROOM_BYTES = 256 << 20
LONGEST_GAP_SECONDS = 600.0  # As long as an agent buffers.
_STRAGGLER_SECONDS = 16.0  # For another agent to give up on its connection, and make a new one.
_SILENCE_SECONDS = 5.0
_ROLL_CALL_SECONDS = 1.0
_BURST_SECONDS = 0.9  # In which the rest of what lay in a socket comes.
_LEAD_SECONDS = 5.0  # By which a finding may open sooner without a node than with it.

_Agent = tuple[str, str]  # Its node and run.


@dataclass(eq=False)
class _Gap:
    diagnoser: Diagnoser
    since: float
    told: dict[str, Finding]  # The last word on each finding, without the missing nodes.
    lacks_strangers: bool  # It began for want of ranks, whose nodes are not even known.
    absent: set[str] = field(default_factory=set)
    # By agent and sequence number: its end by its node's clock, and the batch.
    batches: dict[tuple[_Agent, int], tuple[float, bytes]] = field(default_factory=dict)
    # From each agent's clock to Redis's: as it first seemed, and the least.
    offsets: dict[_Agent, tuple[float, float]] = field(default_factory=dict)
    size: int = 0
    backlog_at: float = inf  # When the latest late batch came.
    joined_at: float = -inf  # When an agent was last heard for the first time.

    def in_order(self) -> list[tuple[float, bytes]]:
        """With the times at which they were due."""
        timed = (
            (end + self.offsets[agent][1], packed)
            for (agent, _), (end, packed) in self.batches.items()
        )
        return sorted(timed, key=itemgetter(0))

    def would_withdraw_too_soon(self, now: float) -> bool:
        """A finding that has only just opened could be withdrawn, and then be found again."""
        recent = max(self.since, now - _LEAD_SECONDS)
        opened = (finding.status.detected_at for finding in self.told.values())
        return self.backlog_at < inf and any(at and seconds_of(at) > recent for at in opened)


class Room:
    """For the gaps of all of a replica's jobs. One that is dropped frees its part."""

    def __init__(self, size: int = ROOM_BYTES) -> None:
        self._size, self._gaps, self._lock = size, WeakSet[_Gap](), threading.Lock()

    def admit(self, gap: _Gap) -> None:
        with self._lock:
            self._gaps.add(gap)

    def must_leave(self, gap: _Gap) -> bool:
        """The largest goes first, so that one job cannot cost all the others their look."""
        with self._lock:
            sizes = [each.size for each in self._gaps]
        return sum(sizes) > self._size and gap.size >= max(sizes)


class Reprocessing:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._gap: _Gap | None = None
        self._counted_at, self._lacks_ranks = -inf, False

    @property
    def awaits_backlog(self) -> bool:
        return bool(self._gap and self._gap.absent)

    @property
    def is_pending(self) -> bool:
        return self._gap is not None

    @property
    def has_backlog(self) -> bool:
        return bool(self._gap and self._gap.backlog_at < inf)

    def outlasts_the_job(self, clock: float) -> bool:
        """The last batches of a job's nodes always lie a little apart, which is no gap."""
        gap = self._gap
        return bool(
            gap and gap.absent and gap.backlog_at == inf and clock > gap.since + LATE_SECONDS
        )

    def prepare(self, diagnoser: Diagnoser, clock: float, absent: Iterable[str]) -> None:
        """Before diagnosis goes on without these nodes, or without ranks that it never knew."""
        lacked_ranks, absent = self._lacks_ranks, set(absent)
        if abs(clock - self._counted_at) >= _ROLL_CALL_SECONDS:
            seen, expected, _ = diagnoser.coverage()
            self._counted_at = clock if seen else -inf  # So that a gap can begin with the job.
            self._lacks_ranks = seen < (expected or 0) <= MOST_RANKS
        is_missed = absent or (self._lacks_ranks and not lacked_ranks)
        if is_missed and not self._gap and diagnoser.coverage().ranks_seen <= MOST_RANKS:
            told = {finding.name: finding for finding in diagnoser.findings}
            self._gap = _Gap(deepcopy(diagnoser), clock, told, not absent, size=diagnoser.size)
            self._room.admit(self._gap)
        if self._gap:
            self._gap.absent |= absent

    def keep(self, due: float, batch: Batch) -> None:
        if (gap := self._gap) is None:
            return
        agent, end = (batch.node, batch.agent_run), batch.end_ns / SECOND_NS
        if (agent, batch.sequence) in gap.batches:
            return
        packed = batch.SerializeToString()
        gap.batches[agent, batch.sequence], gap.size = (end, packed), gap.size + len(packed)
        gap.joined_at = gap.joined_at if agent in gap.offsets else max(due, gap.joined_at)
        first, least = gap.offsets.get(agent, (due - end, inf))
        gap.offsets[agent] = first, min(least, due - end)
        # A stranger's batches that lay in a socket seem timely, until later ones show otherwise.
        if due - end < min(first - LATE_SECONDS, least):
            gap.backlog_at = due

    def keep_late(self, due: float, batch: Batch, arrived_at: float) -> None:
        if (gap := self._gap) and due > gap.since - LATE_SECONDS:
            self.keep(due, batch)
            gap.absent.add(batch.node)
            gap.backlog_at = arrived_at

    def note(self, findings: Iterable[Finding]) -> None:
        if self._gap:
            self._gap.told.update((finding.name, finding) for finding in findings)

    def is_due(self, now: float, is_back: Callable[[str], bool]) -> bool:
        if (gap := self._gap) is None:
            return False
        lacks_strangers = gap.lacks_strangers and self._lacks_ranks
        is_whole = not lacks_strangers and now - gap.joined_at > _BURST_SECONDS
        is_whole = is_whole and all(map(is_back, gap.absent))
        is_ripe = is_whole or now - gap.backlog_at > _STRAGGLER_SECONDS
        return (
            (is_ripe and not gap.would_withdraw_too_soon(now))
            or now - gap.since > LONGEST_GAP_SECONDS
            or self._room.must_leave(gap)
        )

    def take(
        self, attempt: Callable[[Callable[[], object]], None]
    ) -> tuple[Diagnoser, float, list[Finding]] | None:
        """Ends the gap. After a backlog, gives the better diagnosis, its clock, and its news."""
        gap, self._gap = self._gap, None
        if gap is None or gap.backlog_at == inf:
            return None
        diagnoser, clock, found = gap.diagnoser, gap.since, dict[str, Finding]()

        def feed(data: bytes, now: float, silence: float) -> None:
            batch = Batch.FromString(data)
            if silence > _SILENCE_SECONDS:
                diagnoser.excuse_silence(batch, now)
            changed = diagnoser.feed(batch, now)
            found.update((finding.name, finding) for finding in changed)

        for due, packed in gap.in_order():
            clock, silence = max(clock, due), due - clock
            attempt(partial(feed, packed, clock, silence))
        found.update((finding.name, finding) for finding in diagnoser.findings)
        news, names = corrections(gap.told, found, clock)
        diagnoser.publish_as(names)
        return diagnoser, clock, news
