"""Finds the period of a program that shows no PyTorch step: JAX, an engine, any CUDA program.

A step's marker is the rarest kernel, graph, collective or jitted function that recurs regularly: a
layer's kernels come many times in a step, and a prefill's at random. It is chosen once two looks
agree, and anew when it stays away. Such steps have no phases.
"""

import ctypes
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass
from enum import IntEnum

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.uprobes.groups import Probe, ProbeGroup
from gpusleuth_core.batches import SECOND_NS, Step

_FILES = r"lib(cuda|nccl|jax_common)[-.]|xla_extension\."
_FIRST_LOOK_NS, _LONGEST_LOOK_NS = SECOND_NS, 32 * SECOND_NS
_PATIENT_LOOK_NS = 8 * SECOND_NS  # From then on, what does not recur is taken to be no part of it.
_FIRST_EXPOSURE, _LONGEST_EXPOSURE = 0.05, 1.0
_SHORTEST_STEP_NS = 1_000_000
_FEWEST_INTERVALS = 2
_REGULAR, _AS_RARE = 2, 1.3
_MISSED_STEPS = 30
_LISTENING = re.compile(rb"^ *\d+: \S+ \S+ 0A(?: +\S+){5} +(\d+)", re.MULTILINE)


class _Tag(IntEnum):
    FIRST_ARGUMENT = 0
    SECOND_ARGUMENT = 1
    ANY_GRAPH = 2
    COLLECTIVE = 3
    JITTED = 4


_SYMBOLS = {
    _Tag.FIRST_ARGUMENT: "cuLaunchKernel cuLaunchKernel_ptsz cuLaunchCooperativeKernel",
    _Tag.SECOND_ARGUMENT: "cuLaunchKernelEx cuLaunchKernelEx_ptsz",
    _Tag.ANY_GRAPH: "cuGraphLaunch cuGraphLaunch_ptsz",
    _Tag.COLLECTIVE: "ncclAllReduce ncclAllGather ncclReduceScatter ncclBroadcast",
    _Tag.JITTED: "PjitFunction_tp_vectorcall",
}


class _Rhythm(ctypes.Structure):
    _fields_ = (
        ("marker", c_uint64),
        ("stride", c_uint32),
        ("kind", c_uint32),
        ("launches", c_uint64),
        ("private", c_uint64 * 3),
        ("launches_at_start", c_uint64),
        ("slept_ns", c_uint64),
        ("usual_ns", c_uint64),
    )


class _Launched(ctypes.Structure):
    _fields_ = (("pid", c_uint64), ("handle", c_uint64))


class Recurrence(ctypes.Structure):
    _fields_ = (
        ("generation", c_uint32),
        ("tag", c_uint32),
        ("private", c_uint64 * 2),
        ("intervals", c_uint64),
        ("total_ns", c_uint64),
        ("nearest", c_uint64),
        ("farthest", c_uint64),
    )


def rarest_regular(seen: Mapping[int, Recurrence]) -> set[int]:
    regular = {
        handle: each.intervals
        for handle, each in seen.items()
        if each.intervals >= _FEWEST_INTERVALS and each.farthest <= _REGULAR * each.nearest
    }
    fewest = min(regular.values(), default=0)
    return {handle for handle, count in regular.items() if count <= _AS_RARE * fewest}


def _listens(pid: int) -> bool:
    tables = procfs.read(pid, "net/tcp") + procfs.read(pid, "net/tcp6")
    return not set(map(int, _LISTENING.findall(tables))).isdisjoint(procfs.socket_inodes(pid))


@dataclass
class _Search:
    due_ns: int
    look_ns: int = _FIRST_LOOK_NS
    exposure: float = _FIRST_EXPOSURE
    candidates: frozenset[int] = frozenset()  # Of the look before.
    launches_per_step: int = 0  # Once it has a marker.


class LaunchPeriods:
    def __init__(self, node: Node, resources: ExitStack, wanted: Callable[[Process], bool]) -> None:
        probes = [Probe("on_launch", s, tag=tag) for tag in _Tag for s in _SYMBOLS[tag].split()]
        bpf = node.kernel.load(__file__, resources)
        self.group = ProbeGroup(
            "steps.launches", bpf, _FILES, probes, 0.002, _FIRST_EXPOSURE, wanted=wanted
        )
        self._uprobes = node.uprobes
        self._rhythms = bpf.map("rhythms", c_uint32, _Rhythm)
        self._recurrences = bpf.map("recurrences", _Launched, Recurrence)
        self._searches: dict[Process, _Search] = {}

    def watch(self, process: Process) -> None:
        self._rhythms.put(process.pid, _Rhythm())
        self._searches[process] = _Search(0)

    def forget(self, process: Process) -> None:
        self._rhythms.discard(process.pid)
        self._searches.pop(process, None)

    def update(self, now: int) -> None:
        due = [p for p, search in self._searches.items() if search.due_ns <= now]
        rhythms = {p: r for p in due if (r := self._rhythms.get(p.pid)) and r.launches}
        learning = {process.pid for process, rhythm in rhythms.items() if not rhythm.marker}
        seen: defaultdict[int, dict[int, Recurrence]] = defaultdict(dict)
        for key in self._recurrences.all_keys() if learning else ():
            if key.pid in learning and (recurrence := self._recurrences.get(key)):
                seen[key.pid][key.handle] = recurrence
                self._recurrences.discard(key)
        for process, rhythm in rhythms.items():
            search = self._searches[process]
            if seen[process.pid]:
                self._choose(process, search, seen[process.pid])
                search.due_ns = now + search.look_ns
            elif rhythm.marker and self._has_lost_its_marker(rhythm, search):
                self.watch(process)

    def _has_lost_its_marker(self, rhythm: _Rhythm, search: _Search) -> bool:
        since = rhythm.launches - rhythm.launches_at_start
        return bool(since > _MISSED_STEPS * search.launches_per_step)

    def _choose(self, process: Process, search: _Search, seen: Mapping[int, Recurrence]) -> None:
        earlier, search.candidates = search.candidates, frozenset(rarest_regular(seen))
        is_whole = all(each.intervals >= _FEWEST_INTERVALS for each in seen.values())
        if not (agreed := earlier & search.candidates) or not (
            is_whole or search.look_ns >= _PATIENT_LOOK_NS
        ):
            if not (is_whole and search.candidates):  # The look was shorter than a few steps.
                search.look_ns = min(2 * search.look_ns, _LONGEST_LOOK_NS)
                search.exposure = min(2 * search.exposure, _LONGEST_EXPOSURE)
                self._uprobes.expose_for(self.group, process, search.exposure)
            return
        handle = max(agreed, key=lambda each: (seen[each].tag, each))
        marker = seen[handle]
        interval = marker.total_ns // marker.intervals or 1
        stride = math.ceil(_SHORTEST_STEP_NS / interval)
        # A server may be idle for good reason, so whatever might be one is taken for one.
        trains = marker.tag == _Tag.JITTED and not _listens(process.pid)
        kind = Step.TRAINING if trains else Step.INFERENCE
        self._rhythms.put(process.pid, _Rhythm(handle, stride, kind, usual_ns=interval * stride))
        search.launches_per_step, search.look_ns = marker.farthest * stride, _FIRST_LOOK_NS
