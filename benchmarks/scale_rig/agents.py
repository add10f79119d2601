"""Agents' gRPC streams: a TLS connection and a token each, and packed batches, as real agents have.

They are spoken with an HTTP/2 library. grpcio would compress each batch as it is sent, and with a
thread for each stream it would take more of the machine than the controller does.
"""

import selectors
import socket
import ssl
import struct
import time
from collections import defaultdict, deque

from gpusleuth_core.packing import Packer
from h2 import events
from h2.connection import H2Connection

from gpusleuth_core.batches import Ack
from gpusleuth_core.transport import PUSH_METHOD, TOKEN_HEADER, TOKEN_SCHEME

_PREFIX = struct.Struct(">BI")  # Whether a message is compressed, and its length.
_STREAM = 1


def messages_of(batches):
    """Both are (time, node, …), and each node's must be sent in this order."""
    packers = defaultdict(Packer)
    for at, node, batch in batches:
        packed = packers[node.name].pack(batch.SerializeToString())
        yield at, node.name, _PREFIX.pack(0, len(packed)) + packed


class _Agent:
    def __init__(self, port, trust, token, waits):
        plain = socket.create_connection(("127.0.0.1", port), timeout=120)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = trust.wrap_socket(plain, server_hostname="127.0.0.1")
        self.sent_at, self._waits = deque(), waits
        self._unsent = self._unread = b""
        self._http = H2Connection()
        self._http.initiate_connection()
        headers = {
            ":method": "POST",
            ":scheme": "https",
            ":authority": "127.0.0.1",
            ":path": PUSH_METHOD,
            "te": "trailers",
            "content-type": "application/grpc",
            TOKEN_HEADER: TOKEN_SCHEME + token,
        }
        self._http.send_headers(_STREAM, list(headers.items()))
        self._flush()

    def send(self, message, due):
        self.sent_at.append(due)
        self._unsent += message
        self._flush()

    def _flush(self):
        http = self._http
        while self._unsent and (room := http.local_flow_control_window(_STREAM)):
            size = min(room, http.max_outbound_frame_size)
            http.send_data(_STREAM, self._unsent[:size])
            self._unsent = self._unsent[size:]
        if data := http.data_to_send():
            self.socket.sendall(data)

    def receive(self):
        data = self.socket.recv(1 << 16)
        assert data, "the controller closed a connection"
        for event in self._http.receive_data(data):
            assert not isinstance(event, events.TrailersReceived | events.StreamEnded), event
            if isinstance(event, events.DataReceived):
                self._http.acknowledge_received_data(event.flow_controlled_length, _STREAM)
                self._unread += event.data
        while len(self._unread) >= _PREFIX.size:
            end = _PREFIX.size + _PREFIX.unpack_from(self._unread)[1]
            if len(self._unread) < end:
                break
            ack, self._unread = Ack.FromString(self._unread[_PREFIX.size : end]), self._unread[end:]
            assert not ack.refusal, ack.refusal
            self._waits.append(time.monotonic() - self.sent_at.popleft())
        self._flush()


class Agents:
    def __init__(self, port, authority, tokens):
        """`tokens` are by node."""
        trust = ssl.create_default_context(cadata=authority.decode())
        trust.set_alpn_protocols(["h2"])
        self.waits = []  # From when each batch was due until it was acknowledged.
        self._agents = {n: _Agent(port, trust, token, self.waits) for n, token in tokens.items()}
        self._selector = selectors.DefaultSelector()
        for agent in self._agents.values():
            self._selector.register(agent.socket, selectors.EVENT_READ, agent)

    def send(self, node, message, due):
        """Waits until it is due, by the monotonic clock."""
        self.listen(due)
        self._agents[node].send(message, due)

    def listen(self, until):
        while True:
            for key, _ in self._selector.select(max(until - time.monotonic(), 0)):
                key.data.receive()
            if time.monotonic() >= until:
                return

    def wait_answered(self):
        while any(agent.sent_at for agent in self._agents.values()):
            self.listen(time.monotonic() + 0.05)

    def close(self):
        self._selector.close()
        for agent in self._agents.values():
            agent.socket.close()
