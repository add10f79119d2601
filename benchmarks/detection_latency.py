"""How long `gpusleuth run` takes to report a neighbour on one rank's CPU, after 30 healthy seconds.

The clock runs from the start of the neighbour until the finding is in the --out file.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from support.children import busy_loop, child
from support.command_line import TORCHRUN, wait_for_phase, wait_for_steps
from support.paths import GPUSLEUTH, ROOT

TRIALS = 6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        out, recording = Path(folder, "findings"), Path(folder, "recording")
        job = (*TORCHRUN, ROOT / "tests" / "jobs" / "ddp_mlp.py")
        delays = []
        with child(GPUSLEUTH, "run", "--out", out, "--record", recording, *job):
            wait_for_steps(recording, 30)
            for trial in range(TRIALS):
                start = time.monotonic()
                with busy_loop(trial % 2):
                    status = wait_for_phase(out, "Active")["status"]
                    delays.append(time.monotonic() - start)
                named = f"{status['cause']} on rank {status['culprit'].get('rank')}"
                print(f"neighbour of rank {trial % 2}: {named} after {delays[-1]:.1f} s")
                wait_for_phase(out, "Resolved")
                time.sleep(3)
    print(f"median {median(delays):.1f} s, longest {max(delays):.1f} s")


if __name__ == "__main__":
    main()
