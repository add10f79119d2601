"""Adds batches to their jobs' streams, those of many agents in each round trip to Redis.

Redis logs every write, so a batch causes just one: its entry. The stream's expiry and bounds are
seen to only now and then.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import redis
import redis.asyncio

from gpusleuth_controller.ingest.acknowledgements import Acknowledger, Requests
from gpusleuth_controller.ingest.headers import Header
from gpusleuth_controller.store import keys
from gpusleuth_core.backoff import Backoff
from gpusleuth_core.batches import JobId

log = logging.getLogger(__name__)

# Each job has three keys, and as arguments a count and that many batches. The reply has a row only
# for a job that failed or has requests. Each entry has the job's bytes so far, so the first and
# the last give the stream's size.
_APPEND = """
local entries, age, expiry, least, most = unpack(ARGV, 1, 5)
local now = redis.call('TIME')
now = now[1] * 1000 + math.floor(now[2] / 1000)
local function whole(number) return string.format('%d', number) end
local function time_of(id) return tonumber(string.match(id, '^%d+')) end
local function total_of(fields)
  for i = 3, #fields, 2 do if fields[i] == 'total' then return tonumber(fields[i + 1]) end end
end

local function shed(batches, total, size)
  local memory = redis.pcall('INFO', 'memory')
  local all = type(memory) == 'string' and tonumber(string.match(memory, 'maxmemory:(%d+)')) or 0
  local budget = all > 0 and math.max(all / 4, tonumber(least)) or tonumber(most)
  while true do
    local first = redis.call('XRANGE', batches, '-', '+', 'COUNT', 1)[1][2]
    local length, before = redis.call('XLEN', batches), total_of(first)
    local held = before and total - before + #first[2] or length * size
    if held <= budget or length == 1 then break end
    redis.call('XTRIM', batches, 'MAXLEN', length - math.ceil(length / 32))
  end
end

local function append(batches, from, to)
  local last = redis.call('XREVRANGE', batches, '+', '-', 'COUNT', 1)[1]
  local before, last_at = last and total_of(last[2]) or 0, last and time_of(last[1]) or 0
  -- Ids never fall, so they stop telling the time when the clock is set back.
  local total, id, stamp = before, nil, last_at > now and {'at', whole(now)} or {}
  for i = from, to do
    total = total + #ARGV[i]
    id = redis.call('XADD', batches, '*', 'batch', ARGV[i], 'total', whole(total), unpack(stamp))
  end
  if math.floor(time_of(id) / 60000) ~= math.floor(last_at / 60000) then
    redis.call('XTRIM', batches, 'MINID', whole(time_of(id) - age))
    redis.call('EXPIRE', batches, expiry)
  end
  if redis.call('XLEN', batches) > tonumber(entries) then
    redis.call('XTRIM', batches, 'MAXLEN', '~', entries)
  end
  if total % (least / 16) < total - before then shed(batches, total, #ARGV[to]) end
end

local rows, at = {}, 6
for job = 0, #KEYS / 3 - 1 do
  local count = tonumber(ARGV[at])
  local is_stored, failure = pcall(append, KEYS[3 * job + 1], at + 1, at + count)
  local asked = redis.call('MGET', KEYS[3 * job + 2], KEYS[3 * job + 3])
  if not is_stored then
    table.insert(rows, {job, type(failure) == 'table' and failure.err or tostring(failure)})
  elseif asked[1] or asked[2] then
    table.insert(rows, {job, false, asked[1], asked[2]})
  end
  at = at + count + 1
end
return rows
"""
# A job's stream may take a quarter of Redis's maxmemory, and no less than the first of these. The
# second holds where Redis has no limit, or does not tell it.
LEAST_BUDGET, DEFAULT_BUDGET = 64 << 20, 1 << 30
# Workers trim what they have diagnosed. These bounds matter only while none is keeping up.
STREAM_ENTRIES_LIMIT = 1_000_000
_STREAM_MS_LIMIT = 600_000
# Redis serves nobody else during a script, and lets one that has begun run past its maxmemory.
_MOST_BYTES_AT_ONCE = 1 << 20

_Waiting = tuple[Header, bytes, Acknowledger]
_Outcomes = dict[JobId, Requests | Exception]  # A job that is left out was simply stored.


class Appender:
    def __init__(self, client: Any, pause: Callable[[], float]) -> None:
        """`pause` gives the seconds for which batches gather."""
        self._redis, self._pause = client, pause
        self._is_sharded = isinstance(client, redis.asyncio.RedisCluster)
        self._waiting: deque[_Waiting] = deque()
        self._task: asyncio.Task[None] | None = None
        self.outage = Backoff(log, "Storing batches")
        self.stored = self.stored_bytes = 0

    def append(self, header: Header, data: bytes, acknowledger: Acknowledger) -> None:
        """The acknowledger is told once Redis has the batch, or is closed with the failure."""
        self._waiting.append((header, data, acknowledger))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write_all())

    async def _write_all(self) -> None:
        is_behind = False
        while self._waiting:
            if not is_behind:
                await asyncio.sleep(self._pause())
            some = self._take()
            is_behind = bool(self._waiting)
            try:
                self._settle(some, await self._write(some) if some else {})
            except Exception as error:
                # The others would each wait out a timeout of their own.
                for _, _, acknowledger in (*some, *self._waiting):
                    acknowledger.close(error)
                self._waiting.clear()

    def _take(self) -> list[_Waiting]:
        some, size = [], 0
        while self._waiting and size < _MOST_BYTES_AT_ONCE:
            _, data, acknowledger = waiting = self._waiting.popleft()
            if not acknowledger.failure:  # Or it would be stored ahead of the one that failed.
                some.append(waiting)
                size += len(data)
        return some

    def _settle(self, some: Sequence[_Waiting], outcomes: _Outcomes) -> None:
        before = self.stored
        for header, data, acknowledger in some:
            if isinstance(outcome := outcomes.get(header.job), Exception):
                acknowledger.close(outcome)
            else:
                self.stored, self.stored_bytes = self.stored + 1, self.stored_bytes + len(data)
                acknowledger.stored(header, len(data), outcome)
        if self.stored > before:
            self.outage.succeeded()

    async def _write(self, some: Sequence[_Waiting]) -> _Outcomes:
        batches: dict[JobId, list[bytes]] = {}
        for header, data, _ in some:
            batches.setdefault(header.job, []).append(data)
        calls = [[job] for job in batches] if self._is_sharded else [list(batches)]
        pipeline = self._redis.pipeline(transaction=False)
        for jobs in calls:
            pipeline.execute_command("EVAL", _APPEND, *_arguments(jobs, batches))
        # Every time, so that an emptied Redis learns of the jobs again.
        pipeline.sadd(keys.JOBS, *map(keys.encode_job, batches))
        # The client's own error would quote the command, and with it the batches.
        *replies, listed = await pipeline.execute(raise_on_error=False)
        if isinstance(replies[0], redis.exceptions.ClusterCrossSlotError) and not self._is_sharded:
            self._is_sharded = True  # Shards behind a proxy.
            return await self._write(some)
        if isinstance(listed, Exception):
            return dict.fromkeys(batches, listed)
        outcomes: _Outcomes = {}
        for jobs, reply in zip(calls, replies, strict=True):
            if isinstance(reply, Exception):
                outcomes |= dict.fromkeys(jobs, reply)
            else:
                outcomes |= {jobs[number]: _outcome(*row) for number, *row in reply}
        return outcomes


def _arguments(jobs: Sequence[JobId], batches: dict[JobId, list[bytes]]) -> list[bytes | int]:
    arguments: list[bytes | int] = [3 * len(jobs)]
    for job in jobs:
        arguments += _keys_of(job)
    arguments += STREAM_ENTRIES_LIMIT, _STREAM_MS_LIMIT, keys.EXPIRY_SECONDS
    arguments += LEAST_BUDGET, DEFAULT_BUDGET
    for job in jobs:
        arguments += b"%d" % len(batches[job]), *batches[job]
    return arguments


@lru_cache(maxsize=keys.CACHED_JOBS)
def _keys_of(job: JobId) -> tuple[bytes, ...]:
    its = keys.JobKeys.of(job)
    return its.batches.encode(), its.kernel_requests.encode(), its.stack_request.encode()


def _outcome(
    failure: bytes | None, kernels: bytes | None = None, stacks: bytes | None = None
) -> Requests | Exception:
    if failure is not None:
        return redis.ResponseError(failure.decode(errors="replace"))
    try:
        pids = msgspec.json.decode(kernels, type=dict[str, list[int]]) if kernels else {}
        return Requests(pids, int(stacks or 0))
    except (msgspec.DecodeError, ValueError):
        return Requests({}, 0)
