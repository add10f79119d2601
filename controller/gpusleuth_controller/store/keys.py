"""Where things are in Redis.

A job's keys share a hash tag, so Redis Cluster keeps them in one slot and a script may touch
them together. Keys and fields may be added, but a change to one needs a new version in the prefix.
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple, Self

import msgspec

from gpusleuth_core.batches import JobId

PREFIX = "gpusleuth:v1"
JOBS = f"{PREFIX}:jobs"  # A set of every job that has keys, each as JSON.
WORKERS = f"{PREFIX}:workers"  # A hash: each replica's load, and until when that holds.
# A backstop: a worker deletes a job's keys when the job ends.
EXPIRY_SECONDS = 7 * 24 * 3600
CACHED_JOBS = 32768  # More than one Redis may have.


class JobKeys(NamedTuple):
    """In the order in which the scripts take them."""

    lease: str  # The token of the worker that holds the job.
    batches: str  # A stream. Each entry has a batch, and the bytes of all the job's so far.
    state: str  # A hash: the snapshot, its last batch, its Active findings, the number of ranks.
    outbox: str  # A hash: findings that the API server has yet to take, by name.

    @classmethod
    def of(cls, job: JobId) -> Self:
        return cls(*_keys(job))

    @property
    def past(self) -> str:
        """What `batches` held at the start of the job's latest incidents, stops and gaps."""
        return f"{self.batches}:past"

    @property
    def pods(self) -> str:
        """A hash: by node, the pods that its agent was last allowed to report for, and when."""
        return f"{self.state}:pods"

    @property
    def kernel_requests(self) -> str:
        """JSON: by node, the pids of which a kernel window is wanted. It expires in seconds."""
        return f"{self.state}:kernel-requests"

    @property
    def stack_request(self) -> str:
        """The id of the request for stacks that agents are to answer. It expires in seconds."""
        return f"{self.state}:stack-request"

    def stack_answers(self, request: int) -> str:
        """A hash: by node, its StackAnswer. So does this."""
        return f"{self.state}:stack-answers:{request}"


@lru_cache(maxsize=CACHED_JOBS)
def _keys(job: JobId) -> tuple[str, ...]:
    tag = hashlib.sha256(encode_job(job)).hexdigest()[:24]  # A job's name may hold braces.
    return tuple(f"{PREFIX}:{{{tag}}}:{field}" for field in JobKeys._fields)


@lru_cache(maxsize=CACHED_JOBS)
def encode_job(job: JobId) -> bytes:
    return msgspec.json.encode(job)


@lru_cache(maxsize=CACHED_JOBS)
def decode_job(data: bytes) -> JobId:
    return msgspec.json.decode(data, type=JobId)
