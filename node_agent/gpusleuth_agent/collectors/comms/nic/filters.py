"""Packets that a firewall or a filter dropped, which the kernel tells from Linux 5.17 on."""

from collections.abc import Mapping
from contextlib import ExitStack
from ctypes import c_uint64

from gpusleuth_agent.collectors.comms.nic.queues import Audience, InterfaceId, InterfaceKey
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals.network import FILTER_DROPS, INBOUND


class FilterDrops:
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._dropped = node.kernel.load(__file__, resources).map("dropped", InterfaceKey, c_uint64)

    def collect(self, window: Window, wanted: Mapping[InterfaceId, Audience]) -> None:
        for key, count in self._dropped.items():
            self._dropped.discard(key)
            if audience := wanted.get((key.namespace, key.number)):
                for sink in audience.sinks(window):
                    sink.reading(FILTER_DROPS, count.value, audience.subject.removesuffix(INBOUND))
