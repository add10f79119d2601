"""Keeps helpers running, holds their calls to a deadline, and knows each GPU's state.

One helper reads all GPUs. A call that hangs on one GPU is reported and left to wait, because the
others go on and a new helper might hang while it starts. Only when it holds up every GPU is the
helper replaced, by one for the GPU that stuck first and one for the rest.
"""

import select
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpusleuth_agent.collectors.gpu.nvml.helper import Helper
from gpusleuth_agent.nvml_helper.protocol import (
    Address,
    Context,
    Failed,
    Identity,
    Request,
    Sample,
    Started,
    Trouble,
)

DEADLINE_SECONDS = 5.0
RETRY_SECONDS = 30.0  # Between starts, once a few in a row have come to nothing.
_START_DEADLINES = 6  # With no persistence daemon, NVML takes seconds per GPU to start.
_GIVE_UP_DEADLINES = 24
_REQUESTS_PER_SECOND = 2
_QUICK_RESTARTS = 2
_UNDEAD_LIMIT = 3


@dataclass(eq=False)
class Gpu:
    address: Address
    identity: Identity | None = None
    mig: bool = False
    contexts: list[Context] = field(default_factory=list)
    trouble: Trouble | None = None
    error: str = ""
    stuck_call: str | None = None
    unread: bool = True  # Its helper is new, and has yet to send a sample.
    fresh: list[Sample] = field(default_factory=list)  # Those that came in this window.

    @property
    def name(self) -> str:
        return self.identity.uuid if self.identity else f"GPU {self.address}"

    @property
    def is_silent(self) -> bool:
        return bool(self.trouble or self.stuck_call or self.unread)

    def take(self, sample: Sample) -> None:
        self.fresh.append(sample)
        self.identity = sample.identity or self.identity
        self.trouble, self.error, self.stuck_call = sample.trouble, sample.error, None
        self.mig, self.unread = sample.mig, False
        if sample.contexts is not None:
            self.contexts = sample.contexts


class Driver:
    def __init__(self, library: Path) -> None:
        self.library = library
        self.gpus: list[Gpu] = []
        self.failure: str | None = None  # Why NVML would not start.
        self.stuck_call: str | None = None  # One that no single GPU is known to hold up.
        self.crashes = 0  # In a row.
        self.is_open = False
        self.has_answered = False  # For every GPU, at least once since the agent started.
        self._helpers: list[Helper] = []
        self._to_start: list[list[Address] | None] = []
        self._undead: list[Helper] = []
        self._started_at = 0.0
        self._past_cpu_seconds = 0.0

    @property
    def cpu_seconds(self) -> float:
        return self._past_cpu_seconds + sum(h.heartbeat.cpu_seconds for h in self._helpers)

    def open(self) -> None:
        self.is_open, self.gpus, self.crashes, self._to_start = True, [], 0, [None]
        self._start_helpers()

    def close(self, patience: float = 0.0) -> None:
        self.is_open, self._to_start = False, []
        for helper in list(self._helpers):
            self._kill(helper)
        self._undead = [helper for helper in self._undead if not helper.is_gone(patience)]

    def wait_for_first_answers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._helpers and not self.has_answered:
            if not select.select(self._helpers, [], [], max(deadline - time.monotonic(), 0))[0]:
                return
            self._receive(self._helpers[0])

    def update(self) -> None:
        for gpu in self.gpus:
            gpu.fresh = []
        for helper in list(self._helpers):
            self._receive(helper)
        for helper in list(self._helpers):
            self._enforce_deadline(helper)
        self._start_helpers()

    def request(self, request: Request) -> None:
        for helper in self._helpers:
            helper.send(request)

    def _gpu(self, address: Address) -> Gpu:
        for gpu in self.gpus:
            if address in (gpu.address, gpu.identity and gpu.identity.bus_id):
                return gpu
        self.gpus.append(Gpu(address))
        return self.gpus[-1]

    def _receive(self, helper: Helper) -> None:
        for message in helper.receive():
            if isinstance(message, Started):
                self.failure = None
                self.gpus = self.gpus or [Gpu(address) for address in message.addresses]
            elif isinstance(message, Sample):
                gpu = self._gpu(message.address)
                was_unread = gpu.unread
                gpu.take(message)
                if was_unread or not any(other.unread for other in self.gpus):
                    self.stuck_call = None
            elif isinstance(message, Failed):
                self.failure, helper.ended = message.error, True
        self.has_answered |= bool(self.gpus) and all(g.identity or g.trouble for g in self.gpus)
        if helper.ended and self.failure and not self.gpus:
            self.close()
        elif helper.ended:
            self.crashes += 1
            self._replace(helper, helper.addresses)
        elif helper.started and time.monotonic() - self._started_at > 2 * DEADLINE_SECONDS:
            self.crashes = 0

    def _enforce_deadline(self, helper: Helper) -> None:
        deadline = DEADLINE_SECONDS * (1 if helper.started else _START_DEADLINES)
        if helper.unanswered > deadline * _REQUESTS_PER_SECOND:
            self._blame_helper(helper, "its helper process")
            self._replace(helper, helper.addresses)
            return
        calls = sorted(helper.heartbeat.waiting, key=lambda call: call.since_ns)
        ages = [(helper.heartbeat.at_ns - call.since_ns) / 1e9 for call in calls]
        overdue = [call for call, age in zip(calls, ages, strict=True) if age > deadline]
        if not overdue:
            return
        first, addresses = overdue[0], helper.addresses or []
        if len(calls) == len(addresses) > 1 and first.address is not None:
            self._blame_helper(helper, first.name)
            self._replace(helper, [a for a in addresses if a != first.address], [first.address])
            return
        for call in overdue:
            if call.address is None:
                self._blame_helper(helper, call.name)
            else:
                self._gpu(call.address).stuck_call = call.name
        # In case it is the library that is stuck, not the driver.
        if len(calls) >= len(addresses) and ages[0] > DEADLINE_SECONDS * _GIVE_UP_DEADLINES:
            self._replace(helper, helper.addresses)

    def _blame_helper(self, helper: Helper, call: str) -> None:
        if helper.addresses and len(helper.addresses) == 1 < len(self.gpus):
            self._gpu(helper.addresses[0]).stuck_call = call
        else:
            self.stuck_call = call

    def _kill(self, helper: Helper) -> None:
        helper.kill()
        self._helpers.remove(helper)
        self._undead.append(helper)
        self._past_cpu_seconds += helper.heartbeat.cpu_seconds

    def _replace(self, helper: Helper, *groups: list[Address] | None) -> None:
        self._kill(helper)
        for group in groups:
            gpus = [self._gpu(address) for address in group or ()]
            for gpu in gpus:
                gpu.unread = True
            addresses = [gpu.identity.bus_id if gpu.identity else gpu.address for gpu in gpus]
            self._to_start.append(addresses or None)

    def _start_helpers(self) -> None:
        self._undead = [helper for helper in self._undead if not helper.is_gone()]
        too_soon = time.monotonic() - self._started_at < RETRY_SECONDS
        if len(self._undead) >= _UNDEAD_LIMIT or (self.crashes > _QUICK_RESTARTS and too_soon):
            return
        while self._to_start:
            self._started_at = time.monotonic()
            self._helpers.append(Helper(self.library, self._to_start[0]))
            del self._to_start[0]
