import os
from pathlib import Path
from typing import Annotated

from gpusleuth_cli.options import setting
from gpusleuth_cli.service_options import Http, LogFormat
from gpusleuth_cli.services import Logs, running_service
from gpusleuth_core.transport import DEFAULT_ADDRESS, address


def command(
    listen: Annotated[
        str, setting("--listen", "HOST:PORT", "Where to take batches.")
    ] = DEFAULT_ADDRESS,
    tls_dir: Annotated[
        Path | None,
        setting("--tls-dir", "DIR", "Use TLS, with its tls.crt and tls.key.", file_okay=False),
    ] = None,
    agent_account: Annotated[
        str,
        setting(
            "--agent-account",
            "NAMESPACE/NAME",
            "The agents' ServiceAccount. Without it, whoever can connect is believed.",
        ),
    ] = "",
    redis: Annotated[
        str, setting("--redis", "URL", "A redis://, rediss://, redis+sentinel:// or unix:// URL.")
    ] = "redis://127.0.0.1:6379/0",
    redis_password_file: Annotated[
        Path | None,
        setting("--redis-password-file", "FILE", "Redis's password; or GPUSLEUTH_REDIS_PASSWORD."),
    ] = None,
    redis_ca: Annotated[
        Path | None,
        setting(
            "--redis-ca",
            "FILE",
            "PEM certificates to trust for a rediss:// URL, beside the system's.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    wait_for_redis: Annotated[
        bool, setting("--wait-for-redis", None, "At the start, wait for Redis instead of failing.")
    ] = False,
    namespace: Annotated[
        str, setting("--namespace", "NAME", "Renew a Lease there, to tell the operator it runs.")
    ] = "",
    recordings_kept: Annotated[
        int, setting("--recordings-kept", "N", "How many incidents are kept for `export`.", min=0)
    ] = 100,
    http: Http = "",
    log_format: LogFormat = Logs.TEXT,
) -> None:
    """Run the controller, which diagnoses the agents' batches and publishes findings."""
    with running_service("controller", http, log_format) as (stop, vitals):
        listen = address(listen)
        from gpusleuth_controller.service import Options, serve
        from gpusleuth_controller.store.connections import RedisAccess

        # Never a flag: every process on the node can read a command line.
        password = os.environ.get("GPUSLEUTH_REDIS_PASSWORD", "")
        access = RedisAccess(redis.strip(), password, redis_password_file, redis_ca)
        options = Options(
            tls_dir, agent_account.strip(), wait_for_redis, namespace.strip(), recordings_kept
        )
        serve(access, listen, stop, options, vitals)
