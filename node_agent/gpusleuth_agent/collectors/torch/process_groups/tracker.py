"""Follows one recorder from read to read, and reports its groups."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from gpusleuth_agent.collectors.torch.process_groups import labels
from gpusleuth_agent.collectors.torch.process_groups.containers import Unreadable, require
from gpusleuth_agent.collectors.torch.process_groups.group import Group
from gpusleuth_agent.collectors.torch.process_groups.layouts import Entry
from gpusleuth_agent.collectors.torch.process_groups.operations import Operation, operation_of
from gpusleuth_agent.collectors.torch.process_groups.recorder import Label, Recorder, Ring, Status
from gpusleuth_agent.runtime.rounding import significant
from gpusleuth_core.batches import ProcessGroup
from gpusleuth_core.validation import (
    BATCH_PEERS_LIMIT,
    GROUPS_LIMIT,
    UNFINISHED_LIMIT,
    WORLD_SIZE_LIMIT,
)

_DEFAULT = Label(b"0", b"default_pg")
_EPOCH_SHIFT = 48
_LARGEST_SUM_MS = 1e9


class TooManyGroups(Exception):
    pass


@dataclass
class _Known:
    label: Label
    identity: ProcessGroup
    members: Sequence[int]  # Global ranks, by rank within the group.
    completed: int | None = None  # At the last report.


def _as_runs(numbers: Iterable[int]) -> list[range]:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number:
            runs[-1][1] += 1
        else:
            runs.append([number, number + 1])
    return [range(*run) for run in runs]


class Tracker:
    """Its methods raise Unreadable if memory changed under them, and may be called again."""

    def __init__(self, recorder: Recorder, is_hooked: bool) -> None:
        self._recorder, self._is_hooked = recorder, is_hooked
        self._ring = Ring(0, 1, 0, 0, 0)
        self._groups: dict[int, Group] = {}
        self._known: dict[int, _Known] = {}
        self._batches: dict[int, list[Operation]] = {}
        self._sought: object = None
        self._unlisted: dict[int, Label] = {}  # Read once, and not among the recorder's groups.
        self.latest_ns = 0  # The Unix time of its newest entry.
        self.is_crowded = False  # Whether the ring may soon lose durations between two reads.
        self.is_unwatched = False  # Whether PyTorch runs no watchdog, and so retires nothing.

    @property
    def has_hooked_transfers(self) -> bool:
        return self._is_hooked and any(group.has_sent for group in self._groups.values())

    def poll(self) -> None:
        ring, statuses = self._recorder.look()
        if len(statuses) > GROUPS_LIMIT:
            raise TooManyGroups
        if ring.epoch != self._ring.epoch:
            for group in self._groups.values():
                group.restart()
            self._ring, self._batches = ring._replace(recorded=-1), {}
        require(ring.recorded >= self._ring.recorded)
        first_new = self._ring.recorded
        waiting = sorted(number for group in self._groups.values() for number in group.unfinished)
        runs = [*_as_runs(waiting), range(first_new, ring.recorded)]
        entries, oldest = self._recorder.entries(ring, runs)
        by_group = defaultdict(list)
        for entry in entries:
            by_group[entry.group_id].append(entry)
        self._ring = ring
        self.latest_ns = max(self.latest_ns, entries[-1].created_ns if entries else 0)
        self._groups = {n: self._groups.get(n) or Group(self._is_hooked) for n in statuses}
        self._known = {n: known for n, known in self._known.items() if n in statuses}
        self._unlisted = {n: label for n, label in self._unlisted.items() if n in statuses}
        for number, status in statuses.items():
            self._update(number, status, by_group[number], oldest > first_new, first_new)
        span = ring.recorded - min(waiting[:1] or [first_new])
        is_timed = any(group.is_timed for group in self._groups.values())
        is_busy = ring.recorded - first_new > ring.capacity // 16
        self.is_crowded = is_timed and is_busy and span > ring.capacity // 4
        self._name_groups()

    def _update(
        self, number: int, status: Status, entries: list[Entry], missed_some: bool, first_new: int
    ) -> None:
        group = self._groups[number]
        is_still = status == group.status and not (entries and entries[-1].id >= first_new)
        finished = group.update(status, entries, missed_some)
        # These only refine, and the next read tries again.
        with suppress(Unreadable):
            if group.is_ahead_of_entries:
                group.note_last_enqueued(self._recorder.last_enqueued_name(number))
            waits = (e for e in group.unfinished.values() if e.is_transfer and e.id < first_new)
            if transfers := list(islice(waits, UNFINISHED_LIMIT)):
                for entry in transfers:
                    self._operation(group, entry)
                if is_still and not self._is_hooked and status.enqueued >= 0:
                    group.drop_unqueued(self._recorder.last_enqueued_name(number))
            for entry in finished[-UNFINISHED_LIMIT:] if group.lost_transfers else ():
                group.lost_transfers.pop(self._read_operation(entry.id), None)

    def _read_operation(self, number: int) -> Operation:
        return operation_of(self._recorder.details(self._ring, number))

    def _operation(self, group: Group, entry: Entry) -> Operation:
        if entry.id not in group.operations:
            group.operations[entry.id] = self._read_operation(entry.id)
        return group.operations[entry.id]

    def _name_groups(self) -> None:
        """Only entries tie a group's id to its name. One that has none left may be inferred."""
        nameless = {n: group.newest for n, group in self._groups.items() if n not in self._known}
        memberless = [n for n, known in self._known.items() if not known.members]
        situation = self._recorder.labels_ever, {n: bool(e) for n, e in nameless.items()}
        if not (nameless or memberless) or situation == self._sought:
            return
        vectors = self._recorder.labels()

        def learn(number: int, label: Label) -> None:
            members: Sequence[int] = ()
            if label in vectors:
                members = self._recorder.members(vectors[label], WORLD_SIZE_LIMIT)
            self._known[number] = _Known(label, labels.identity(label, members), members)

        for number in memberless:
            learn(number, self._known[number].label)
        for number, newest in list(nameless.items()):
            if newest and newest.id >= self._ring.oldest:
                label = self._recorder.label(self._ring, newest.id)
                # An entry that is being moved has its id, but not its strings.
                if label in vectors or label == self._unlisted.get(number):
                    learn(number, label)
                    del nameless[number]
                else:
                    self._unlisted[number] = label
        unclaimed = vectors.keys() - {known.label for known in self._known.values()}
        if 0 in nameless and _DEFAULT in unclaimed:  # It is the first to be made.
            learn(0, _DEFAULT)
            del nameless[0]
            unclaimed.remove(_DEFAULT)
        if len(nameless) == len(unclaimed) == 1:
            learn(nameless.popitem()[0], unclaimed.pop())
        self._sought = self._recorder.labels_ever, dict.fromkeys(nameless, False)

    def report(self, follows_last: bool, by_clock: bool) -> list[ProcessGroup]:
        """`follows_last` says that the last report was of the window before.

        `by_clock` orders operations by time, for a process whose recorders each number their own.
        """
        reports, self.is_unwatched = {}, False
        for number, known in self._known.items():
            group = self._groups[number]
            if group.status.enqueued < 0:
                self.is_unwatched |= len(group.unfinished) > 1
            elif report := self._report(group, known, follows_last, by_clock):
                reports[number] = report
        for number, report in reports.items():
            self._known[number].completed = report.completed
        for number, group in self._groups.items():
            group.device_ms, group.lacks_durations = 0.0, number not in reports
        waiting = {number for group in self._groups.values() for number in group.operations}
        self._batches = {n: parts for n, parts in self._batches.items() if n in waiting}
        return [reports[number] for number in sorted(reports)]

    def _report(
        self, group: Group, known: _Known, follows_last: bool, by_clock: bool
    ) -> ProcessGroup | None:
        if self._is_hooked:
            self._drop_lifecycle_calls(group)
        if (enqueued := group.enqueued) is None:
            return None
        completed = group.completed_of(enqueued)
        report = ProcessGroup(
            enqueued=enqueued, completed=completed, has_peer_to_peer=group.has_sent
        )
        report.MergeFrom(known.identity)
        if (started := group.started) is not None:
            report.started = min(max(started, completed), enqueued)
        has_durations = group.is_timed and follows_last and not group.lacks_durations
        if has_durations and group.is_whole and group.device_ms < _LARGEST_SUM_MS:
            report.device_seconds = significant(group.device_ms / 1000)
        if completed == known.completed and group.is_whole:
            waiting = (entry for entry in group.unfinished.values() if not entry.is_retired)
            oldest = list(islice(waiting, UNFINISHED_LIMIT))
            queued = [self._queued(group, entry, known.members, by_clock) for entry in oldest]
            if all(each.operation for each in queued):
                report.unfinished.extend(queued)
        return report

    def _drop_lifecycle_calls(self, group: Group) -> None:
        """The hook records splits and the like, which are no work for the GPU and never retire."""
        while oldest := next(iter(group.unfinished.values()), None):
            if oldest.is_transfer or self._operation(group, oldest).name:
                break
            del group.unfinished[oldest.id]

    def _queued(
        self, group: Group, entry: Entry, members: Sequence[int], by_clock: bool
    ) -> ProcessGroup.Queued:
        def peers(operations: Iterable[Operation], name: str) -> list[int]:
            local = {each.peer for each in operations if each.name == name}
            return sorted(members[n] for n in local if n is not None and n < len(members))

        operation = self._operation(group, entry)
        parts = self._parts(entry) if operation.name == "coalesced" else [operation]
        names = {part.name for part in parts}
        queued = ProcessGroup.Queued(
            order=entry.created_ns if by_clock else self._ring.epoch << _EPOCH_SHIFT | entry.id,
        )
        if (has_started := group.has_started(entry)) is not None:
            queued.started = has_started
        if names and names <= {"send", "recv"}:
            destinations, sources = peers(parts, "send"), peers(parts, "recv")
            queued.operation = parts[0].name if len(parts) == 1 else "batch"
            if len(parts) == 1 and (destinations or sources):
                [queued.peer] = destinations + sources
            elif len(parts) <= BATCH_PEERS_LIMIT:
                queued.destinations[:], queued.sources[:] = destinations, sources
        else:
            queued.sequence, queued.shape = entry.collectives, operation.shape
            queued.operation = names.pop() if len(names) == 1 else operation.name
        return queued

    def _parts(self, end: Entry) -> list[Operation]:
        """Of a coalesced operation, up to one more than can be listed. They precede its end."""
        if end.id not in self._batches:
            first = max(end.id - BATCH_PEERS_LIMIT - 1, 0)
            before, oldest = self._recorder.entries(self._ring, [range(first, end.id)])
            parts = [
                self._read_operation(entry.id)
                for entry in before
                if (entry.group_id, entry.count_in_group) == (end.group_id, end.count_in_group)
            ]
            # With its start overwritten, it cannot be told what it was.
            is_cut = oldest > first and len(parts) == len(before)
            self._batches[end.id] = [Operation("", None, "")] if is_cut else parts
        return self._batches[end.id]
