"""Who has started whom, among the watched processes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpusleuth_agent.discovery.processes import Process

_MOST_GENERATIONS = 4


class Families:
    def __init__(self, by_pid: Mapping[int, Process]) -> None:
        self._by_pid = by_pid
        self.helpers: defaultdict[Process, list[Process]] = defaultdict(list)
        self._launchers: set[int] = set()
        for process in by_pid.values():
            if process.helper_of:
                self.helpers[process.helper_of].append(process)
            if process.is_rank or (process.is_candidate and not process.stat.is_fork):
                self._launchers.add(process.stat.parent)

    def may_be_launcher(self, process: Process) -> bool:
        return process.pid in self._launchers

    def children(self, process: Process) -> list[int]:
        return [pid for pid, each in self._by_pid.items() if each.stat.parent == process.pid]

    def ancestors(self, process: Process) -> Iterator[Process]:
        """An engine's requests may come in through its parent."""
        for _ in range(_MOST_GENERATIONS):
            parent = self._by_pid.get(process.stat.parent)
            if parent is None or parent.member != process.member:
                return
            yield (process := parent)
