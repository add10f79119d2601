"""One node of a cluster: a pod of eight ranks, and `gpusleuth agent` as the chart runs it."""

import itertools
import json
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agent_rig.hardware import Hardware
from gpusleuth_core.batches import JobId
from gpusleuth_core.kube.client import MONITORED_JOBS
from gpusleuth_core.kube.monitored_jobs import MonitoredJob, Pod
from gpusleuth_core.kube.monitored_nodes import MONITORED_NODES, node_resource
from support.children import child, job_python
from support.clusters import running_cluster
from support.identities import Authority
from support.namespaces import connect, network_namespace
from support.paths import GPUSLEUTH
from support.pods import container_cgroup, systemd_cgroup
from support.relays import Relay
from support.servers import RedisServer, Server, free_port
from virtual_gpu.libraries import libcuda, libcudart, libnccl
from virtual_gpu.machine import Machine

_NAME = "node-a"
# In a mount namespace of its own, as a kubelet would.
_MOUNT_ACCOUNT = """
mount -t tmpfs tmpfs /run && mkdir -p /run/secrets/kubernetes.io &&
cp -r "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@"
"""


@contextmanager
def control_plane(folder):
    """The real API server, Redis and controller. The relay counts the bytes on the TLS stream."""
    authority, port = Authority(), free_port()
    authority.issue(folder)
    (folder / "ca.crt").write_bytes(authority.pem)
    with running_cluster(folder) as cluster, RedisServer(folder) as redis, Relay(port) as relay:
        flags = ("--listen", f"127.0.0.1:{port}", "--redis", redis.url, "--tls-dir", folder)
        with cluster.service("controller", *flags):
            yield cluster, relay


class Node:
    def __init__(self, folder, cluster, relay, *, gpus, gpm):
        self._folder, self._cluster, self._relay = folder, cluster, relay
        self._root = folder / "host"
        self._root.mkdir(parents=True)
        self.hardware = Hardware(self._root, gpm=gpm) if gpus else None
        self._stack = ExitStack()

    def __enter__(self):
        with self._stack as stack:
            node, far, pod = (stack.enter_context(network_namespace()) for _ in range(3))
            connect((node, "eth0", "10.9.0.1/24"), (far, "eth0", "10.9.0.2/24"))
            connect((node, "veth0", "10.8.0.1/24"), (pod, "eth0", "10.8.0.2/24"))
            stack.enter_context(node.shaped("eth0", "10gbit", 1 << 20))
            node.as_node(self._root)
            self._network = pod
            for name in ("sys/fs/cgroup", "dev/kmsg"):
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                (self._root / name).symlink_to(f"/{name}")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start_agent(self):
        config = json.loads(self._cluster.kubeconfig.with_name("agent.kubeconfig").read_text())
        server, account = config["clusters"][0]["cluster"], self._folder / "account"
        account.mkdir(exist_ok=True)
        (account / "token").write_text(config["users"][0]["user"]["token"])
        (account / "ca.crt").write_bytes(Path(server["certificate-authority"]).read_bytes())
        self.http = f"127.0.0.1:{free_port()}"
        agent = Server(
            self._folder / "agent.log",
            *("unshare", "--mount", "sh", "-c", _MOUNT_ACCOUNT, account, GPUSLEUTH, "agent"),
            *("--node-name", _NAME, "--host-root", self._root, "--http", self.http),
            *("--controller", self._relay.address),
            *("--tls-ca", self._cluster.kubeconfig.with_name("ca.crt")),
            env={
                **dict.fromkeys(("KUBECONFIG", "HTTPS_PROXY", "https_proxy"), ""),
                "KUBERNETES_SERVICE_HOST": "127.0.0.1",
                "KUBERNETES_SERVICE_PORT": server["server"].rpartition(":")[2],
            },
            ready=lambda agent: "The agent is watching" in agent.output(),
        )
        return self._stack.enter_context(agent)

    def start_others(self, count):
        """Processes that sleep, as most of a node's do."""
        script = f"for _ in $(seq {count}); do sleep infinity & done; echo ready; wait"
        self._stack.enter_context(child("sh", "-c", script)).hear()

    def start_job(self, ranks=8):
        """Returns their pids, once every rank has made a step."""
        pod = Pod("llama-worker-0", str(uuid.uuid4()), _NAME)
        self.namespace = self._cluster.new_namespace()
        namespace, client = self.namespace.name, self._cluster.client
        job = MonitoredJob("llama", JobId(namespace, "Job", "llama", str(uuid.uuid4())), (pod,))
        client.request("POST", MONITORED_JOBS.path(namespace), job.resource())
        self._stack.callback(client.request, "DELETE", MONITORED_JOBS.path(namespace, "llama"))
        client.request("POST", MONITORED_NODES.path(), node_resource(_NAME, {job.job: job.pods}))
        self._stack.callback(client.request, "DELETE", MONITORED_NODES.path(name=_NAME))
        container = self._stack.enter_context(container_cgroup(systemd_cgroup(pod.uid)))
        container.limit_cpu(64)
        container.limit_memory(ranks << 30)
        # A virtual machine holds too few contexts for them all, and two cores too few steps.
        launchers = [self._launch(container, ranks / 80) for _ in range(ranks // 8)]
        pids = [int(launcher.hear()) for launcher in launchers for _ in range(8)]
        for gpu, pid in zip(itertools.cycle(self.hardware.gpus if self.hardware else ()), pids):
            gpu.run(pid, utilization=95 * 8 // ranks)
        return pids

    def _launch(self, container, step_seconds):
        libraries = (libcuda(), libcudart(), libnccl()) if self.hardware else ()
        devices = self.hardware and self._stack.enter_context(Machine(nodes=1, gpus_per_node=8))
        launcher = child(
            *(*container.prefix, *self._network.prefix, job_python()),
            *(Path(__file__).with_name("eight_ranks.py"), *libraries),
            env={
                "STEP_SECONDS": str(step_seconds),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": "lo",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
                **(devices.driver_environment() if devices else {}),
            },
        )
        return self._stack.enter_context(launcher)
