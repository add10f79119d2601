"""One process group's progress, worked out from the entries and the status that PyTorch keeps.

The status alone will not do. ProcessGroupNCCL numbers collectives and transfers (sends and
receives) apart, and its status holds the number of whichever came last. From 2.15 a hook keeps it
instead, and numbers every call from 0. Each entry has both counts and says whether it has finished,
so the counts come from the entries, and from the status only where the ring has lost some.
"""

from dataclasses import dataclass, field

from gpusleuth_agent.collectors.torch.process_groups.layouts import Entry
from gpusleuth_agent.collectors.torch.process_groups.operations import Operation
from gpusleuth_agent.collectors.torch.process_groups.recorder import Status

_TRANSFER_NAMES = (b"SEND", b"RECV")


@dataclass
class Group:
    is_hooked: bool
    status: Status = field(default_factory=lambda: Status(-1, -1, -1))
    newest: Entry | None = None
    unfinished: dict[int, Entry] = field(default_factory=dict)  # By id, oldest first.
    operations: dict[int, Operation] = field(default_factory=dict)  # Of some of those.
    # Whether operations that may be unfinished have left the ring. A later one's end settles
    # that, except for a transfer that was seen to wait: those with other peers can pass it.
    has_gap: bool = False
    lost_transfers: dict[Operation, Entry] = field(default_factory=dict)
    is_ahead_of_entries: bool = False  # Its latest operations left the ring unseen.
    is_timed: bool = False
    has_sent: bool = False
    # Since the last report.
    device_ms: float = 0.0
    lacks_durations: bool = True
    _passed_up_to: int = -1  # The newest collective that has finished, by id.
    _awaited_duration: int = -1
    _last_timed: Entry | None = None

    def update(self, status: Status, entries: list[Entry], missed_some: bool) -> list[Entry]:
        """Takes its unfinished entries anew, then its new ones. Returns those that have finished.

        `missed_some` says that the ring lost entries, of whichever group, before they were read.
        """
        self.status = status
        self.is_timed |= status.started >= 0
        if not self.is_hooked:
            # The parts of a coalesced operation have no events and never retire. Its end follows.
            entries = [entry for entry in entries if entry.end_event or entry.is_retired]
        if missed_some:
            self._notice_missed(entries)
        self._notice_overwritten({entry.id for entry in entries})
        finished, passed_up_to, self.unfinished = [], self._passed_up_to, {}
        for entry in entries:
            self.is_timed |= bool(entry.start_event or entry.has_duration)
            if entry.is_retired and not self._awaits_duration(entry):
                finished.append(entry)
            elif entry.is_transfer or entry.id > passed_up_to:
                self.unfinished[entry.id] = entry
            else:  # Collectives run in order, so this one has finished unnoticed, or never ran.
                self.lacks_durations = True
        if entries and (self.newest is None or entries[-1].id != self.newest.id):
            self._follow(entries[-1])
        self._count(finished)
        self._ask_status()
        self.operations = {n: o for n, o in self.operations.items() if n in self.unfinished}
        return finished

    def _follow(self, entry: Entry) -> None:
        if self.newest is None or entry.count_in_group >= self.newest.count_in_group:
            self.newest, self.is_ahead_of_entries = entry, False
            self.has_sent |= entry.transfers > 0

    def _notice_missed(self, entries: list[Entry]) -> None:
        newest, known = self.newest, self.newest.count_in_group if self.newest else 0
        if new := next((entry for entry in entries if entry.count_in_group > known), None):
            is_whole = new.count_in_group == known + 1
        else:
            numbers = (-1,) if newest is None else (-1, *self._numbers_at(newest))
            is_whole = self.status.enqueued in numbers
            self.is_ahead_of_entries = not is_whole
        if not is_whole:
            self.has_gap = self.lacks_durations = True

    def _numbers_at(self, entry: Entry) -> tuple[int, ...]:
        """What the status may say was last enqueued, while that entry is the newest."""
        if self.is_hooked:
            return (entry.operation_id,)
        counts = entry.collectives, entry.transfers
        return counts if entry.is_retired else (*counts, *(count - 1 for count in counts))

    def _notice_overwritten(self, present: set[int]) -> None:
        for number in self.unfinished.keys() - present:
            self.has_gap = self.lacks_durations = True
            if self.unfinished[number].is_transfer and number in self.operations:
                self.lost_transfers[self.operations[number]] = self.unfinished[number]

    def _awaits_duration(self, entry: Entry) -> bool:
        """The watchdog retires an entry and only then asks CUDA how long it took."""
        if entry.has_duration or self.is_hooked or not self.is_timed:
            return False
        if awaits := entry.id > self._awaited_duration:
            self._awaited_duration = entry.id
        return awaits

    def _count(self, finished: list[Entry]) -> None:
        if finished:
            self.has_gap = False
            collectives = (entry.id for entry in reversed(finished) if not entry.is_transfer)
            self._passed_up_to = max(next(collectives, -1), self._passed_up_to)
            for entry in finished if self.is_timed else ():
                self._add_duration(entry)

    def _add_duration(self, entry: Entry) -> None:
        before, self._last_timed = self._last_timed, entry
        if not (entry.has_duration and entry.duration_ms >= 0):
            self.lacks_durations = True
        # The hook gives each part of a batch the duration of the whole.
        elif not (
            self.is_hooked
            and before
            and entry.is_transfer
            and (before.id + 1, before.duration_ms) == (entry.id, entry.duration_ms)
        ):
            self.device_ms += entry.duration_ms

    def _ask_status(self) -> None:
        """Whether what the ring has lost has finished."""
        last = self.status.completed
        for operation, entry in list(self.lost_transfers.items()):
            if last == (entry.operation_id if self.is_hooked else entry.transfers):
                del self.lost_transfers[operation]
        if self.has_gap:
            oldest = next(iter(self.unfinished.values()), None)
            before = oldest.count_in_group - 1 if oldest else self.enqueued
            completed = self._as_count(last)
            if completed is None or before is None:
                self.has_gap = bool(oldest) or last != self.status.enqueued
            else:
                self.has_gap = completed < before

    def _as_count(self, number: int) -> int | None:
        """How many operations the group had had by the one with that number in the status."""
        newest = self.newest
        if number < 0:
            return 0
        if self.is_hooked:
            return max(number + (newest.count_in_group - newest.operation_id if newest else 1), 0)
        return None if newest and newest.collectives and newest.transfers else number

    def drop_unqueued(self, last_enqueued: bytes) -> None:
        """ProcessGroupNCCL also records the transfers that a graph captures, and they never retire.

        They are those after the status's last operation, whose name this takes. One such entry
        may instead be a call that has not returned.
        """
        number = self.status.enqueued

        def is_unqueued(entry: Entry) -> bool:
            if last_enqueued in _TRANSFER_NAMES:
                return entry.transfers > number
            return last_enqueued != b"COALESCED" and entry.collectives >= number

        unqueued = [e.id for e in self.unfinished.values() if e.is_transfer and is_unqueued(e)]
        for stale in unqueued if len(unqueued) > 1 else ():
            del self.unfinished[stale]

    def note_last_enqueued(self, name: bytes) -> None:
        self.has_sent |= name.upper() in _TRANSFER_NAMES

    def restart(self) -> None:
        """The recorder was reset: ids start anew, and its old entries are never updated again."""
        self._notice_overwritten(set())
        self.unfinished, self.operations = {}, {}
        self._passed_up_to = self._awaited_duration = -1
        self.newest = self.newest and self.newest._replace(id=-1)

    @property
    def is_whole(self) -> bool:
        """Whether `unfinished` has all that is."""
        return not (self.has_gap or self.lost_transfers)

    @property
    def enqueued(self) -> int | None:
        if self.is_ahead_of_entries:
            return self._as_count(self.status.enqueued)
        return self.newest.count_in_group if self.newest else None

    def completed_of(self, enqueued: int) -> int:
        completed = enqueued - len(self.unfinished) - len(self.lost_transfers)
        if self.has_gap and not self.lost_transfers:
            by_status = self._as_count(self.status.completed)
            completed = completed - 1 if by_status is None else min(completed, by_status)
        return max(completed, 0)

    @property
    def started(self) -> int | None:
        """The hook keeps no such mark, and among two kinds of numbers it means nothing."""
        if self.is_timed and not self.is_hooked:
            return self._as_count(max(self.status.started, 0))
        return None

    def has_started(self, entry: Entry) -> bool | None:
        started = self.started
        # Transfers with different peers start in any order.
        if started is None or (entry.is_transfer and entry.count_in_group < started):
            return None
        return entry.count_in_group <= started
