import os
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth_cli.services import Http, LogFormat, Logs, running_service
from gpusleuth_core.transport import DEFAULT_ADDRESS, address


def command(
    listen: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", envvar="GPUSLEUTH_LISTEN", help="Where to take batches."),
    ] = DEFAULT_ADDRESS,
    tls_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="GPUSLEUTH_TLS_DIR",
            file_okay=False,
            help="Use TLS, with the tls.crt and tls.key in this folder. They may be replaced.",
        ),
    ] = None,
    agent_account: Annotated[
        str,
        typer.Option(
            metavar="NAMESPACE/NAME",
            envvar="GPUSLEUTH_AGENT_ACCOUNT",
            help="The agents' ServiceAccount. Without it, whoever can connect is believed.",
        ),
    ] = "",
    redis: Annotated[
        str,
        typer.Option(
            metavar="URL", envvar="GPUSLEUTH_REDIS", help="A redis://, rediss:// or unix:// URL."
        ),
    ] = "redis://127.0.0.1:6379/0",
    redis_password_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="GPUSLEUTH_REDIS_PASSWORD_FILE",
            help="Holds Redis's password. Or put that in GPUSLEUTH_REDIS_PASSWORD.",
        ),
    ] = None,
    redis_ca: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="GPUSLEUTH_REDIS_CA",
            exists=True,
            dir_okay=False,
            help="PEM certificates to trust for a rediss:// URL, beside the system's.",
        ),
    ] = None,
    wait_for_redis: Annotated[
        bool,
        typer.Option(
            "--wait-for-redis",
            envvar="GPUSLEUTH_WAIT_FOR_REDIS",
            help="If Redis is away at the start, wait for it instead of failing.",
        ),
    ] = False,
    namespace: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            envvar="GPUSLEUTH_NAMESPACE",
            help="Renew a Lease there, by which the operator knows that a controller runs.",
        ),
    ] = "",
    recordings_kept: Annotated[
        int,
        typer.Option(
            metavar="N",
            envvar="GPUSLEUTH_RECORDINGS_KEPT",
            min=0,
            help="How many incidents' recordings the cluster keeps for `export`.",
        ),
    ] = 100,
    http: Http = "",
    log_format: LogFormat = Logs.TEXT,
) -> None:
    """Run the controller, which diagnoses the agents' batches and publishes findings."""
    with running_service("controller", http, log_format) as (stop, vitals):
        listen = address(listen)
        from gpusleuth_controller.connections import RedisAccess
        from gpusleuth_controller.service import Options, serve

        # Never a flag: every process on the node can read a command line.
        password = os.environ.get("GPUSLEUTH_REDIS_PASSWORD", "")
        access = RedisAccess(redis.strip(), password, redis_password_file, redis_ca)
        options = Options(
            tls_dir, agent_account.strip(), wait_for_redis, namespace.strip(), recordings_kept
        )
        serve(access, listen, stop, options, vitals)
