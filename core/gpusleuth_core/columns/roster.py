"""Who is in a batch. It seldom changes, so it is parsed only when it does."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from gpusleuth_core.batches import CollectorStatus, FeatureBatch
from gpusleuth_core.columns.packing import pack, unpack
from gpusleuth_core.validation import RANKS_LIMIT, sanitise_ranks

_LARGEST = 1 << 20  # Many are cached.


class Member(NamedTuple):
    pid: int
    rank: int | None
    world_size: int  # 0 where it is not known.
    pod: str


class Roster(NamedTuple):
    data: bytes
    members: tuple[Member, ...]
    positions: dict[int, int]  # By pid.
    pods: frozenset[str]
    pids: frozenset[int]  # With those of the processes that were never seen to work.
    blind: Sequence[CollectorStatus]

    def __deepcopy__(self, memo: object) -> "Roster":
        return self


def encode(batch: FeatureBatch) -> bytes:
    roster = FeatureBatch(idle_pids=batch.idle_pids, blind=batch.blind)
    for rank in batch.ranks:
        number = rank.rank if rank.HasField("rank") else None
        roster.ranks.add(pid=rank.pid, rank=number, world_size=rank.world_size, pod=rank.pod)
    return pack(roster.SerializeToString())


def parse(data: bytes) -> FeatureBatch:
    """Any packed part that is one. Raises ValueError."""
    try:
        return FeatureBatch.FromString(unpack(data))
    except DecodeError as error:
        raise ValueError(f"a part of a batch is damaged: {error}") from error


@lru_cache(maxsize=16384)
def decode(data: bytes) -> Roster:
    """Raises ValueError."""
    message = parse(data)
    if len(message.ranks) > RANKS_LIMIT or message.ByteSize() > _LARGEST or sanitise_ranks(message):
        raise ValueError("a batch has ranks that cannot be")
    members = tuple(
        Member(r.pid, r.rank if r.HasField("rank") else None, r.world_size, r.pod)
        for r in message.ranks
    )
    positions = {member.pid: position for position, member in enumerate(members)}
    pods, pids = frozenset(m.pod for m in members), frozenset((*positions, *message.idle_pids))
    return Roster(data, members, positions, pods, pids, list(message.blind))
