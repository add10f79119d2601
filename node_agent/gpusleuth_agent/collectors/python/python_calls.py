"""Samples where each rank's main thread spends its time, by Python function.

py-spy profiles one rank at a time for two seconds, from outside and without pausing it. Ranks take
turns, with rests that keep the whole at 0.1% of a core. Time asleep or in native code counts
for the innermost Python function. It cannot see other threads, or anything between turns.
"""

import re
import time
from collections import Counter
from contextlib import ExitStack

from gpusleuth_agent.cpython.runtime import runs_python
from gpusleuth_agent.cpython.spy import Spy
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals import python as signals
from gpusleuth_core.text import printable

_LONGEST_NAME = 160
_ARGUMENTS = (
    *("record", "--duration=2", "--rate=50", "--idle", "--threads", "--function"),
    *("--format=raw", "--output=/dev/stdout"),
)
_DEADLINE_SECONDS = 10
_CORE_SHARE = 0.001
_LONGEST_REST_SECONDS = 600  # One job that is slow to read must not starve the others.
_FUNCTIONS_REPORTED = 10
_FEWEST_SAMPLES = 10
_MAIN_STACK = re.compile(r"thread \(\w+\): MainThread;(.+) ([0-9]{1,6})", re.ASCII)


def shares_by_function(folded_stacks: bytes) -> dict[str, float] | None:
    samples: Counter[str] = Counter()
    for line in folded_stacks.decode(errors="replace").split("\n"):
        if stack := _MAIN_STACK.fullmatch(line):
            samples[printable(stack[1].rpartition(";")[2][:_LONGEST_NAME])] += int(stack[2])
    if (total := samples.total()) < _FEWEST_SAMPLES:
        return None
    return {name: count / total for name, count in samples.most_common(_FUNCTIONS_REPORTED)}


class CallsCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._spy = Spy(_ARGUMENTS, shares_by_function, _DEADLINE_SECONDS, resources)
        self._turns: dict[Process, float] = {}
        self._started_at = self._spent_before = 0.0

    def forget(self, process: Process) -> None:
        self._turns.pop(process, None)
        self._spy.forget(process)

    def collect(self, window: Window) -> None:
        for process, functions in self._spy.finished():
            for name, share in functions.items():
                window.rank(process).reading(signals.CALL_TIME, share, name, estimated=True)
        now, spent = time.monotonic(), self._spy.cpu_seconds
        rest = min((spent - self._spent_before) / _CORE_SHARE, _LONGEST_REST_SECONDS)
        if self._spy.errands or now < self._started_at + rest:
            return
        if ranks := list(filter(runs_python, window.ranks)):
            process = min(ranks, key=lambda rank: self._turns.get(rank, 0))
            self._turns[process] = self._started_at = now
            self._spent_before = spent
            self._spy.start(process)

    def health(self) -> Health:
        return self._spy.health()

    def helper_cpu_seconds(self) -> float:
        return self._spy.cpu_seconds


COLLECTOR = CallsCollector
