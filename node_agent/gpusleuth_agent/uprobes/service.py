"""Keeps every group attached to every candidate process that has its symbols.

Attaching and detaching run on a thread of their own, so that a group whose budget is spent goes at
once and the agent's windows stay on time.
"""

import ctypes
import errno
import heapq
import itertools
import logging
import os
import resource
import select
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from gpusleuth_agent.bpf.kernel import Kernel
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.discovery.targets import Member
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.switches import Switches
from gpusleuth_agent.uprobes import links
from gpusleuth_agent.uprobes.attachment import Attachment, Exposure
from gpusleuth_agent.uprobes.closer import Closer
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_agent.uprobes.finder import MOST_FILES, Finder, Search
from gpusleuth_agent.uprobes.groups import At, Probe, ProbeGroup, always
from gpusleuth_agent.uprobes.schedule import Purpose
from gpusleuth_agent.uprobes.sites import Site
from gpusleuth_agent.uprobes.trial import run_trial
from gpusleuth_core.batches import JobId

log = logging.getLogger(__name__)

_Pair = tuple[Process, ProbeGroup]
_TALLY_SECONDS = 5.0


class Uprobes:
    def __init__(self, kernel: Kernel, resources: ExitStack, switches: Switches) -> None:
        self._kernel, self._switches = kernel, switches
        self.trial = run_trial(kernel)
        self.groups: list[ProbeGroup] = []
        self.probe_seconds: defaultdict[ProbeGroup, float] = defaultdict(float)
        self._processes: list[Process] = []
        self._situation: object = None  # All that decides which probes belong where.
        self._resting: Mapping[JobId, Purpose] = {}
        self._attachments: dict[_Pair, Attachment] = {}
        self._checks: list[tuple[float, int]] = []  # A heap of times, and attachments' numbers.
        self._by_number: dict[int, _Pair] = {}
        self._searched: dict[_Pair, list[procfs.MappedFile]] = {}
        self._failures: dict[_Pair, str] = {}
        self._searches: dict[_Pair, Search] = {}
        self._numbers = itertools.count(1)
        self._changed = os.eventfd(0, os.EFD_CLOEXEC)
        resources.callback(os.close, self._changed)
        self._alarms = kernel.shared.ring("alarms", ctypes.c_uint32)
        self._finder = Finder(self.trial.return_probes_safe, self._wake)
        self._stopping = self._has_news = False
        self._tallies: deque[threading.Event] = deque()  # Those who wait for the costs.
        # Each detach sleeps for an RCU grace period, and the next link would stay hot meanwhile.
        self._releaser = ThreadPoolExecutor(16, "detach")
        # Processes that leave together queue hundreds of links, and a hot one must not wait there.
        self._closer = Closer()
        self._thread = threading.Thread(target=self._run, name="uprobes", daemon=True)
        self._thread.start()
        resources.callback(self.stop)

    def add(self, group: ProbeGroup) -> ProbeGroup:
        if self._switches.is_on(group.name):
            self.groups = [*self.groups, group]
        return group

    def watch_only(self, processes: Iterable[Process]) -> None:
        self._processes = list(processes)
        choosy = [group.wanted for group in self.groups if group.wanted is not always]
        situation = [(p, p.files, [wanted(p) for wanted in choosy]) for p in self._processes]
        if (self.groups, situation) != self._situation:
            self._situation = self.groups, situation
            self._wake()

    def rest(self, resting: Mapping[JobId, Purpose]) -> None:
        """Hot groups with these purposes stay detached until the next call says otherwise."""
        if resting != self._resting:
            self._resting = resting
            os.eventfd_write(self._changed, 1)

    def take_exposure(self, group: ProbeGroup, process: Process) -> Exposure | None:
        """How much of the time since the last call the group measured. None means missing."""
        attachment = self._attachments.get((process, group))
        return attachment.take_exposure() if attachment else None

    def expose_for(self, group: ProbeGroup, process: Process, seconds: float) -> None:
        """Replaces the group's shortest exposure, to suit this process's rhythm."""
        if attachment := self._attachments.get((process, group)):
            attachment.budget.shortest = seconds

    def is_measuring(self, group: ProbeGroup, process: Process) -> bool:
        attachment = self._attachments.get((process, group))
        return bool(attachment and attachment.measuring)

    def generation(self, group: ProbeGroup, process: Process) -> int:
        """What the group's programs now see as `hit.generation`, or 0 while it is detached."""
        attachment = self._attachments.get((process, group))
        return attachment.generation if attachment else 0

    def found(self, group: ProbeGroup, process: Process) -> frozenset[Probe]:
        """The group's probes that have a place in this process."""
        attachment = self._attachments.get((process, group))
        return attachment.probes if attachment else frozenset()

    def hits(self, process: Process) -> dict[str, tuple[int, int]]:
        """By group, as of `count_costs`: all of them, and those that were single-stepped."""
        attachments = self._attachments.copy().items()
        return {
            g.name: (a.counts.hits, a.counts.stepped) for (p, g), a in attachments if p is process
        }

    def count_costs(self) -> None:
        """Brings `probe_seconds` up to now. A quiet group's is otherwise seconds behind."""
        self._tallies.append(counted := threading.Event())
        self._wake()
        counted.wait(_TALLY_SECONDS)

    def health(self, *groups: ProbeGroup) -> Health:
        for (_, group), failure in self._failures.copy().items():
            if group in groups:
                reason = f"The {group.name} probes could not be attached to a process ({failure})"
                return Health(State.DEGRADED, reason, "run with --verbose to see which")
        returns = (probe.at is At.RETURN for group in groups for probe in group.probes)
        if not self.trial.return_probes_safe and any(returns):
            return Health(
                State.DEGRADED,
                "Return probes crash processes under seccomp on this kernel, so they are off",
                "update the kernel to get call durations and error codes",
            )
        return Health()

    def stop(self) -> None:
        self._stopping = True
        self._wake()
        self._thread.join()
        self._finder.stop()
        self._releaser.shutdown()
        self._closer.shutdown()

    def _wake(self) -> None:
        self._has_news = True
        os.eventfd_write(self._changed, 1)

    def _run(self) -> None:
        try:
            self._serve()
        finally:  # Whatever ended it, no probe may stay with nobody to keep its budget.
            for pair in list(self._attachments):
                self._drop(pair)

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._changed, select.POLLIN)
        poller.register(self._alarms, select.POLLIN)
        while not self._stopping:
            milliseconds = None
            if self._checks:
                milliseconds = max(self._checks[0][0] - time.monotonic(), 0) * 1000
            if self._changed in dict(poller.poll(milliseconds)):
                os.eventfd_read(self._changed)
                if self._has_news:
                    self._has_news = False
                    self._follow_processes()
                self._follow_schedule()
            self._govern()
            while self._tallies:
                self._govern(self._by_number)
                self._tallies.popleft().set()

    def _follow_processes(self) -> None:
        wanted = [(p, g) for p in self._processes for g in self.groups if g.wanted(p)]
        for pair in self._searched.keys() - set(wanted):
            self._drop(pair)
            del self._searched[pair]
            self._failures.pop(pair, None)
            if search := self._searches.pop(pair, None):
                self._finder.cancel(search)
        for search in self._finder.finished():
            self._use(search)
            self._govern()
        for pair in wanted:
            files, searched = pair[0].files, self._searched.get(pair, [])
            if files is searched or pair in self._failures or pair in self._searches:
                continue
            self._searched[pair] = files
            seen = set(searched)
            self._searches[pair] = Search(*pair, [file for file in files if file not in seen])
            self._finder.start(self._searches[pair])

    def _follow_schedule(self) -> None:
        resting, changed = self._resting, []
        for (process, group), attachment in self._attachments.items():
            if group.purpose:
                may_rest = group.purpose in resting.get(process.job, Purpose.NONE)
                if may_rest != attachment.may_rest and attachment.budget.is_hot:
                    changed.append(attachment.number)
                attachment.may_rest = may_rest
        self._govern(changed)

    def _use(self, search: Search) -> None:
        pair = (search.process, search.group)
        try:
            if search.is_wanted:
                del self._searches[pair]
                if search.error:
                    raise search.error
                while search.found:
                    self._add_file(pair, *search.found.pop(0))
        except Exception as error:
            self._fail(pair, error)
        search.discard()

    def _add_file(self, pair: _Pair, file: ElfFile, sites: list[Site]) -> None:
        process, group = pair
        with ExitStack() as unused:
            unused.callback(file.close)
            attachment = self._attachments.get(pair)
            if attachment and any(file.identity == known.identity for known, _ in attachment.files):
                return
            if attachment and len(attachment.files) >= MOST_FILES:
                return
            self._check_descriptors(process.member, sites)
            if attachment is None:
                # A number of its own keeps out hits from an earlier attachment's lingering links.
                attachment = self._attachments[pair] = Attachment(
                    self._kernel,
                    process,
                    group,
                    next(self._numbers),
                    self._numbers,
                    self._releaser.submit,
                )
                self._by_number[attachment.number] = pair
                heapq.heappush(self._checks, (attachment.budget.next_check, attachment.number))
            unused.pop_all()
            attachment.add_file(file, sites)

    def _check_descriptors(self, pod: Member, sites: list[Site]) -> None:
        """A pod may have half of what the others leave, so there are always some for the next."""
        held: Counter[bool] = Counter()
        for owner, count in self._closer.waiting().items():
            held[owner == pod] += count
        for (process, _), attachment in self._attachments.items():
            held[process.pod == pod.pod and process.job == pod.job] += attachment.descriptors
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = held[True] + links.descriptors_for(sites, multi=self._kernel.multi_uprobes)
        if wanted > (limit - held[False]) // 2:
            raise OSError(errno.EMFILE, "its pod has used its share of the agent's open files")

    def _govern(self, also: Iterable[int] = ()) -> None:
        due, now = [*also, *(number.value for number in self._alarms.drain())], time.monotonic()
        while self._checks and self._checks[0][0] <= now:
            at, number = heapq.heappop(self._checks)
            # An alarm may have brought its check forward since.
            if (pair := self._by_number.get(number)) and (
                at == self._attachments[pair].budget.next_check
            ):
                due.append(number)
        for number in dict.fromkeys(due):
            if pair := self._by_number.get(number):
                attachment = self._attachments[pair]
                try:
                    self.probe_seconds[pair[1]] += attachment.govern(self.trial.hit_seconds)
                    heapq.heappush(self._checks, (attachment.budget.next_check, number))
                except Exception as error:
                    self._fail(pair, error)

    def _fail(self, pair: _Pair, error: Exception) -> None:
        process, group = pair
        self._drop(pair)
        if process.is_running():
            log.debug("The %s probes failed on pid %d", group.name, process.pid, exc_info=error)
            self._failures[pair] = getattr(error, "strerror", None) or type(error).__name__

    def _drop(self, pair: _Pair) -> None:
        if attachment := self._attachments.pop(pair, None):
            del self._by_number[attachment.number]
            self.probe_seconds[pair[1]] += attachment.take_cost(self.trial.hit_seconds)
            attachment.close(partial(self._closer.submit, pair[0].member))
