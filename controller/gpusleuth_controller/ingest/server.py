"""Takes batches from agents, and acknowledges them once Redis has them. It keeps no batch itself.

A batch that can never be stored is refused in its acknowledgement, and the stream goes on: failing
the stream would make the agent send it again for ever, ahead of every other job's batches. When
Redis is away or the token is refused, the stream does fail, and the agent keeps the batches.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import redis.asyncio
import uvloop

from gpusleuth_controller.ingest.acknowledgements import Acknowledger
from gpusleuth_controller.ingest.appender import Appender
from gpusleuth_controller.ingest.certificate import Certificate
from gpusleuth_controller.ingest.headers import Header, Refused, read_header
from gpusleuth_controller.ingest.identity import Denied, Reviewer
from gpusleuth_controller.ingest.past_placements import PastPlacements
from gpusleuth_controller.ingest.placements import Placements
from gpusleuth_controller.store import keys
from gpusleuth_controller.store.connections import RedisAccess, connect_async
from gpusleuth_controller.store.reads import WRITE_CHECK
from gpusleuth_core.backoff import LONGEST_SECONDS
from gpusleuth_core.batches import Ack, JobId, StackAnswer
from gpusleuth_core.errors import SleuthError
from gpusleuth_core.rates import TokenBucket
from gpusleuth_core.text import printable
from gpusleuth_core.transport import (
    BATCH_BYTES_LIMIT,
    CHANNEL_OPTIONS,
    PING_MS,
    PUSH,
    SERVICE,
    TOKEN_HEADER,
    TOKEN_SCHEME,
    is_loopback,
)
from gpusleuth_core.vitals import Vitals

log = logging.getLogger(__name__)

JOBS_LIMIT = 20_000
# Of one stream. A faster one is slowed down, not refused. The burst is an agent's whole buffer.
BYTES_PER_SECOND, BURST_BYTES = 4 << 20, 32 << 20
# Above the limit, so that a batch just over it gets a refusal that says so.
_MESSAGE_BYTES_LIMIT = 2 * BATCH_BYTES_LIMIT
_LEAST_COST = 4 << 10
_MIRROR_LAG_SECONDS = 2.0
# After an outage of the API server, until the mirror's next try. An agent waits longer than this.
_MIRROR_RETURN_SECONDS = LONGEST_SECONDS + _MIRROR_LAG_SECONDS
_COMPLAINT_SECONDS = 60.0
_STACKS_KEPT_SECONDS = 30
_PAUSE_PER_STREAM, _LONGEST_PAUSE = 0.0002, 0.02

_HAS_ROOM = """
local is_known = redis.call('SISMEMBER', KEYS[1], ARGV[1]) == 1
return is_known or redis.call('SCARD', KEYS[1]) < tonumber(ARGV[2])
"""
_KEEP_STACKS = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
redis.call('EXPIRE', KEYS[2], ARGV[4])
"""
_RETIRED_METHODS = "Push", "PushPacked"
_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.http2.lookahead_bytes", 256 << 10),  # The window, which no probe enlarges.
    ("grpc.http2.min_ping_interval_without_data_ms", PING_MS // 2),
    ("grpc.max_receive_message_length", _MESSAGE_BYTES_LIMIT),
    # An agent has one stream, and opens a new connection for the next.
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_connection_idle_ms", 60_000),
    # Otherwise a second controller on the same port would silently take half of the agents.
    ("grpc.so_reuseport", 0),
)


class Guard(NamedTuple):
    reviewer: Reviewer
    placements: Placements
    is_behind: Callable[[], bool] = lambda: False  # The placements are known to be out of date.
    namespace: str = ""  # Where an agent may report on its node itself.


@dataclass
class _Stream:
    token: str
    rate: TokenBucket = field(default_factory=lambda: TokenBucket(BYTES_PER_SECOND, BURST_BYTES))
    acknowledger: Acknowledger = field(default_factory=Acknowledger)
    jobs: set[JobId] = field(default_factory=set)
    pods: dict[JobId, set[str]] = field(default_factory=dict)  # As noted in Redis.
    # The pods that it was last allowed to report for, and until when that is certain to hold.
    grants: dict[JobId, tuple[frozenset[str], float]] = field(default_factory=dict)
    patient_after: float = 0.0


class Ingest:
    def __init__(self, client: redis.asyncio.Redis, guard: Guard | None = None) -> None:
        self._redis: Any = client
        self._guard, self._past = guard, PastPlacements(client)
        self._appender = Appender(client, self._pause)
        self._complain_at = 0.0
        self.streams = self.denied = self.refused = 0

    async def push(self, _: AsyncIterator[bytes], context: Any) -> None:
        headers = dict(context.invocation_metadata() or ())
        stream = _Stream(headers.get(TOKEN_HEADER, "").removeprefix(TOKEN_SCHEME))
        reader = asyncio.create_task(self._read(stream, context))
        self.streams += 1
        try:
            async for ack in stream.acknowledger:
                await context.write(ack)
        except Denied as denial:
            self._note_denial(context.peer(), denial)
            await context.abort(denial.code, str(denial))
        except redis.RedisError as error:
            self._appender.outage.failed(error)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it cannot store batches")
        finally:
            self.streams -= 1
            reader.cancel()
            stream.acknowledger.close()

    async def _read(self, stream: _Stream, context: Any) -> None:
        failure = None
        try:
            if self._guard:  # Before a stranger's first message is even read.
                await self._guard.reviewer.node_of(stream.token)
            while isinstance(data := await context.read(), bytes):
                try:
                    await self._take(stream, data)
                except Refused as refused:
                    self.refused += 1
                    await stream.acknowledger.refuse(refused.sequence, str(refused))
                if pause := stream.rate.spend(max(len(data), _LEAST_COST)):
                    await asyncio.sleep(pause)
        except Exception as error:
            failure = error
        await stream.acknowledger.settled()
        stream.acknowledger.close(failure)

    async def _take(self, stream: _Stream, data: bytes) -> None:
        """Raises Refused. It hardly ever waits, and least of all for the batch to be stored."""
        header = read_header(data)
        if self._guard:
            await self._authorise(self._guard, stream, header)
        if header.job not in stream.jobs:
            await self._require_room(header)
            stream.jobs.add(header.job)
        if header.stacks:
            await self._keep_stacks(header, header.stacks)
        self._appender.append(header, data, stream.acknowledger)
        if not stream.acknowledger.expect(len(data)):
            await stream.acknowledger.settled()

    async def _keep_stacks(self, header: Header, answer: StackAnswer) -> None:
        its = keys.JobKeys.of(header.job)
        used = its.stack_request, its.stack_answers(answer.request)
        arguments = answer.request, header.node, answer.SerializeToString(), _STACKS_KEPT_SECONDS
        await self._redis.eval(_KEEP_STACKS, len(used), *used, *arguments)

    async def _authorise(self, guard: Guard, stream: _Stream, header: Header) -> None:
        job, pods = header.job, header.pods
        if (node := await guard.reviewer.node_of(stream.token)) != header.node:
            reason = f"the token is of node {node}, not {printable(header.node)}"
            raise Denied(grpc.StatusCode.PERMISSION_DENIED, reason)
        granted, until = stream.grants.get(job, (None, 0.0))
        if (since := time.monotonic()) < until and pods == granted:
            return
        if not pods and job == JobId.of_node(guard.namespace, node):
            return
        # The agent may have heard of a new pod first. Waiting often would delay its other jobs.
        patience = _MIRROR_LAG_SECONDS
        while not (seconds := guard.placements.allowed_for(job, node, pods)):
            patience = _MIRROR_RETURN_SECONDS if guard.is_behind() else patience
            if await self._past.allows(job, node, pods):
                return
            if since < stream.patient_after or time.monotonic() >= since + patience:
                stream.patient_after = time.monotonic() + 5 * _MIRROR_LAG_SECONDS
                reason = f"No MonitoredJob of {job.namespace}/{job.name} has these pods on {node}."
                raise Refused(header.sequence, reason)
            await asyncio.sleep(0.1)
        if not pods <= (noted := stream.pods.setdefault(job, set())):
            await self._past.note(job, node, noted | pods)
            noted |= pods
        stream.grants[job] = pods, since + seconds

    async def _require_room(self, header: Header) -> None:
        job = keys.encode_job(header.job)
        if not await self._redis.eval(_HAS_ROOM, 1, keys.JOBS, job, JOBS_LIMIT):
            reason = f"The controller already has its limit of {JOBS_LIMIT} jobs."
            raise Refused(header.sequence, reason)

    def _pause(self) -> float:
        """With few agents, nothing would gather in it."""
        return min(self.streams * _PAUSE_PER_STREAM, _LONGEST_PAUSE)

    def _note_denial(self, peer: str, denial: Denied) -> None:
        self.denied += 1
        if denial.code is not grpc.StatusCode.UNAVAILABLE and time.monotonic() >= self._complain_at:
            self._complain_at = time.monotonic() + _COMPLAINT_SECONDS
            log.warning("Refused %s (%d so far): %s.", peer, self.denied, denial)

    async def keep_watch(self, vitals: Vitals, stop: threading.Event) -> None:
        """Until `stop` is set, follows what must be known even when no agent is sending."""
        has_redis, appender = False, self._appender
        vitals.ready_when("Redis does not answer, or takes no writes", lambda: has_redis)
        vitals.gauge("ingest_streams", "Agents that are connected.", lambda: self.streams)
        vitals.counter("ingest_streams_denied", "Streams without an identity.", lambda: self.denied)
        vitals.counter("ingest_batches", "Batches stored.", lambda: appender.stored)
        vitals.counter("ingest_bytes", "Their size.", lambda: appender.stored_bytes)
        vitals.counter("ingest_batches_refused", "Batches refused.", lambda: self.refused)
        beat = vitals.heartbeat("ingest")
        vitals.started()
        while not stop.is_set():
            beat()
            if self._guard:
                self._guard.placements.follow()
            try:
                has_redis = bool(await self._redis.eval(*WRITE_CHECK))
            except redis.RedisError:
                has_redis = False
            await asyncio.to_thread(stop.wait, 1)


async def _turn_away(_: AsyncIterator[bytes], context: Any) -> None:
    advice = "upgrade the agents with the controller"
    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"this agent is too old; {advice}")


def _handler(ingest: Ingest) -> Any:
    streaming: Any = grpc.stream_stream_rpc_method_handler
    methods = dict.fromkeys(_RETIRED_METHODS, streaming(_turn_away))
    methods[PUSH] = streaming(ingest.push, None, Ack.SerializeToString)
    return grpc.method_handlers_generic_handler(SERVICE, methods)


def _listen(server: Any, address: str, credentials: grpc.ServerCredentials | None) -> None:
    try:
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        advice = "choose a free port on one of this machine's addresses with --listen"
        raise SleuthError(f"Cannot listen on {address}; {advice}.") from error


def serve(
    redis_url: RedisAccess | str,
    address: str,
    stop: threading.Event,
    *,
    tls_dir: Path | None = None,
    guard: Guard | None = None,
    vitals: Vitals | None = None,
) -> None:
    async def serving() -> None:
        async with connect_async(redis_url) as client:
            ingest = Ingest(client, guard)
            server = grpc.aio.server(handlers=[_handler(ingest)], options=_OPTIONS)
            _listen(server, address, credentials)
            await server.start()
            if not (guard or is_loopback(address)):
                advice = "set --tls-dir and --agent-account"
                log.warning("Whoever can connect to %s is believed; %s.", address, advice)
            log.info("The controller takes batches on %s%s.", address, " over TLS" * bool(tls_dir))
            try:
                await ingest.keep_watch(vitals or Vitals(), stop)
            finally:
                await server.stop(grace=None)

    credentials = Certificate(tls_dir).credentials(stop) if tls_dir else None
    if credentials or not tls_dir:
        uvloop.run(serving())
