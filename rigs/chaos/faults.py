"""What can befall the services. Each fault lasts for its `with` block."""

import os
import signal
from contextlib import contextmanager

AGENT_STOPPED = "one agent stopped"


@contextmanager
def killed(server):
    server.kill()
    try:
        yield
    finally:  # An interrupted soak still reads its findings.
        server.start()


@contextmanager
def frozen(server):
    """To its peers this is a cut cable: connections stay open, and nothing comes back."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:  # An interrupted soak would otherwise wait for it for ever.
        server.process.send_signal(signal.SIGCONT)


@contextmanager
def stopped(server):
    assert server.terminate() == 0
    with killed(server):
        yield


@contextmanager
def controller_is(how, rig, controller):
    """New connections avoid it, as they do behind a Service."""
    for relay in rig.relays.values():
        relay.ports.remove(controller.port)
    with how(controller.server):
        yield
    for relay in rig.relays.values():
        relay.ports.append(controller.port)


@contextmanager
def cut_off(*relays):
    for relay in relays:
        relay.cut()
    yield
    for relay in relays:
        relay.mend()


@contextmanager
def agent_away(node):
    """It measures nothing meanwhile, and comes back with no memory."""
    node.stop()
    yield
    node.start()


@contextmanager
def redis_full(server):
    server.client.config_set("maxmemory", 1)
    yield
    server.client.config_set("maxmemory", 0)


@contextmanager
def redis_crashed(server, synced_bytes):
    """A kill keeps the page cache. When the machine fails, the log's unsynced end is lost too."""
    with killed(server):
        os.truncate(append_log(server), synced_bytes)
        yield


def append_log(server):
    return max(server.folder.glob("appendonlydir/*.incr.aof"), key=lambda log: log.stat().st_mtime)


def every_fault(rig, controller, node):
    """By name. `controller` and `node` pick the victim when the fault begins."""
    return {
        "controller killed": lambda: controller_is(killed, rig, controller()),
        "controller frozen": lambda: controller_is(frozen, rig, controller()),
        "controller stopped": lambda: controller_is(stopped, rig, controller()),
        "Redis killed": lambda: killed(rig.redis),
        "Redis frozen": lambda: frozen(rig.redis),
        "Redis full": lambda: redis_full(rig.redis),
        "API server killed": lambda: killed(rig.cluster.api_server),
        "API server frozen": lambda: frozen(rig.cluster.api_server),
        "operator killed": lambda: killed(rig.operator),
        "operator frozen": lambda: frozen(rig.operator),
        "every agent cut off": lambda: cut_off(*rig.relays.values()),
        "one agent cut off": lambda: cut_off(node().relay),
        AGENT_STOPPED: lambda: agent_away(node()),
    }


NAMES = list(every_fault(None, None, None))
OF_ONE_AGENT = [name for name in NAMES if name.startswith("one agent")]
