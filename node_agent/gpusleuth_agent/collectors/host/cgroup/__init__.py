"""Reads the CPU and memory limits that bind each rank, and how often it ran into them.

A limit may sit on the container or on any ancestor. It costs a few reads of open files per
container and window, on a thread; a changed limit is noticed within a second, and a moved process
within ten. It cannot see when in a window a limit bit: the throttling and memory collectors do.
"""

import itertools
from contextlib import ExitStack

from gpusleuth_agent.collectors.host.cgroup.controllers import Cpu, Memory
from gpusleuth_agent.collectors.host.cgroup.hierarchy import Hierarchy, Place
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.health import Health, State, Unavailable
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.sampling import SamplingCollector
from gpusleuth_agent.runtime.window import Sink, Window

_WINDOWS_PER_LIMITS = 2
_WINDOWS_PER_LOOKUP = 20
_REMEDY = "mount the node's /sys/fs/cgroup under the agent's host root"

_Key = tuple[type[Cpu | Memory], Place]


class CgroupCollector(SamplingCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        mounts = node.settings.host_root / "sys/fs/cgroup"
        if not any((mounts / name).exists() for name in ("cgroup.controllers", "cpu", "memory")):
            raise Unavailable(f"No cgroups are mounted at {mounts}", _REMEDY)
        self._hierarchies: dict[type[Cpu | Memory], Hierarchy] = {
            Cpu: Hierarchy(mounts, "cpu"),
            Memory: Hierarchy(mounts, "memory"),
        }
        self._samples = itertools.count()
        self._memberships: dict[Process, bytes] = {}
        self._controllers: dict[Process, list[Cpu | Memory]] = {}
        self._open: dict[_Key, Cpu | Memory] = {}
        super().__init__(node, resources)

    def rest(self) -> None:
        self._follow([])

    def sample(self, window: Window) -> None:
        ranks, number = window.ranks, next(self._samples)
        is_lookup_due = number % _WINDOWS_PER_LOOKUP == 0 or ranks != list(self._controllers)
        if is_lookup_due:
            self._follow(ranks)
        sinks = {controller: Sink() for controller in self._open.values()}
        for controller, sink in sinks.items():
            if is_lookup_due or number % _WINDOWS_PER_LIMITS == 0:
                controller.read_limits()
            for signal, value in controller.read():
                if value is not None:
                    sink.reading(signal, value)
        for rank, controllers in self._controllers.items():
            for controller in controllers:
                window.rank(rank).extend(sinks[controller])

    def _follow(self, ranks: list[Process]) -> None:
        memberships, controllers = {}, {}
        for rank in ranks:
            known = self._memberships.get(rank)
            memberships[rank] = membership = procfs.read(rank.pid, "cgroup") or known or b""
            is_same = membership == known
            controllers[rank] = self._controllers[rank] if is_same else self._find(rank, membership)
        self._memberships, self._controllers = memberships, controllers
        used = set(itertools.chain(*controllers.values()))
        for key, controller in list(self._open.items()):
            if controller not in used:
                self._open.pop(key).files.close()

    def _find(self, rank: Process, membership: bytes) -> list[Cpu | Memory]:
        return [
            self._open.setdefault((kind, place), kind(place))
            for kind, hierarchy in self._hierarchies.items()
            if (place := hierarchy.find(rank.pid, membership))
        ]

    def health(self) -> Health:
        if any(not found and procfs.stat(rank.pid) for rank, found in self._controllers.items()):
            return Health(State.DEGRADED, "The cgroup of a rank could not be found", _REMEDY)
        return super().health()


COLLECTOR = CgroupCollector
