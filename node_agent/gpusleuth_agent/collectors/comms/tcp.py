"""Counts TCP retransmits, for the node and for the rank that owns the socket.

Going by socket is right for pods on the host's network too, and for segments that a timer sends.
The kernel notes who connects a socket. One that was accepted, or is older than the agent, is looked
up in the ranks' open files when it first retransmits. That search is rationed, so such a count
comes a window or more late, and is lost if the socket has been closed by then.

It costs a tracepoint per retransmit and one per change of a connection's state. It cannot see
SYN-ACKs, or RDMA's own retries.
"""

import ctypes
import time
from collections import Counter
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64
from functools import partial

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.network_namespaces import RankNamespaces
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.background_work import BackgroundWork
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals.network import NODE_RETRANSMITS, RETRANSMITS

_SEARCH_SHARE = 0.002  # Of a core: a neighbour's new sockets can ask for searches without end.
_LONGEST_PAUSE_SECONDS = 30
_MOST_SOCKETS = 4096


class _Source(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("round", "owner", "namespace", "inode"))


def _socket_inodes(pids: list[int]) -> list[int]:
    return [inode for pid in pids for inode in procfs.socket_inodes(pid)]


class TcpCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        bpf = node.kernel.load(__file__, resources)
        self._processes = node.processes
        self._round = bpf.map("round", c_uint32, c_uint32)
        self._segments = bpf.map("segments", _Source, c_uint64)
        self._node_segments = bpf.map("node_segments", c_uint32, c_uint64)
        self._watched_namespaces = bpf.map("rank_namespaces", c_uint32, c_uint32)
        self._namespaces = RankNamespaces()
        self._watched: set[int] = set()
        self._rounds = self._lost = self._total = self._sent = 0
        self._is_counting = False
        self._searches: BackgroundWork[list[int]] = BackgroundWork("tcp", resources)
        self._search_seconds = self._next_search = 0.0
        # All by the socket's inode. An owner is a rank's pid, or 0 for a socket of no rank.
        self._owners: dict[int, int] = {}
        self._unknown: Counter[int] = Counter()
        self._sought: Counter[int] = Counter()

    def watch(self, process: Process) -> None:
        self._owners = {inode: pid for inode, pid in self._owners.items() if pid}

    def collect(self, window: Window) -> None:
        ranks, was_counting = window.ranks, self._is_counting
        self._is_counting = bool(ranks)
        if not (ranks or was_counting):
            return
        self._watch_namespaces(set(self._namespaces.of(ranks)))
        total = (self._node_segments.get(0) or c_uint64()).value
        sent_before, self._sent, self._total = self._sent, total - self._total, total
        # The kernel adds to the total first, so a socket's count may be there only a window later.
        counts = self._drain() if self._sent or sent_before else Counter()
        self._finish_search(counts)
        if self._unknown and not self._sought and time.monotonic() >= self._next_search:
            self._start_search(ranks)
        if was_counting:  # Else the counts go back to before the first rank.
            window.node.reading(NODE_RETRANSMITS, self._sent)
            for rank in ranks:
                window.rank(rank).reading(RETRANSMITS, counts.get(rank.pid, 0))

    def _watch_namespaces(self, namespaces: set[int]) -> None:
        for namespace in self._watched - namespaces:
            self._watched_namespaces.discard(namespace)
        for namespace in namespaces - self._watched:
            self._watched_namespaces.put(namespace, c_uint32())
        self._watched = namespaces

    def _drain(self) -> Counter[int]:
        self._rounds += 1
        self._round.put(0, c_uint32(self._rounds))
        counts: Counter[int] = Counter()
        for source, segments in self._segments.items():
            if source.round == self._rounds:
                continue
            self._segments.discard(source)
            if (owner := source.owner or self._owners.get(source.inode)) is not None:
                counts[owner] += segments.value
            elif len(self._unknown) < _MOST_SOCKETS:
                self._unknown[source.inode] += segments.value
            else:
                self._lost += 1
        return counts

    def _start_search(self, ranks: list[Process]) -> None:
        self._sought, self._unknown = self._unknown, Counter()
        if len(self._owners) > _MOST_SOCKETS:
            self._owners.clear()
        processes = self._processes.by_pid.values()
        for rank in ranks:
            pids = [process.pid for process in processes if (process.helper_of or process) is rank]
            self._searches.start(rank, partial(_socket_inodes, pids))

    def _finish_search(self, counts: Counter[int]) -> None:
        for rank, inodes in self._searches.finished():
            self._owners.update(dict.fromkeys(inodes, rank.pid))
        if self._sought and not self._searches:
            for inode, segments in self._sought.items():
                counts[self._owners.setdefault(inode, 0)] += segments
            self._sought.clear()
            before, self._search_seconds = self._search_seconds, self._searches.cpu_seconds
            pause = (self._search_seconds - before) / _SEARCH_SHARE
            self._next_search = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)

    def lost_events(self) -> int:
        return self._lost

    def helper_cpu_seconds(self) -> float:
        return self._searches.cpu_seconds


COLLECTOR = TcpCollector
