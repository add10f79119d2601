"""The three services under a real Prometheus, which labels them as the PodMonitor says.

A recording of a real slowdown is replayed through two uplinks, as if from two nodes. One
real agent watches a node whose GPUs and RDMA port are stand-ins.
"""

import json
from contextlib import ExitStack, contextmanager
from functools import partial

from chaos.rig import play
from chaos.scripts import script_of
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.findings import resource_name
from gpusleuth_core.kube.monitored_jobs import MonitoredJob
from support.charts import render
from support.light_rank import light_rank
from support.nvml import StandInNode, busy_gpu
from support.paths import ROOT
from support.pods import cgroupfs_cgroup, container_cgroup, pod, pytorch_job
from support.prometheus import ALERTS, PANELS, Prometheus
from support.servers import RedisServer, free_port
from support.services import running
from support.waiting import eventually

RECORDING = ROOT / "cli/gpusleuth_cli/demo/demo.rec"
NODE = "gpu-17"
_PORT_FILES = (
    "counters/port_xmit_data",
    "counters/symbol_error",
    "hw_counters/local_ack_timeout_err",
)
_VARIABLES = {"$__rate_interval": "20s", "$__range": "1h", "$node": ".*", "$namespace": ".*"}


def _scrape_config(monitor, targets):
    """With the PodMonitor's own relabelings. Debian's build cannot discover pods by itself."""
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    steps = [{k.replace("L", "_l"): v for k, v in step.items()} for step in endpoint["relabelings"]]
    discovery = [{"files": [str(targets)], "refresh_interval": "2s"}]
    return {"job_name": "gpusleuth", "file_sd_configs": discovery, "relabel_configs": steps}


def _target(name, port):
    """Labelled as Kubernetes's discovery and the Prometheus operator label a pod."""
    component = name.partition("-")[0]
    labels = {
        "__meta_kubernetes_pod_label_app_kubernetes_io_component": component,
        "__meta_kubernetes_pod_node_name": NODE,
        "namespace": "gpusleuth",
        "pod": name,
        "container": component,
    }
    return {"targets": [f"127.0.0.1:{port}"], "labels": labels}


class Scene:
    def __init__(self, cluster, folder, stack):
        self._cluster, self._enter = cluster, stack.enter_context
        self._targets = folder / "targets.json"
        self._own, self.namespace = cluster.new_namespace(), cluster.new_namespace()
        self.services, self.ports = {}, {}
        self.node = StandInNode(folder / "node", busy_gpu(0), busy_gpu(1))
        for name in _PORT_FILES:
            self.set_port(name, 0)
        self.set_port("state", "4: ACTIVE")
        redis, self._ingest = self._enter(RedisServer(folder)), f"127.0.0.1:{free_port()}"
        self._start("operator", *self._credentials())
        for name, address in (("a", self._ingest), ("b", f"127.0.0.1:{free_port()}")):
            self._start(f"controller-{name}", f"--listen={address}", f"--redis={redis.url}")
        node = (f"--node-name={NODE}", f"--host-root={self.node.root}")
        self._start("agent", *node, f"--controller={self._ingest}")
        self._list_targets()
        monitor = render(values="podMonitor: {enabled: true}")["PodMonitor/gpusleuth"]
        self.prometheus = self._enter(Prometheus(folder, _scrape_config(monitor, self._targets)))

    def _credentials(self):
        own = f"--namespace={self._own.name}"
        role = ("role", "own", "--verb=get,create,patch", "--resource=secrets,configmaps,leases")
        self._cluster.kubectl("create", own, *role)
        users = ("--user=operator", "--user=controller")
        self._cluster.kubectl("create", own, "rolebinding", "own", "--role=own", *users)
        secrets = ("--ca-secret=ca", "--ca-configmap=ca", "--controller-secret=tls")
        return *secrets, "--controller-dns=controller.example.com"

    def _start(self, name, *flags):
        component, port = name.partition("-")[0], free_port()
        env = {"GPUSLEUTH_NAMESPACE": self._own.name, "GPUSLEUTH_HTTP": f"127.0.0.1:{port}"}
        self.services[name] = self._enter(self._cluster.service(component, *flags, env=env))
        self.ports[name] = port

    def remove(self, name):
        self.services[name].kill()
        del self.ports[name]
        self._list_targets()

    def _list_targets(self):
        self._targets.write_text(json.dumps([_target(*each) for each in self.ports.items()]))

    def set_port(self, name, value):
        path = self.node.root / "sys/class/infiniband/mlx5_0/ports/1" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")

    def run_on_the_gpus(self, name):
        uid = self.namespace.create_pod(pod(name, pytorch_job(name), node=NODE))["metadata"]["uid"]
        cgroup = self._enter(container_cgroup(cgroupfs_cgroup(uid)))
        rank = self._enter(light_rank(prefix=cgroup.prefix))
        for gpu in self.node.gpus:
            gpu.run(rank.pid, utilization=90)

    @contextmanager
    def playing(self, name, timed=None):
        """A job of two nodes. `timed` gives each batch's time, node and self."""
        annotations = {"gpusleuth.io/job": name}
        pods = [resource_name(name, place) for place in range(2)]
        for place, pod_name in enumerate(pods):
            self.namespace.create_pod(pod(pod_name, node=f"node-{place}", annotations=annotations))

        def monitored():
            return [
                m.job for m in map(MonitoredJob.of, self.namespace.jobs()) if m.job.name == name
            ]

        [job] = eventually(monitored, "the MonitoredJob", every=0.5)

        agents = Summarisers()

        def send(batch, place):
            batch.job.CopyFrom(job.message())
            for rank in batch.ranks:
                rank.pod = pods[place]
            uplinks[place].send(agents.summarise(batch))

        timed = timed or script_of(RECORDING).timed()
        with ExitStack() as stack:
            uplinks = [stack.enter_context(Uplink(self._ingest)) for _ in pods]
            stack.enter_context(running(partial(play, timed, send)))
            yield
        for pod_name in pods:
            self.namespace.annotate(pod_name, None)

    def wait(self, expression):
        return eventually(lambda: self.prometheus.query(expression), expression, 120, every=0.5)

    def alert(self, name):
        """Waits for Prometheus's own evaluation of the rule, which may still be pending."""
        assert name in ALERTS
        [(labels, _)] = self.wait(f'ALERTS{{alertname="GPUSleuth{name}"}}')
        return labels

    def panel(self, title, job=".*", at=""):
        """The results of all of its queries."""
        results = []
        for expression in PANELS[title]:
            for variable, value in {**_VARIABLES, "$job": job}.items():
                expression = expression.replace(variable, value)
            results.append(self.prometheus.query(expression, at))
        return results


@contextmanager
def running_scene(cluster, folder):
    with ExitStack() as stack:
        scene = Scene(cluster, folder, stack)
        try:
            scene.wait("sum(gpusleuth_ready) == 4")
            yield scene
        finally:
            print(*(service.output() for service in scene.services.values()), sep="\n")
