"""Five collectors share the programs on the scheduler's hooks, and still fail alone."""

import errno
import os

import pytest

from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_core.signals import host, scheduler
from support.light_rank import light_rank
from support.observing import observe

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]

SHARING = ["io_wait", "python_gc", "python_gil", "scheduler", "throttling"]
THROTTLING = 1 << 2  # Its bit of enum part.


def test_a_part_that_the_kernel_refuses_takes_no_other_with_it(monkeypatch):
    load = BpfObject.load

    def refusing(self, *, parts, **rest):
        if parts & THROTTLING:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        load(self, parts=parts, **rest)

    monkeypatch.setattr(BpfObject, "load", refusing)
    with light_rank() as rank, observe(rank.pid, only=SHARING) as seen:
        seen.as_rank(rank.pid)
        unwell = [name for name in SHARING if seen.status(name).state != "working"]
    assert unwell == ["throttling"]
    assert seen.series(scheduler.RUN_DELAY, rank.pid) and seen.series(host.IO_WAIT, rank.pid)
    assert not seen.series(host.THROTTLED, rank.pid)
