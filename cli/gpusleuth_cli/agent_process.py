"""The agent's process, once its command line has been read.

Typer and Pydantic take 13 MiB on every node, so the command replaces itself with this module.
"""

import json
import logging
import os
import socket
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from gpusleuth_agent.runtime import heap
from gpusleuth_cli.process import run_and_exit, start_logging
from gpusleuth_cli.services import Logs, running_service
from gpusleuth_core.errors import BadInput
from gpusleuth_core.kube.names import is_dns_label
from gpusleuth_core.transport import address


class Options(NamedTuple):
    node_name: str
    controller: str
    disabled: list[str]
    host_root: str
    driver_root: str
    namespace: str
    tls_ca: str
    tls_server_name: str
    token_file: str
    http: str
    log_format: str


def become_agent(options: Options) -> NoReturn:
    verbose = logging.getLogger("gpusleuth_agent").isEnabledFor(logging.DEBUG)
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, json.dumps([verbose, options])])


def _serve(options: Options) -> None:
    with running_service("agent", options.http, Logs(options.log_format)) as (stop, vitals):
        target = address(options.controller)
        from gpusleuth_agent.cluster.credentials import Credentials
        from gpusleuth_agent.cluster.service import serve
        from gpusleuth_agent.runtime.node import Settings

        ca, token = (Path(name) if name else None for name in (options.tls_ca, options.token_file))
        credentials = Credentials(ca, token, options.tls_server_name.strip())
        # The kubelet, too, names a node after its host in lower case.
        node = (options.node_name.strip() or socket.gethostname()).lower()
        if (home := options.namespace.strip()) and not is_dns_label(home):
            raise BadInput(f"--namespace is {home[:80]!r}, which is no namespace's name.")
        roots = Path(options.host_root), options.driver_root.strip()
        settings = Settings(node, frozenset(options.disabled), *roots, home)
        serve(settings, target, stop, credentials=credentials, vitals=vitals)


if __name__ == "__main__":
    heap.limit_slack()  # Before any thread has an arena of its own.
    is_verbose, given = json.loads(sys.argv[1])
    start_logging(verbose=is_verbose)
    run_and_exit(partial(_serve, Options(*given)))
