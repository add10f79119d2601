"""Copies the CUPTI library into a folder that a pod's containers share; an init container runs it.

It always exits with 0, because a job must start even where it cannot have kernel windows.
"""

import shutil
import sys
from pathlib import Path

from gpusleuth_agent.collectors.gpu.kernels.mailbox import LIBRARY, LIBRARY_NAME


def install(folder: Path) -> None:
    # A library that was cut short would crash the process that loads it.
    partial = folder / f".{LIBRARY_NAME}.partial"
    partial.unlink(missing_ok=True)
    shutil.copyfile(LIBRARY, partial)
    partial.chmod(0o555)
    partial.replace(folder / f"{LIBRARY_NAME}.so")


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]))
    except OSError as error:
        print(f"gpusleuth: this pod will give no kernel windows: {error}.", file=sys.stderr)
