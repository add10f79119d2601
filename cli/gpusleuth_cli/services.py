"""What the three long-running commands share. The agent runs it without Typer."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING

from gpusleuth_core.errors import BadInput, SleuthError
from gpusleuth_core.threads import stop_on_signals
from gpusleuth_core.transport import DEFAULT_HTTP_PORT, address

if TYPE_CHECKING:
    from gpusleuth_core.vitals import Vitals

log = logging.getLogger(__name__)


class Logs(StrEnum):
    TEXT = "text"
    JSON = "json"


def prepare_service() -> threading.Event:
    """Returns the event that SIGTERM and SIGINT set. Call it before anything imports gRPC."""
    # gRPC's own log repeats our errors less clearly, and its fork handlers only delay a child.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    return stop_on_signals()


@contextmanager
def running_service(
    name: str, http: str, log_format: Logs
) -> Iterator[tuple[threading.Event, "Vitals"]]:
    """Enter it before the service's own imports, so that it answers probes while those load."""
    from gpusleuth_core.json_logs import log_as_json
    from gpusleuth_core.vitals import Vitals
    from gpusleuth_core.vitals_server import serving_vitals

    stop, vitals = prepare_service(), Vitals()
    vitals.ready_when("it is stopping", lambda: not stop.is_set())
    with ExitStack() as resources:
        if log_format is Logs.JSON:
            log_as_json(name)
            resources.enter_context(_logging_failure())
        if http.strip():
            resources.enter_context(serving_vitals(address(http, DEFAULT_HTTP_PORT), vitals))
        yield stop, vitals


@contextmanager
def _logging_failure() -> Iterator[None]:
    """A service's last line matters most, so it must parse like the others."""
    try:
        yield
    except SleuthError as error:
        log.error("%s", error)
        raise SystemExit(2 if isinstance(error, BadInput) else 1) from error
    except Exception as error:
        log.exception("Unexpected failure (%r); please report it.", error)
        raise SystemExit(1) from error
