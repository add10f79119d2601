"""Makes one RAS query, from inside a process's network namespace."""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from gpusleuth_agent.collectors.comms.nccl.ras import listeners
from gpusleuth_agent.discovery import network_namespaces
from gpusleuth_core import ras
from gpusleuth_core.ras import NoAnswer, Refused, Status

LARGEST_ANSWER = 2 << 20
# RAS waits this long for each peer, and up to 5 s more for those that relay for others.
_PEER_TIMEOUT_SECONDS = 2
DEADLINE_SECONDS = 12.0
# When a member is missing, these releases lose their place in the data that they have gathered and
# read beyond it, inside the job's process. That is just when they would be asked.
UNSAFE_VERSIONS = range(22600, 22900)
UNSAFE_RELEASE = ("a query could crash this release of NCCL", "use NCCL 2.29 or later")


class _TooLarge(NoAnswer):
    pass


class _Conversation:
    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection, self._deadline = connection, deadline

    def _receive(self, most: int) -> bytes:
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(remaining)
        return self._connection.recv(most)

    def ask(self, command: str) -> bytes:
        """Sends a command whose answer is one short line."""
        self._connection.sendall(f"{command}\n".encode())
        line = b""
        while not line.endswith(b"\n") and len(line) < 256 and (piece := self._receive(256)):
            line += piece
        return line

    def status(self) -> bytes:
        self._connection.sendall(b"STATUS\n")
        answer = bytearray()
        while piece := self._receive(1 << 16):
            answer += piece
            if len(answer) > LARGEST_ANSWER:
                raise _TooLarge("the answer was too large")
        return bytes(answer)


def _ask(host: str, port: int, as_json: bool, deadline: float) -> Status:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        connection.connect((host, port))
        server = _Conversation(connection, deadline)
        if not server.ask("CLIENT PROTOCOL 2").startswith(b"SERVER PROTOCOL "):
            raise NoAnswer("what listens on the port is not RAS")
        server.ask(f"TIMEOUT {_PEER_TIMEOUT_SECONDS}")
        if as_json and server.ask("SET FORMAT json") == b"OK\n":  # From NCCL 2.28.7.
            return ras.from_json(server.status())
        return ras.from_text(server.status())


def query(
    pid: int, port: int, job_pids: Sequence[int], versions: Sequence[int | None], as_json: bool
) -> Status | None:
    """None where the job has no RAS there. Raises NoAnswer.

    This moves the calling thread to the process's network for good, so give it one of its own.
    """
    deadline = time.monotonic() + DEADLINE_SECONDS
    try:
        with open(f"/proc/{pid}/ns/net", "rb") as namespace:
            network_namespaces.enter(namespace.fileno())
        if (host := listeners.own_address(port, job_pids)) is None:
            return None
        if any(version is None or version in UNSAFE_VERSIONS for version in versions):
            raise Refused(*UNSAFE_RELEASE)
        status = None
        if as_json:
            with suppress(_TooLarge):  # The text form grows only with the trouble.
                status = _ask(host, port, True, deadline)
        status = status or _ask(host, port, False, deadline)
        # Another job may have begun to listen between the look and the connection.
        return status if listeners.own_address(port, job_pids) else None
    except FileNotFoundError:
        return None
    except TimeoutError:
        raise NoAnswer("it did not answer in time") from None
    except OSError as error:
        raise NoAnswer(f"the connection failed ({error.strerror})") from None
