import json
import subprocess
import sys

import pytest

from gpusleuth_agent.runtime.catalog import collector_modules
from support.children import python_child
from support.command_line import gpusleuth
from support.paths import ROOT

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]


def collectors(*arguments, **options):
    result = gpusleuth("doctor", "-o", "json", *arguments, **options)
    assert result.returncode == 0
    listed = {collector["name"]: collector for collector in json.loads(result.stdout)["collectors"]}
    assert list(listed) == list(collector_modules())
    for collector in listed.values():
        assert collector["state"] in ("working", "degraded", "absent")
        assert collector["state"] == "working" or (collector["reason"] and collector["remedy"])
    return listed


def test_a_switch_turns_off_one_collector_or_one_group():
    listed = collectors("--disable", "Python-GC, steps.inference", "--disable=nccl.ras,nic.queues")
    assert "nccl.ras" not in listed["nccl"]["probeGroups"]
    assert listed["nic"]["probeGroups"] == ["nic.filters"]
    assert listed["python_gc"]["state"] == "absent"
    assert listed["steps"]["state"] == "working"
    assert listed["steps"]["probeGroups"] == ["steps", "steps.launches", "steps.work"]


def test_without_privileges_it_still_reports_and_gives_the_remedy():
    listed = collectors(prefix=("setpriv", "--bounding-set=-all", "--inh-caps=-all"))
    assert listed["steps"]["state"] == "absent"
    assert "sudo" in listed["steps"]["remedy"]


def test_on_a_job_it_reports_costs():
    source = """
        import time, torch
        print("ready")
        while not time.sleep(0.01):
            torch.ones(2, requires_grad=True).sum().backward()
    """
    with python_child(source) as job:
        job.hear()
        steps = collectors("--pid", job.pid)["steps"]
    assert steps["probeSeconds"] > 0 and steps["agentCpuSeconds"] > 0


def test_the_table_has_a_row_for_each_collector():
    first_words = [
        line.split()[0] for line in gpusleuth("doctor").stdout.splitlines() if line.strip()
    ]
    assert set(collector_modules()) <= set(first_words)


def test_the_page_of_signals_is_what_their_declarations_give():
    page = subprocess.check_output([sys.executable, ROOT / "scripts" / "signals_page.py"])
    assert (ROOT / "docs" / "signals.md").read_bytes() == page, "run `make docs`"
