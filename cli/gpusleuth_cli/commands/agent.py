from pathlib import Path
from typing import Annotated

from gpusleuth_cli.agent_process import Options, become_agent
from gpusleuth_cli.options import Disable, HostRoot, setting, switches
from gpusleuth_cli.service_options import Http, LogFormat
from gpusleuth_cli.services import Logs
from gpusleuth_core.transport import DEFAULT_ADDRESS, TOKEN_AUDIENCE


def command(
    node_name: Annotated[
        str, setting("--node-name", "NAME", "This node's name. By default, the host's.")
    ] = "",
    controller: Annotated[
        str, setting("--controller", "HOST:PORT", "Where to send batches.")
    ] = DEFAULT_ADDRESS,
    disable: Disable = None,
    host_root: HostRoot = Path("/"),
    driver_root: Annotated[
        str, setting("--driver-root", "DIR", "Where on the node NVIDIA's driver is installed.")
    ] = "",
    namespace: Annotated[
        str, setting("--namespace", "NAME", "The controller's; idle GPUs' faults are filed there.")
    ] = "",
    tls_ca: Annotated[
        Path | None, setting("--tls-ca", "FILE", "Use TLS, and trust only these PEM certificates.")
    ] = None,
    tls_server_name: Annotated[
        str, setting("--tls-server-name", "NAME", "The certificate's name, if not --controller's.")
    ] = "",
    token_file: Annotated[
        Path | None,
        setting("--token-file", "FILE", f"A projected token for the audience {TOKEN_AUDIENCE}."),
    ] = None,
    http: Http = "",
    log_format: LogFormat = Logs.TEXT,
) -> None:
    """Run a node's agent, which measures the monitored pods on that node."""
    options = Options(
        node_name=node_name,
        controller=controller,
        disabled=sorted(switches(disable)),
        host_root=str(host_root),
        driver_root=driver_root,
        namespace=namespace,
        tls_ca=str(tls_ca or ""),
        tls_server_name=tls_server_name,
        token_file=str(token_file or ""),
        http=http,
        log_format=log_format,
    )
    become_agent(options)
