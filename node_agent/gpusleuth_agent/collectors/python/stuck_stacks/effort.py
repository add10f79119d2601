"""What a rank that makes no steps still gets done: bytes moved, and its helpers' CPU time."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process

_WRITTEN_BACK = re.compile(rb"^nr_written (\d+)$", re.MULTILINE)
# The node's writeback may be mostly others', and must not use up the rank's credit too soon.
_CREDIT_PER_BYTE = 10


def written_back() -> int:
    """Bytes that the node has written from its page cache, to disks and to file servers."""
    found = _WRITTEN_BACK.search(Path("/proc/vmstat").read_bytes())
    return int(found[1]) * os.sysconf("SC_PAGE_SIZE") if found else 0


class Effort:
    def __init__(self) -> None:
        self._bytes: dict[Process, tuple[int, int]] = {}
        self._cpu: dict[Process, float] = {}
        self._credit = 0
        self._written_back: int | None = None

    def _moved_and_dirtied(self, process: Process) -> tuple[int, int]:
        counters = procfs.io_counters(process.pid)
        moved = sum(counters.get(name, 0) for name in ("rchar", "wchar", "read_bytes"))
        return moved, counters.get("write_bytes", 0)

    def measure(
        self, rank: Process, helpers: Sequence[Process], node_written_back: int
    ) -> tuple[int, float] | None:
        """Since the last call. An fsync moves no byte itself, so the node's writeback stands in."""
        before, self._bytes = self._bytes, {p: self._moved_and_dirtied(p) for p in (rank, *helpers)}
        spent, self._cpu = (
            self._cpu,
            {p: p.stat.cpu_seconds + p.stat.children_seconds for p in helpers},
        )
        self._cpu[rank] = rank.stat.children_seconds
        earlier, self._written_back = self._written_back, node_written_back
        if earlier is None:
            self._credit = _CREDIT_PER_BYTE * self._bytes[rank][1]
            return None
        moved = 0
        for process, (total, dirtied) in self._bytes.items():
            old_total, old_dirtied = before.get(process, (0, 0))
            moved += max(total - old_total, 0)
            self._credit += _CREDIT_PER_BYTE * max(dirtied - old_dirtied, 0)
        flushed = min(node_written_back - earlier, self._credit)
        self._credit -= flushed
        return moved + flushed, sum(max(cpu - spent.get(p, 0), 0) for p, cpu in self._cpu.items())
