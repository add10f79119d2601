"""Measures each step of a job and, in PyTorch, its phases.

A DDP step costs about 14 probe hits. A job that steps so fast that they would pass 1% of its time
is measured in stretches, with gaps between them. Times are the host's: on a GPU, a phase ends when
its work is queued, and the wait for the device falls wherever the job synchronises.

A step's work is counted at a hit per matrix product, within 0.1% of the job's time, and only now
and then while it and the pace stay the same. It leaves out attention, and what a graph replays.
"""

import ctypes
import re
import time
from collections import defaultdict
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass

from gpusleuth_agent.collectors.torch.steps import phases, products, recurrence
from gpusleuth_agent.collectors.torch.steps.launches import LaunchPeriods
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.rounding import grain_for
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.groups import ProbeGroup
from gpusleuth_agent.uprobes.schedule import Purpose
from gpusleuth_core.batches import SECOND_NS, Step

_LIBRARY = r"libtorch_cpu[-.]"
_TORCH = re.compile(_LIBRARY)
_SHORTEST_EXPOSURE = 0.1
_STEPS_PER_EXPOSURE = 3
_PAUSE_IN_STEPS = 10
_PATIENCE_NS = 3 * SECOND_NS  # For named regions, before the far hotter products are probed.


class _Step(ctypes.Structure):
    _fields_ = (
        ("pid", c_uint32),
        ("kind", c_uint32),
        ("start_ns", c_uint64),
        ("duration_ns", c_uint64),
        ("data_ns", c_uint64),
        ("forward_ns", c_uint64),
        ("backward_ns", c_uint64),
        ("communication_wait_ns", c_uint64),
        ("optimizer_ns", c_uint64),
        ("handling_ns", c_uint64),
        ("work", c_uint64),
        ("backward_passes", c_uint64),
    )

    def message(self) -> Step:
        mask, start = -grain_for(self.duration_ns), self.start_ns
        return Step(
            kind=self.kind,
            start_ns=start & mask,
            duration_ns=(start + self.duration_ns & mask) - (start & mask),
            data_ns=self.data_ns & mask,
            forward_ns=self.forward_ns & mask,
            backward_ns=self.backward_ns & mask,
            # That there was a wait at all says that the rank has peers.
            communication_wait_ns=self.communication_wait_ns & mask or self.communication_wait_ns,
            optimizer_ns=self.optimizer_ns & mask,
            handling_ns=self.handling_ns & mask,
            work=self.work,
            backward_passes=self.backward_passes,
        )


class _Progress(ctypes.Structure):
    _fields_ = (("worked_at", c_uint64), ("private", c_uint64 * 29))


@dataclass
class _Rhythm:
    named_work_at: int
    longest_pause: int = 0
    has_named_work: bool = False
    product_step_at: int = 0

    def saw_named_work(self, at: int) -> None:
        if self.has_named_work:
            self.longest_pause = max(self.longest_pause, at - self.named_work_at)
        self.named_work_at, self.has_named_work = at, True

    def names_nothing(self, now: int) -> bool:
        patience = _PATIENCE_NS * (10 if self.has_named_work else 1)
        return now - self.named_work_at > max(patience, 3 * self.longest_pause)

    def shows_no_step(self, now: int, has_torch: bool) -> bool:
        """PyTorch's products get the first chance. A trainer that pauses keeps its steps."""
        if self.has_named_work:
            return False
        if self.product_step_at:
            return now - self.product_step_at > 10 * _PATIENCE_NS
        return not has_torch or now - self.named_work_at > 3 * _PATIENCE_NS


def _is_loader_worker(process: Process) -> bool:
    return process.helper_of is not None and process.stat.is_fork


def exposure_for(durations_ns: list[int]) -> float:
    """Leaves out pauses such as checkpoints: the fast steps after one would pay for its length."""
    usual = sorted(durations_ns)[len(durations_ns) // 2]
    longest = max(each for each in durations_ns if each <= _PAUSE_IN_STEPS * usual)
    return max(_STEPS_PER_EXPOSURE * longest / SECOND_NS, _SHORTEST_EXPOSURE)


class StepsCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._uprobes = node.uprobes
        self._rhythms: dict[Process, _Rhythm] = {}
        self._named = ProbeGroup(
            "steps",
            node.kernel.load(phases.__file__, resources),
            _LIBRARY,
            phases.PROBES,
            budget=0.01,
            shortest_exposure=_SHORTEST_EXPOSURE,
            wanted=lambda process: not _is_loader_worker(process),
        )
        self._recurring = ProbeGroup(
            "steps.inference",
            node.kernel.load(recurrence.__file__, resources),
            _LIBRARY,
            recurrence.PROBES,
            budget=0.01,
            shortest_exposure=_SHORTEST_EXPOSURE,
            wanted=self._names_nothing,
        )
        self._weighing = ProbeGroup(
            "steps.work",
            self._named.bpf,
            _LIBRARY,
            products.probes("on_product"),
            budget=0.001,
            shortest_exposure=_SHORTEST_EXPOSURE,
            wanted=self._names_its_work,
            cycle=0.9,
            purpose=Purpose.WORK,
        )
        self._progresses = self._named.bpf.map("progresses", c_uint32, _Progress)
        self._launches = LaunchPeriods(node, resources, self._shows_no_step)
        groups = (self._named, self._recurring, self._launches.group)
        self._rings = {group: group.bpf.ring("steps", _Step) for group in groups}
        for group in (*groups, self._weighing):
            node.uprobes.add(group)

    def _names_nothing(self, process: Process) -> bool:
        rhythm = self._rhythms.get(process)
        return bool(rhythm and not process.helper_of and rhythm.names_nothing(time.monotonic_ns()))

    def _shows_no_step(self, process: Process) -> bool:
        rhythm, has_torch = self._rhythms.get(process), process.has_loaded(_TORCH)
        now = time.monotonic_ns()
        return bool(rhythm and not process.helper_of and rhythm.shows_no_step(now, has_torch))

    def _names_its_work(self, process: Process) -> bool:
        rhythm = self._rhythms.get(process)
        return bool(rhythm and rhythm.has_named_work) and not self._names_nothing(process)

    def watch(self, process: Process) -> None:
        self._progresses.put(process.pid, _Progress())
        self._rhythms[process] = _Rhythm(time.monotonic_ns())
        self._launches.watch(process)

    def forget(self, process: Process) -> None:
        self._progresses.discard(process.pid)
        self._rhythms.pop(process, None)
        self._launches.forget(process)

    def collect(self, window: Window) -> None:
        for process, rhythm in self._rhythms.items():
            progress = self._progresses.get(process.pid)
            if progress and progress.worked_at:
                process.saw_work()
                rhythm.saw_named_work(progress.worked_at)
        self._launches.update(window.end_ns)
        for group, ring in self._rings.items():
            durations: defaultdict[Process, list[int]] = defaultdict(list)
            for step in ring.drain():
                owner = window.processes.get(step.pid)
                # Products and launches recur in a training step too, until their probes have gone.
                if owner and (group is self._named or group.wanted(owner)):
                    owner.saw_work()
                    if group is self._recurring:
                        self._rhythms[owner].product_step_at = window.end_ns
                    window.rank(owner).steps.append(step.message())
                    durations[owner].append(step.duration_ns)
            for process, durations_ns in durations.items():
                seconds = exposure_for(durations_ns)
                for exposed in (group, self._weighing):
                    self._uprobes.expose_for(exposed, process, seconds)

    def health(self) -> Health:
        for process in list(self._rhythms):
            found = self._uprobes.found(self._named, process)
            if found and phases.REGION_END not in found:
                return Health(
                    State.DEGRADED,
                    "A job's PyTorch is stripped, so its steps are told by backward passes alone",
                    "use a PyTorch build that keeps its symbol table, as the official wheels do",
                )
        return self._uprobes.health(*self._rings, self._weighing)


COLLECTOR = StepsCollector
