"""One virtual node's agent, which records until it is told to stop or its ranks have ended.

Usage: python -m lab.gpu.agent JOB HOST_ROOT RECORDING PID...
"""

import logging
import signal
import sys
import threading
from contextlib import closing
from pathlib import Path

from gpusleuth_agent.discovery.targets import Descendants
from gpusleuth_agent.runtime.node import Settings
from gpusleuth_cli.local.watching import arrivals, probing_agent
from gpusleuth_core.batches import JobId
from gpusleuth_core.recordings import Recorder


def main(job, host_root, recording, *pids):
    logging.basicConfig()
    stop, root = threading.Event(), Path(host_root)
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    targets = Descendants(JobId("", "Process", job, "1"), map(int, pids))
    with (
        probing_agent(targets, Settings(root.name, host_root=root)) as agent,
        closing(Recorder(Path(recording))) as recorder,
    ):
        for arrival in arrivals(agent, stop):
            recorder.add(arrival)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Python drops its handlers as it exits.


if __name__ == "__main__":
    main(*sys.argv[1:])
