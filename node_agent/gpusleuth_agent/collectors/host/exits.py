"""Reports the end of a rank or of one of its helpers, with the exit code or the fatal signal.

It costs one tracepoint per thread that exits on the node, and one per signal. It cannot see who
sent the signal; the kernel log tells of a kill for lack of memory.
"""

import ctypes
import os
import signal
from collections import defaultdict
from contextlib import ExitStack, suppress
from ctypes import c_uint32, c_uint64

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.signals.scheduler import PROCESS_EXIT

_HELPERS_PER_WINDOW = 16


class _Exit(ctypes.Structure):
    _fields_ = (
        ("at", c_uint64),
        ("pid", c_uint32),
        ("owner", c_uint32),
        ("status", c_uint32),
        ("asked", c_uint32),
    )


def _report(sink: Sink, ended: _Exit) -> None:
    details: dict[str, int | str] = {"code": os.WEXITSTATUS(ended.status)}
    if os.WIFSIGNALED(ended.status):
        number = os.WTERMSIG(ended.status)
        details = {"signal": number}
        with suppress(ValueError):  # Real-time signals have no names.
            details["signal_name"] = signal.Signals(number).name
    if ended.asked:
        details["after"] = signal.Signals(ended.asked).name
    sink.event(PROCESS_EXIT, ended.at, str(ended.pid), **details)


class ExitsCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        bpf = node.kernel.load(__file__, resources)
        self._rank_exits = bpf.ring("rank_exits", _Exit)
        self._helper_exits = bpf.ring("helper_exits", _Exit)
        self._ended: dict[Process, _Exit] = {}
        self._left_out = 0

    def forget(self, process: Process) -> None:
        self._ended.pop(process, None)

    def collect(self, window: Window) -> None:
        helpers: defaultdict[Process, dict[int, _Exit]] = defaultdict(dict)
        # Threads that end together may each take themselves for the last: hence the dictionaries.
        for ended in self._rank_exits.drain() + self._helper_exits.drain():
            # A rank's fork may have become a rank itself since the kernel was last told.
            process = window.processes.get(ended.pid)
            if process and (process.is_rank or ended.pid == ended.owner):
                self._ended.setdefault(process, ended)
            elif owner := window.processes.get(ended.owner):
                helpers[owner].setdefault(ended.pid, ended)
        for owner, exits in helpers.items():
            failures_first = sorted(exits.values(), key=lambda ended: not ended.status)
            self._left_out += max(len(exits) - _HELPERS_PER_WINDOW, 0)
            for ended in failures_first[:_HELPERS_PER_WINDOW]:
                _report(window.rank(owner), ended)
        # Freeing a large process takes seconds. Each batch that still holds it repeats its exit.
        for process, ended in self._ended.items():
            _report(window.rank(process), ended)

    def lost_events(self) -> int:
        return self._left_out


COLLECTOR = ExitsCollector
