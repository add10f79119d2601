"""Run with a job's pid and a rank's. For each line, it forks an agent and prints the agent's pid,
and then its exit status. SIGTERM stops an agent cleanly.

Hundreds of agents would spend minutes importing modules and searching the same libraries. These
inherit both from a first agent, and do all the rest themselves.
"""

import os
import signal
import sys
import threading
import traceback

from gpusleuth_agent.collectors.gpu.kernels.collector import Kernels
from gpusleuth_agent.collectors.gpu.kernels.schedule import Pace
from gpusleuth_agent.discovery.targets import Descendants
from gpusleuth_agent.runtime.agent import Agent
from gpusleuth_agent.runtime.node import Settings
from gpusleuth_agent.uprobes import finder
from support.observing import JOB, observe
from support.waiting import eventually

GROUPS = ("steps", "gloo", "operators", "cuda.waits", "cuda.memory")


def remember_searches():
    find_sites, known = finder.find_sites, {}

    def remembered(file, probes):
        if (key := (file.identity, *probes)) not in known:
            known[key] = find_sites(file, probes)
        return known[key]

    finder.find_sites = remembered


def run_agent(job):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    print(os.getpid(), flush=True)
    try:
        with Agent(Settings("test-node"), Descendants(JOB, [job])) as agent:
            for _ in agent.windows(stop):
                pass
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    job, rank = map(int, sys.argv[1:])
    remember_searches()
    Kernels.pace = Pace(window=1, first=0)  # So that short-lived agents end inside a window.
    with observe(job, disabled={"python_calls"}) as seen:
        seen.wait_attached(rank, *GROUPS)
        eventually(lambda: any(each.HasField("kernels") for each in seen.ranks()), "a window")
    print("ready", flush=True)
    for _ in sys.stdin:
        if (pid := os.fork()) == 0:
            run_agent(job)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
