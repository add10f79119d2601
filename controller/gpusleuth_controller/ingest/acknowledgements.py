"""What one agent is told of its batches, and when.

An acknowledgement covers every earlier batch of its stream. Sending one costs about as much as
receiving a batch, so it waits for a few batches unless the agent needs it now.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import NamedTuple

from gpusleuth_controller.ingest.headers import Header
from gpusleuth_core.batches import Ack, StackRequest
from gpusleuth_core.transport import MOST_UNACKNOWLEDGED

ACK_SECONDS = 2.0
_MOST_UNSTORED_BYTES = 256 << 10


class Requests(NamedTuple):
    """What is wanted of a job's agents."""

    kernels: dict[str, list[int]]  # Pids, by node.
    stacks: int


class Acknowledger:
    """It must hear of each batch's fate in the order in which the batches came."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._unstored_bytes = 0
        self._unacknowledged = self._sequence = 0  # How many are stored, and the last of them.
        self._acks: deque[Ack] = deque()
        self._timer: asyncio.Handle | None = None
        self._is_new, self._is_closed = True, False
        self._has_news, self._has_progressed = asyncio.Event(), asyncio.Event()

    def expect(self, size: int) -> bool:
        """Says whether there is room for more. If not, the reader must await `settled`."""
        self._unstored_bytes += size
        return self._unstored_bytes < _MOST_UNSTORED_BYTES and len(self._acks) < MOST_UNACKNOWLEDGED

    def stored(self, header: Header, size: int, requests: Requests | None) -> None:
        if self._is_closed:
            return
        self._unstored_bytes -= size
        self._unacknowledged, self._sequence = self._unacknowledged + 1, header.sequence
        self._has_progressed.set()
        # The first tells the agent that its outage is over.
        if (ack := requests and _asking(header, requests)) or self._is_new:
            self._acknowledge(ack)
        elif header.is_urgent or self._unacknowledged >= MOST_UNACKNOWLEDGED // 2:
            self._acknowledge_in(0)  # After the others of the same write.
        elif self._timer is None:
            self._acknowledge_in(ACK_SECONDS)

    async def settled(self) -> None:
        """Waits until Redis has every batch so far, and the acknowledgements due have gone."""
        while self._unstored_bytes or self._acks:
            self._has_progressed.clear()
            await self._has_progressed.wait()

    async def refuse(self, sequence: int, reason: str) -> None:
        await self.settled()
        if not self._is_closed:
            self._acknowledge()
            self._send(Ack(sequence=sequence, refusal=reason))

    def close(self, failure: BaseException | None = None) -> None:
        """Acknowledges what is stored, and nothing from now on: it would cover a lost batch."""
        if not self._is_closed:
            self._acknowledge()
            self._has_news.set()
        self._is_closed, self.failure = True, self.failure or failure

    async def __aiter__(self) -> AsyncIterator[Ack]:
        """Ends when it is closed, with the failure if there was one."""
        while not self._is_closed or self._acks:
            await self._has_news.wait()
            while self._acks:
                yield self._acks.popleft()
            self._has_news.clear()
            self._has_progressed.set()
        if self.failure:
            raise self.failure

    def _acknowledge_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._acknowledge)

    def _acknowledge(self, ack: Ack | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        if self._unacknowledged:
            self._send(ack or Ack(sequence=self._sequence))
        self._timer, self._unacknowledged, self._is_new = None, 0, False

    def _send(self, ack: Ack) -> None:
        self._acks.append(ack)
        self._has_news.set()


def _asking(header: Header, requests: Requests) -> Ack | None:
    pids, answered = requests.kernels.get(header.node), header.stacks and header.stacks.request
    wants_stacks = requests.stacks not in (0, answered)
    if not (pids or wants_stacks):
        return None
    stacks = StackRequest(job=header.job.message(), id=requests.stacks) if wants_stacks else None
    return Ack(sequence=header.sequence, kernel_pids=pids, stacks=stacks)
