"""The processes of this node's monitored pods."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpusleuth_agent import procfs
from gpusleuth_agent.cluster.cgroups import container_in, pod_uid_in, pod_uid_of
from gpusleuth_agent.cluster.pod_namespaces import PodNamespaces
from gpusleuth_agent.targets import Member
from gpusleuth_core.batches import JobId
from gpusleuth_core.kube.client import Client
from gpusleuth_core.kube.monitored_jobs import Mirror, MonitoredJob, Pod, node_label

_LONGEST_TRUST_SECONDS = 60.0


def jobs_on_node(client: Client, node: str) -> Mirror:
    """The API server sends only the jobs with a pod here, and only those pods are kept."""

    def keep(job: MonitoredJob) -> MonitoredJob:
        return msgspec.structs.replace(job, pods=tuple(p for p in job.pods if p.node == node))

    return Mirror(client, keep, node_label(node))


class _Placement(NamedTuple):
    pod_uid: str | None
    first_seen: float
    trusted_until: float


class MonitoredPods:
    """Targets that follow the MonitoredJobs. With none on this node, /proc is not even listed."""

    def __init__(self, mirror: Mirror, host_root: Path = Path("/")) -> None:
        self._mirror = mirror
        self._namespaces = PodNamespaces(host_root)
        self._placements: dict[int, _Placement] = {}
        self.kernel_pids: Collection[int] = ()

    def _listed(self) -> dict[str, tuple[JobId, Pod]]:
        claims = [(job.job, pod) for job in self._mirror.jobs.values() for pod in job.pods]
        actual = self._namespaces.of({pod.uid for _, pod in claims})
        return {
            pod.uid: (job, pod)
            for job, pod in claims
            if actual.get(pod.uid, job.namespace) == job.namespace
        }

    def members(self) -> Mapping[int, Member]:
        pods = {uid: (job, pod) for uid, (job, pod) in self._listed().items() if not pod.launcher}
        known, self._placements = self._placements, {}
        members, now = {}, time.monotonic()
        for pid in procfs.pids() if pods else ():
            placement = known.get(pid)
            # A member is checked every time, so that a reused pid is never probed.
            if placement is None or placement.pod_uid in pods or now >= placement.trusted_until:
                # A runtime moves a process into its pod just after starting it, so young outsiders
                # are checked often, and the thousands of old ones seldom.
                first_seen = placement.first_seen if placement else now
                trust = min(now - first_seen, _LONGEST_TRUST_SECONDS)
                cgroups = procfs.read(pid, "cgroup")
                placement = _Placement(pod_uid_in(cgroups), first_seen, now + trust)
                if placement.pod_uid in pods:
                    job, pod = pods[placement.pod_uid]
                    if not (pod.sidecars and container_in(cgroups).startswith(pod.sidecars)):
                        members[pid] = Member(job, pod.name)
            self._placements[pid] = placement
        return members

    def may_name(self, job: JobId, pid: int) -> bool:
        """Only monitored pods have a known namespace. The node's own processes have none."""
        other = self._listed().get(pod_uid_of(pid) or "")
        return other is not None and other[0].namespace == job.namespace

    def allows_kernels(self, job: JobId, pod: str) -> bool:
        monitored = self._mirror.jobs.get(job)
        return monitored is not None and any(p.kernels and p.name == pod for p in monitored.pods)

    def wants_kernels_now(self, pid: int) -> bool:
        return pid in self.kernel_pids
