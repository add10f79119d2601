"""Measures each disk's latency, traffic and queue, from the totals that the kernel keeps anyway.

It costs one read of /proc/diskstats per window, and nothing per request. It gives the window's mean
latency, not its tail, and cannot see a network file system or a wait for a cgroup's I/O limit:
io_wait sees those from the thread's side.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Unavailable
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import host as signals

_TOTALS = Path("/proc/diskstats")
_SECTOR = 512
_DISKS_REPORTED = 16
_IDLE_NS = 60 * SECOND_NS  # After this long with no request, a disk is no longer mentioned.


class _Totals(NamedTuple):
    requests: int
    request_ms: int
    sectors_read: int
    sectors_written: int
    busy_ms: int


def _parse(row: list[bytes]) -> tuple[_Totals, int]:
    reads, _, read, read_ms, writes, _, written, write_ms, in_flight, busy_ms = map(int, row[3:13])
    return _Totals(reads + writes, read_ms + write_ms, read, written, busy_ms), in_flight


class BlockIoCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        if not _TOTALS.exists():
            raise Unavailable(f"{_TOTALS} does not exist", "use a kernel with block devices")
        self._lines: set[bytes] = set()
        self._disks: dict[str, list[bytes]] = {}
        self._active_at: dict[str, int] = {}

    def collect(self, window: Window) -> None:
        if not window.ranks:
            self._lines, self._disks, self._active_at = set(), {}, {}
            return
        lines = set(_TOTALS.read_bytes().splitlines())
        before = self._disks.copy()
        # Most lines stay as they were, so only the others are parsed.
        for line in self._lines - lines:
            self._disks.pop(line.split(None, 3)[2].decode(), None)
        for row in map(bytes.split, lines - self._lines):
            name = row[2].decode()
            # Partitions are not listed there. They would count their disk's requests again.
            if name in before or os.path.exists(f"/sys/block/{name.replace('/', '!')}"):
                self._disks[name] = row
                if name in before:
                    self._active_at[name] = window.end_ns
        self._lines = lines
        self._active_at = {
            name: at
            for name, at in self._active_at.items()
            if name in self._disks and window.end_ns - at < _IDLE_NS
        }
        changes = [(*_change(before[name], self._disks[name]), name) for name in self._active_at]
        changes.sort(key=lambda change: change[0].busy_ms, reverse=True)
        for change, in_flight, name in changes[:_DISKS_REPORTED]:
            if min(change) >= 0:  # Else a counter wrapped, or the name has a new device.
                _report(window.node, name, change, in_flight)


def _change(before: list[bytes], now: list[bytes]) -> tuple[_Totals, int]:
    (old, _), (new, in_flight) = _parse(before), _parse(now)
    return _Totals(*(b - a for a, b in zip(old, new, strict=True))), in_flight


def _report(sink: Sink, name: str, change: _Totals, in_flight: int) -> None:
    sink.reading(signals.DISK_REQUESTS, change.requests, name)
    sink.reading(signals.DISK_READ, change.sectors_read * _SECTOR, name)
    sink.reading(signals.DISK_WRITTEN, change.sectors_written * _SECTOR, name)
    sink.reading(signals.DISK_BUSY, change.busy_ms / 1000, name)
    sink.reading(signals.DISK_IN_FLIGHT, in_flight, name)
    if change.requests:
        sink.reading(signals.DISK_LATENCY, change.request_ms / 1000 / change.requests, name)


COLLECTOR = BlockIoCollector
