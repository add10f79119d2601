"""`gpusleuth watch` on jobs that use a real GPU."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from support.children import child
from support.command_line import wait_for_steps, written_findings
from support.paths import GPUSLEUTH


@contextmanager
def watching(ranks, name, folder):
    """From when they have made enough healthy steps."""
    recording = Path(os.environ.get("GPUSLEUTH_RECORDINGS", folder), f"{name}.rec")
    out, pids = folder / "findings", [f"--pid={rank.pid}" for rank in ranks]
    with child(GPUSLEUTH, "watch", *pids, "--out", out, "--record", recording) as watch:
        try:
            wait_for_steps(recording, 12)
            assert written_findings(out) == []
            yield SimpleNamespace(ranks=ranks, out=out, recording=recording)
        finally:
            watch.terminate()
            status = watch.wait()
        assert status == 0
