"""What both ends of the gRPC stream agree on."""

import ipaddress
import re

from gpusleuth_core.errors import BadInput

_DEFAULT_PORT = 7447
DEFAULT_HTTP_PORT = 7448
DEFAULT_ADDRESS = f"127.0.0.1:{_DEFAULT_PORT}"
# Both ends handle batches as bytes, which generated stubs cannot.
SERVICE = "gpusleuth.v1.Ingest"
PUSH = "PushBatches"
PUSH_METHOD = f"/{SERVICE}/{PUSH}"
BATCH_BYTES_LIMIT = 4 << 20
# Few, so that batches wait in the backlog, where the wait is known, and not in a socket.
MOST_UNACKNOWLEDGED = 32
# Without pings, a peer whose node lost power would hold its stream open for hours.
PING_MS = 20_000
CHANNEL_OPTIONS = (
    ("grpc.keepalive_time_ms", PING_MS),
    ("grpc.keepalive_timeout_ms", PING_MS),
    # The bandwidth probe answers nearly every message with a ping, which doubles its cost.
    ("grpc.http2.bdp_probe", 0),
)
# Not the API server's, so an agent's token is worth nothing to anyone but the controller.
TOKEN_AUDIENCE = "gpusleuth-controller"
TOKEN_HEADER, TOKEN_SCHEME = "authorization", "Bearer "


def address(text: str, default_port: int = _DEFAULT_PORT) -> str:
    """HOST:PORT from HOST, HOST:PORT or [IPV6]:PORT."""
    found = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?", text.strip(), re.ASCII)
    # A bare number is surely meant as a port, but a resolver would take it for a host.
    if not found or found[1].isdigit() or not 0 < (port := int(found[2] or default_port)) < 1 << 16:
        raise BadInput(f"{text!r} is not an address; write it like 127.0.0.1:{default_port}.")
    return f"{found[1]}:{port}"


def is_loopback(host_and_port: str) -> bool:
    host = host_and_port.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"
