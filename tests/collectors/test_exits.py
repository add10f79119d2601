from contextlib import ExitStack

import pytest

from gpusleuth_core.signals.scheduler import PROCESS_EXIT
from support.light_rank import light_rank, run
from support.observing import observe
from support.waiting import eventually

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]

ENDINGS = """
import resource, threading
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
libc = ctypes.CDLL(None)

def in_thread(work):
    threading.Thread(target=work, daemon=True).start()

def with_threads(work):
    for _ in range(8):
        in_thread(lambda: time.sleep(600))
    work()
    time.sleep(600)

def after_the_first_thread(code):
    def last():
        while b") Z" not in open("/proc/self/stat", "rb").read():
            time.sleep(0.01)
        time.sleep(0.6)
        os._exit(code)
    in_thread(last)
    libc.syscall({"x86_64": 60, "aarch64": 93}[os.uname().machine], 0)

def helper(work):
    if (pid := os.fork()) == 0:
        work()
    os.waitpid(pid, 0)
    return pid
"""
CASES = {
    "sys.exit(0)": {"code": "0"},
    "os._exit(3)": {"code": "3"},
    "with_threads(lambda: in_thread(lambda: os._exit(7)))": {"code": "7"},
    "after_the_first_thread(5)": {"code": "5"},
    "with_threads(lambda: os.kill(os.getpid(), 9))": {"signal": "9", "signal_name": "SIGKILL"},
    "with_threads(lambda: in_thread(os.abort))": {"signal": "6", "signal_name": "SIGABRT"},
    "with_threads(lambda: ctypes.string_at(8))": {"signal": "11", "signal_name": "SIGSEGV"},
    "os.kill(os.getpid(), 40)": {"signal": "40"},
}


def wait_until_gone(observation, ranks):
    table = observation.agent.node.processes
    eventually(lambda: not any(rank.pid in table.by_pid for rank in ranks), "the ranks to go")


def last_exits(observation, rank):
    events = observation.ranks(rank.pid)[-1].measurements.events
    return [(e.subject, dict(e.details)) for e in events if e.signal == PROCESS_EXIT.name]


def test_each_way_of_ending_reaches_the_ranks_last_batch():
    with ExitStack() as stack:
        ranks = {ending: stack.enter_context(light_rank(ENDINGS)) for ending in CASES}
        with observe(*(rank.pid for rank in ranks.values()), only=["exits"]) as observation:
            for rank in ranks.values():
                observation.process(rank.pid).saw_work()
            observation.wait_windows()
            for ending, rank in ranks.items():
                rank.tell(ending)
            wait_until_gone(observation, ranks.values())

        for ending, rank in ranks.items():
            details = CASES[ending]
            assert rank.wait() == int(details.get("code") or f"-{details['signal']}")
            assert last_exits(observation, rank) == [(str(rank.pid), details)], ending
            assert len({e.at_ns for e in observation.events(PROCESS_EXIT, rank.pid)}) == 1


def test_a_rank_that_dies_just_after_a_window_was_collected_is_not_missed():
    with light_rank() as rank, observe(rank.pid, only=["exits"]) as observation:
        observation.as_rank(rank.pid)
        [exits] = [each.collector for each in observation.agent.collectors if each.name == "exits"]
        collect = exits.collect

        def collect_then_kill(window):
            collect(window)
            rank.kill()
            rank.wait()

        exits.collect = collect_then_kill
        wait_until_gone(observation, [rank])
    assert [details["signal"] for _, details in last_exits(observation, rank)] == ["9"]


def test_helpers_exits_go_to_their_rank_and_failures_survive_a_storm():
    with light_rank(ENDINGS) as rank, observe(rank.pid, only=["exits"]) as observation:
        observation.as_rank(rank.pid)
        run(rank, "in_thread(lambda: None)")
        storm = run(rank, "[helper(lambda: os._exit(0)) for _ in range(100)]")
        killed = run(rank, "helper(lambda: os.kill(os.getpid(), 7))")
        observation.wait_windows()
        lost = observation.status("exits").lost_events

    exits = {int(e.subject): dict(e.details) for e in observation.events(PROCESS_EXIT, rank.pid)}
    assert exits.pop(killed) == {"signal": "7", "signal_name": "SIGBUS"}
    assert exits.keys() <= set(storm)
    assert len(exits) + lost == 100
