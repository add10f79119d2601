"""Agents' gRPC streams: a TLS connection and a token each, as real agents have.

They write their own HTTP/2 frames. With grpcio, or even with an HTTP/2 library, the senders would
take more of the machine than the controller does.
"""

import selectors
import socket
import ssl
import struct
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from h2.connection import H2Connection

from gpusleuth_core.batches import Ack, FeatureBatch
from gpusleuth_core.columns.summariser import Summariser
from gpusleuth_core.transport import PUSH_METHOD, TOKEN_HEADER, TOKEN_SCHEME

_PREFIX = struct.Struct(">BI")  # Whether a message is compressed, and its length.
_FRAME = struct.Struct(">IBI")  # Its length and type, its flags, and its stream.
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ACK = _END_STREAM = 1
_CONNECTION, _STREAM = 0, 1
_INITIAL_WINDOW_SETTING, _DEFAULT_WINDOW, _LONGEST_FRAME = 4, 65_535, 16_384
_TCP_BYTES = struct.Struct("120xQQ")  # Of tcp_info: those acknowledged, and those received.


class Message(NamedTuple):
    due: float  # Seconds into the run.
    node: str
    sequence: int
    data: bytes


def messages_of(batches: Iterable[tuple[float, FeatureBatch]]) -> Iterator[Message]:
    """One node's batches, in order and each after its time, as its agent would send them."""
    agent = Summariser()
    for due, window in batches:
        batch = agent.summarise(window)
        yield Message(due, batch.node, batch.sequence, batch.SerializeToString())


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _opening(token: str) -> bytes:
    http = H2Connection()
    http.initiate_connection()
    headers = {
        ":method": "POST",
        ":scheme": "https",
        ":authority": "127.0.0.1",
        ":path": PUSH_METHOD,
        "te": "trailers",
        "content-type": "application/grpc",
        TOKEN_HEADER: TOKEN_SCHEME + token,
    }
    http.send_headers(_STREAM, list(headers.items()))
    return http.data_to_send()


class _Agent:
    """It never reopens its own window, which holds hours of acknowledgements."""

    def __init__(self, port: int, trust: ssl.SSLContext, token: str, waits: list[float]) -> None:
        plain = socket.create_connection(("127.0.0.1", port), timeout=120)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = trust.wrap_socket(plain, server_hostname="127.0.0.1")
        self.socket.sendall(_opening(token))
        self.socket.setblocking(False)
        self.unanswered: deque[tuple[int, float]] = deque()  # Sequences, and when each was due.
        self._waits = waits
        self._unsent = self._frames = self._acks = b""
        self._windows, self._initial_window = [_DEFAULT_WINDOW] * 2, _DEFAULT_WINDOW

    def send(self, message: Message, due: float) -> None:
        self.unanswered.append((message.sequence, due))
        self._unsent += _PREFIX.pack(0, len(message.data)) + message.data
        self._flush()

    def _flush(self) -> None:
        while (size := min(len(self._unsent), _LONGEST_FRAME, *self._windows)) > 0:
            self._write(_frame(_DATA, 0, _STREAM, self._unsent[:size]))
            self._unsent = self._unsent[size:]
            self._windows = [window - size for window in self._windows]

    def _write(self, frame: bytes) -> None:
        while True:
            try:
                return self.socket.sendall(frame)
            except ssl.SSLWantWriteError:  # The controller is overloaded.
                time.sleep(0.001)

    def receive(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except ssl.SSLWantReadError:
            return
        assert data, "the controller closed a connection"
        self._frames += data
        while len(self._frames) >= _FRAME.size:
            head, flags, stream = _FRAME.unpack_from(self._frames)
            if len(self._frames) < (end := _FRAME.size + (head >> 8)):
                break
            payload, self._frames = self._frames[_FRAME.size : end], self._frames[end:]
            self._take_frame(head & 0xFF, flags, stream, payload)
        self._flush()

    def _take_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        is_over = kind in (_RESET, _GOAWAY) or (kind == _HEADERS and flags & _END_STREAM)
        assert not is_over, f"the controller ended a stream: {payload!r}"
        if kind == _DATA:
            self._take_acks(payload)
        elif kind == _WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, _CONNECTION, payload))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            initial = settings.get(_INITIAL_WINDOW_SETTING, self._initial_window)
            self._windows[_STREAM] += initial - self._initial_window
            self._initial_window = initial
            self._write(_frame(_SETTINGS, _ACK, _CONNECTION))

    def _take_acks(self, payload: bytes) -> None:
        self._acks += payload
        while len(self._acks) >= _PREFIX.size:
            if len(self._acks) < (end := _PREFIX.size + _PREFIX.unpack_from(self._acks)[1]):
                break
            ack, self._acks = Ack.FromString(self._acks[_PREFIX.size : end]), self._acks[end:]
            assert not ack.refusal, ack.refusal
            while self.unanswered and self.unanswered[0][0] <= ack.sequence:
                self._waits.append(time.monotonic() - self.unanswered.popleft()[1])


class Agents:
    def __init__(self, port: int, authority: bytes, tokens: Mapping[str, str]) -> None:
        """`tokens` are by node."""
        trust = ssl.create_default_context(cadata=authority.decode())
        trust.set_alpn_protocols(["h2"])
        self.waits: list[float] = []  # From when each batch was due until it was acknowledged.
        self._agents = {n: _Agent(port, trust, token, self.waits) for n, token in tokens.items()}
        self._selector = selectors.DefaultSelector()
        for agent in self._agents.values():
            self._selector.register(agent.socket, selectors.EVENT_READ, agent)

    def send(self, message: Message, due: float) -> None:
        """Waits until it is due, by the monotonic clock."""
        self.listen(due)
        self._agents[message.node].send(message, due)

    def listen(self, until: float) -> None:
        while True:
            for key, _ in self._selector.select(max(until - time.monotonic(), 0)):
                key.data.receive()
            if time.monotonic() >= until:
                return

    def wait_answered(self) -> None:
        while any(agent.unanswered for agent in self._agents.values()):
            self.listen(time.monotonic() + 0.05)

    def traffic(self) -> int:
        """The bytes that TCP has carried so far, in both directions."""
        option = socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size
        sockets = (agent.socket for agent in self._agents.values())
        return sum(sum(_TCP_BYTES.unpack(each.getsockopt(*option))) for each in sockets)

    def close(self) -> None:
        self._selector.close()
        for agent in self._agents.values():
            agent.socket.close()
