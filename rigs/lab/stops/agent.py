"""One node's agent. Each line of its input is a job's name and pids, and it records them all.

Usage: python -m lab.stops.agent NODE HOST_ROOT RECORDING
"""

import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

from gpusleuth_agent.discovery.targets import Descendants, Member
from gpusleuth_agent.runtime.node import Settings
from gpusleuth_cli.local.watching import probing_agent
from gpusleuth_core.batches import Arrival, JobId
from gpusleuth_core.recordings import Recorder


class Jobs(Descendants):
    """The first processes and all that they start, as one job each, with a pod on each node."""

    def __init__(self, node):
        self._node, self._trees = node, []
        self.kernel_pids = ()

    def read_input(self):
        for line in sys.stdin:
            name, pid = line.split()
            tree = Descendants(job := JobId("", "Process", name, name))
            tree.add(int(pid))
            self._trees.append((tree, Member(job, f"{name}-{self._node}")))

    def members(self):
        return {pid: member for tree, member in list(self._trees) for pid in tree.members()}


def main(node, host_root, recording):
    stop, jobs = threading.Event(), Jobs(node)
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=jobs.read_input, daemon=True).start()
    with (
        probing_agent(jobs, Settings(node, host_root=Path(host_root))) as agent,
        closing(Recorder(Path(recording))) as recorder,
    ):
        print("ready", flush=True)
        for batches in agent.windows(stop):
            for batch in batches:
                recorder.add(Arrival(at=time.time(), batch=batch))


if __name__ == "__main__":
    main(*sys.argv[1:])
