"""The right to diagnose one job, and every write that needs it.

Each write is a script that first checks the lease's token. A worker that stalled past its lease
therefore changes nothing, whatever it believes, and no clock but Redis's own is involved.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, Self

import msgspec
import redis
import zstandard

from gpusleuth_controller.store.keys import EXPIRY_SECONDS, JOBS, JobKeys, encode_job
from gpusleuth_controller.store.reads import Entry, time_of
from gpusleuth_core.batches import JobId

START = b"0-0"  # Before a stream's first entry.
_ENTRIES_PER_READ = 500

# They all run in a full Redis too, because only a worker can make room there.
_TAKE = """#!lua flags=allow-oom
return redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
"""
_RENEW = """#!lua flags=allow-oom
return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""
_FENCE = """#!lua flags=allow-oom
local lease, batches, state, outbox, past, pods = unpack(KEYS)
if redis.call('GET', lease) ~= ARGV[1] then return false end
"""
_RELEASE = "return redis.call('DEL', lease)"
_UNPUBLISHED = "return redis.call('HGETALL', outbox)"
_TRACKED = """
return {redis.call('HGET', state, 'active') or '[]', unpack(redis.call('HKEYS', outbox))}
"""
# A successor needs the job's healthy past. So the stream is trimmed less while that lies further
# back, and is copied as a finding opens, the job stops, or a node goes or comes back. Neither is
# done for a large job, which would stall Redis, nor where it might fill Redis.
_SAVE = """
local function has_room(most_batches)
  if redis.call('XLEN', batches) > most_batches then return false end
  local memory = redis.pcall('INFO', 'memory')
  local function figure(name) return tonumber(string.match(memory, name .. ':(%d+)')) end
  local most = type(memory) == 'string' and figure('maxmemory') or 0
  return most == 0 or figure('used_memory') < most / 2
end
local oldest, healthy, trouble = ARGV[7], ARGV[8], ARGV[9]
if redis.call('XLEN', batches) > 1500 then -- Long unsaved batches must not pass for a large job.
  local needed = math.max(string.match(healthy, '^%d+') - 5000, 0)
  redis.call('XTRIM', batches, 'MINID', string.format('%d', needed))
end
local before = redis.call('HGET', state, 'trouble') or ''
if trouble ~= '' and trouble ~= before and has_room(2000) then
  local recent = string.format('%d', math.max(string.match(ARGV[3], '^%d+') - 90000, 0))
  if before == '' then redis.call('XTRIM', past, 'MINID', recent) end
  local last = redis.call('XREVRANGE', past, '+', '-', 'COUNT', 1)[1]
  if not last then redis.call('DEL', past) end -- An emptied stream still refuses its old ids.
  for _, entry in ipairs(redis.call('XRANGE', batches, last and '(' .. last[1] or '-', '+')) do
    redis.call('XADD', past, 'MAXLEN', 2000, entry[1], unpack(entry[2]))
  end
end
if trouble .. before ~= '' then redis.call('EXPIRE', past, trouble == '' and 60 or ARGV[2]) end
redis.call('XTRIM', batches, 'MINID', healthy ~= oldest and has_room(1500) and healthy or oldest)
redis.call('HSET', state, 'cursor', ARGV[3], 'snapshot', ARGV[4], 'active', ARGV[5])
redis.call('HSET', state, 'ranks', ARGV[6], 'trouble', trouble, 'read', ARGV[10])
for i = 11, #ARGV, 2 do redis.call('HSET', outbox, ARGV[i], ARGV[i + 1]) end
redis.call('EXPIRE', state, ARGV[2])
redis.call('EXPIRE', outbox, ARGV[2])
local first = redis.call('XRANGE', batches, '-', '+', 'COUNT', 1)[1]
return first and first[1] or ARGV[3]
"""
_LEAVE_PAST = """
if ARGV[2] == '' then return redis.call('HDEL', state, 'healthy') end
return redis.call('HSET', state, 'healthy', ARGV[2])
"""
_PUBLISHED = """
if redis.call('HGET', outbox, ARGV[2]) == ARGV[3] then redis.call('HDEL', outbox, ARGV[2]) end
return 1
"""
_RETIRE = """
if redis.call('EXISTS', outbox) == 1 then return 0 end
if #redis.call('XRANGE', batches, '(' .. ARGV[2], '+', 'COUNT', 1) > 0 then return 0 end
return redis.call('DEL', lease, batches, state, past, pods)
"""


class LeaseLost(Exception):
    """The lease ran out, or Redis was emptied. Whoever takes the job next resumes from Redis."""


class Saved(NamedTuple):
    snapshot: bytes | None
    cursor: bytes


class Legacy(NamedTuple):
    """Which of the diagnosed batches a successor would need."""

    kept_from: float = inf
    healthy_at: float = inf  # If that is earlier, they are kept from then where there is room.
    has_stopped: bool = False
    read_until: bytes = b""  # Behind a batch that is held back, others may be diagnosed already.
    # Reprocessing may take over, whose healthy past lies before the gap or in the late batches.
    has_gap: bool = False
    has_late_batches: bool = False

    @property
    def marks(self) -> bytes:
        """The stream is copied whenever these change."""
        late = b"late until %s" % self.read_until
        return b"stopped" * self.has_stopped + b"gap" * self.has_gap + late * self.has_late_batches


NO_LEGACY = Legacy()


class Lease:
    def __init__(self, client: redis.Redis, job: JobId, seconds: float) -> None:
        self._redis: Any = client
        self._milliseconds = round(seconds * 1000)
        self._token = secrets.token_hex(16)
        self.job = job
        self.keys = JobKeys.of(job)
        self.snapshot_bytes = 0  # As last saved under this lease.

    @classmethod
    def take(cls, client: redis.Redis, job: JobId, seconds: float) -> Self | None:
        lease = cls(client, job, seconds)
        taken = lease._redis.eval(_TAKE, 1, lease.keys.lease, lease._token, lease._milliseconds)
        return lease if taken else None

    def _run(self, script: str, *arguments: object) -> Any:
        keys = *self.keys, self.keys.past, self.keys.pods
        result = self._redis.eval(_FENCE + script, len(keys), *keys, self._token, *arguments)
        if result is None:
            raise LeaseLost
        return result

    def check(self) -> None:
        self._run("return 1")

    def renew(self) -> None:
        if not all(renew_all(self._redis, [self])):
            raise LeaseLost

    def release(self) -> None:
        self._run(_RELEASE)

    def load(self) -> Saved:
        snapshot, cursor = self._redis.hmget(self.keys.state, "snapshot", "cursor")
        with suppress(zstandard.ZstdError):  # Version 1 did not compress it.
            snapshot = snapshot and zstandard.decompress(snapshot)
        return Saved(snapshot, cursor or START)

    def diagnosed(self, cursor: bytes) -> Iterator[Entry]:
        """The batches that were kept although the snapshot covers them."""
        start = b"-"
        for key in (self.keys.past, self.keys.batches):
            while entries := self._redis.xrange(key, start, cursor, _ENTRIES_PER_READ):
                yield from (Entry.of(*entry) for entry in entries)
                start = b"(" + entries[-1][0]

    def read_past(self, cursor: bytes) -> list[Entry]:
        """The batches after the cursor that had been read. The snapshot may cover any of them."""
        if not (until := self._redis.hget(self.keys.state, "read")):
            return []
        return [
            Entry.of(*each) for each in self._redis.xrange(self.keys.batches, b"(" + cursor, until)
        ]

    def save(
        self,
        snapshot: bytes,
        cursor: bytes,
        active: Iterable[str],
        changed: Mapping[str, bytes],
        ranks: int = 0,
        legacy: Legacy = NO_LEGACY,
    ) -> float:
        """All at once: a finding is never in the snapshot without being on its way to the user.

        Returns when the oldest batch came that the stream still has.
        """
        names = msgspec.json.encode(list(active))
        pairs = (part for pair in changed.items() for part in pair)
        kept = [
            cursor if time_of(cursor) <= at else max(round(at * 1000), 0)
            for at in (legacy.kept_from, min(legacy.kept_from, legacy.healthy_at))
        ]
        trouble = names * (names != b"[]") + legacy.marks
        left = *kept, trouble, legacy.read_until
        snapshot = zstandard.compress(snapshot, 1)
        oldest = self._run(_SAVE, EXPIRY_SECONDS, cursor, snapshot, names, ranks, *left, *pairs)
        self.snapshot_bytes = len(snapshot)
        return time_of(oldest)

    def leave_healthy_past(self, data: bytes) -> None:
        """Also in a full Redis: it is a fraction of the batches that a save has just dropped."""
        self._run(_LEAVE_PAST, data)

    def healthy_past(self) -> bytes:
        return self._redis.hget(self.keys.state, "healthy") or b""

    def unpublished(self) -> dict[str, bytes]:
        flat = self._run(_UNPUBLISHED)
        return {name.decode(): data for name, data in zip(flat[::2], flat[1::2], strict=True)}

    def tracked(self) -> set[str]:
        """The names of the findings that are Active, or on their way to the user."""
        active, *outbox = self._run(_TRACKED)
        return {*msgspec.json.decode(active), *map(bytes.decode, outbox)}

    def published(self, name: str, data: bytes) -> None:
        """Takes the finding out of the outbox, unless it has changed again meanwhile."""
        self._run(_PUBLISHED, name, data)

    def retire(self, cursor: bytes) -> bool:
        """Deletes all of the job, unless a finding is unpublished or another batch has come."""
        if not self._run(_RETIRE, cursor):
            return False
        self._redis.srem(JOBS, encode_job(self.job))
        return True


def renew_all(client: redis.Redis, leases: Sequence[Lease]) -> list[bool]:
    """In one round trip. Says of each whether it is still held."""
    pipeline: Any = client.pipeline(transaction=False)
    for lease in leases:
        arguments = lease.keys.lease, lease._token, lease._milliseconds
        pipeline.execute_command("EVAL", _RENEW, 1, *arguments)  # A cluster's has no `eval`.
    return [reply is not None for reply in pipeline.execute()]
