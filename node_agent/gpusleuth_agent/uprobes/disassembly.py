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

from gpusleuth_agent.uprobes.groups import At

_PROGRAM = Path(__file__).with_name("disassembler.py")
_DEADLINE_SECONDS = 60


def _run(functions: Sequence[tuple[str, bytes]], machine: str) -> list[Any]:
    if not functions:
        return []
    try:
        answers = subprocess.run(
            [sys.executable, "-P", _PROGRAM, machine],
            input="".join(f"{task} 0x{code.hex()}\n" for task, code in functions).encode(),
            capture_output=True,
            check=True,
            timeout=_DEADLINE_SECONDS,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
    except subprocess.SubprocessError as error:
        raise OSError(errno.ECHILD, "the disassembler failed") from error
    return [json.loads(line) for line in answers.stdout.splitlines()]


def places_in(functions: Sequence[tuple[At, bytes]], machine: str) -> list[list[int]]:
    """The offsets of each function's EXITS or START."""
    return _run([(at.name, code) for at, code in functions], machine)


@lru_cache(maxsize=4)  # Each rank asks about the same library.
def listings_of(functions: tuple[bytes, ...], machine: str) -> list[str]:
    return _run([("listing", code) for code in functions], machine)
