"""Asks each rank's library for windows, and passes them on."""

import re
import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_agent.collectors.gpu.kernels.mailbox import Attachment, Trouble
from gpusleuth_agent.collectors.gpu.kernels.schedule import Pace, Schedule
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.background_work import BackgroundWork
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import SECOND_NS, KernelWindow

_LIBRARY = re.compile(mailbox.LIBRARY_NAME)
_TROUBLES = {
    Trouble.STEPPED_ASIDE: (
        "Another profiler has used CUPTI in a rank, which gives no more kernel windows",
        "read that profiler's trace with gpusleuth trace",
    ),
    Trouble.NO_CUPTI: ("A rank has no libcupti", "put CUPTI's folder on its LD_LIBRARY_PATH"),
    Trouble.UNKNOWN_CUPTI: ("A rank's CUPTI is not that of CUDA 12 or 13", "use one of those"),
    Trouble.REFUSED: ("CUPTI refused to trace a rank", "check that it suits the driver and GPU"),
    Trouble.UNREADABLE: (
        "A rank's kernel records cannot be read",
        "give the job the library of this release of gpusleuth",
    ),
}
_ATTACHMENTS = {
    Attachment.NEVER_DETACHED: (
        "CUPTI may not be detached from a rank, so it slows launches between windows too",
        "use CUDA 12.6 or later without TEARDOWN_CUPTI=0, or leave kernel windows off",
    ),
    Attachment.NOT_SAFE_TO_DETACH: (
        "CUPTI stays in a rank until a later window, as it waits for a kernel or captures graphs",
        "if this lasts, leave kernel windows off for that job",
    ),
}


@dataclass
class _Rank:
    schedule: Schedule
    path: str | None = None
    serial: int = 0  # Of the request that has yet to be answered.
    asked_ns: int = 0
    window: KernelWindow | None = None
    trouble: Trouble | None = None
    attachment: Attachment | None = None

    def ask(self, pid: int, seconds: float, with_origins: bool) -> Trouble | None:
        if not (path := mailbox.find(pid)):
            return Trouble.UNREADABLE
        self.path = path
        return mailbox.request(path, self.serial, seconds, with_origins)

    def listen(self) -> KernelWindow | Trouble | None:
        if not self.path:
            return None
        if isinstance(answer := mailbox.answer(self.path, self.serial), KernelWindow):
            self.attachment = mailbox.attachment(self.path)
        return answer


class Kernels(Collector):
    pace = Pace()

    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._targets = node.targets
        self._reads_stacks = "stuck_stacks" not in node.settings.disabled
        self._errands: BackgroundWork[KernelWindow | Trouble | None] = BackgroundWork(
            "kernels", resources
        )
        self._ranks: dict[Process, _Rank] = {}
        self._lost = 0
        self._previous: Window | None = None

    def forget(self, process: Process) -> None:
        self._ranks.pop(process, None)
        self._errands.forget(process)

    def collect(self, window: Window) -> None:
        for process, result in self._errands.finished():
            rank = self._ranks[process]
            if isinstance(result, KernelWindow):
                result.start_ns = rank.asked_ns
                rank.window, rank.trouble, rank.serial = result, None, 0
                self._lost += result.lost + result.dropped
            elif result:
                rank.trouble, rank.serial = result, 0
        # Only the last window is sure to have been through the collector of steps.
        previous, self._previous = self._previous or window, window if self._ranks else None
        for process, rank in self._ranks.items():
            rank.schedule.saw_steps(s.duration_ns / SECOND_NS for s in previous.rank(process).steps)
        for process in window.ranks:
            if process.has_loaded(_LIBRARY):
                self._attend(process, window.end_ns)
        # One at a time, oldest first, so that a batch stays far below its limit.
        ready = {process: rank for process, rank in self._ranks.items() if rank.window}
        if ready:
            process = min(ready, key=lambda process: ready[process].asked_ns)
            window.rank(process).kernels, ready[process].window = ready[process].window, None

    def _attend(self, process: Process, now_ns: int) -> None:
        if not self._targets.allows_kernels(process.job, process.pod):
            self.forget(process)
            return
        now = now_ns / SECOND_NS
        rank = self._ranks.setdefault(process, _Rank(Schedule(self.pace, now)))
        demanded = self._targets.wants_kernels_now(process.pid)
        if rank.serial and now - rank.asked_ns / SECOND_NS < self.pace.patience:
            self._errands.start(process, rank.listen)
        elif not rank.window and rank.schedule.take(
            now, process.world_size or 1, demanded=demanded
        ):
            rank.serial, rank.asked_ns = 1 + secrets.randbits(31), now_ns
            with_origins = demanded and self._reads_stacks
            ask = partial(rank.ask, process.pid, rank.schedule.window, with_origins)
            self._errands.start(process, ask)

    def health(self) -> Health:
        troubles = [rank.trouble for rank in self._ranks.values() if rank.trouble]
        if troubles:
            return Health(State.DEGRADED, *_TROUBLES[max(troubles)])
        attached = [rank.attachment for rank in self._ranks.values() if rank.attachment]
        return Health(State.DEGRADED, *_ATTACHMENTS[min(attached)]) if attached else Health()

    def lost_events(self) -> int:
        return self._lost

    def helper_cpu_seconds(self) -> float:
        return self._errands.cpu_seconds
