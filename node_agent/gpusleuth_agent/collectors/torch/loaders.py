"""Counts each rank's loader workers and their CPU time, and the bytes that the rank writes.

These say why a job has always waited for its data, and which of its pauses are checkpoints. It
reads one file of /proc for each rank and window, and cannot tell a worker from another busy fork
of the rank.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import loaders as signals

_INTERVAL_NS = 2 * SECOND_NS
_IDLE_NS = 30 * SECOND_NS
_FEWEST_BYTES = 1 << 16
_COUNTERS = {signals.TO_STORAGE: "write_bytes", signals.TO_ANYTHING: "wchar"}


@dataclass
class _Rank:
    written: dict[str, int] = field(default_factory=dict)
    cpu_seconds: float | None = None
    last_ran: dict[Process, tuple[float, int]] = field(default_factory=dict)

    def report_writes(self, pid: int, sink: Sink) -> None:
        before, self.written = self.written, procfs.io_counters(pid)
        for subject, name in _COUNTERS.items():
            if (
                name in before
                and (count := self.written.get(name, 0) - before[name]) > _FEWEST_BYTES
            ):
                sink.reading(signals.WRITTEN, count, subject)

    def report_workers(
        self, rank: Process, helpers: Sequence[Process], now: int, sink: Sink
    ) -> None:
        known, self.last_ran = self.last_ran, {}
        for helper in (each for each in helpers if each.stat.is_fork or each.is_candidate):
            seconds, at = known.get(helper, (None, now))
            used = helper.stat.cpu_seconds
            self.last_ran[helper] = used, at if used == seconds else now
        sink.reading(signals.WORKERS, sum(now - at < _IDLE_NS for _, at in self.last_ran.values()))
        total = sum(each.stat.cpu_seconds + each.stat.children_seconds for each in helpers)
        before, self.cpu_seconds = self.cpu_seconds, total + rank.stat.children_seconds
        if before is not None and self.cpu_seconds > before:
            sink.reading(signals.WORKER_CPU_TIME, self.cpu_seconds - before)


def _cpus_of(ranks: Sequence[Process]) -> dict[Process, float]:
    allowed, users = {}, defaultdict[frozenset[int], int](int)
    for rank in ranks:
        with suppress(ProcessLookupError):
            allowed[rank] = frozenset(os.sched_getaffinity(rank.pid))
            users[allowed[rank]] += 1
    share = {
        cpus: len(cpus) / sum(count for other, count in users.items() if other & cpus)
        for cpus in users
    }
    return {rank: share[cpus] for rank, cpus in allowed.items()}


class LoadersCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._processes = node.processes
        self._ranks: defaultdict[Process, _Rank] = defaultdict(_Rank)
        self._counted_at = 0

    def forget(self, process: Process) -> None:
        self._ranks.pop(process, None)

    def collect(self, window: Window) -> None:
        ranks = [rank for rank in window.ranks if rank.pid in self._processes.by_pid]
        for rank in ranks:
            self._ranks[rank].report_writes(rank.pid, window.rank(rank))
        if window.end_ns - self._counted_at < _INTERVAL_NS:
            return
        self._counted_at, helpers = window.end_ns, defaultdict(list)
        for process in self._processes.by_pid.values():
            helpers[process.helper_of].append(process)
        for job in {rank.job for rank in ranks}:
            for rank, cpus in _cpus_of([each for each in ranks if each.job == job]).items():
                window.rank(rank).reading(signals.CPUS, cpus)
                self._ranks[rank].report_workers(
                    rank, helpers[rank], window.end_ns, window.rank(rank)
                )


COLLECTOR = LoadersCollector
