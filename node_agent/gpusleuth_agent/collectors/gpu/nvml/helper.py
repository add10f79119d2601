"""The agent's end of one helper process. Nothing here ever waits for it."""

import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from gpusleuth_agent import nvml_helper
from gpusleuth_agent.nvml_helper.protocol import (
    Address,
    Heartbeat,
    Message,
    Request,
    Sample,
    Started,
)

log = logging.getLogger(__name__)

_decode = msgspec.json.Decoder[Message](Message).decode


class Helper:
    def __init__(self, library: Path, addresses: list[Address] | None) -> None:
        self.addresses = addresses
        self.started = False
        self.ended = False
        self.heartbeat = Heartbeat(0, 0.0, [])
        self.unanswered = 0  # Requests, not seconds: a pause of the whole node is not its fault.
        self._unfinished = b""
        arguments = [str(library), msgspec.json.encode(addresses).decode()]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", nvml_helper.__name__, *arguments],
            bufsize=0,
            env={**os.environ, "MALLOC_ARENA_MAX": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)

    def fileno(self) -> int:
        return self._output.fileno()

    def send(self, request: Request) -> None:
        self.unanswered += 1
        with suppress(BlockingIOError, BrokenPipeError):  # Silence or its end will show.
            os.write(self._input.fileno(), msgspec.json.encode(request) + b"\n")

    def receive(self) -> list[Message]:
        data = self._unfinished
        with suppress(BlockingIOError):
            while more := os.read(self.fileno(), 1 << 16):
                data += more
            self.ended = True
        *lines, self._unfinished = data.split(b"\n")
        messages = [_decode(line) for line in lines]
        for message in messages:
            if isinstance(message, Heartbeat):
                self.heartbeat, self.unanswered = message, 0
            elif isinstance(message, Started):
                self.addresses, self.started = message.addresses, True
                self._no_longer_waiting(None)
            elif isinstance(message, Sample):
                self._no_longer_waiting(message.address)
        return messages

    def _no_longer_waiting(self, address: Address | None) -> None:
        self.heartbeat.waiting = [c for c in self.heartbeat.waiting if c.address != address]

    def kill(self) -> None:
        """A process that is stuck in the driver dies only when the call returns."""
        self._process.kill()
        self._input.close()
        self._output.close()

    def is_gone(self, timeout: float = 0.0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode is not None
