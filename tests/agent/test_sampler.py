import threading
import time

import pytest

from gpusleuth_agent.runtime.sampler import Read, Sampler
from support.waiting import eventually


@pytest.fixture
def sampler():
    yield (sampler := Sampler())
    sampler.stop()


def order(sampler, run, *, is_slow=False):
    now = time.monotonic_ns()
    sampler.order(Read(now, now, run, is_slow))


def test_quick_reads_share_a_thread_and_a_slow_one_has_its_own(sampler):
    threads = {}
    for name in ("quick", "quick too", "slow"):
        order(
            sampler,
            lambda name=name: threads.update({name: threading.current_thread()}),
            is_slow=name == "slow",
        )
    sampler.supervise()
    eventually(lambda: len(threads) == 3, "the reads")
    assert threads["quick"] is threads["quick too"] is not threads["slow"]


def test_a_read_that_hangs_holds_up_no_other(sampler):
    released, done = threading.Event(), threading.Event()
    order(sampler, released.wait)
    order(sampler, done.set)
    eventually(lambda: sampler.supervise() or done.is_set(), "the other read")
    released.set()
