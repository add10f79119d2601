"""The installed command on a terminal of 80 columns and 24 lines."""

import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import suppress

from support.paths import GPUSLEUTH

_SETTINGS = ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")


def on_a_terminal(*arguments, env=None, until=None):
    """All that it showed. It gets Ctrl-C once `until` holds of that, and must exit with 0."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    inherited = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    environment = {**inherited, "TERM": "xterm", "PYTHONIOENCODING": "utf-8", **(env or {})}
    streams, shown = dict.fromkeys(("stdin", "stdout", "stderr"), theirs), b""
    # A test run in the background ignores SIGINT, and its children would too.
    command = ["env", "--default-signal=INT", GPUSLEUTH, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, **streams) as process:
        os.close(theirs)
        try:
            with suppress(OSError):  # Linux's way of saying that the other end has closed.
                while select.select([ours], [], [], 120)[0]:
                    shown += os.read(ours, 1 << 16)
                    if until and until(shown.decode(errors="replace")):
                        until = process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0, shown
        finally:
            process.kill()
            os.close(ours)
    return shown.decode().replace("\r\n", "\n")
