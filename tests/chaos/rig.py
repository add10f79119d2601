"""An operator, two controllers and their servers, with nodes that send what they are given."""

import itertools
import secrets
import threading
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from gpusleuth_agent.cluster.credentials import Credentials
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_core.kube.client import ApiError
from gpusleuth_core.kube.monitored_jobs import MonitoredJob
from support.identities import Account, Authority
from support.pods import pod, pytorch_job
from support.relays import Relay
from support.servers import Server, free_port
from support.vitals import get, metrics
from support.waiting import eventually


class Controller(NamedTuple):
    server: Server
    port: int
    http: int


def patiently(action, what):
    """The API server may be the one that is away."""

    def attempt():
        try:
            return action()
        except ApiError as error:
            return error.code in (404, 409)  # An earlier attempt got through.

    return eventually(attempt, what, timeout=240, every=1)


class Node:
    """An agent without its collectors, on a link of its own."""

    def __init__(self, name, relay, credentials):
        self.name, self.relay, self._credentials = name, relay, credentials
        self._lock, self._running = threading.Lock(), ExitStack()
        self.uplink, self.lost = None, 0

    def start(self):
        with self._lock:
            self._run, self._sequence = secrets.token_hex(8), itertools.count(1)
            uplink = Uplink(self.relay.address, self._credentials)
            self.uplink = self._running.enter_context(uplink)

    def stop(self):
        with self._lock:
            uplink, self.uplink = self.uplink, None
        self._running.close()
        self.lost += uplink.refused + uplink.backlog.dropped if uplink else 0

    def send(self, batch):
        with self._lock:
            if self.uplink:
                batch.node, batch.agent_run = self.name, self._run
                batch.sequence = next(self._sequence)
                self.uplink.send(batch)


class Rig:
    def __init__(self, cluster, redis_server, folder, stack, nodes):
        self.cluster, self.redis, self._folder = cluster, redis_server, folder
        self.namespace, self._account = cluster.new_namespace(), Account(cluster)
        self._authority = Authority()
        self._authority.issue(folder)
        (folder / "ca.crt").write_bytes(self._authority.pem)
        self.operator = stack.enter_context(cluster.service("operator"))
        self.controllers = [self._controller(stack) for _ in range(2)]
        self.nodes = [self._node(f"node-{number}", stack) for number in range(nodes)]
        self.rotate_credentials()

    def _controller(self, stack):
        port, http = free_port(), free_port()
        flags = {
            "listen": f"127.0.0.1:{port}",
            "http": f"127.0.0.1:{http}",
            "redis": self.redis.url,
            "tls-dir": self._folder,
            "agent-account": self._account.flag,
        }
        server = self.cluster.service("controller", *(f"--{k}={v}" for k, v in flags.items()))
        return Controller(stack.enter_context(server), port, http)

    def _node(self, name, stack):
        relay = stack.enter_context(Relay(*(each.port for each in self.controllers)))
        node = Node(name, relay, Credentials(self._folder / "ca.crt", self._folder / name))
        node.start()
        stack.callback(node.stop)
        return node

    def rotate_credentials(self):
        self._authority.issue(self._folder)
        for node in self.nodes:
            (self._folder / "next").write_text(self._account.token(node.name))
            (self._folder / "next").replace(self._folder / node.name)

    def busiest(self, figure):
        return max(self.controllers, key=lambda each: metrics(each.http)[f"gpusleuth_{figure}"])

    def wait_recovered(self):
        def has_recovered():
            if any(get(each.http, "/readyz")[0] != 200 for each in self.controllers):
                return False
            figures = [metrics(each.http) for each in self.controllers]
            is_failing = any(each.get("gpusleuth_outages") for each in figures)
            return not is_failing and all(len(node.uplink.backlog) < 20 for node in self.nodes)

        eventually(has_recovered, "the services to recover", timeout=120, every=1)

    @contextmanager
    def job(self, name, nodes):
        """Gives a function that sends a batch of this job from one of its nodes."""
        owner, namespace = pytorch_job(name), self.namespace
        pods = {node: f"{name}-{number}" for number, node in enumerate(nodes)}
        for node, pod_name in pods.items():
            manifest = pod(pod_name, owner, node=node.name)
            patiently(lambda manifest=manifest: namespace.create_pod(manifest), "a pod")

        def monitored():
            jobs = map(MonitoredJob.of, namespace.jobs())
            return [m.job for m in jobs if (m.job.name, len(m.pods)) == (name, len(pods))]

        [job] = patiently(monitored, f"the MonitoredJob of {name}")

        def send(batch, place):
            batch.job.CopyFrom(job.message())
            for rank in batch.ranks:
                rank.pod = pods[nodes[place]]
            nodes[place].send(batch)

        try:
            yield send
        finally:
            for pod_name in pods.values():
                patiently(lambda name=pod_name: namespace.delete_pod(name) or True, "a deletion")


def play(timed, send, stop):
    """Sends each (time, place, batch) on time. Returns what turns those times into Unix time."""
    shift = None
    for at, place, batch in timed:
        shift = time.time() - at if shift is None else shift
        if stop.wait(max(at + shift - time.time(), 0)):
            break
        send(batch, place)
    return shift
