"""Which pods a node's agent may report for: those that a MonitoredJob places on that node.

A pod that has left still counts for as long as an agent buffers. Its last batches, which tell how
its ranks ended, always arrive after it has gone.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from math import inf

from gpusleuth_core.batches import JobId
from gpusleuth_core.kube.monitored_jobs import MonitoredJob, Pod

GRACE_SECONDS = 600.0


class _Job:
    def __init__(self) -> None:
        self.pods: tuple[Pod, ...] = ()
        self.allowed_until: dict[str, dict[str, float]] = {}  # By node and pod.

    def place(self, pods: tuple[Pod, ...], now: float) -> None:
        for pod in self.pods:
            self.allowed_until[pod.node][pod.name] = now + GRACE_SECONDS
        for pod in pods:
            self.allowed_until.setdefault(pod.node, {})[pod.name] = inf
        self.pods = pods

    def tidy(self, now: float) -> None:
        self.allowed_until = {
            node: left
            for node, pods in self.allowed_until.items()
            if (left := {pod: until for pod, until in pods.items() if until > now})
        }


class Placements:
    def __init__(
        self,
        monitored: Callable[[], Mapping[JobId, MonitoredJob]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`monitored` returns a new mapping whenever something has changed."""
        self._monitored, self._clock = monitored, clock
        self._followed: Mapping[JobId, MonitoredJob] = {}
        self._jobs: dict[JobId, _Job] = {}
        self._tidied_at = clock()

    def follow(self) -> None:
        monitored, now = self._monitored(), self._clock()
        if monitored is not self._followed:
            for job in self._followed.keys() - monitored.keys():
                self._jobs[job].place((), now)
            for job, each in monitored.items():
                if each is not self._followed.get(job):
                    self._jobs.setdefault(job, _Job()).place(each.pods, now)
            self._followed = monitored
        if now - self._tidied_at > GRACE_SECONDS:
            for known in self._jobs.values():
                known.tidy(now)
            self._jobs = {j: k for j, k in self._jobs.items() if k.allowed_until or j in monitored}
            self._tidied_at = now

    def allowed_for(self, job: JobId, node: str, pods: Iterable[str]) -> float:
        """Seconds for which they count even if they leave now, or 0."""
        self.follow()
        known = self._jobs.get(job)
        here = known.allowed_until.get(node, {}) if known else {}
        until = min([max(here.values(), default=0), *(here.get(pod, 0) for pod in pods)])
        return min(max(until - self._clock(), 0), GRACE_SECONDS)
