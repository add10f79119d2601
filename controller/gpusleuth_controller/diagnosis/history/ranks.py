"""Each rank and node of a job, as views of its history. A healthy batch touches no single rank."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar, cast

import numpy as np

from gpusleuth_controller.diagnosis.history.frames import Frame, Indices, Part
from gpusleuth_controller.diagnosis.history.progress import Progress
from gpusleuth_controller.diagnosis.history.windows import Excerpt, History, Spans
from gpusleuth_core.batches import Event
from gpusleuth_core.columns.roster import Member, Roster
from gpusleuth_core.findings import Culprit
from gpusleuth_core.signals import Signal, gpu

_CLOCK_STEP = 0.25  # A larger correction of a node's clock would put frames out of order.
_FRAMES_WITH_GPU = 10
_LONGEST_GAP = 2.0
_LATE_SECONDS = 2.0
_ALWAYS_READ = 4  # Ranks. Among so few, only their habits tell which one made the wrong call.
_FEWEST_UNREAD, _MOST_UNREAD = 4, 40
_STEPPED_KEPT = 4
_MOST_REMEMBERED = 12
_Result = TypeVar("_Result")


class Node:
    """The job's ranks on one node, for as long as they stay the same. A mask has a bit for each."""

    def __init__(self, name: str, roster: Roster, history: History, part: Part) -> None:
        self.name, self.roster, self.history, self.columns = name, roster, history, part.columns
        self.ranks: list[RankHistory] = []
        self.latest, self.heard_at = part, 0.0
        self.slot: int | None = None
        self.stepped_parts: tuple[Part, ...] = ()  # The latest few.
        self.is_unwatched = False  # Its agent has said that it was stopping.
        self.is_troubled = False  # A rank has stalled or ended, and not all have moved since.
        self.has_stepped = self.communicates = self.is_stage = self.followed = 0
        self.followed_since = 0.0  # The latest of those of its ranks that communicate.
        self.lone: list[RankHistory] = []  # Those that step, and do not communicate.
        self.sampled: list[RankHistory] | None = (
            None  # Those that stand for the job in its summary.
        )
        self._unread: list[Part] = []
        self._has_skipped = False
        self._is_small = all(member.world_size <= _ALWAYS_READ for member in roster.members)

    def add(self, part: Part, now: float) -> bool:
        """Says whether any rank has done something for the first time."""
        earlier, states = self.latest, part.states
        if earlier.offset - part.offset > _CLOCK_STEP:
            self.history.withdraw(self.name, part.start + _CLOCK_STEP)
        elif part.start - earlier.end > _LONGEST_GAP:
            self._note_gap(earlier.end, part.start)
        self.latest, self.heard_at, self.slot = part, now, self.history.add(part, self.slot)
        has_moved = states.moved == states.everyone
        self.is_troubled = bool(states.exited or states.stalled or (self.is_troubled > has_moved))
        if states.stepped:
            self.stepped_parts = (*self.stepped_parts[1 - _STEPPED_KEPT :], part)
        self._put_off(part, has_moved)
        is_new = states.stepped & ~self.followed or states.communicates & ~self.communicates
        if is_new or states.is_stage & ~self.is_stage:
            self._note_firsts(part)
            return True
        return False

    def _note_gap(self, since: float, until: float) -> None:
        for rank in (rank for rank in self.ranks if rank.first_heard_at <= self.heard_at):
            is_same_pause = rank.followed_since == math.inf and rank.has_stepped
            rank.unheard = rank.unheard[0] if is_same_pause else since, until
            rank.followed_since = math.inf
        self.take_stock()

    def _note_firsts(self, part: Part) -> None:
        for position, rank in enumerate(self.ranks):
            if part.states.stepped >> position & 1:
                rank.followed_since, rank.has_stepped = min(rank.followed_since, part.end), True
            rank.communicates |= bool(part.states.communicates >> position & 1)
            rank.is_stage |= bool(part.states.is_stage >> position & 1)
        self.take_stock()

    def take_stock(self) -> None:
        ranks = list(enumerate(self.ranks))
        self.has_stepped = sum(rank.has_stepped << n for n, rank in ranks)
        self.communicates = sum(rank.communicates << n for n, rank in ranks)
        self.is_stage = sum(rank.is_stage << n for n, rank in ranks)
        self.followed = sum((rank.followed_since < math.inf) << n for n, rank in ranks)
        stepping = [rank for rank in self.ranks if rank.has_stepped]
        self.followed_since = max([0, *(t.followed_since for t in stepping if t.communicates)])
        self.lone = [rank for rank in stepping if not rank.communicates]

    def _put_off(self, part: Part, has_moved: bool) -> None:
        """Calls matter only once a rank stops, and then only those of its last step or two."""
        unread, states = self._unread, part.states
        unread.append(part)
        if self._is_small or states.has_events or (len(unread) > _MOST_UNREAD and not has_moved):
            self.read_progress()
        elif len(unread) > _FEWEST_UNREAD:
            second = unread[1].states
            if second.stepped == second.everyone == states.stepped or len(unread) > _MOST_UNREAD:
                del unread[0]
                self._has_skipped = True
            elif states.stepped == states.everyone:  # Back to where the last step began.
                begun = [n for n, p in enumerate(unread[:-1]) if p.states.stepped == states.stepped]
                self._has_skipped |= any(begun[-1:])
                del unread[: max(begun, default=0)]

    def read_progress(self) -> None:
        unread, self._unread = self._unread, []
        for position, rank in enumerate(self.ranks) if unread else ():
            if self._has_skipped:
                rank.known_progress.skip(unread[0].start)
            for part in unread:
                rank.known_progress.update(Frame.of(part, position), rank.pid)
        self._has_skipped = False


class RankHistory:
    """One rank. Once it has left its node's roster, it stays as it was."""

    __slots__ = (
        *("_frames", "_version", "communicates", "first_heard_at", "followed_since", "has_stepped"),
        *("home", "is_stage", "known_progress", "node", "pid", "position", "unheard"),
        "heard_since",
    )

    def __init__(self, home: Node, position: int, since: float, now: float) -> None:
        self.move(home, position)
        self.node, self.pid, self.first_heard_at = home.name, self.member.pid, now
        self.heard_since, self.has_stepped, self.communicates = since, False, False
        self.is_stage = False  # Of a pipeline, so its work need not be like its peers'.
        self.followed_since = math.inf  # Its first step since it was last unheard.
        self.unheard = 0.0, since  # Covers the gaps since it last stepped.
        self.known_progress = Progress()
        self._frames: list[Frame] = []
        self._version: int | None = -1

    def move(self, home: Node, position: int) -> None:
        self.home, self.position = home, position

    def leave(self, *, keeps_frames: bool) -> None:
        self.home.read_progress()
        self._frames, self._version = self.frames if keeps_frames else [self.latest], None

    @property
    def member(self) -> Member:
        return self.home.roster.members[self.position]

    @property
    def latest(self) -> Frame:
        return Frame.of(self.home.latest, self.position)

    @property
    def frames(self) -> list[Frame]:
        history = self.home.history
        if self._version not in (None, history.version):
            earlier = history.frames(self.node, self.pid, self.home.latest.end)
            self._frames, self._version = [*earlier, self.latest], history.version
        return self._frames

    @property
    def latest_steps(self) -> Frame | None:
        """Its latest frame that has any."""
        for part in reversed(self.home.stepped_parts):
            position = part.roster.positions.get(self.pid)
            if position is not None and (frame := Frame.of(part, position)).kind:
                return frame
        return next((frame for frame in reversed(self.frames) if frame.kind), None)

    @property
    def progress(self) -> Progress:
        self.home.read_progress()
        return self.known_progress

    @property
    def has_exited(self) -> bool:
        return self.known_progress.exit is not None  # Events are never left unread.

    @property
    def number(self) -> int:
        """Its rank, or 0 where it has none."""
        return self.member.rank or 0

    @property
    def heard_at(self) -> float:
        return self.home.heard_at

    @property
    def heard_until(self) -> float:
        """The end of its latest frame."""
        return self.home.latest.end

    @property
    def has_peers(self) -> bool:
        """Of one that was never seen to work, only its environment can tell."""
        if self.communicates or self.has_stepped or self.member.world_size <= 1:
            return self.communicates
        return bool(self.progress.stall or self.progress.exit)

    @property
    def culprit(self) -> Culprit:
        member = self.member
        return Culprit(rank=member.rank, pod=member.pod or None, node=self.node, pid=self.pid)

    @property
    def gpu(self) -> str | None:
        """The UUID of the one on which it holds most memory."""
        frames = self.frames[: -_FRAMES_WITH_GPU - 1 : -1]
        return next((uuid for frame in frames for uuid, _ in frame.readings(gpu.IN_USE.name)), None)

    def events(self, signal: Signal) -> Iterator[tuple[float, Event]]:
        for frame in self.frames:
            for event in frame.events(signal.name):
                yield frame.time(event.at_ns), event


class Ranks(list[RankHistory]):
    """Those of a cohort that step, with what is asked of them all at once. It never changes."""

    def __init__(self, ranks: Iterable[RankHistory]) -> None:
        super().__init__(ranks)
        self._memo: dict[object, object] = {}

    @cached_property
    def columns(self) -> Indices:
        return np.array([rank.home.columns.item(rank.position) for rank in self], np.intp)

    @cached_property
    def numbers(self) -> Indices:
        return np.array([rank.member.rank or 0 for rank in self], np.intp)

    @cached_property
    def positions(self) -> dict[RankHistory, int]:
        return {rank: position for position, rank in enumerate(self)}

    @cached_property
    def by_node(self) -> dict[str, list[RankHistory]]:
        nodes: dict[str, list[RankHistory]] = {}
        for rank in self:
            nodes.setdefault(rank.node, []).append(rank)
        return nodes

    @cached_property
    def _homes(self) -> list[tuple[Node, int]]:
        return [(own[0].home, len(own)) for own in self.by_node.values()]

    @cached_property
    def by_number(self) -> dict[int, RankHistory]:
        return {rank.number: rank for rank in self}

    @cached_property
    def gpus(self) -> int:
        return gpus_of(self)

    @cached_property
    def has_stages(self) -> bool:
        return any(rank.is_stage for rank in self)

    def remembered(self, key: object, work_out: Callable[[], _Result]) -> _Result:
        """For what comes from a baseline, and is asked for at every sample of a slowdown."""
        if key not in self._memo:
            self._memo = dict(list(self._memo.items())[-_MOST_REMEMBERED:]) | {key: work_out()}
        return cast(_Result, self._memo[key])

    @property
    def is_on_gpus(self) -> bool:
        return any(rank.home.latest.states.on_gpu for rank in self[:8])

    def heard(self, at: float) -> int:
        """A rank whose agent has stopped stays in its cohort for some seconds."""
        since = at - _LATE_SECONDS
        return sum([count for node, count in self._homes if node.latest.end > since])

    def lacks_some(self, at: float) -> bool:
        return self[0].communicates and self.heard(at) < self[0].member.world_size

    def excerpt(self, spans: Spans, seconds: float = math.inf) -> Excerpt:
        return self[0].home.history.excerpt(self.columns, spans, seconds)


def gpus_of(ranks: Sequence[RankHistory]) -> int:
    """One per rank, counting those on nodes that are not heard from."""
    if not ranks[0].has_peers:
        return 1
    return max(len(ranks), *(rank.member.world_size for rank in ranks))


def is_heard(rank: RankHistory, at: float) -> bool:
    return rank.heard_until > at - _LATE_SECONDS
