"""What tells a stuck server from an idle one, on real processes and whatever feeds them."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from gpusleuth_agent.collectors.python.stuck_stacks.requests import Requests, waiting_requests
from gpusleuth_agent.collectors.python.stuck_stacks.stall import Stall
from gpusleuth_agent.collectors.python.stuck_stacks.training import has_trained
from gpusleuth_agent.cpython.dumps import listens, parse_dump
from gpusleuth_agent.cpython.waits import Waits
from support.children import descendants, python_child
from support.paths import COMMANDS
from support.waiting import eventually

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]  # For root, which reads other processes.

PRELUDE = """
import concurrent.futures, os, queue, socket, sys, threading, time
lock, (near, far) = threading.Lock(), socket.socketpair()
def beside(work): threading.Thread(target=work, daemon=True).start()
def listen(): near.recv(1)
def deadlock():
    with lock, lock: pass
def take_turns():
    with lock: near.recv(1)
def rest():
    print("ready", flush=True)
    time.sleep(600)
"""


@contextmanager
def blocked(source, *arguments):
    with python_child(PRELUDE + source, *arguments) as server:
        assert server.hear() == "ready"

        def is_at_rest():
            before = Waits(server.pid).all
            time.sleep(0.05)
            threads = os.listdir(f"/proc/{server.pid}/task")
            return before == Waits(server.pid).all and len(before) == len(threads)

        eventually(is_at_rest, "its threads to block")
        output = subprocess.check_output(
            [COMMANDS / "py-spy", "dump", "-j", "--nonblocking", "-p", str(server.pid)]
        )
        yield server, parse_dump(output, Waits(server.pid), may_idle=True)


@pytest.mark.parametrize(
    ("threads", "is_held"),
    [
        ("beside(deadlock)", True),
        ("beside(listen); beside(deadlock)", True),
        ("beside(listen); beside(lambda: queue.SimpleQueue().get())", False),
        ("beside(listen); beside(lambda: queue.Queue().get())", False),
        ("beside(lambda: threading.Event().wait())", False),
        ("(pool := concurrent.futures.ThreadPoolExecutor()).submit(int)", False),
        ("beside(take_turns); beside(take_turns)", False),
    ],
)
def test_only_a_lock_in_its_own_code_holds_a_thread_up(threads, is_held):
    with blocked(f"{threads}; rest()") as (_, dump):
        assert bool(dump.held_in) == is_held
        assert dump.own_frame.startswith("deadlock" if is_held else "rest")


CHANNELS = {
    "socket pair": "far.send(b'?')",
    "pipe": "reader, writer = os.pipe(); os.write(writer, b'?')",
    "UDP": "s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('127.0.0.1', 0))\n"
    "s.sendto(b'?', s.getsockname())",
}


def unread(server, dump):
    is_listening = listens(dump.handles, Waits(server.pid))
    return waiting_requests([server.pid], 5, is_listening=is_listening).unread


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("is_listening", [False, True])
def test_unread_input_counts_unless_a_thread_waits_for_other_input(channel, is_listening):
    listener = "beside(sys.stdin.readline)" * is_listening
    with blocked(f"{CHANNELS[channel]}\n{listener}\nrest()") as (server, dump):
        assert len(unread(server, dump)) == (not is_listening)


def test_a_request_at_its_own_unix_address_always_counts(tmp_path):
    source = (
        "s = socket.socket(socket.AF_UNIX); s.bind(sys.argv[1]); s.listen(); beside(listen); rest()"
    )
    with blocked(source, tmp_path / "s") as (server, dump), socket.socket(socket.AF_UNIX) as client:
        assert not unread(server, dump)
        client.connect(str(tmp_path / "s"))
        assert len(unread(server, dump)) == 1


def test_only_what_lasts_is_reported_and_for_as_long_as_it_does():
    with blocked("beside(deadlock); rest()") as (server, dump):
        stall, waits = Stall(), Waits(server.pid).all
    stall.saw(dump, 0)
    for now, inode in ((10, 1), (12, 2), (14, 2), (16, 2)):
        stall.sampled(Requests(unread=frozenset([inode])), waits, now)
        assert ("requests" in stall.details()) == (now > 12)
    assert (stall.details()["held_seconds"], stall.details()["request_seconds"]) == (6, 4)
    stall.sampled(Requests(), [], 18)
    assert not stall.details()["held_seconds"] and "requests" not in stall.details()


NAMED = """
def named(name):
    with open("/proc/thread-self/comm", "w") as comm: comm.write(name)
    rest()
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("beside(lambda: named('pt_autograd_0')); listen()", True),
        ("listen() if os.fork() else named('pt_data_worker')", True),
        ("named('pt_data_worker')", False),
        ("beside(lambda: named('pt_gloo_runloop')); listen()", False),
    ],
)
def test_pytorchs_threads_and_workers_show_that_it_has_trained(source, expected):
    with python_child(PRELUDE + NAMED + source) as job:
        assert job.hear() == "ready"
        assert has_trained(job.pid, descendants(job.pid)) == expected


def test_new_memory_starts_the_count_of_like_looks_again():
    with blocked("rest()") as (_, dump):
        stall, counts = Stall(), []
    for mebibytes in (100, 100, 110, 90, 110):
        stall.saw(dump, mebibytes << 20)
        counts.append(stall.looks_alike)
    assert counts == [1, 2, 1, 2, 3]
