"""Sets up logging, and turns every failure into a sentence and an exit status."""

import errno
import logging
import sys
from collections.abc import Callable
from contextlib import suppress

from gpusleuth_cli import streams
from gpusleuth_core.errors import BadInput, SleuthError

log = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def start_logging(*, verbose: bool) -> None:
    logging.basicConfig(format="gpusleuth: %(message)s", level=logging.WARNING)
    # Only our own loggers: the Kubernetes client would log whole objects, with their secrets.
    for component in ("agent", "cli", "controller", "core", "operator"):
        logging.getLogger(f"gpusleuth_{component}").setLevel(
            logging.DEBUG if verbose else logging.INFO
        )


def run_and_exit(program: Callable[[], object]) -> None:
    streams.tolerate_any_locale()
    status, complaint = _run(program)
    if (error := streams.flush(sys.stdout)) and not status:
        status, complaint = 1, _about_output(error)
    if complaint:
        with suppress(OSError):
            print(f"gpusleuth: {complaint}", file=sys.stderr)
    streams.flush(sys.stderr)
    sys.exit(status)


def _about_output(error: OSError) -> str:
    """Nothing where the reader has left, as `head` does."""
    return "" if error.errno == errno.EPIPE else f"Cannot write the output: {error.strerror}."


def _run(program: Callable[[], object]) -> tuple[int | str | None, str]:
    try:
        program()
    except SystemExit as ending:
        return ending.code, ""
    except SleuthError as error:
        return 2 if isinstance(error, BadInput) else 1, str(error)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return 1, _about_output(error)
        log.debug("Unexpected failure", exc_info=True)
        advice = "run again with --verbose and report the traceback"
        return 1, f"Unexpected failure ({error!r}); {advice}."
    return 0, ""
