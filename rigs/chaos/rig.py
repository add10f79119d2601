"""An operator, two controllers and their servers, with nodes that send what they are given."""

import itertools
import secrets
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from gpusleuth_agent.cluster.credentials import Credentials
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_controller.ingest.acknowledgements import ACK_SECONDS
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.findings import Finding
from gpusleuth_core.kube.client import ANOMALIES, ApiError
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


class TimedUplink(Uplink):
    """Notes each batch that was acknowledged late, so that a wrong finding can be retraced."""

    def __init__(self, address, credentials, journal):
        super().__init__(address, credentials)
        self._journal, self._sent = journal, {}

    def send(self, batch):
        self._sent[batch.sequence] = batch.job.name, batch.node, time.time()
        super().send(batch)

    def _take(self, ack, settled):
        for sequence in settled:
            job, node, sent_at = self._sent.pop(sequence, ("", "", time.time()))
            if time.time() - sent_at > ACK_SECONDS + 1 or ack.refusal:
                self._journal.write(f"{job} {node} {sent_at:.2f} {time.time():.2f} {ack.refusal}\n")
        super()._take(ack, settled)


class Node:
    """An agent without its collectors, on a link of its own."""

    def __init__(self, name, relay, credentials, journal):
        self.name, self.relay, self._credentials = name, relay, credentials
        self._journal = journal
        self._lock, self._running = threading.Lock(), ExitStack()
        self.uplink, self.lost = None, 0

    def start(self):
        with self._lock:
            self._run, self._sequence = secrets.token_hex(8), itertools.count(1)
            uplink = TimedUplink(self.relay.address, self._credentials, self._journal)
            self.uplink = self._running.enter_context(uplink)

    def stop(self):
        with self._lock:
            uplink, self.uplink = self.uplink, None
        self._running.close()
        self._agents = Summarisers()
        self.lost += uplink.refused + uplink.backlog.dropped if uplink else 0

    def send(self, batch):
        with self._lock:
            if self.uplink:
                batch.node, batch.agent_run = self.name, self._run
                batch.sequence = next(self._sequence)
                self.uplink.send(self._agents.summarise(batch))


class Rig:
    def __init__(self, cluster, redis_server, folder, stack, nodes, grace="1s"):
        self.cluster, self.redis, self.folder = cluster, redis_server, folder
        self.namespace, self._account = cluster.new_namespace(), Account(cluster)
        self._authority, self._stack = Authority(), stack
        self._authority.issue(folder)
        (folder / "ca.crt").write_bytes(self._authority.pem)
        operator = cluster.service("operator", f"--restart-grace={grace}", "--log-format=json")
        self.operator = stack.enter_context(operator)
        self.controllers = [self._controller() for _ in range(2)]
        self.relays = {}  # By node.
        self._journal = stack.enter_context((folder / "late-batches.txt").open("w", buffering=1))
        self.nodes = [self._node(f"node-{number}") for number in range(nodes)]

    def _controller(self):
        port, http = free_port(), free_port()
        flags = {
            "listen": f"127.0.0.1:{port}",
            "http": f"127.0.0.1:{http}",
            "redis": self.redis.url,
            "tls-dir": self.folder,
            "agent-account": self._account.flag,
            "log-format": "json",
        }
        server = self.cluster.service("controller", *(f"--{k}={v}" for k, v in flags.items()))
        return Controller(self._stack.enter_context(server), port, http)

    def link(self, name):
        """A node's way to the controllers, and its credentials."""
        relay = Relay(*(each.port for each in self.controllers))
        self.relays[name] = self._stack.enter_context(relay)
        self._issue_token(name)
        return relay, Credentials(self.folder / "ca.crt", self.folder / name)

    def _node(self, name):
        node = Node(name, *self.link(name), self._journal)
        node.start()
        self._stack.callback(node.stop)
        return node

    def _issue_token(self, name):
        (self.folder / "next").write_text(patiently(lambda: self._account.token(name), "a token"))
        (self.folder / "next").replace(self.folder / name)

    def rotate_credentials(self):
        self._authority.issue(self.folder)
        for name in self.relays:
            self._issue_token(name)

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
    def pods(self, name, node_names):
        """Gives the MonitoredJob, whose pod on the nth node is NAME-n."""
        owner, namespace = pytorch_job(name), self.namespace
        names = [f"{name}-{number}" for number in range(len(node_names))]
        for pod_name, node in zip(names, node_names, strict=True):
            patiently(partial(namespace.create_pod, pod(pod_name, owner, node=node)), "a pod")

        def monitored():
            jobs = map(MonitoredJob.of, namespace.jobs())
            return [m for m in jobs if (m.job.name, len(m.pods)) == (name, len(names))]

        try:
            yield patiently(monitored, f"the MonitoredJob of {name}")[0]
        finally:
            for pod_name in names:
                patiently(lambda name=pod_name: namespace.delete_pod(name) or True, "a deletion")

    @contextmanager
    def job(self, name, nodes):
        """Gives a function that sends a batch of this job from one of its nodes."""

        def send(batch, place):
            batch.job.CopyFrom(monitored.job.message())
            for rank in batch.ranks:
                rank.pod = f"{name}-{place}"
            nodes[place].send(batch)

        with self.pods(name, [node.name for node in nodes]) as monitored:
            yield send

    def findings(self, job_name=""):
        selector = f"gpusleuth.io/job={job_name}" if job_name else ""
        path = ANOMALIES.path(self.namespace.name)
        [items] = patiently(
            lambda: [list(self.cluster.client.items(path, labelSelector=selector))], "the findings"
        )
        return list(map(Finding.of, items))


def play(timed, send, stop):
    """Sends each (time, place, batch) on time. Returns what turns those times into Unix time."""
    shift = None
    for at, place, batch in timed:
        shift = time.time() - at if shift is None else shift
        if stop.wait(max(at + shift - time.time(), 0)):
            break
        send(batch, place)
    return shift
