"""The options of the three long-running commands."""

from typing import Annotated

from gpusleuth_cli.options import setting
from gpusleuth_cli.services import Logs

Http = Annotated[
    str,
    setting(
        "--http", "HOST:PORT", "Serve /healthz, /readyz and /metrics here. By default, nowhere."
    ),
]
LogFormat = Annotated[
    Logs, setting("--log-format", None, "json logs one object a line.", case_sensitive=False)
]
