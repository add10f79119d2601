"""Streams batches to the controller, from a thread, so that an outage never delays a measurement.

A batch stays in the backlog until it is acknowledged, and every new stream starts with the oldest
one there. Acknowledgements are cumulative and take up to two seconds, so after a failure the
controller gets a few batches twice, and diagnosis ignores the second.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Self

import grpc

from gpusleuth_agent.cluster.backlog import Backlog
from gpusleuth_agent.cluster.credentials import Credentials
from gpusleuth_core.backoff import Backoff
from gpusleuth_core.batches import Ack, Batch, JobId
from gpusleuth_core.errors import SleuthError
from gpusleuth_core.transport import BATCH_BYTES_LIMIT, MOST_UNACKNOWLEDGED, PUSH_METHOD

log = logging.getLogger(__name__)

# A new stream takes the current token and CA, and may reach a replica that was added meanwhile.
STREAM_SECONDS = 600.0
# A controller that is frozen or cut off gives no error for a long time.
ANSWER_SECONDS = 10.0
_WAITED_FIELD_BYTES = 6
_POLL_SECONDS = 0.5
_FLUSH_SECONDS = 2.0
_LOSS_REPORT_SECONDS = 60.0
_MOST_KERNEL_PIDS = 1024


class _Stream:
    """One connection's share of the backlog."""

    def __init__(self, backlog: Backlog, closed: threading.Event) -> None:
        self._backlog, self._closed = backlog, closed
        self._room = threading.Semaphore(MOST_UNACKNOWLEDGED)
        self._unanswered: deque[int] = deque()
        self._answered_at = time.monotonic()
        self.ended = threading.Event()
        self.is_finished = self.is_unanswered = False

    def outgoing(self) -> Iterator[bytes]:
        """When it ends, the controller acknowledges the rest at once."""
        sequence, until = 0, time.monotonic() + random.uniform(0.5, 1) * STREAM_SECONDS
        while not (self.ended.is_set() or self._closed.is_set() or self.is_finished):
            entry = self._backlog.next_after(sequence, _POLL_SECONDS)
            if entry and self._room.acquire(timeout=_POLL_SECONDS):
                sequence, waited = entry.sequence, time.monotonic() - entry.added_at
                self._unanswered.append(sequence)
                # Protocol buffers that are joined read as one, so the batch need not be unpacked.
                lateness = Batch(waited_ms=round(min(waited, 1e6) * 1000) * (waited >= 1))
                yield entry.data + lateness.SerializeToString()
            self.is_finished = time.monotonic() >= until or (not entry and self._backlog.is_sealed)

    def answered(self, sequence: int) -> list[int]:
        """Gives the batches that an acknowledgement settles."""
        self._answered_at, settled = time.monotonic(), []
        while self._unanswered and self._unanswered[0] <= sequence:
            settled.append(self._unanswered.popleft())
            self._room.release()
        return settled

    def await_answers(self, cancel: Callable[[], object]) -> None:
        while not self.ended.wait(_POLL_SECONDS):
            if not self._backlog:
                self._answered_at = time.monotonic()
            self.is_unanswered = time.monotonic() - self._answered_at > ANSWER_SECONDS
            if self.is_unanswered or self._closed.is_set():
                cancel()
                return


class Uplink:
    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        self._address, self._credentials = address, credentials or Credentials()
        self.backlog = Backlog()
        self.delivered = self.refused = 0
        self._refusal = ""
        self._reported_losses = 0
        self._report_at = 0.0
        self._kernel_pids: deque[int] = deque(maxlen=_MOST_KERNEL_PIDS)
        self._stack_requests: dict[JobId, int] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="uplink", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.backlog.seal()
        if not self.backlog.wait_empty(_FLUSH_SECONDS):
            log.warning("Stopping with %d batches not delivered.", len(self.backlog))
        self._closed.set()
        self._thread.join(_FLUSH_SECONDS)

    def send(self, batch: Batch) -> None:
        data, now = batch.SerializeToString(), time.monotonic()
        if len(data) + _WAITED_FIELD_BYTES > BATCH_BYTES_LIMIT:
            # It would break every stream that carried it, and so hold up all the others.
            self._count_refusal(f"A batch of {len(data)} bytes is over the limit.")
        else:
            self.backlog.add(batch.sequence, data, now, JobId.of(batch))
        losses = self.backlog.dropped + self.refused
        if losses > self._reported_losses and now >= self._report_at:
            self._reported_losses, self._report_at = losses, now + _LOSS_REPORT_SECONDS
            counts = f"{self.backlog.dropped} dropped from a full buffer, {self.refused} refused"
            log.warning("Batches lost since the start: %s. %s", counts, self._refusal)

    def take_kernel_pids(self) -> set[int]:
        """The ranks of which the controller has asked for a kernel window since the last call."""
        return {self._kernel_pids.popleft() for _ in range(len(self._kernel_pids))}

    def take_stack_requests(self) -> dict[JobId, int]:
        """One that is lost between the threads comes again with the next acknowledgement."""
        requests, self._stack_requests = self._stack_requests, {}
        return requests.copy()

    def _count_refusal(self, reason: str) -> None:
        self.refused += 1
        self._refusal = reason

    def _run(self) -> None:
        backoff = Backoff(log, f"Sending to the controller at {self._address}")
        while not self._closed.is_set():
            # An agent with nothing to say does not connect.
            if self.backlog.next_after(0, _POLL_SECONDS):
                failure = self._stream(backoff)
                if failure and not self._closed.is_set():
                    self._closed.wait(backoff.failed(failure))
            elif self.backlog.is_sealed:
                return

    def _stream(self, backoff: Backoff) -> str:
        """Returns why the stream failed, if it did."""
        stream = _Stream(self.backlog, self._closed)
        try:
            with self._credentials.channel(self._address) as channel:
                push = channel.stream_stream(PUSH_METHOD, bytes, Ack.FromString)
                acks = push(stream.outgoing(), metadata=self._credentials.headers())
                threading.Thread(
                    target=stream.await_answers, args=[acks.cancel], daemon=True
                ).start()
                for ack in acks:
                    backoff.succeeded()
                    self._take(ack, stream.answered(ack.sequence))
        except SleuthError as error:
            return str(error)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return "it is too old for this agent; upgrade the controller with the agents"
            return "it does not answer" if stream.is_unanswered else error.details() or "no reason"
        finally:
            stream.ended.set()
        return "" if stream.is_finished else "the controller closed the stream"

    def _take(self, ack: Ack, settled: list[int]) -> None:
        if ack.refusal:
            self._count_refusal(ack.refusal)
        self.delivered += len(settled) - bool(ack.refusal and settled)
        self._kernel_pids.extend(ack.kernel_pids)
        if ack.HasField("stacks"):
            self._stack_requests[JobId.of(ack.stacks)] = ack.stacks.id
        for sequence in settled:
            self.backlog.remove(sequence)
