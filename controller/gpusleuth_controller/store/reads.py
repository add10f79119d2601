"""Reads of Redis that span jobs, and need no lease."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import msgspec
import redis

from gpusleuth_controller.store.keys import JOBS, WORKERS, JobKeys, decode_job
from gpusleuth_core.batches import JobId

# Shared equally among the jobs, so that one job's backlog does not hold up the others.
_ENTRIES_PER_READ = 2000
_LEAST_SHARE = 32
_POLL_SECONDS = 0.1
# A replica, or a server that cannot save, refuses any script that might write. The key finds it.
WRITE_CHECK = "#!lua flags=allow-oom\nreturn 1", 1, WORKERS


def time_of(entry_id: bytes) -> float:
    return int(entry_id.partition(b"-")[0]) / 1000


class Entry(NamedTuple):
    id: bytes
    data: bytes
    # The same as in the id, unless Redis's clock has been set back: ids never fall.
    stamp_ms: int = 0
    total: int = 0  # Bytes of the job's batches, up to and with this one.

    @classmethod
    def of(cls, entry_id: bytes, fields: Mapping[bytes, bytes]) -> Self:
        stamp = fields.get(b"at") or entry_id.partition(b"-")[0]
        return cls(entry_id, fields.get(b"batch", b""), int(stamp), int(fields.get(b"total", 0)))

    @property
    def arrived_at(self) -> float:
        return self.stamp_ms / 1000 or time_of(self.id)


class Store:
    def __init__(self, client: redis.Redis) -> None:
        self.redis: Any = client
        self._is_sharded = isinstance(client, redis.RedisCluster)

    def now(self) -> float:
        """The clock that stamps the batches, and so the one that diagnosis must tick by."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)

    def check_writable(self) -> None:
        self.redis.eval(*WRITE_CHECK)

    def jobs(self) -> set[JobId]:
        jobs = set()
        for member in self.redis.smembers(JOBS):
            with suppress(msgspec.DecodeError):
                jobs.add(decode_job(member))
        return jobs

    def unleased(self, jobs: Iterable[JobId]) -> list[JobId]:
        jobs, pipeline = list(jobs), self.redis.pipeline(transaction=False)
        for job in jobs:
            pipeline.exists(JobKeys.of(job).lease)
        return [job for job, leased in zip(jobs, pipeline.execute(), strict=True) if not leased]

    def ranks(self, jobs: Iterable[JobId]) -> dict[JobId, int]:
        """As last saved, or 0."""
        jobs, pipeline = list(jobs), self.redis.pipeline(transaction=False)
        for job in jobs:
            pipeline.hget(JobKeys.of(job).state, "ranks")
        return {job: int(count or 0) for job, count in zip(jobs, pipeline.execute(), strict=True)}

    def read(self, cursors: Mapping[str, bytes], seconds: float) -> dict[str, list[Entry]]:
        """What each stream has after its cursor. Waits if none has anything."""
        share = max(_ENTRIES_PER_READ // len(cursors), _LEAST_SHARE)
        if not self._is_sharded:
            try:
                streams = self.redis.xread(cursors, share, round(seconds * 1000)) or ()
                return {key.decode(): [Entry.of(*e) for e in entries] for key, entries in streams}
            except redis.exceptions.ClusterCrossSlotError:  # Shards behind a proxy.
                self._is_sharded = True
        pipeline = self.redis.pipeline(transaction=False)
        for key, cursor in cursors.items():
            pipeline.xrange(key, b"(" + cursor, count=share)
        replies = zip(cursors, pipeline.execute(), strict=True)
        found = {
            key: [Entry.of(*entry) for entry in entries] for key, entries in replies if entries
        }
        time.sleep(0 if found else min(seconds, _POLL_SECONDS))
        return found

    def read_on(self, key: str, entries: list[Entry]) -> list[Entry]:
        """What follows these, if there may be more: a large job outruns any equal share."""
        if len(entries) < _LEAST_SHARE:
            return []
        more = self.redis.xrange(key, b"(" + entries[-1].id, count=_ENTRIES_PER_READ)
        return [Entry.of(*entry) for entry in more]

    def request_kernels(self, job: JobId, pids: Mapping[str, list[int]], seconds: float) -> None:
        """Unfenced: at worst, a worker that has lost the job asks for a window too many."""
        key = JobKeys.of(job).kernel_requests
        with suppress(redis.OutOfMemoryError):
            self.redis.set(key, msgspec.json.encode(pids), px=round(seconds * 1000))

    def tracked_findings(self) -> set[tuple[str, str]]:
        """The namespace and name of each finding that is Active, or on its way to the user."""
        jobs, pipeline = list(self.jobs()), self.redis.pipeline(transaction=False)
        for job in jobs:
            keys = JobKeys.of(job)
            # In this order, a finding that resolves in between is seen twice instead of never.
            pipeline.hget(keys.state, "active")
            pipeline.hkeys(keys.outbox)
        replies = pipeline.execute()
        return {
            (job.namespace, name)
            for job, active, outbox in zip(jobs, replies[::2], replies[1::2], strict=True)
            for name in (*msgspec.json.decode(active or b"[]"), *map(bytes.decode, outbox))
        }
