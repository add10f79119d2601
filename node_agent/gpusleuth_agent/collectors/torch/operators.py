"""Samples how often a rank calls PyTorch's common operators, and how long a call takes.

A call costs two probe hits, and the probes get 0.05% of a rank's time, so most jobs are seen in
short stretches and their counts are estimates. They rest while the job makes steps.
A call's time includes the operators that it calls.
On a GPU it is the time to queue the work. It cannot time a call that throws or that outlasts a
stretch, and cannot see what torch.compile has fused or a CUDA graph replays.
"""

import ctypes
from contextlib import ExitStack
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass, field

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_agent.uprobes.attachment import Exposure
from gpusleuth_agent.uprobes.groups import At, Probe, ProbeGroup
from gpusleuth_agent.uprobes.schedule import Purpose
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import steps as signals

_OPERATORS = (
    "linear",
    "matmul",
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "convolution",
    "convolution_backward",
    "embedding",
    "layer_norm",
    "rms_norm",
    "batch_norm",
    "scaled_dot_product_attention",
    "cross_entropy_loss",
)
_PROBES = tuple(
    Probe(program, f"_ZN2at4_ops{len(name)}{name}4callE*", at, tag)
    for tag, name in enumerate(_OPERATORS)
    for program, at in (("on_entry", At.ENTRY), ("on_exit", At.EXITS))
)
_PERIOD_NS = 5 * SECOND_NS  # A window holds too few samples to be worth its bytes.
_SMALLEST_SHARE = 0.01  # A sliver of a stretch, scaled up, would be mostly chance.


class _Totals(ctypes.Structure):
    _fields_ = (("calls", c_uint64), ("timed_calls", c_uint64), ("total_ns", c_uint64))


_Operators = _Totals * 16


@dataclass
class _Period:
    start_ns: int
    before: "ctypes.Array[_Totals]" = field(default_factory=_Operators)

    def report(self, totals: "ctypes.Array[_Totals]", exposure: Exposure, sink: Sink) -> None:
        if bytes(totals) == bytes(self.before):  # No reading at all would mean that nobody looked.
            sink.reading(signals.OPERATOR_CALLS, 0, "any", estimated=exposure.sampled)
        for name, now, then in zip(_OPERATORS, totals, self.before, strict=False):
            if calls := now.calls - then.calls:
                estimate = exposure.scale(calls)
                sink.reading(signals.OPERATOR_CALLS, estimate, name, estimated=exposure.sampled)
            if timed := now.timed_calls - then.timed_calls:
                mean = (now.total_ns - then.total_ns) / timed / SECOND_NS
                sink.reading(signals.OPERATOR_LATENCY, mean, name, estimated=exposure.sampled)


class OperatorsCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._uprobes = node.uprobes
        bpf = node.kernel.load(__file__, resources)
        self._totals = bpf.map("processes", c_uint32, _Operators)
        self._periods: dict[Process, _Period] = {}
        self._probes = node.uprobes.add(
            ProbeGroup(
                "operators",
                bpf,
                r"libtorch_cpu[-.]",
                _PROBES,
                budget=0.0005,
                shortest_exposure=0.1,
                # Loader workers run operators too, so a call does not make a process a rank.
                wanted=lambda process: process in self._periods,
                cycle=4,  # Once or more in every period.
                purpose=Purpose.HANGS,
            )
        )

    def forget(self, process: Process) -> None:
        self._totals.discard(process.pid)
        self._periods.pop(process, None)

    def collect(self, window: Window) -> None:
        for process in window.ranks:
            period = self._periods.get(process)
            if period is None:
                self._totals.put(process.pid, _Operators())
                self._periods[process] = _Period(window.end_ns)
            elif window.end_ns - period.start_ns >= _PERIOD_NS:
                exposure = self._uprobes.take_exposure(self._probes, process)
                totals = self._totals.get(process.pid) or period.before
                if exposure and exposure.share >= _SMALLEST_SHARE:
                    period.report(totals, exposure, window.rank(process))
                self._periods[process] = _Period(window.end_ns, totals)

    def health(self) -> Health:
        return self._uprobes.health(self._probes)


COLLECTOR = OperatorsCollector
