"""Has a job's code decoded in a child process.

The disassembler takes 7 MiB that could never be given back, and is needed once for each library.
"""

import errno
import json
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

_PROGRAM = Path(__file__).with_name("disassembler.py")
_DEADLINE_SECONDS = 60


def _run(task: str, functions: Sequence[bytes], machine: str) -> list[Any]:
    if not functions:
        return []
    try:
        answers = subprocess.run(
            [sys.executable, "-P", _PROGRAM, task, machine],
            input="".join(f"{code.hex()}\n" for code in functions).encode(),
            capture_output=True,
            check=True,
            timeout=_DEADLINE_SECONDS,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
    except subprocess.SubprocessError as error:
        raise OSError(errno.ECHILD, "the disassembler failed") from error
    return [json.loads(line) for line in answers.stdout.splitlines()]


def exits_of(functions: Sequence[bytes], machine: str) -> list[list[int]]:
    """Where in each function it returns or makes a tail call."""
    return _run("exits", functions, machine)


@lru_cache(maxsize=4)  # Each rank asks about the same library.
def listings_of(functions: tuple[bytes, ...], machine: str) -> list[str]:
    return _run("listing", functions, machine)
