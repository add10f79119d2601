"""What the services tell a kubelet, Prometheus and a log collector of themselves."""

import json
import logging
import socket
import sys
from contextlib import ExitStack

import pytest

from gpusleuth_core.backoff import Backoff
from gpusleuth_core.errors import SleuthError
from gpusleuth_core.json_logs import JsonFormatter
from gpusleuth_core.transport import is_loopback
from gpusleuth_core.vitals import STUCK_SECONDS, Vitals
from gpusleuth_core.vitals_server import serving_vitals
from support.servers import free_port
from support.vitals import get, metrics


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
def vitals(now):
    return Vitals(clock=lambda: now[0])


@pytest.fixture
def port(vitals):
    with serving_vitals(f"127.0.0.1:{(port := free_port())}", vitals):
        yield port


def test_a_service_that_waits_for_another_is_alive_but_not_ready(vitals, port):
    has_redis = []
    vitals.ready_when("Redis is away", lambda: has_redis)
    assert get(port, "/healthz") == (200, "ok\n")
    assert get(port, "/readyz") == (503, "it is starting\nRedis is away\n")
    vitals.started()
    has_redis.append(True)
    assert (get(port, "/readyz?verbose"), metrics(port)["gpusleuth_ready"]) == ((200, "ok\n"), 1)


def test_a_stuck_loop_is_named_until_it_turns_again(vitals, port, now):
    vitals.started()
    beat = vitals.heartbeat("worker")
    now[0] += STUCK_SECONDS + 1
    stuck = (503, "the worker has been stuck for 121 s\n")
    assert get(port, "/healthz") == get(port, "/readyz") == stuck
    beat()
    assert get(port, "/healthz")[0] == 200


def test_figures_and_outages_are_read_at_each_scrape(vitals, port):
    batches, backoff = [], Backoff(logging.getLogger("somewhere.courier"), "Sending")
    vitals.counter("batches", "Batches.", lambda: len(batches))
    batches += [1, 2]
    assert metrics(port)["gpusleuth_batches_total"] == 2
    assert metrics(port)["process_resident_memory_bytes"] > 0
    backoff.failed("no answer")
    assert 'gpusleuth_outages{part="courier"} 1.0' in get(port, "/metrics")[1]
    backoff.succeeded()
    assert 'gpusleuth_outages{part="courier"} 0.0' in get(port, "/metrics")[1]


def test_idle_clients_and_junk_do_not_keep_a_probe_out(port):
    with ExitStack() as stack:
        address = "127.0.0.1", port
        clients = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(80)]
        clients[-1].sendall(b"\x16\x03\x01 junk\r\n\r\n")
        assert (get(port, "/healthz")[0], get(port, "/etc/passwd")[0]) == (200, 404)
        assert clients[0].recv(1) == b""


def test_a_port_that_is_taken_is_named(vitals, port):
    refusal = pytest.raises(SleuthError, match=f"Cannot listen on 127.0.0.1:{port}")
    with refusal, serving_vitals(f"127.0.0.1:{port}", vitals):
        pass


def test_a_log_line_is_one_object_whatever_it_quotes():
    name = 'a"\n{"level": "forged"}\udcff'
    try:
        raise ValueError(name)
    except ValueError:
        record = logging.LogRecord("x.y", logging.ERROR, "", 0, "Job %s.", (name,), sys.exc_info())
    record.job = name
    [line] = JsonFormatter("agent").format(record).encode().splitlines()
    found = json.loads(line)
    assert (found["level"], found["service"], found["job"]) == ("error", "agent", name)
    assert (found["message"], "ValueError" in found["exception"]) == (f"Job {name}.", True)


def test_only_this_machines_own_addresses_are_spared_the_warning():
    assert all(map(is_loopback, ["127.0.0.1:1", "127.8.0.2:1", "[::1]:1", "LocalHost:1"]))
    assert not any(map(is_loopback, ["0.0.0.0:1", "[::]:1", "10.0.0.1:1", "127.example:1"]))
