"""Gives each job what concerns its own GPUs, and nothing that names another tenant."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from gpusleuth_agent.collectors.gpu.nvml.changes import Changes
from gpusleuth_agent.collectors.gpu.nvml.driver import Driver, Gpu
from gpusleuth_agent.collectors.gpu.nvml.placement import Place, Placement
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.neighbours import owner_of
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.nvml_helper.protocol import Context, Trouble
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.batches import JobId
from gpusleuth_core.kernel_events import pci_address
from gpusleuth_core.signals import Signal, declared_in
from gpusleuth_core.signals import gpu as signals
from gpusleuth_core.text import printable
from gpusleuth_core.xids import xid_meaning

_SIGNALS = {signal.name: signal for signal in declared_in(signals)}
_NEIGHBOURS_REPORTED = 5
_BUSY = 0.05


def _total(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else sum(filter(None, listed))


def _was_listed(gpu: Gpu) -> bool:
    return any(sample.contexts is not None for sample in gpu.fresh)


def _tell_of_loss(window: Window, gpu: Gpu) -> None:
    sink, needs_reset = window.unclaimed, gpu.trouble is Trouble.NEEDS_RESET
    if gpu.identity:
        sink.event(signals.IDENTITY, window.end_ns, gpu.name, pci=pci_address(gpu.identity.bus_id))
    sink.event(signals.LOST, window.end_ns, gpu.name, error=gpu.error, needs_reset=needs_reset)


class Reporter:
    def __init__(self, node: Node, placement: Placement) -> None:
        self._node = node
        self._placement = placement
        self._changes = Changes()
        self._silent: set[tuple[JobId, Gpu]] = set()
        self._broken: set[str] = set()  # So that each is told of once.

    def report(self, window: Window, driver: Driver) -> None:
        self._changes.begin_window(window.end_ns)
        was_silent, self._silent = self._silent, set()
        for job, places in self._placement.jobs.items():
            if driver.stuck_call and self._changes.is_due(job, signals.UNRESPONSIVE.name, ""):
                window.job(job).event(signals.UNRESPONSIVE, window.end_ns, call=driver.stuck_call)
            for gpu in dict.fromkeys(place.gpu for place in places):
                if gpu.is_silent:
                    self._silent.add((job, gpu))
                elif (job, gpu) in was_silent:
                    self._changes.forget(job, gpu.name)
                self._state(window, job, gpu)
                self._samples(window, job, gpu, {p.instance for p in places if p.gpu is gpu})
            # Where the job's own pids are not recognised, it would be its own neighbour.
            for place in () if self._placement.guessed else places:
                if _was_listed(place.gpu):
                    self._sharing(window, job, place)
        for rank in window.ranks:
            self._rank(window, rank)
        self._unused(window, driver)

    def _unused(self, window: Window, driver: Driver) -> None:
        used = {place.gpu for places in self._placement.jobs.values() for place in places}
        self._node.gpus_in_use = {pci_address(gpu.identity.bus_id) for gpu in used if gpu.identity}
        for gpu in (gpu for gpu in driver.gpus if not gpu.unread):
            if gpu.trouble not in (Trouble.LOST, Trouble.NEEDS_RESET):
                self._broken.discard(gpu.name)
            elif gpu.name not in self._broken:
                self._broken.add(gpu.name)
                if gpu not in used:
                    _tell_of_loss(window, gpu)

    def _state(self, window: Window, job: JobId, gpu: Gpu) -> None:
        def repeat(signal: Signal, **details: object) -> None:
            if self._changes.is_due(job, signal.name, gpu.name):
                window.job(job).event(signal, window.end_ns, gpu.name, **details)

        if (known := gpu.identity) and self._changes.is_due(job, signals.IDENTITY.name, gpu.name):
            details = {"model": known.model, "index": known.index, "pci": pci_address(known.bus_id)}
            window.job(job).event(signals.IDENTITY, window.end_ns, gpu.name, **details, mig=gpu.mig)
        if gpu.trouble in (Trouble.LOST, Trouble.NEEDS_RESET):
            repeat(signals.LOST, error=gpu.error, needs_reset=gpu.trouble is Trouble.NEEDS_RESET)
        if gpu.stuck_call:
            repeat(signals.UNRESPONSIVE, call=gpu.stuck_call)
        if gpu.is_silent or gpu.fresh:
            answering = [(signals.ANSWERING, not gpu.is_silent)]
            self._changes.readings(job, window.job(job), gpu.name, answering)

    def _samples(self, window: Window, job: JobId, gpu: Gpu, instances: set[str | None]) -> None:
        sink = window.job(job)
        for sample in gpu.fresh:
            for place, values in sample.values.items():
                if not place or place in instances:
                    named = [(_SIGNALS[name], value) for name, value in values.items()]
                    self._changes.readings(job, sink, place or gpu.name, named)
        xids = [
            xid
            for sample in gpu.fresh
            for xid in sample.xids
            if not xid.instances or instances.intersection(xid.instances)
        ]
        for number, count in Counter(xid.xid for xid in xids).items() if xids else ():
            at_ns = next(xid.at_ns for xid in xids if xid.xid == number)
            # NVML gives only the number. For an Xid that can be harmless, the kernel's log decides.
            hardware = xid_meaning(number, fatal=False).verdict.hardware
            window.job(job).event(
                signals.XID, at_ns, gpu.name, xid=number, hardware=hardware, count=count
            )

    def _sharing(self, window: Window, job: JobId, place: Place) -> None:
        here = [context for context in place.gpu.contexts if context.instance == place.instance]
        watched = self._node.processes.by_pid
        own = {c.pid for c in here if c.pid in watched and watched[c.pid].job == job}
        others = [
            context
            for context in here
            # The driver lists a process until it has freed its memory, which can take seconds.
            if context.pid not in own and procfs.stat(context.pid)
        ]
        measured = any(context.utilization is not None for context in here)
        values = (
            (signals.OWN_PROCESSES, sum(context.pid in own for context in here)),
            (signals.NEIGHBOURS, len(others)),
            (signals.NEIGHBOUR_MEMORY, _total(context.memory for context in others)),
            (
                signals.NEIGHBOUR_UTILIZATION,
                _total(c.utilization for c in others) if measured else None,
            ),
        )
        self._changes.readings(job, window.job(job), place.uuid, values)
        others.sort(key=lambda context: (context.utilization or 0, context.memory or 0))
        for context in others[::-1][:_NEIGHBOURS_REPORTED]:
            self._neighbour(window, job, place, context)

    def _neighbour(self, window: Window, job: JobId, place: Place, context: Context) -> None:
        busy = (context.utilization or 0) > _BUSY
        if not self._changes.is_due(job, signals.NEIGHBOUR.name, place.uuid, context.pid, busy):
            return
        details: dict[str, object] = {"utilization": context.utilization, "memory": context.memory}
        if self._node.targets.may_name(job, context.pid):
            command = procfs.read(context.pid, "comm").strip().decode(errors="replace")
            owner = owner_of(context.pid, self._node.settings.host_root == Path("/"))
            details.update(pid=context.pid, process=printable(command), owner=owner.strip())
        window.job(job).event(signals.NEIGHBOUR, window.end_ns, place.uuid, **details)

    def _rank(self, window: Window, rank: Process) -> None:
        sink = window.rank(rank)
        for place in self._placement.of(rank):
            sink.reading(signals.IN_USE, 1, place.gpu.name)
            if place.instance:
                sink.reading(signals.MIG_IN_USE, 1, place.instance)
            context = self._placement.contexts.get(rank, {}).get(place)
            if context and _was_listed(place.gpu):
                values = (
                    (signals.PROCESS_MEMORY, context.memory),
                    (signals.PROCESS_UTILIZATION, context.utilization),
                )
                self._changes.readings(rank, sink, place.uuid, values)
