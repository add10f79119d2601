"""Attaches the probes of functions.py, and hands their events to each process's Calls."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpusleuth_agent.collectors.comms.nccl.builds import Build, build_among
from gpusleuth_agent.collectors.comms.nccl.calls import Calls
from gpusleuth_agent.collectors.comms.nccl.functions import (
    ASYNC_ERROR,
    CALLS,
    FUNCTIONS,
    LIFETIMES,
    LOOKUP,
    Event,
    Function,
)
from gpusleuth_agent.collectors.comms.nccl.ras.watch import RasWatch, User
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.background_work import BackgroundWork
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.groups import At, Probe, ProbeGroup
from gpusleuth_agent.uprobes.schedule import Purpose
from gpusleuth_core.batches import SECOND_NS

CALLS_BUDGET = 0.003
_LIFETIMES_BUDGET = 0.002  # A job that is running steadily makes none of these calls.
_ERRORS_BUDGET = 0.0002
# PyTorch's watchdog polls for each unfinished collective. An error lasts, so few looks will do.
_POLLS_CYCLE_SECONDS = 4.0
# Once PyTorch's own state shows this many operations in a window, calls go unprobed for a while.
_BUSY_OPERATIONS = 25
REST_NS = 30 * SECOND_NS
# PyTorch built from source links NCCL into libtorch_cuda.
_FILES = r"libnccl[-.]|libtorch_cuda\.so"
_ProcessState = c_uint64 * 18  # struct process, which only the kernel reads.


def _tag(function: Function, sees_return: bool = False) -> int:
    """union tag in collector.bpf.c"""
    tag = FUNCTIONS.index(function) | function.kind << 8 | function.count_at << 12
    return tag | function.communicator_at << 16 | sees_return << 20


def probes_of(functions: Iterable[Function], sees_return: bool) -> Iterator[Probe]:
    for function in functions:
        tag = _tag(function, sees_return)
        # The return first: an entry whose return is not yet probed would be a call without end.
        yield Probe("on_return", function.symbol, At.RETURN, tag)
        yield Probe("on_call" if function in CALLS else "on_lifetime", function.symbol, tag=tag)


@dataclass
class _Watched:
    calls: Calls
    libraries: list[procfs.MappedFile]
    files_seen: list[procfs.MappedFile] | None = None
    version: int | None = None


class NcclCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._uprobes, self._running = node.uprobes, node.processes
        self._sees_returns = node.uprobes.trial.return_probes_safe
        bpf = node.kernel.load(__file__, resources)
        self._states = bpf.map("processes", c_uint32, _ProcessState)
        self._rank_offsets = bpf.map("rank_offsets", c_uint32, c_uint64)
        self._events = bpf.ring("events", Event)
        self._watched: dict[Process, _Watched] = {}
        self._builds = BackgroundWork[Build]("nccl-builds", resources)
        self._ras = RasWatch() if node.switches.is_on("nccl.ras") else None

        self._resting_until: dict[Process, int] = {}

        def add(name: str, probes: Iterable[Probe], budget: float, **options: Any) -> ProbeGroup:
            group = ProbeGroup(name, bpf, _FILES, [*probes], budget, in_program=True, **options)
            return node.uprobes.add(group)

        # Groups are attached in this order, so no call is missed on a communicator seen being made.
        calls, lifetimes = (probes_of(each, self._sees_returns) for each in (CALLS, LIFETIMES))
        self._calls = add(
            "nccl.calls", calls, CALLS_BUDGET, wanted=lambda p: p not in self._resting_until
        )
        self._lifetimes = add("nccl.communicators", lifetimes, _LIFETIMES_BUDGET)
        polls = [
            Probe("on_polled", ASYNC_ERROR.symbol, At.RETURN, _tag(ASYNC_ERROR)),
            Probe("on_poll", ASYNC_ERROR.symbol),
        ]
        self._errors = [
            add(
                "nccl.errors", [Probe("on_lookup", LOOKUP.symbol, tag=_tag(LOOKUP))], _ERRORS_BUDGET
            ),
            add(
                "nccl.async_errors",
                polls if self._sees_returns else [],
                _ERRORS_BUDGET,
                cycle=_POLLS_CYCLE_SECONDS,
                purpose=Purpose.HANGS,
            ),
        ]

    def watch(self, process: Process) -> None:
        self._states.put(process.pid, _ProcessState())
        self._watched[process] = _Watched(Calls(process, self._sees_returns), [])
        self._follow_build(process, self._watched[process])

    def forget(self, process: Process) -> None:
        self._states.discard(process.pid)
        self._rank_offsets.discard(process.pid)
        self._builds.forget(process)
        self._watched.pop(process, None)
        self._resting_until.pop(process, None)

    def collect(self, window: Window) -> None:
        by_pid: defaultdict[int, list[Event]] = defaultdict(list)
        for event in self._events.drain():
            by_pid[event.pid].append(event)
        users: dict[Process, User] = {}
        for process, watched in self._watched.items():
            watched.calls.take_all(by_pid[process.pid])
            self._follow_build(process, watched)
            exposure = self._uprobes.take_exposure(self._calls, process)
            generation = self._uprobes.generation(self._calls, process)
            lifetimes = self._uprobes.generation(self._lifetimes, process)
            if self._running.by_pid.get(process.pid) is not process:
                generation = lifetimes = 0  # It has ended, and none of its calls will return.
            watched.calls.follow_probes(generation, lifetimes)
            watched.calls.report(window, exposure)
            self._rest_if_busy(process, watched.calls, window.end_ns)
            activity = process.group_activity
            if process in self._resting_until or (exposure and not exposure.sampled):
                moved_ns = max(watched.calls.last_event_ns, activity.moved_ns if activity else 0)
                users[process] = User(moved_ns, watched.version)
            elif self._uprobes.found(self._calls, process):  # Detached for being so busy.
                users[process] = User(window.end_ns, watched.version)
        if self._ras:
            self._ras.collect(window, users)
        for process, build in self._builds.finished():
            self._watched[process].version = build.version
            if build.rank_offset is not None:
                self._rank_offsets.put(process.pid, c_uint64(build.rank_offset))

    def _rest_if_busy(self, process: Process, calls: Calls, now_ns: int) -> None:
        activity = process.group_activity
        # A call may be the only way to learn the process's rank.
        if activity and activity.operations >= _BUSY_OPERATIONS and process.rank is not None:
            self._resting_until[process] = now_ns + REST_NS
        if process in self._resting_until:
            calls.miss_calls()
            if now_ns >= self._resting_until[process]:
                del self._resting_until[process]

    def _follow_build(self, process: Process, watched: _Watched) -> None:
        if process.files is not watched.files_seen:
            watched.files_seen = process.files
            # The executable is mapped first.
            libraries = process.files[:1] + [f for f in process.files if re.match(_FILES, f.name)]
            if libraries != watched.libraries:
                watched.libraries, watched.version = libraries, None
                self._rank_offsets.discard(process.pid)
                self._builds.forget(process)
                self._builds.start(process, partial(build_among, libraries))

    def health(self) -> Health:
        probes = self._uprobes.health(self._calls, self._lifetimes, *self._errors)
        return self._ras.health() if self._ras and probes.state is State.WORKING else probes

    def helper_cpu_seconds(self) -> float:
        return self._builds.cpu_seconds + (self._ras.cpu_seconds if self._ras else 0.0)
