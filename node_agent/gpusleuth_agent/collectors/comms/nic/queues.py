"""Send queues' lengths at 100 Hz."""

import ctypes
import time
from collections.abc import Mapping
from contextlib import ExitStack
from ctypes import c_uint32
from typing import NamedTuple

from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.signals.network import QUEUE_PEAK

InterfaceId = tuple[int, int]  # Its namespace's inode, and its number there.


class Audience(NamedTuple):
    subject: str
    ranks: list[Process] | None  # None: every job on the node.

    def sinks(self, window: Window) -> list[Sink]:
        return [window.node] if self.ranks is None else [window.rank(rank) for rank in self.ranks]


class InterfaceKey(ctypes.Structure):
    _fields_ = (("namespace", c_uint32), ("number", c_uint32))


class QueuePeaks:
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._interfaces = node.kernel.load(__file__, resources).map(
            "interfaces", InterfaceKey, Timeline
        )
        self._readers: dict[InterfaceId, TimelineReader] = {}

    def collect(self, window: Window, wanted: Mapping[InterfaceId, Audience]) -> None:
        for interface in self._readers.keys() - wanted.keys():
            self._interfaces.discard(InterfaceKey(*interface))
            del self._readers[interface]
        for interface, audience in wanted.items():
            if interface not in self._readers:
                self._interfaces.put(InterfaceKey(*interface), Timeline())
                self._readers[interface] = TimelineReader(time.monotonic_ns())
            elif timeline := self._interfaces.get(InterfaceKey(*interface)):
                start_ns, peaks = self._readers[interface].read(timeline, window.end_ns)
                for sink in audience.sinks(window):
                    sink.series(QUEUE_PEAK, start_ns, peaks, audience.subject)
