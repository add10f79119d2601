"""Reads the CPU and memory controllers' files, in both cgroup versions' spellings."""

import time
from contextlib import suppress

from gpusleuth_agent.collectors.host.cgroup.hierarchy import Place
from gpusleuth_agent.runtime.kept_files import KeptFiles
from gpusleuth_agent.runtime.sampling import Increases
from gpusleuth_core.signals import Signal
from gpusleuth_core.signals import host as signals

Values = list[tuple[Signal, float | None]]

_NO_LIMIT = 1 << 62  # Cgroup v1 shows "none" as nearly 2**63.
_HELD_SECONDS = 4.0  # memory.stat makes the kernel add up every CPU's counters.
_HELD_V1, _HELD_V2 = (b"total_rss", b"total_shmem"), (b"anon", b"shmem", b"slab_unreclaimable")


class _Controller:
    def __init__(self, place: Place) -> None:
        self._folders = [str(folder) for folder in place.folders]
        self._is_v2 = place.is_v2
        self.files = KeptFiles()
        self._increases = Increases()

    def _words(self, folder: str, name: str) -> list[bytes]:
        return self.files.read(f"{folder}/{name}").split()

    def _number(self, folder: str, name: str) -> int | None:
        """None for "max" and -1, which mean no limit."""
        words = self._words(folder, name)
        return int(words[0]) if words and words[0].isdigit() else None

    def _increase(self, folder: str, words: list[bytes], field: bytes) -> int | None:
        with suppress(ValueError, IndexError):
            return self._increases.since_last((folder, field), int(words[words.index(field) + 1]))
        return None


def _total(amounts: list[int | None]) -> int | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


class Cpu(_Controller):
    _limits: dict[str, float]

    def read_limits(self) -> None:
        self._limits = {folder: cpus for folder in self._folders if (cpus := self._limit(folder))}

    def _limit(self, folder: str) -> float | None:
        if self._is_v2:
            words = self._words(folder, "cpu.max")
            is_set = len(words) == 2 and all(map(bytes.isdigit, words))
            return int(words[0]) / int(words[1]) if is_set else None
        quota = self._number(folder, "cpu.cfs_quota_us")
        period = quota and self._number(folder, "cpu.cfs_period_us")
        return quota / period if quota and period else None

    def read(self) -> Values:
        field, unit = (b"throttled_usec", 1e-6) if self._is_v2 else (b"throttled_time", 1e-9)
        amounts = []
        for folder in self._limits:
            words = self._words(folder, "cpu.stat")
            time = self._increase(folder, words, field)
            periods = self._increase(folder, words, b"nr_throttled")
            if time is not None and periods is not None:
                amounts.append((time * unit, periods))
        # A pod and its container often run out together, so their times must not be added.
        seconds, periods = max(amounts, default=(None, None))
        return [
            (signals.CPU_LIMIT, min(self._limits.values(), default=None)),
            (signals.THROTTLED_TIME, seconds),
            (signals.THROTTLED_PERIODS, periods),
        ]


class Memory(_Controller):
    _limit: int | None
    _tightest: list[str]  # A pod and its only container have the same limit.
    _held: int | None = None
    _held_due = 0.0

    def read_limits(self) -> None:
        names = ("memory.max", "memory.high") if self._is_v2 else ("memory.limit_in_bytes",)
        limits = [
            (limit, folder)
            for folder in self._folders
            for name in names
            if (limit := self._number(folder, name)) is not None and limit < _NO_LIMIT
        ]
        self._limit = min(limits)[0] if limits else None
        self._tightest = [folder for folder in self._folders if (self._limit, folder) in limits]

    def read(self) -> Values:
        own = self._folders[0]
        usage = "memory.current" if self._is_v2 else "memory.usage_in_bytes"
        kills = self._words(own, "memory.events" if self._is_v2 else "memory.oom_control")
        return [
            (signals.MEMORY_LIMIT, self._limit),
            (signals.MEMORY_USAGE, self._number((self._tightest or [own])[-1], usage)),
            (signals.MEMORY_HELD, self._read_held() if self._tightest else None),
            (signals.MEMORY_LIMIT_HITS, _total([self._hits(folder) for folder in self._tightest])),
            (signals.OOM_KILLS, self._increase(own, kills, b"oom_kill")),
        ]

    def _read_held(self) -> int | None:
        if (now := time.monotonic()) >= self._held_due:
            words = self._words(self._tightest[-1], "memory.stat")
            table = dict(zip(words[::2], words[1::2], strict=False))
            values = (table.get(field, b"") for field in (_HELD_V2 if self._is_v2 else _HELD_V1))
            self._held = _total([int(value) for value in values if value.isdigit()])
            self._held_due = now + _HELD_SECONDS
        return self._held

    def _hits(self, folder: str) -> int | None:
        if not self._is_v2:
            return self._increases.since_last(folder, self._number(folder, "memory.failcnt"))
        # memory.events would add the hits of other pods' limits below a shared ancestor.
        words = self._words(folder, "memory.events.local")
        return _total([self._increase(folder, words, field) for field in (b"max", b"high")])
