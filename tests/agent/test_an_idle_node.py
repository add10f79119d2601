"""The agent runs on every node, and most of the time many have no GPU or no monitored pod."""

import logging
import os
import resource
import sys

import pytest

from support.children import descendants
from support.command_line import gpusleuth
from support.light_rank import light_rank
from support.observing import JOB, observe
from support.tenancy import Jobs, own_descriptors
from support.waiting import eventually

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]


def links():
    return sum("bpf_link" in target.replace("-", "_") for target in own_descriptors())


def test_with_no_gpu_and_no_job_it_attaches_starts_and_warns_of_nothing(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpusleuth_agent")
    attached, children = links(), set(descendants(os.getpid()))
    with observe(targets=(jobs := Jobs()), host_root=tmp_path) as seen:
        for _ in range(3):
            with jobs.between_two_windows():
                assert (links(), set(descendants(os.getpid()))) == (attached, children)
            eventually(lambda: not jobs._is_waiting, "the next window", every=0.01)
        assert seen.batches == []
        assert {record.levelname for record in caplog.records} == {"INFO"}
        assert sum("nvml" in message for message in caplog.messages) == 1

        with light_rank() as rank:
            jobs.add(JOB, rank.pid)
            eventually(lambda: links() > attached, "the tracepoints")


def test_the_agent_raises_its_own_limit_on_open_files_and_not_the_jobs():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    job = f"""if True:
        import os, resource, time
        while resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)[0] != {most}:
            time.sleep(0.05)
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """
    result = gpusleuth("run", sys.executable, "-Sc", job, prefix=("prlimit", "--nofile=1000:"))
    assert result.stdout == "1000\n"
