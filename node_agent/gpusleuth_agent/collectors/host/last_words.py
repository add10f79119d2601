"""Says why a rank died, from what it last wrote to its standard error.

The kernel keeps the last 20 kB of that, and the agent reads them only when the rank ends badly.
No text of it leaves the node: only a reason from a table, the exception's class and one frame.

It costs a probe hit for each of the rank's writes, within 0.1% of its time. So it can miss the last
words of a rank that writes hundreds of times a second, and an error in a form of the job's own.
"""

import ctypes
from contextlib import ExitStack
from ctypes import c_uint8, c_uint32, c_uint64

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.groups import Probe, ProbeGroup
from gpusleuth_core.batches import SECOND_NS, Event
from gpusleuth_core.deaths import Death, death_in
from gpusleuth_core.signals.scheduler import PROCESS_DEATH, PROCESS_EXIT

_OLDEST_NS = 120 * SECOND_NS  # Shutting down can take long after the error.
_OF_LAUNCHERS = (
    *("ChildFailedError", "SignalException", "CalledProcessError"),
    *("ProcessRaisedException", "ProcessExitedException"),
)


class _Output(ctypes.Structure):
    _fields_ = (
        ("written_at", c_uint64),
        ("total", c_uint64),
        ("marks", c_uint64 * 2),
        ("recent_from", c_uint64),
        ("head", c_uint32),
        ("end", c_uint32),
        ("text", c_uint8 * 32768),
    )

    def recent(self) -> bytes:
        text, count = bytes(self.text), self.total - self.recent_from
        return (text[self.head : self.end] + text[: self.head])[-count:] if count > 0 else b""


def _bad_exit(process: Process, window: Window) -> Event | None:
    for event in window.rank(process).events:
        if event.signal == PROCESS_EXIT.name and event.subject == str(process.pid):
            return None if event.details.get("code") == "0" else event
    return None


def _would_have_been_a_rank(process: Process, death: Death) -> bool:
    """It failed before any work. Its launcher may have the same environment, and fails too."""
    is_numbered = process.rank is not None and not (process.helper_of or process.stat.is_fork)
    return is_numbered and death.exception not in _OF_LAUNCHERS


class LastWordsCollector(Collector):
    """Collectors run in order of name, and this one must come after `exits`."""

    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._uprobes, bpf = node.uprobes, node.kernel.load(__file__, resources)
        self._outputs = bpf.map("outputs", c_uint32, _Output)
        self._probes = node.uprobes.add(
            ProbeGroup(
                "last_words",
                bpf,
                r"libc[-.][0-9s]",
                [Probe("on_write", "write")],
                budget=0.001,
                shortest_exposure=0.05,
                wanted=lambda process: not process.helper_of,
            )
        )

    def watch(self, process: Process) -> None:
        self._outputs.put(process.pid, _Output())

    def forget(self, process: Process) -> None:
        self._outputs.discard(process.pid)

    def collect(self, window: Window) -> None:
        for process in window.processes.values():
            if (ended := _bad_exit(process, window)) and (output := self._outputs.get(process.pid)):
                self._outputs.discard(process.pid)
                is_recent = ended.at_ns - output.written_at < _OLDEST_NS
                if is_recent and (death := death_in(output.recent())):
                    details = {name: text or None for name, text in death._asdict().items()}
                    window.rank(process).event(PROCESS_DEATH, ended.at_ns, **details)
                    if _would_have_been_a_rank(process, death):
                        process.saw_work()

    def health(self) -> Health:
        return self._uprobes.health(self._probes)


COLLECTOR = LastWordsCollector
