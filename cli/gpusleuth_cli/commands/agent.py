import socket
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth_cli.options import Disable, HostRoot, switches
from gpusleuth_cli.services import Http, LogFormat, Logs, running_service
from gpusleuth_core.transport import DEFAULT_ADDRESS, TOKEN_AUDIENCE, address


def command(
    node_name: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            envvar="GPUSLEUTH_NODE_NAME",
            help="This node's name in the cluster. By default, the host's name.",
        ),
    ] = "",
    controller: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT", envvar="GPUSLEUTH_CONTROLLER", help="Where to send batches."
        ),
    ] = DEFAULT_ADDRESS,
    disable: Disable = None,
    host_root: HostRoot = Path("/"),
    tls_ca: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="GPUSLEUTH_TLS_CA",
            help="Use TLS, and trust these PEM certificates to vouch for the controller.",
        ),
    ] = None,
    tls_server_name: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            envvar="GPUSLEUTH_TLS_SERVER_NAME",
            help="The name in the controller's certificate, if not the host in --controller.",
        ),
    ] = "",
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="GPUSLEUTH_TOKEN_FILE",
            help=f"A projected service-account token for the audience {TOKEN_AUDIENCE}.",
        ),
    ] = None,
    http: Http = "",
    log_format: LogFormat = Logs.TEXT,
) -> None:
    """Run a node's agent, which measures the monitored pods on that node."""
    with running_service("agent", http, log_format) as (stop, vitals):
        target = address(controller)
        from gpusleuth_agent.cluster.credentials import Credentials
        from gpusleuth_agent.cluster.service import serve
        from gpusleuth_agent.node import Settings

        credentials = Credentials(tls_ca, token_file, tls_server_name.strip())
        # The kubelet, too, names a node after its host in lower case.
        node = (node_name.strip() or socket.gethostname()).lower()
        settings = Settings(node, switches(disable), host_root)
        serve(settings, target, stop, credentials=credentials, vitals=vitals)
