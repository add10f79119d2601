"""The agent's loop: twice a second, find the processes, ask each collector, make the batches."""

import gc
import itertools
import logging
import resource
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from operator import methodcaller
from typing import Self

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.discovery.targets import Targets
from gpusleuth_agent.runtime.catalog import collector_modules
from gpusleuth_agent.runtime.health import State, Unavailable
from gpusleuth_agent.runtime.idle_faults import IdleFaults
from gpusleuth_agent.runtime.needs import needed_by
from gpusleuth_agent.runtime.node import Node, Settings
from gpusleuth_agent.runtime.supervision import Supervised
from gpusleuth_agent.runtime.tracepoint_costs import TracepointCosts
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.schedule import Schedule
from gpusleuth_core.batches import SECOND_NS, TICK_NS, CollectorStatus, FeatureBatch, JobId
from gpusleuth_core.errors import BadInput
from gpusleuth_core.heap import give_back

log = logging.getLogger(__name__)

WINDOW_NS = SECOND_NS // 2
_WINDOWS_PER_CHECKUP, _WINDOWS_PER_STATUS = 4, 20


def _last_whole_tick() -> int:
    return time.monotonic_ns() // TICK_NS * TICK_NS


def _prepare_process() -> None:
    # Before Linux 6.12 a CUDA rank's probes take some 700 descriptors, and 1,024 is a usual limit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # The loop gives up the GIL at each system call, and a thread that is busy with a pod's files
    # would keep it for 5 ms each time.
    sys.setswitchinterval(0.0005)
    # A window makes thousands of objects, which are freed with it and need no collection.
    gc.set_threshold(10_000)


class Agent:
    def __init__(self, settings: Settings, targets: Targets) -> None:
        names = collector_modules()
        for switch in sorted(settings.disabled):
            if switch.partition(".")[0] not in names:
                raise BadInput(f"No collector is named {switch!r}; choose from {', '.join(names)}.")
        with ExitStack() as resources:
            self.node = Node(settings, targets, resources)
            self.collectors = [Supervised(*each, self.node, resources) for each in names.items()]
            self._costs = TracepointCosts(self.collectors)
            resources.callback(self._costs.close)
            with suppress(Unavailable):
                # Before the collectors close the programs that its thread attaches.
                resources.callback(self.node.uprobes.stop)
                self._check_group_switches(settings.disabled)
            self._resources = resources.pop_all()
        self._idle_faults = IdleFaults(settings.namespace, settings.node_name)
        self._schedule = Schedule()
        self._run = secrets.token_hex(8)
        self._sequence = itertools.count(1)
        self._windows = itertools.count()
        self._candidates: list[Process] = []
        self.latest_statuses: list[CollectorStatus] = []  # For other threads.
        self._reported: dict[str, tuple[str, str]] = {}
        self._start_ns = _last_whole_tick()

    def _check_group_switches(self, disabled: frozenset[str]) -> None:
        running = {collector.name for collector in self.collectors if collector.collector}
        offered = self.node.switches.parts
        for switch in sorted(disabled.difference(offered)):
            if switch.partition(".")[0] in running:
                names = ", ".join(name for name in offered if "." in name)
                raise BadInput(f"No probe group is named {switch!r}; choose from {names}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def require_ebpf(self) -> None:
        """Raises Unavailable where no step could ever be measured."""
        _ = self.node.uprobes

    def statuses(self) -> list[CollectorStatus]:
        return [collector.status() for collector in self.collectors]

    def windows(self, stop: threading.Event) -> Iterator[list[FeatureBatch]]:
        """Each window's batches, one per job, ending with the window in which `stop` is set."""
        _prepare_process()  # No sooner: a job that `run` starts must not inherit the limit.
        self._start_ns = _last_whole_tick()
        self._find_processes()
        self._follow_processes()
        while not stop.is_set():
            stop.wait((self._start_ns + WINDOW_NS - time.monotonic_ns()) / SECOND_NS)
            # Finish the tick in progress, so that the last window holds everything up to the stop.
            time.sleep((is_last := stop.is_set()) * TICK_NS / SECOND_NS)
            batches = self._close_window()
            for batch in batches:
                batch.is_last = is_last
            yield batches

    def _close_window(self) -> list[FeatureBatch]:
        end_ns = max(_last_whole_tick(), self._start_ns + TICK_NS)
        window, self._start_ns = Window(self._start_ns, end_ns, self._candidates), end_ns
        jobs = {process.job for process in self.node.processes.by_pid.values()}
        # Before collecting, so that whatever is found gone has left its last events to collect.
        self._find_processes()
        self._tell_collectors("collect", window)
        self.node.sampler.supervise()
        self._disown_reused_pids(window)
        self._schedule_probes(window)
        if jobs:
            self._costs.update()
        else:
            self._costs.close()
        if (number := next(self._windows)) % _WINDOWS_PER_STATUS == 0:
            give_back()
        statuses = self._due_statuses(number)
        batches = [window.batch(job) for job in sorted(jobs)] + self._idle_faults.batches(window)
        for batch in batches:
            batch.node, batch.agent_run = self.node.settings.node_name, self._run
            batch.sequence = next(self._sequence)
            batch.collectors.extend(statuses)
            batch.blind.extend(self._blind_for(JobId.of(batch), window))
        self._follow_processes()
        return batches

    def _schedule_probes(self, window: Window) -> None:
        steps = {rank: window.rank(rank).steps for rank in window.ranks}
        with suppress(Unavailable):
            now = window.end_ns / SECOND_NS
            self.node.uprobes.rest(self._schedule.resting(steps, now, time.time()))

    def _blind_for(self, job: JobId, window: Window) -> Iterator[CollectorStatus]:
        ranks = [rank for rank in window.ranks if rank.job == job]
        needed = needed_by(ranks, self.node.settings.host_root)
        for collector, status in zip(self.collectors, self.latest_statuses, strict=True):
            if collector.name not in needed:
                continue
            if why := status if collector.is_blind else collector.blindness_to(ranks):
                yield CollectorStatus(name=status.name, reason=why.reason, remedy=why.remedy)

    def _disown_reused_pids(self, window: Window) -> None:
        for rank in window.ranks:
            if self.node.processes.by_pid.get(rank.pid) is not rank and not rank.is_running():
                is_reused = procfs.stat(rank.pid) is not None
                with suppress(Unavailable):
                    is_reused |= self.node.kernel.has_seen_reuse(rank)
                if is_reused:
                    window.disown(rank)

    def _tell_collectors(self, method: str, argument: object) -> None:
        for collector in self.collectors:
            collector.call(methodcaller(method, argument))

    def _find_processes(self) -> None:
        self.node.processes.refresh(self.node.targets.members())

    def _follow_processes(self) -> None:
        processes = self.node.processes
        before, self._candidates = set(self._candidates), processes.candidates()
        with suppress(Unavailable):
            if processes.by_pid:
                self.node.kernel.start_tracing()
        for process in before.difference(self._candidates):
            self._tell_collectors("forget", process)
        for process in self._candidates:
            if process not in before:
                self._tell_collectors("watch", process)
        with suppress(Unavailable):
            self.node.kernel.watch_only(processes.by_pid.values())
            self.node.uprobes.watch_only(self._candidates)

    def _due_statuses(self, window: int) -> list[CollectorStatus]:
        if window % _WINDOWS_PER_CHECKUP:
            return []
        statuses = self.latest_statuses = self.statuses()
        changed = [s for s in statuses if self._reported.get(s.name) != (s.state, s.reason)]
        for status in changed:
            if status.state != State.WORKING and status.name not in self.node.settings.disabled:
                # A node with no GPU lacks several things, which matters only once it has a job.
                is_harmless = status.state == State.ABSENT and not self.node.processes.by_pid
                level = logging.INFO if is_harmless else logging.WARNING
                log.log(
                    level, "The %s collector is %s: %s.", status.name, status.state, status.reason
                )
            self._reported[status.name] = (status.state, status.reason)
        return statuses if window % _WINDOWS_PER_STATUS == 0 else changed
