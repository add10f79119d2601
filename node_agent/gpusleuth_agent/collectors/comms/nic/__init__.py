"""Measures the traffic, drops, send queues and link state of the node's NICs and of pods' own.

A node's NIC is reported to every job, a pod's interface only to the ranks in its namespace, and the
node's end of a pod's veth only as that pod's inbound queue. It costs one or two netlink queries
per interface and window, on a thread, and a tracepoint per queued packet (`nic.queues`) and per
dropped one (`nic.filters`). It cannot see RDMA traffic, a queue inside the NIC or a switch, or one
pod's share of the host's network.
"""

import itertools
import os
import re
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

from gpusleuth_agent.collectors.comms.nic.filters import FilterDrops
from gpusleuth_agent.collectors.comms.nic.interfaces import Interface, Namespace, report_changes
from gpusleuth_agent.collectors.comms.nic.netlink import Link
from gpusleuth_agent.collectors.comms.nic.queues import Audience, InterfaceId, QueuePeaks
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.network_namespaces import RankNamespaces, namespace_file
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.health import Health, State, Unavailable
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.sampling import SamplingCollector
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.signals import network as signals

_WINDOWS_PER_STATE = 4
_MOST_INTERFACES = 32  # Per namespace.
_NIC_KINDS = ("", "bond", "team", "vlan", "ipoib")
_UPLINK = re.compile(r"eth\d+")  # Where the node is itself a container, its NIC is a veth.
_REPRESENTOR = re.compile(r"(c\d+)?pf\d+[vs]f\d+")  # A switch port that stands for a pod's VF.


@lru_cache(maxsize=1024)
def _is_nodes_own(link: Link, devices: str) -> bool:
    is_nic = link.kind in _NIC_KINDS or _UPLINK.fullmatch(link.name)
    # A virtual function on the node is waiting for a pod, and goes down when it gets one.
    is_spare = is_nic and os.path.exists(f"{devices}/{link.name}/device/physfn")
    return bool(is_nic) and not is_spare and not _REPRESENTOR.fullmatch(link.port_name)


class NicCollector(SamplingCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        root = node.settings.host_root
        self._devices = str(root / "sys/class/net")
        candidates = (f"{root}/proc/1/ns/net", "/proc/1/ns/net")
        self._node_file = next(filter(os.path.exists, candidates), "/proc/self/ns/net")
        self._node: Namespace | None = None
        self._pods: dict[int, Namespace] = {}
        self._peaks: QueuePeaks | None = None
        self._lack = Health()
        if node.switches.is_on("nic.queues"):
            try:
                self._peaks = QueuePeaks(node, resources)
            except Unavailable as error:
                reason = f"{error.health.reason}, so queue lengths are not read at 100 Hz"
                self._lack = Health(State.DEGRADED, reason, error.health.remedy)
        self._drops: FilterDrops | None = None
        if node.switches.is_on("nic.filters"):
            try:
                self._drops = FilterDrops(node, resources)
            except Unavailable as error:
                reason = f"{error.health.reason}, so packets that a firewall drops are not counted"
                if self._lack.state is State.WORKING:
                    self._lack = Health(State.DEGRADED, reason, error.health.remedy)
        self.rest()
        super().__init__(node, resources)

    def rest(self) -> None:
        for namespace in filter(None, (self._node, *self._pods.values())):
            namespace.netlink.close()
        self._node, self._pods = None, {}
        self._namespaces = RankNamespaces()
        self._queues: dict[InterfaceId, Audience] = {}
        self._audiences: dict[InterfaceId, Audience] = {}
        self._samples = itertools.count()
        self._is_shut_out = False

    def collect(self, window: Window) -> None:
        super().collect(window)
        if self._peaks:
            self._peaks.collect(window, self._queues)
        if self._drops:
            self._drops.collect(window, self._audiences)

    def sample(self, window: Window) -> None:
        node = self._node = self._node or Namespace(self._node_file)
        self._is_state_due = next(self._samples) % _WINDOWS_PER_STATE == 0
        self._found_queues: dict[InterfaceId, Audience] = {}
        self._found_audiences: dict[InterfaceId, Audience] = {}
        self._report(node, window.node, None)
        ranks_in = self._namespaces.of(window.ranks)
        ranks_in.pop(node.netlink.inode, None)
        self._follow_pods(ranks_in)
        for inode, pod in self._pods.items():
            sink, ranks = Sink(), ranks_in[inode]
            for interface in self._report(pod, sink, ranks):
                if peer := self._peer_on(node, pod, interface):
                    subject = interface.link.name + signals.INBOUND
                    self._report_queue(node, peer, sink, Audience(subject, ranks))
            for rank in ranks:
                window.rank(rank).extend(sink)
        self._queues, self._audiences = self._found_queues, self._found_audiences

    def _follow_pods(self, ranks_in: dict[int, list[Process]]) -> None:
        for inode in self._pods.keys() - ranks_in.keys():
            self._pods.pop(inode).netlink.close()
        self._is_shut_out = False
        for inode in ranks_in.keys() - self._pods.keys():
            try:
                self._pods[inode] = Namespace(namespace_file(ranks_in[inode][0]))
            except PermissionError:
                self._is_shut_out = True
            except (FileNotFoundError, ProcessLookupError):
                continue  # The rank has just ended.

    def _report(
        self, namespace: Namespace, sink: Sink, ranks: list[Process] | None
    ) -> list[Interface]:
        def is_shown(interface: Interface) -> bool:
            is_ours = ranks is not None or _is_nodes_own(interface.link, self._devices)
            return interface.has_been_up and is_ours

        changes = namespace.follow_links()
        if changes and ranks and not any(procfs.stat(rank.pid) for rank in ranks):
            return []  # The pod has ended, and its network is being taken apart.
        for interface in itertools.islice(filter(is_shown, changes), _MOST_INTERFACES):
            report_changes(sink, interface, changes[interface])
        shown = list(filter(is_shown, namespace.interfaces.values()))[:_MOST_INTERFACES]
        for interface in shown:
            link = interface.link
            has_queue = self._report_queue(namespace, interface, sink, Audience(link.name, ranks))
            if link.is_loopback and not has_queue:  # Unless it is shaped, it is only memory.
                continue
            interface.report_traffic(sink)
            if self._is_state_due or changes.get(interface):
                sink.reading(signals.LINK_UP, link.is_up, link.name)
                if ranks is None and link.is_up:
                    self._report_speed(sink, link.name)
        return shown

    def _report_queue(
        self, namespace: Namespace, interface: Interface, sink: Sink, audience: Audience
    ) -> bool:
        has_queue = interface.report_queue(sink, audience.subject)
        identity = (namespace.netlink.inode, interface.link.number)
        self._found_audiences[identity] = audience
        if interface.has_visible_queue:
            self._found_queues[identity] = audience
        return has_queue

    def _report_speed(self, sink: Sink, name: str) -> None:
        with suppress(OSError, ValueError):  # A virtual NIC has none, or -1.
            megabits = int(Path(self._devices, name, "speed").read_bytes())
            if megabits > 0:
                sink.reading(signals.LINK_SPEED, megabits * 1e6 / 8, name)

    def _peer_on(self, node: Namespace, pod: Namespace, interface: Interface) -> Interface | None:
        """The node's end of a pod's veth. The same number elsewhere may be another pod's end."""
        namespace_id, number = interface.link.peer
        if interface.link.kind != "veth" or namespace_id is None or number is None:
            return None
        if pod.node_id is None or pod.node_id < 0:
            pod.node_id = pod.netlink.id_of(self._node_file)
        peer = node.interfaces.get(number) if namespace_id == pod.node_id else None
        return peer if peer and not _is_nodes_own(peer.link, self._devices) else None

    def health(self) -> Health:
        if self._is_shut_out:
            reason = "It may not enter the pods' network namespaces"
            return Health(State.DEGRADED, reason, "run it as root, or in a privileged container")
        health = super().health()
        return self._lack if health.state == State.WORKING else health


COLLECTOR = NicCollector
