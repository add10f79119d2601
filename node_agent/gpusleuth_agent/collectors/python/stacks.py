"""Answers `gpusleuth stacks` with the Python stacks of a job's ranks on this node.

It costs nothing until someone asks. Then it runs py-spy once for each rank, about 20 ms of the
agent's CPU and none of the job's. Only function names, files and lines are sent, and like stacks
only once. It cannot see native frames.
"""

from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from gpusleuth_agent.cpython.snapshots import Snapshots
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Unavailable
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import SECOND_NS, JobId, StackAnswer
from gpusleuth_core.stack_groups import merged

_PATIENCE_NS = 6 * SECOND_NS
_REST_NS = 3 * SECOND_NS  # Between two answers about a job, whatever a controller asks.
_MEMORY_NS = 60 * SECOND_NS


class _Round(NamedTuple):
    request: int
    started_ns: int
    processes: list[Process]


class StacksCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        if "stuck_stacks" in node.settings.disabled:  # Whoever did that wants no stack to be read.
            raise Unavailable("stuck_stacks is switched off", "remove stuck_stacks from --disable")
        self._node, self._snapshots = node, Snapshots(resources)
        self._rounds: dict[JobId, _Round] = {}
        self._answered: dict[JobId, tuple[int, int]] = {}  # Which request, and when.

    def collect(self, window: Window) -> None:
        now = window.end_ns
        self._answered = {j: a for j, a in self._answered.items() if now - a[1] < _MEMORY_NS}
        for job, request in self._node.stack_requests.items():
            last, at = self._answered.get(job, (0, now - _REST_NS))
            if job not in self._rounds and request != last and now - at >= _REST_NS:
                own = [p for p in window.processes.values() if p.job == job and not p.helper_of]
                # While it starts, its ranks are not yet known from its launcher.
                self._rounds[job] = _Round(request, now, [p for p in own if p.is_rank] or own)
        for job, (request, started_ns, processes) in list(self._rounds.items()):
            if self._snapshots.are_taken(processes) or now - started_ns > _PATIENCE_NS:
                del self._rounds[job]
                self._answered[job] = request, now
                node = self._node.settings.node_name
                groups = merged(self._snapshots.take(process, node) for process in processes)
                window.stacks[job] = StackAnswer(
                    request=request, groups=msgspec.json.encode(groups)
                )

    def helper_cpu_seconds(self) -> float:
        return self._snapshots.spy.cpu_seconds


COLLECTOR = StacksCollector
