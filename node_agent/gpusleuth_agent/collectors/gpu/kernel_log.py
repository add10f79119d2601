"""Follows the kernel's log for faults of GPUs, PCIe and NICs, OOM kills, and crashes in CUDA.

It costs one read per window while the log is quiet. It starts at the log's end, so it cannot see
what happened before the agent started. The kernel logs no crash that the program handles itself
(Python's faulthandler does), and at most ten in five seconds.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from gpusleuth_agent.discovery import pid_namespace, procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.kernel_messages.parser import Parser
from gpusleuth_agent.kernel_messages.records import KMSG_HEADER, from_line
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State, Unavailable
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.kernel_events import Device, KernelEvent, Kind
from gpusleuth_core.signals import kernel_log as signals

log = logging.getLogger(__name__)

_RECORD_LIMIT = 8192
_RECORDS_PER_WINDOW = 1000  # In a storm the rest waits, or is overwritten and counted.
_REMEMBERED_NS = 5 * SECOND_NS  # A message can come after its process has gone.


class _Log:
    """The records of /dev/kmsg from now on, and a count of those that were overwritten unread."""

    def __init__(self, descriptor: int) -> None:
        self.lost = 0
        self._descriptor = descriptor
        self._unfinished = b""
        self._expected: int | None = None
        with suppress(OSError):  # A pipe has no past to skip.
            os.lseek(descriptor, 0, os.SEEK_END)

    def records(self) -> Iterator[tuple[int, str]]:
        """Each with the kernel's time for it in nanoseconds."""
        budget = _RECORDS_PER_WINDOW
        while budget > 0:
            try:
                data = os.read(self._descriptor, _RECORD_LIMIT)
            except BlockingIOError:
                return
            except BrokenPipeError:
                # The next record's number says how many, if there is one to compare it with.
                self.lost += self._expected is None
                budget -= 1
                continue
            if not data:
                return
            *lines, rest = (self._unfinished + data).split(b"\n")
            self._unfinished = rest[:_RECORD_LIMIT]
            budget -= max(len(lines), 1)
            for line in lines:
                if header := KMSG_HEADER.match(text := line.decode(errors="replace")):
                    sequence = int(header["sequence"])
                    self.lost += max(sequence - (self._expected or sequence), 0)
                    self._expected = sequence + 1
                    yield int(header["us"]) * 1000, text


class KernelLogCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        path = node.settings.host_root / "dev/kmsg"
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            remedy = "run as root (CAP_SYSLOG), with the node's /dev under --host-root"
            raise Unavailable(f"{path} cannot be opened ({error.strerror})", remedy) from error
        resources.callback(os.close, descriptor)
        self._log = _Log(descriptor)
        self._parser = Parser(lambda _, text: log.debug("Not understood: %r", text))
        self._node, self._processes = node, node.processes
        self._last_seen: dict[Process, int] = {}
        self._sees_host_pids = pid_namespace.sees_host_pids()

    def collect(self, window: Window) -> None:
        oldest = window.end_ns - _REMEMBERED_NS
        self._last_seen = {p: seen for p, seen in self._last_seen.items() if seen > oldest}
        present = (*window.processes.values(), *self._processes.by_pid.values())
        self._last_seen.update(dict.fromkeys(present, window.end_ns))
        counts: Counter[KernelEvent] = Counter()
        first_ns: dict[KernelEvent, int] = {}
        for at_ns, record in self._log.records():
            for event in self._parser.read(from_line(record)):
                event = replace(event, stamp=None)
                counts[event] += 1
                # The log's clock drifts away from CLOCK_MONOTONIC.
                first_ns.setdefault(event, min(max(at_ns, window.start_ns), window.end_ns))
        for event, count in counts.items():
            owner = self._owner(event)
            for job in {process.job for process in self._last_seen}:
                own = owner if owner and owner.job == job else None
                if own or not (event.kind is Kind.CRASH or event.at_cgroup_limit):
                    _report(window.job(job), event, first_ns[event], count, own)
            if event.hardware and not self._is_a_jobs(event, window):
                _report(window.unclaimed, event, first_ns[event], count, None)

    def _is_a_jobs(self, event: KernelEvent, window: Window) -> bool:
        """Whether a job's diagnosis will take the device for its own."""
        if event.device is Device.NIC:
            here = Counter(rank.job for rank in window.ranks)
            return any((rank.world_size or 0) > here[rank.job] for rank in window.ranks)
        if (in_use := self._node.gpus_in_use) is None:
            return bool(window.processes or self._processes.by_pid)
        is_shared = event.kind is Kind.SXID or event.device is Device.SWITCH or not event.pci
        return bool(in_use) if is_shared else event.pci in in_use

    def _owner(self, event: KernelEvent) -> Process | None:
        if event.pid is None:
            return None
        if self._sees_host_pids:
            pid = procfs.process_of(event.pid) or event.pid
            running = procfs.stat(pid)
            for process in reversed(self._last_seen):
                if process.pid == pid and (not running or running.started == process.stat.started):
                    return process
            if running:
                return None
        # A crash names a thread, which is gone by now. Where the library lay tells the process.
        suspects = [
            process
            for process in self._last_seen
            if any(file.address == event.library_address for file in process.files)
            and procfs.stat(process.pid) is None
        ]
        return suspects[0] if len(suspects) == 1 else None

    def health(self) -> Health:
        if self._sees_host_pids:
            return Health()
        reason = "The log's pids are the host's, so most events cannot be tied to a process"
        return Health(State.DEGRADED, reason, pid_namespace.SHARE_HOST_PIDS)

    def lost_events(self) -> int:
        return self._log.lost


def _report(sink: Sink, event: KernelEvent, at_ns: int, count: int, own: Process | None) -> None:
    sink.event(
        signals.BY_KIND[event.kind],
        at_ns,
        event.pci or "",
        xid=event.xid,
        gpu=event.gpu,
        hardware=event.hardware,
        fatal=event.fatal,
        needs_reboot=event.needs_reboot,
        contained=event.contained,
        caused_by=event.caused_by,
        signature=event.signature,
        device=event.device,
        detail=event.detail,
        gpu_instance=event.gpu_instance,
        at_cgroup_limit=event.at_cgroup_limit,
        library=event.library,
        count=count,
        pid=own.pid if own else None,
        process=event.process if own else None,
    )


COLLECTOR = KernelLogCollector
