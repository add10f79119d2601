"""Agents come, go and are killed under a job that does all that probes have been known to break."""

import os
import random
import signal
import struct
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_agent.discovery import procfs
from support import cupti
from support.children import child, job_python
from support.patches import patched_pages
from support.paths import IMPORT_PATH, ROOT
from support.sandbox import pid_inside, sandbox
from support.waiting import eventually
from virtual_gpu.libraries import libcuda, libcudart, libnccl

pytestmark = [pytest.mark.ebpf, pytest.mark.pytorch, pytest.mark.untimed]

# When an agent ends, and how.
ENDINGS = [
    ("attached", signal.SIGKILL),
    ("attached", signal.SIGTERM),
    ("attaching", signal.SIGKILL),
    ("detaching", signal.SIGKILL),
    ("starting", signal.SIGKILL),
]


@contextmanager
def eventful_job(losses, *more_libraries):
    """Yields the process, and a function that gives the losses of each round so far."""

    def rounds():
        assert job.poll() is None, "the job has failed"
        return losses.read_text().split("\n")[:-1]

    libraries = libcuda(), libcudart(), libnccl(), *more_libraries
    command = (*sandbox(), job_python(), ROOT / "tests/jobs/eventful.py", *libraries)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        losses.open("w") as output,
        child(*command, stdout=output, env=env) as job,
    ):
        eventually(rounds, "the first round")
        yield job, rounds


def open_windows(rank):
    with open(mailbox.find(rank), "rb") as file:
        asked, _, answered = struct.unpack("3I", file.read(12))
    return {asked} - {answered}


def run_one_agent(agents, rank, moment, ending, chance):
    agent = os.pidfd_open(int(agents.ask()))
    if moment != "starting":
        eventually(lambda: patched_pages(rank), "the first probe", every=0.1)
    if moment != "attaching":
        time.sleep(chance.uniform(0, 1.2 if moment == "attached" else 0.4))
    if moment == "detaching":
        signal.pidfd_send_signal(agent, signal.SIGTERM)
        time.sleep(chance.uniform(0, 0.05))
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(agent, ending)
    os.close(agent)
    status, wanted = int(agents.hear()), 0 if ending == signal.SIGTERM else -signal.SIGKILL
    assert status == wanted or (moment, status) == ("detaching", 0)  # It may finish first.
    eventually(lambda: not patched_pages(rank), "the probes to go")
    return "killed" if status else "stopped"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cycles", [len(ENDINGS), pytest.param(300, marks=pytest.mark.long)])
def test_the_job_never_fails_and_its_losses_are_those_of_an_unwatched_run(tmp_path, cycles):
    chance = random.Random(cycles)
    kernel_windows = cupti.libraries()[1], mailbox.LIBRARY
    with eventful_job(tmp_path / "watched", *kernel_windows) as (job, rounds):
        unwatched, rank = rounds()[0], pid_inside(job)
        assert procfs.status_number(rank, "Seccomp") == 2
        forks = (sys.executable, "-m", "support.agent_forks", job.pid, rank)
        with child(*forks, env={"PYTHONPATH": IMPORT_PATH}) as agents:
            assert agents.hear() == "ready"
            ends, abandoned = Counter(), set()
            for cycle in range(cycles):
                ends[run_one_agent(agents, rank, *ENDINGS[cycle % len(ENDINGS)], chance)] += 1
                abandoned |= open_windows(rank)
        eventually(lambda: not open_windows(rank), "the last window to close by itself")
        so_far = len(rounds())
        eventually(lambda: len(rounds()) > so_far, "another round")
        watched = Counter(rounds())
    if cycles > len(ENDINGS):  # Also with a process that never meets an agent.
        assert len(abandoned) >= 10
        with eventful_job(tmp_path / "unwatched") as (_, rounds):
            assert rounds()[0] == unwatched
    assert len(set(unwatched.split())) == 12
    assert list(watched) == [unwatched]
    print(f"Agents: {dict(ends)}, {len(abandoned)} of them in a kernel window")
    print(f"{watched.total()} rounds had bit-identical losses")
