"""Whatever happens to gpusleuth, the job runs as it would have."""

import os
import pty
import random
import signal
import subprocess
import sys
import time

import pytest

from gpusleuth_agent import procfs
from support.children import child, descendants, python_child
from support.command_line import gpusleuth
from support.patches import patched_pages
from support.paths import GPUSLEUTH
from support.waiting import eventually

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]

TRAINING = """
import os, select, sys, time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
print(os.getpid(), flush=True)
while True:
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    if select.select([sys.stdin], [], [], 0.01)[0] and sys.stdin.readline():
        print("alive", flush=True)
"""


def kill_and_check(sleuth, job, pid):
    helpers = set(descendants(sleuth.pid)) - {pid}
    sleuth.kill()
    sleuth.wait()
    eventually(lambda: not patched_pages(pid), "the probes to go")
    eventually(lambda: not any(map(procfs.stat, helpers)), "gpusleuth's helpers to end")
    assert job.ask() == "alive"


def test_killing_watch_at_any_moment_leaves_the_job_running_and_no_probe():
    moments = random.Random(0)
    with python_child(TRAINING) as job:
        job.hear()
        for attached_first in (False, False, False, True, True, True):
            with child(GPUSLEUTH, "watch", "--pid", job.pid) as watch:
                if attached_first:
                    eventually(lambda: patched_pages(job.pid), "the first probe")
                time.sleep(moments.uniform(0, 1.5))
                kill_and_check(watch, job, job.pid)


def test_killing_run_leaves_its_command_running_and_no_probe():
    with child(GPUSLEUTH, "run", "--", sys.executable, "-c", TRAINING) as run:
        pid = int(run.hear())
        eventually(lambda: patched_pages(pid), "the first probe")
        kill_and_check(run, run, pid)


def test_run_passes_through_streams_environment_descriptors_and_status(tmp_path):
    script = 'cat; echo "$1" >&2; env | sort; ls /proc/$$/fd; '
    # Only the lower signals: 32 and 33 are the C library's own, and no program can set them.
    script += 'grep -E "^Sig(Blk|Ign)" /proc/self/status | cut -c 1-8,18-; exit 7'
    job = ("sh", "-c", script, "job", "--out")
    environment = {"PATH": os.environ["PATH"]}
    options = {"input": "some input\n", "env": environment}
    alone = subprocess.run(job, capture_output=True, text=True, **options)
    watched = gpusleuth("run", *job, **options)
    assert (watched.returncode, watched.stdout) == (7, alone.stdout)
    assert "--out" in watched.stderr.splitlines()
    assert "No PyTorch steps were seen" in watched.stderr


COUNTING = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR1})
print("ready", flush=True)
while True:
    info = signal.sigwaitinfo({signal.SIGINT, signal.SIGUSR1})
    print(signal.Signals(info.si_signo).name, flush=True)
"""


def test_run_forwards_signals_and_a_terminals_ctrl_c_arrives_once():
    terminal, line = pty.openpty()
    command = ("setsid", "--ctty", "--wait", GPUSLEUTH, "run", sys.executable, "-c", COUNTING)
    with child(*command, stdin=line) as leader:
        assert leader.hear() == "ready"
        run = descendants(leader.pid)[0]
        os.write(terminal, b"\x03")
        assert leader.hear() == "SIGINT"
        for number in (signal.SIGUSR1, signal.SIGINT):
            os.kill(run, number)
            assert leader.hear() == number.name
        os.kill(run, signal.SIGTERM)
        assert leader.wait() == 128 + signal.SIGTERM
    os.close(terminal)
    os.close(line)


def test_a_full_disk_stops_the_recording_and_not_the_job(tmp_path):
    limited = ("prlimit", "--fsize=200")
    job = ("sh", "-c", "sleep 2; echo done")
    result = gpusleuth("run", "--record", tmp_path / "job.rec", *job, prefix=limited)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "The recording has stopped" in result.stderr
