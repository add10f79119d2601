"""Estimates the time that each collector's tracepoint programs take.

The kernel times BPF programs only while its statistics are on, which slows every program on the
node a little. So they are on for one window a minute, and that window's rate stands for the rest.
Collectors that share a program are charged equal shares of it.
"""

import os
import time
from collections import Counter

from gpusleuth_agent.bpf.libbpf import library
from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.runtime.supervision import Supervised

_PERIOD_SECONDS = 60
_RUN_TIME = 0  # enum bpf_stats_type


class TracepointCosts:
    def __init__(self, collectors: list[Supervised]) -> None:
        self._collectors = [collector for collector in collectors if collector.objects]
        self._rates: dict[Supervised, float] = {}
        self._before: dict[BpfObject, int] = {}
        self._users = Counter(each for collector in collectors for each in collector.objects)
        self._statistics = -1
        self._updated_at = self._next_sample = time.monotonic()

    def update(self) -> None:
        now = time.monotonic()
        elapsed, self._updated_at = now - self._updated_at, now
        if self._statistics >= 0:
            self.close()
            shares = {
                each: (each.tracepoint_run_time_ns() - ns) / 1e9 / elapsed / self._users[each]
                for each, ns in self._before.items()
            }
            self._rates = {c: sum(shares[each] for each in c.objects) for c in self._collectors}
        elif self._collectors and now >= self._next_sample:
            self._next_sample = now + _PERIOD_SECONDS
            self._before = {each: each.tracepoint_run_time_ns() for each in self._users}
            self._statistics = library().bpf_enable_stats(_RUN_TIME)
        for collector, rate in self._rates.items():
            collector.tracepoint_seconds += rate * elapsed

    def close(self) -> None:
        if self._statistics >= 0:
            os.close(self._statistics)
            self._statistics = -1
