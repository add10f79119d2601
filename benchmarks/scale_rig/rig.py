"""A real API server, Redis and controller, set up as the chart does, and meters on them."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client.parser import text_string_to_metric_families

from gpusleuth_core.findings import Finding
from gpusleuth_core.kube.client import ANOMALIES, MONITORED_JOBS, ApiError
from gpusleuth_core.kube.monitored_jobs import MOST_LISTED_PODS, MonitoredJob, Pod
from gpusleuth_core.kube.monitored_nodes import MONITORED_NODES, node_resource
from scale_rig.nodes import node_name
from support.clusters import running_cluster
from support.identities import Account, Authority
from support.servers import RedisServer, free_port
from support.vitals import get

_REWRITES_AS_IN_THE_CHART = "auto-aof-rewrite-min-size", "1gb", "auto-aof-rewrite-percentage", 400
_OWN_FIGURES = ("gpusleuth_worker_", "gpusleuth_ingest_")


def cpu_seconds(server):
    """With those of its children that have ended, such as Redis's rewrites of its log."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_bytes(server):
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


class Controller:
    def __init__(self, server, port, http):
        self.server, self.port, self._http = server, port, http

    def figures(self):
        """Those of a histogram are under its buckets' bounds."""
        lines = get(self._http, "/metrics")[1].splitlines()
        text = "".join(f"{line}\n" for line in lines if line.startswith(_OWN_FIGURES))
        figures = Counter(cpu=cpu_seconds(self.server), resident=resident_bytes(self.server))
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                figures[float(labels["le"]) if labels else name.removeprefix("gpusleuth_")] = value
        return figures


class Rig:
    def __init__(self, cluster, folder):
        self.cluster, self._folder = cluster, folder
        self._account, self.authority = Account(cluster), Authority()
        self.authority.issue(folder)
        self._tokens = {}

    def tokens(self, nodes):
        names = [node_name(number) for number in range(nodes)]
        missing = [name for name in names if name not in self._tokens]
        self._tokens |= zip(missing, _in_threads(self._account.token, missing), strict=True)
        return {name: self._tokens[name] for name in names}

    @contextmanager
    def redis(self):
        with TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
            server.client.config_set(*_REWRITES_AS_IN_THE_CHART)
            yield server

    @contextmanager
    def controller(self, redis_server):
        port, http = free_port(), free_port()
        flags = {
            "listen": f"127.0.0.1:{port}",
            "http": f"127.0.0.1:{http}",
            "redis": redis_server.url,
            "tls-dir": self._folder,
            "agent-account": self._account.flag,
        }
        arguments = (f"--{flag}={value}" for flag, value in flags.items())
        with self.cluster.service("controller", *arguments, ready="takes batches") as server:
            yield Controller(server, port, http)

    @contextmanager
    def monitoring(self, jobs):
        """Makes the jobs' resources, as the operator would."""
        client, namespace = self.cluster.client, jobs[0].id.namespace

        def create(job):
            pods = tuple(Pod(node.pod, f"uid-{node.pod}", node.name) for node in job.nodes)
            resource = MonitoredJob(job.id.name, job.id, pods).resource()
            client.request("POST", MONITORED_JOBS.path(namespace), resource)
            if len(pods) > MOST_LISTED_PODS:
                shares = [node_resource(pod.node, {job.id: (pod,)}) for pod in pods]
                _in_threads(partial(client.request, "POST", MONITORED_NODES.path()), shares)

        _in_threads(create, jobs)
        yield
        # One request for a thousand of them would time out.
        for kind in (MONITORED_JOBS, MONITORED_NODES, ANOMALIES):
            items = (item["metadata"] for item in client.items(kind.path()))
            paths = [kind.path(item.get("namespace", ""), item["name"]) for item in items]
            _in_threads(partial(client.request, "DELETE"), paths)

    def watch_findings(self, namespace):
        """Gives a list that fills with each state of a finding, and when a user could see it."""
        client, path, seen = self.cluster.client, ANOMALIES.path(namespace), []
        query = {"resourceVersion": client.request("GET", path)["metadata"]["resourceVersion"]}

        def watch():
            with suppress(ApiError):  # The server ends with the benchmark.
                for event in client.watch(path, query, 3600):
                    if event["type"] in ("ADDED", "MODIFIED"):
                        seen.append((time.time(), Finding.of(event["object"])))

        threading.Thread(target=watch, daemon=True).start()
        return seen


def _in_threads(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


@contextmanager
def running_rig():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        yield Rig(stack.enter_context(running_cluster(folder)), folder)
