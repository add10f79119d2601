import json
import os
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import pytest

from lab.orders import Orders
from lab.rig import ahead_of_others
from support.children import busy_loop, child
from support.command_line import TORCHRUN, gpusleuth, wait_for_phase, wait_for_steps
from support.paths import CACHE, GPUSLEUTH, IMPORT_PATH
from support.waiting import eventually

pytestmark = [pytest.mark.ebpf, pytest.mark.long]

PACKAGES = "transformers==5.27.1 accelerate==1.16.0 lightning==2.6.6 deepspeed==0.20.4 jax==0.10.2"
TRAINERS = ("trainer", "lightning", "deepspeed")


@pytest.fixture(scope="module")
def python():
    """With the frameworks, over this environment's PyTorch."""
    folder = CACHE / "frameworks"
    if not (done := folder / PACKAGES).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (site,) = folder.glob("lib/*/site-packages")
        (site / "project.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([folder / "bin/pip", "install", "-q", *PACKAGES.split()], check=True)
        done.touch()
    return folder / "bin/python"


@pytest.fixture(autouse=True)
def _ahead_of_other_processes():
    with ahead_of_others():
        yield


@contextmanager
def running(python, framework, folder):
    job = SimpleNamespace(out=folder / "findings", orders=Orders(folder / "orders"))
    job.recording, log = folder / "recording", folder / "steps0"
    launcher = TORCHRUN[1:] if framework in TRAINERS else ()
    command = python, *launcher, "-m", f"lab.frameworks.{framework}_job"
    path = f"{python.parent}:{os.environ['PATH']}"
    env = {"LAB_RUN": str(folder), "PYTHONPATH": IMPORT_PATH, "PATH": path}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    files = "--out", job.out, "--record", job.recording
    with child(GPUSLEUTH, "run", *files, "--", *command, env=env) as process:
        # At its first start, DeepSpeed compiles for a minute or two.
        eventually(lambda: log.exists() and log.read_text(), "a step", timeout=200)
        try:
            yield job
        finally:
            process.terminate()
            process.wait(60)
    job.lengths = [b - a for a, b in pairwise(map(float, log.read_text().split()))]
    job.result = json.loads(gpusleuth("replay", job.recording, "-o", "json").stdout)
    job.findings = [finding["status"] for finding in job.result["findings"]]


@pytest.mark.parametrize("framework", [*TRAINERS, "generate", "jax"])
def test_it_gets_steps_and_a_neighbour_is_named(python, framework, tmp_path):
    with running(python, framework, tmp_path) as job:
        wait_for_steps(job.recording, 14)
        with busy_loop(min(os.sched_getaffinity(0))) as neighbour:
            wait_for_phase(job.out, "Active")
    (status,), summary = job.findings, job.result["summary"]
    assert status["cause"] == "CPUInterference"
    assert f"pid {neighbour.pid} (sh) of user root" in status["summary"]
    assert status["culprit"].get("rank") == (0 if framework in TRAINERS else None)
    assert summary["ranks"] == (2 if framework in TRAINERS else 1)
    assert summary["stepSeconds"]["median"] == pytest.approx(median(job.lengths), rel=0.15)
    assert job.result["findings"][0]["spec"]["job"]["name"] == f"lab.frameworks.{framework}_job"
    if framework in TRAINERS:
        assert summary["steps"] == pytest.approx(len(job.lengths), abs=5)
        assert summary["shares"]["backward"] > summary["shares"]["forward"] / 2 > 0.05


def test_a_trainer_that_always_waits_for_data(python, tmp_path):
    Orders(tmp_path / "orders")["fetch"] = 0.1
    with running(python, "trainer", tmp_path) as job:
        time.sleep(15)
        wait_for_phase(job.out, "Active")
    (status,), waited = job.findings, 0.1 / median(job.lengths)
    assert (status["symptom"], status["cause"]) == ("Inefficiency", "DataLoaderStall")
    assert job.result["summary"]["shares"]["data"] == pytest.approx(waited, rel=0.15)


def test_longer_sequences_on_one_rank_of_a_trainer(python, tmp_path):
    with running(python, "trainer", tmp_path) as job:
        wait_for_steps(job.recording, 14)
        job.orders["extra"] = 0.6
        wait_for_phase(job.out, "Active")
    (status,) = job.findings
    assert (status["symptom"], status["cause"]) == ("Slowdown", "WorkloadImbalance")
    assert status["culprit"]["rank"] == 1
