"""How an agent knows its controller, and proves its own node.

The kubelet replaces both files while the agent runs, so they are read for each connection.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import grpc
import grpc._common

from gpusleuth_core.errors import BadInput, SleuthError
from gpusleuth_core.transport import CHANNEL_OPTIONS, TOKEN_HEADER, TOKEN_SCHEME

# Waits wake ten times a second so that the main thread sees signals, but ours are on other threads.
grpc._common.MAXIMUM_WAIT_TIMEOUT = 5.0

_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    # The backlog does the resending, and a shared subchannel would add its own, longer, backoff.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Otherwise every connection also asks the cluster's DNS for a TXT record.
    ("grpc.service_config_disable_resolution", 1),
)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise SleuthError(f"cannot read {path}: {error.strerror}") from error


@dataclass(frozen=True)
class Credentials:
    """With none, the connection is plain."""

    ca: Path | None = None
    token_file: Path | None = None
    server_name: str = ""

    def __post_init__(self) -> None:
        if not self.ca and (self.token_file or self.server_name):
            flag = "--token-file" if self.token_file else "--tls-server-name"
            raise BadInput(f"{flag} works only over TLS; name the controller's CA with --tls-ca.")

    def channel(self, address: str) -> grpc.Channel:
        if not self.ca:
            return grpc.insecure_channel(address, _OPTIONS)
        # Given nothing, gRPC would trust the public authorities instead.
        if b"-----BEGIN CERTIFICATE-----" not in (authorities := _read(self.ca)):
            raise SleuthError(f"{self.ca} holds no PEM certificate")
        name = [("grpc.ssl_target_name_override", self.server_name)] if self.server_name else []
        trust = grpc.ssl_channel_credentials(authorities + b"\n")
        return grpc.secure_channel(address, trust, [*_OPTIONS, *name])

    def headers(self) -> tuple[tuple[str, str], ...]:
        if not self.token_file:
            return ()
        if not re.fullmatch(rb"[!-~]+", token := _read(self.token_file)):
            raise SleuthError(f"{self.token_file} holds no token")
        return ((TOKEN_HEADER, TOKEN_SCHEME + token.decode()),)
