"""A node's GPUs, ports and containers. A GPU's reading is sent when it moves, and then holds."""

from collections.abc import Iterable, Sequence
from math import inf, nan

from gpusleuth_core.batches import MemoryUse, Rank
from gpusleuth_core.columns.readings import Value
from gpusleuth_core.signals import gpu, host, rdma

_HOLD = 1.2 * gpu.REFRESH_SECONDS
_MOST_HELD = 4096
# Memory is sent at most this often, and only if it has moved or is due.
_MEMORY_SECONDS, _MEMORY_MOVE, _MEMORY_DUE_SECONDS = 1.9, 0.001, 7.9
_LEVELS = (gpu.UTILIZATION, gpu.SM_ACTIVITY, gpu.POWER, gpu.NEIGHBOUR_UTILIZATION, gpu.ANSWERING)
_HELD = frozenset(signal.name for signal in (*_LEVELS, gpu.MEMORY_TOTAL))


class Devices:
    def __init__(self) -> None:
        self._held: dict[tuple[str, str], tuple[float, float]] = {}
        self._least: dict[str | int, MemoryUse] = {}  # By GPU or pid.
        self._sent: dict[str | int, tuple[float, float]] = {}  # When, and how much.
        self._at, self._memory_at = 0.0, -inf
        self._speeds: dict[str, float] = {}
        self.wire_share = nan  # Of the window, on the busiest RDMA port.
        self.gpus: set[str] = set()

    def note(self, readings: Iterable[Value], at: float, seconds: float) -> None:
        self._at, used, sent = at, [], []
        for name, subject, value, _ in readings:
            if name in _HELD and len(self._held) < _MOST_HELD:
                self._held[name, subject] = at, value
                self.gpus.add(subject)
            elif name == gpu.MEMORY_USED.name:
                used.append((subject, value))
            elif name == rdma.SENT.name:
                sent.append((subject, value))
            elif name == rdma.PORT_SPEED.name and len(self._speeds) < _MOST_HELD:
                self._speeds[subject] = value
        times = [count / speed for port, count in sent if (speed := self._speeds.get(port, 0)) > 0]
        self.wire_share = min(max(times) / seconds, 1) if times else nan
        for subject, value in used:
            if total := self._held.get((gpu.MEMORY_TOTAL.name, subject)):
                self._note_memory(subject, MemoryUse(gpu=subject, used=value, limit=total[1]))

    def note_containers(self, ranks: Sequence[Rank], readings: Sequence[dict[str, float]]) -> None:
        """Ranks that share a container have the same readings."""
        sharing: dict[tuple[str, float, float], list[int]] = {}
        for rank, values in zip(ranks, readings, strict=True):
            if host.MEMORY_HELD.name in values and host.MEMORY_LIMIT.name in values:
                amounts = values[host.MEMORY_HELD.name], values[host.MEMORY_LIMIT.name]
                sharing.setdefault((rank.pod, *amounts), []).append(rank.pid)
        for (_, used, limit), (pid, *others) in sharing.items():
            use = MemoryUse(pid=pid, is_shared=bool(others), used=used, limit=limit)
            self._note_memory(pid, use)

    def _note_memory(self, key: str | int, use: MemoryUse) -> None:
        if key not in self._least or use.used < self._least[key].used:
            self._least[key] = use

    def take_memory(self) -> list[MemoryUse]:
        if abs(self._at - self._memory_at) < _MEMORY_SECONDS:
            return []
        self._memory_at = at = self._at
        sent = {
            k: each for k, each in self._sent.items() if abs(at - each[0]) < _MEMORY_DUE_SECONDS
        }
        due = [
            key
            for key, use in self._least.items()
            if key not in sent or abs(use.used - sent[key][1]) > _MEMORY_MOVE * use.limit
        ]
        self._sent = sent | {key: (at, self._least[key].used) for key in due}
        least, self._least = self._least, {}
        return [least[key] for key in due]

    def level(self, name: str, subject: str) -> float:
        seen_at, value = self._held.get((name, subject), (-inf, nan))
        return value if self._at - seen_at < _HOLD else nan
