"""Who is in a job: each rank's history, for as long as it reports or its peers may wait for it."""

from collections.abc import Callable, Iterable

from gpusleuth_controller.diagnosis.history.frames import Part
from gpusleuth_controller.diagnosis.history.ranks import Node, RankHistory, Ranks
from gpusleuth_controller.diagnosis.history.windows import History, Spans
from gpusleuth_core.batches import Batch
from gpusleuth_core.columns import roster

TOGETHER = "job"  # The cohort of all ranks that communicate.

_RANK_SILENCE = 10.0
_REMEMBERED_SECONDS, _MISSED_SECONDS = 25.0, 3600.0
_TIDYING_INTERVAL = 2.0


def cohort_key(rank: RankHistory) -> str:
    return TOGETHER if rank.communicates else f"{rank.node}/{rank.pid}"


class Membership:
    def __init__(self) -> None:
        self.history = History()
        self.nodes: dict[str, Node] = {}
        self.count = 0  # Of the ranks that are present.
        self.count_together = 0  # Of those, the ones that communicate and step.
        self.heard_until = 0.0  # The end of the latest batch.
        self.troubled: set[str] = set()  # Nodes on which a rank has stalled or ended.
        self.departed: list[RankHistory] = []
        self._unheard: dict[str, list[RankHistory]] = {}  # By node.
        self._present: list[RankHistory] | None = None
        self._stepping: dict[str, Ranks] = {}  # By cohort.
        self._world_size: int | None = None
        self._tidied_at = 0.0

    def present(self) -> list[RankHistory]:
        """The same list until someone comes or goes."""
        if self._present is None:
            self._present = [rank for node in self.nodes.values() for rank in node.ranks]
        return self._present

    @property
    def world_size(self) -> int:
        if self._world_size is None:
            self._world_size = max((t.member.world_size for t in self.present()), default=0)
        return self._world_size

    def known(self) -> list[RankHistory]:
        return [*self.present(), *self.departed]

    def on(self, node: str) -> list[RankHistory]:
        return self.nodes[node].ranks if node in self.nodes else []

    def communicating(self) -> list[RankHistory]:
        return [rank for rank in (*self.present(), *self.departed) if rank.has_peers]

    def unheard(self) -> list[RankHistory]:
        """Those that communicated, until their node fell silent a while ago."""
        return [rank for ranks in self._unheard.values() for rank in ranks]

    def stepping(self, lone: RankHistory | None = None) -> Ranks:
        """The ranks that communicate, or else that one."""
        if (key := cohort_key(lone) if lone else TOGETHER) not in self._stepping:
            together = (t for t in self.present() if t.communicates and t.has_stepped)
            self._stepping[key] = Ranks([lone] if lone else together)
        return self._stepping[key]

    def file(self, batch: Batch, offset: float, now: float) -> Node:
        """Raises ValueError, and files nothing, if its parts do not fit together."""
        node = self.nodes.get(batch.node)
        if node and node.roster.data == batch.roster:
            part = Part.of(batch, offset, node.roster, node.columns)
        else:
            part = self._part(batch, offset)
            node = self._enrol(part, node, now)
        node.is_unwatched = batch.is_last
        before = node.has_stepped & node.communicates
        if node.add(part, now):
            self.count_together += _together(node) - before.bit_count()
            self._stepping = {}
        if part.end > self.heard_until:
            self.heard_until = part.end
        if node.is_troubled or self.troubled:
            (self.troubled.add if node.is_troubled else self.troubled.discard)(node.name)
        return node

    def inherit(self, batches: Iterable[tuple[Batch, float]], now: float) -> None:
        """Batches from before a takeover, each with its offset. Their ranks may have gone."""
        for batch, offset in batches:
            self.history.add_if_missing(part := self._part(batch, offset))
            for pid in part.roster.positions:
                self.history.release(part.node, pid, now)

    def _part(self, batch: Batch, offset: float) -> Part:
        members = roster.decode(batch.roster)
        return Part.of(batch, offset, members, self.history.columns_of(batch.node, members))

    def _enrol(self, part: Part, earlier: Node | None, now: float) -> Node:
        known = {rank.pid: rank for rank in earlier.ranks} if earlier else {}
        node = Node(part.node, part.roster, self.history, part)
        if earlier:
            self._remove(earlier, [t for t in known.values() if t.pid not in part.roster.positions])
            node.latest, node.slot, node.heard_at = earlier.latest, earlier.slot, earlier.heard_at
            node.stepped_parts, node.is_troubled = earlier.stepped_parts, earlier.is_troubled
        for position, member in enumerate(part.roster.members):
            node.ranks.append(known.get(member.pid) or RankHistory(node, position, part.start, now))
            node.ranks[-1].move(node, position)
        node.take_stock()
        self._unheard.pop(node.name, None)
        self.nodes[node.name] = node
        self._count(node, 1)
        return node

    def _count(self, node: Node, sign: int) -> None:
        self.count += sign * len(node.ranks)
        self.count_together += sign * _together(node)
        self._present, self._stepping, self._world_size = None, {}, None

    def _remove(self, node: Node, gone: list[RankHistory]) -> None:
        node.read_progress()
        self.troubled.discard(node.name)
        self._count(node, -1)
        for rank in gone:
            rank.leave(keeps_frames=rank.progress.exit is not None)
            self.history.release(rank.node, rank.pid, node.heard_at)
            if rank.progress.exit:
                self.departed.append(rank)

    def tidy(self, now: float, needed: Callable[[], tuple[float, Callable[[], Spans]]]) -> None:
        """`needed` gives how many seconds, and which older spans, may still be asked for."""
        if abs(now - self._tidied_at) < _TIDYING_INTERVAL:
            return
        self._tidied_at = now
        for node in [node for node in self.nodes.values() if now - node.heard_at > _RANK_SILENCE]:
            self._remove(self.nodes.pop(node.name), node.ranks)
            if missed := [t for t in node.ranks if t.communicates and not t.progress.exit]:
                self._unheard[node.name] = missed
        if self.nodes:  # A job that is not heard keeps what it had.
            seconds, older = needed()
            latest = max([node.latest.end for node in self.nodes.values()])
            self.history.keep(min(latest, now) - seconds, older, now)
        self._forget_departed(now)
        self._forget_unheard(now)

    def _forget_unheard(self, now: float) -> None:
        """Once another process has its number, it has been replaced."""
        numbers = {rank.member.rank for rank in self.present()} if self._unheard else set()
        self._unheard = {
            node: ranks
            for node, ranks in self._unheard.items()
            if now - ranks[0].heard_at < _MISSED_SECONDS and ranks[0].member.rank not in numbers
        }

    def _forget_departed(self, now: float) -> None:
        """A rank is missed for as long as its peers live on and make no step without it."""
        if not self.departed:
            return
        peers = [rank for rank in self.present() if rank.communicates]
        joined = min((rank.first_heard_at for rank in peers), default=now)
        stepped = max(map(_stepped_from, peers), default=now)

        def is_remembered(rank: RankHistory) -> bool:
            was_needed = rank.communicates and rank.has_stepped
            is_missed = was_needed and max(joined, stepped) <= rank.heard_at
            return now - rank.heard_at < (_MISSED_SECONDS if is_missed else _REMEMBERED_SECONDS)

        self.departed = list(filter(is_remembered, self.departed))


def _together(node: Node) -> int:
    return (node.has_stepped & node.communicates).bit_count()


def _stepped_from(rank: RankHistory) -> float:
    """When its latest finished steps began."""
    frame = rank.latest_steps if rank.has_stepped else None
    return frame.end - frame.row.first if frame else 0.0
