"""Measures how long each rank waits for a CPU, who held that CPU, and how busy the CPUs are.

It also samples where a GPU rank's threads are, to tell spinning from computing.

It costs a part of the programs that run for every wake-up, context switch and timer on the node. A
wait is counted when it ends, so the part of it that lay in an earlier window is missing from the
series. A CPU's own series starts one window after a rank comes to it. It cannot see time taken by
interrupts or by a sibling hyperthread, nor spinning on a CPU that has no tick (nohz_full).
"""

import ctypes
import os
import re
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from ctypes import c_char, c_uint32, c_uint64
from dataclasses import dataclass
from pathlib import Path

from gpusleuth_agent.bpf.spin import CodeMaps
from gpusleuth_agent.bpf.timeline import Timeline, TimelineReader, add_from, shares
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.neighbours import owner_of
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import SECOND_NS, JobId
from gpusleuth_core.signals import cuda
from gpusleuth_core.signals import scheduler as signals
from gpusleuth_core.text import printable

_INSIDERS = {1: signals.KERNEL, 3: signals.OWN_JOB, 4: signals.OWN_HELPERS}  # By enum holder.
_TAKERS_REPORTED = 5
_MOST_CPU_SERIES = 16  # Ranks that are not pinned may visit each of hundreds.
_UNNAMED = "a process of another workload"
_STEAL = re.compile(rb"\ncpu(\d+)(?: \d+){7} (\d+)")
_CLOCK_TICK = 1 / os.sysconf("SC_CLK_TCK")


class _Cpu(ctypes.Structure):
    _fields_ = (
        ("busy", Timeline),
        ("switched_at", c_uint64),
        ("thread", c_uint32),
        ("private", c_uint32 * 9),
        ("rank_ran_at", c_uint64),
        ("counted_until", c_uint64),
        ("turns", c_uint64 * (1 + 16 * 5)),
    )


class _Rank(ctypes.Structure):
    _fields_ = (
        ("delay", Timeline),
        ("neighbour_delay", Timeline),
        ("counted_until", c_uint64 * 3),
        ("cpu_ns", c_uint64),
        ("spin_ns", c_uint64),
        ("device_wait_ns", c_uint64),
    )


class _Taker(ctypes.Structure):
    _fields_ = (("rank", c_uint32), ("holder", c_uint32), ("pid", c_uint32), ("name", c_char * 16))


@dataclass
class _RankReaders:
    delay: TimelineReader
    neighbour_delay: TimelineReader
    cpu_ns: int = 0
    spin_ns: int = 0
    device_wait_ns: int = 0


class SchedulerCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._targets, self._knows_users = node.targets, node.settings.host_root == Path("/")
        bpf = node.threads.part("scheduler")
        self._cpus = bpf.map("cpus", c_uint32, _Cpu)
        self._ranks = bpf.map("ranks", c_uint32, _Rank)
        self._taken = bpf.map("taken", _Taker, c_uint64)
        self._code_maps = CodeMaps(bpf)
        self._readers: dict[Process, _RankReaders] = {}
        self._busy: dict[int, TimelineReader] = {}
        self._steal = _steal_seconds()

    def watch(self, process: Process) -> None:
        self._ranks.put(process.pid, _Rank())
        now = time.monotonic_ns()
        self._readers[process] = _RankReaders(TimelineReader(now), TimelineReader(now))

    def forget(self, process: Process) -> None:
        self._ranks.discard(process.pid)
        self._code_maps.forget(process)
        self._readers.pop(process, None)

    def collect(self, window: Window) -> None:
        for process, readers in self._readers.items():
            if (rank := self._ranks.get(process.pid)) is None:
                continue
            sink = window.rank(process)
            for signal, reader, timeline in (
                (signals.RUN_DELAY, readers.delay, rank.delay),
                (signals.NEIGHBOUR_DELAY, readers.neighbour_delay, rank.neighbour_delay),
            ):
                reader.report(timeline, window.end_ns, sink, signal, most=1)
            sink.reading(signals.CPU_TIME, (rank.cpu_ns - readers.cpu_ns) / SECOND_NS)
            if rank.spin_ns or rank.device_wait_ns:
                sink.reading(signals.SPIN_TIME, (rank.spin_ns - readers.spin_ns) / SECOND_NS)
                waited = (rank.device_wait_ns - readers.device_wait_ns) / SECOND_NS
                sink.reading(cuda.SPIN_WAIT, min(waited, window.seconds))
            readers.cpu_ns, readers.spin_ns = rank.cpu_ns, rank.spin_ns
            readers.device_wait_ns = rank.device_wait_ns
            self._code_maps.update(process)
            if process.stat.is_stopped:
                sink.reading(signals.PROCESS_STOPPED, 1)
        self._collect_takers(window)
        self._collect_cpus(window)

    def _collect_takers(self, window: Window) -> None:
        taken: defaultdict[Process, Counter[str]] = defaultdict(Counter)
        names: dict[tuple[JobId, int, bytes], str] = {}
        for taker, nanoseconds in self._taken.take_all():
            if not (process := window.processes.get(taker.rank)):
                continue
            if not (name := _INSIDERS.get(taker.holder)):
                key = process.job, taker.pid, taker.name
                name = names[key] = names.get(key) or self._name(taker, process)
            taken[process][name] += nanoseconds
        for process, takers in taken.items():
            sink = window.rank(process)
            for name in sorted(takers, key=takers.__getitem__, reverse=True)[:_TAKERS_REPORTED]:
                sink.reading(signals.CPU_TAKEN, takers[name] / SECOND_NS, name)

    def _name(self, taker: _Taker, victim: Process) -> str:
        if taker.pid == os.getpid():
            return signals.AGENT
        if not (taker.pid and self._targets.may_name(victim.job, taker.pid)):
            return _UNNAMED
        # If the pid lives, the permission is for whoever has it now, and so must the name be.
        command = (procfs.read(taker.pid, "comm").strip() or taker.name).decode(errors="replace")
        owner = owner_of(taker.pid, self._knows_users)
        return f"pid {taker.pid} ({printable(command)}){owner}"

    def _collect_cpus(self, window: Window) -> None:
        steal, before = _steal_seconds(), self._steal
        self._steal = steal
        readers, self._busy = self._busy, {}
        # Those that have a series keep it, because a new one starts only a window later.
        for number in sorted(steal, key=lambda n: n not in readers) if window.ranks else ():
            cpu = self._cpus.get(number)
            # A rank that has the CPU to itself may not have been switched for a long time.
            if cpu is None or cpu.rank_ran_at < min(window.start_ns, cpu.switched_at):
                continue
            if number in before:
                window.node.reading(signals.CPU_STEAL, steal[number] - before[number], str(number))
            if len(self._busy) < _MOST_CPU_SERIES:
                reader = self._busy[number] = readers.get(number) or TimelineReader(0)
                start_ns, amounts = reader.read(cpu.busy, window.end_ns)
                if cpu.thread:  # The kernel adds this stretch only at the next switch.
                    add_from(cpu.switched_at - start_ns, amounts)
                window.node.series(signals.CPU_BUSY, start_ns, shares(amounts), str(number))


def _steal_seconds() -> dict[int, float]:
    with open("/proc/stat", "rb", buffering=0) as file:
        rows = _STEAL.findall(file.read().partition(b"\nintr ")[0])
    return {int(number): int(ticks) * _CLOCK_TICK for number, ticks in rows}


COLLECTOR = SchedulerCollector
