"""A TCP relay on loopback. It spreads connections as a Service does, and can fall silent."""

import random
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, *ports):
        self.ports, self._listener = list(ports), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_relayed = 0
        self._era = 0  # Odd while it is cut.

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        """Connections stay open, but whatever is sent on them is lost, for good."""
        self._era |= 1

    def mend(self):
        self._era += self._era % 2

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[client, self._era], daemon=True).start()

    def _join(self, client, era):
        address = "127.0.0.1", random.choice(self.ports)
        with client, suppress(OSError), socket.create_connection(address) as server:
            back = threading.Thread(target=self._copy, args=[server, client, era], daemon=True)
            back.start()
            self._copy(client, server, era)
            back.join()

    def _copy(self, source, target, era):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self._era == era and not era % 2:
                    self.bytes_relayed += len(data)
                    target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
