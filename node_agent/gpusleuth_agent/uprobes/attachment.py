"""One group's probes in one process.

To patch one function, the kernel visits every process that maps its file. A job calls few of a
group's functions, so only those come and go. The others keep their probes, which cost nothing.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpusleuth_agent.bpf.kernel import Kernel
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.uprobes import links
from gpusleuth_agent.uprobes.budget import Budget
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_agent.uprobes.gates import Counts, Gate
from gpusleuth_agent.uprobes.groups import Probe, ProbeGroup
from gpusleuth_agent.uprobes.sites import Site

_SLIVER_SECONDS = 0.1


class Exposure(NamedTuple):
    """How much of a stretch of time a group was measuring."""

    share: float

    @property
    def sampled(self) -> bool:
        return self.share < 1

    def scale(self, amount: float) -> float:
        return amount / self.share


class Attachment:
    def __init__(
        self,
        kernel: Kernel,
        process: Process,
        group: ProbeGroup,
        number: int,
        generations: Iterator[int],
        release: Callable[[links.Detach], object],
    ) -> None:
        self._multi = kernel.multi_uprobes
        self._process, self._group, self.number = process, group, number
        self._generations, self._release = generations, release
        self._gate = Gate(kernel, process.pid, number)
        self.counts = Counts()  # As of the last `take_cost`.
        self.generation = 0
        self._called = 0
        self._links: list[links.Detach] = []  # Of the functions in `_called`.
        self._idle_links: list[links.Detach] | None = None
        self.may_rest = False
        self.files: list[tuple[ElfFile, list[Site]]] = []
        self.probes: frozenset[Probe] = frozenset()
        self.descriptors = 0  # That it holds while attached.
        self.budget = Budget(group.budget, group.shortest_exposure, time.monotonic(), group.cycle)
        # The agent's loop reads the exposure while the probe thread changes it.
        self._lock = threading.Lock()
        self._measuring = self._paused = False
        self._marked_at = time.monotonic()
        self._measured_seconds = self._paused_seconds = 0.0

    def add_file(self, file: ElfFile, sites: list[Site]) -> None:
        self.files.append((file, sites))
        self.probes |= {site.probe for site in sites}
        self.descriptors += 1 + links.descriptors_for(sites, multi=self._multi)
        if self._idle_links is not None:
            self._attach(file, sites, self._idle_links, called=False)
        if self._measuring:
            self._attach(file, sites, self._links, called=True)

    def take_cost(self, hit_seconds: float) -> float:
        """Of the hits since the last call, as if all were of the dearest kind."""
        earlier, self.counts = self.counts, self._gate.counts()
        return max(int(self.counts.hits - earlier.hits), 0) * hit_seconds

    def govern(self, hit_seconds: float) -> float:
        """Attaches or detaches as the budget says. Returns what hits cost since the last call."""
        cost, hits = self.take_cost(hit_seconds), self.counts.hits
        self.budget.settle(cost, time.monotonic(), may_rest=self.may_rest)
        if self.budget.attached and not self._measuring:
            self._attach_all()
            self.generation = next(self._generations)
            self._mark(measuring=True)
        elif not self.budget.attached:
            if self._measuring:
                self.generation = 0
                self._gate.shut()
                self._mark(measuring=False)
            called = self._called | self._gate.counts().called
            self._detach(idle_too=called != self._called)
            self._called = called
        if self._measuring:
            spare = self.budget.spare
            self._gate.open(self.generation, hits + 1 + int(spare / hit_seconds) if spare else 0)
        return cost

    def _attach_all(self) -> None:
        if self._idle_links is None:
            self._idle_links = []
            for file, sites in self.files:
                self._attach(file, sites, self._idle_links, called=False)
        for file, sites in self.files:
            self._attach(file, sites, self._links, called=True)

    def _attach(
        self, file: ElfFile, sites: list[Site], held: list[links.Detach], *, called: bool
    ) -> None:
        if not (sites := [site for site in sites if self._called >> site.function & 1 == called]):
            return
        if not self._process.is_running():
            raise ProcessLookupError
        for link in links.attach(
            self._group.bpf,
            sites,
            path=file.path,
            pid=self._process.pid,
            group=self.number,
            multi=self._multi,
        ):
            held.append(link)

    def _detach(self, *, idle_too: bool) -> None:
        if idle_too:
            self._links, self._idle_links = self._links + (self._idle_links or []), None
        while self._links:
            self._release(self._links.pop())

    def _mark(self, measuring: bool) -> None:
        with self._lock:
            self._catch_up()
            self._measuring, self._paused = measuring, not measuring
            # A rest begins just after a window does. Scaled up, that sliver would be chance.
            is_sliver = self._measured_seconds < _SLIVER_SECONDS and not self._paused_seconds
            if self.budget.is_resting and is_sliver:
                self._measured_seconds = 0.0

    def _catch_up(self) -> None:
        now = time.monotonic()
        self._measured_seconds += (now - self._marked_at) * self._measuring
        self._paused_seconds += (now - self._marked_at) * self._paused
        self._marked_at = now

    @property
    def measuring(self) -> bool:
        return self._measuring

    def take_exposure(self) -> Exposure | None:
        with self._lock:
            self._catch_up()
            measured, paused = self._measured_seconds, self._paused_seconds
            self._measured_seconds = self._paused_seconds = 0.0
        return Exposure(measured / (measured + paused)) if measured else None

    def close(self, release: Callable[[links.Detach], object]) -> None:
        self._release = release
        self._gate.remove()
        self._detach(idle_too=True)
        for file, _ in self.files:
            file.close()
