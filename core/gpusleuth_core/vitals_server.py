"""Serves /healthz, /readyz and /metrics. It only reads, and shows nothing but `Vitals`."""

import errno
import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client.exposition import choose_encoder

from gpusleuth_core.errors import SleuthError
from gpusleuth_core.vitals import Vitals

log = logging.getLogger(__name__)

_MOST_CLIENTS = 64
_TEXT = "text/plain; charset=utf-8"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = _MOST_CLIENTS

    def __init__(self, host: str, port: int, vitals: Vitals) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.vitals = vitals
        self._clients: list[socket.socket] = []
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def process_request(self, request: Any, client_address: Any) -> None:
        # The oldest client makes room, so that idle ones can never keep the kubelet's probe out.
        self._clients = [client for client in self._clients if client.fileno() >= 0]
        if len(self._clients) >= _MOST_CLIENTS:
            with suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        self._clients.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A request from %s failed.", client_address[0], exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10
    server_version, sys_version = "gpusleuth", ""

    def do_GET(self) -> None:
        vitals = self.server.vitals
        match self.path.partition("?")[0].rstrip("/"):
            case "/healthz":
                self._verdict(vitals.why_not_alive())
            case "/readyz":
                self._verdict(vitals.why_not_ready())
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._answer(HTTPStatus.OK, encode(vitals.registry), content_type)
            case _:
                self._answer(HTTPStatus.NOT_FOUND, b"Try /healthz, /readyz or /metrics.\n")

    def _verdict(self, complaints: list[str]) -> None:
        status = HTTPStatus.SERVICE_UNAVAILABLE if complaints else HTTPStatus.OK
        self._answer(status, "".join(f"{line}\n" for line in complaints or ["ok"]).encode())

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = _TEXT) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""


def _listen(address: str, vitals: Vitals) -> _Server:
    host, _, port = address.rpartition(":")
    try:
        return _Server(host.strip("[]"), int(port), vitals)
    except OSError as error:
        if host == "[::]" and error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
            return _listen(f"0.0.0.0:{port}", vitals)
        advice = "choose a free port on one of this machine's addresses with --http"
        raise SleuthError(f"Cannot listen on {address} ({error.strerror}); {advice}.") from error


@contextmanager
def serving_vitals(address: str, vitals: Vitals) -> Iterator[None]:
    with _listen(address, vitals) as server:
        threading.Thread(target=server.serve_forever, name="vitals", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
