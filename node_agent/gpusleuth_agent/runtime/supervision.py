"""Runs one collector so that it fails alone, and accounts for what it costs."""

import importlib
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State, Unavailable
from gpusleuth_agent.runtime.node import Node
from gpusleuth_core.batches import CollectorStatus

log = logging.getLogger(__name__)

_FAILURE_SHOWN_SECONDS = 60
_REPORT_IT = "run with --verbose and report the traceback"


class Supervised:
    def __init__(self, name: str, module: str, node: Node, resources: ExitStack) -> None:
        self.name = name
        self.collector: Collector | None = None
        self.objects: list[BpfObject] = []
        self.tracepoint_seconds = 0.0
        self.is_blind = False  # As of its last status.
        self._node = node
        self._cpu_seconds = 0.0
        self._failure: tuple[float, Health] | None = None
        self._absence = Health(State.ABSENT, "It is switched off", f"remove {name} from --disable")
        if name not in node.settings.disabled:
            self._start(module, resources)

    def _take_objects(self) -> list[BpfObject]:
        with suppress(Unavailable):
            kernel = self._node.kernel
            lent, kernel.lent = kernel.lent, []
            return lent
        return []

    def _start(self, module: str, resources: ExitStack) -> None:
        self._take_objects()
        try:
            with ExitStack() as own:
                self.collector = importlib.import_module(module).COLLECTOR(self._node, own)
                resources.enter_context(own.pop_all())
        except Unavailable as error:
            self._absence = error.health
        except Exception as error:
            log.debug("The %s collector did not start", self.name, exc_info=True)
            self._absence = Health(State.ABSENT, f"It failed to start ({error!r})", _REPORT_IT)
        with suppress(Unavailable):  # Without those that failed, and have been closed.
            self.objects = [
                each for each in self._take_objects() if each in self._node.kernel.objects
            ]

    def call(self, action: Callable[[Collector], None]) -> None:
        if self.collector is None:
            return
        start = time.thread_time()
        try:
            action(self.collector)
        except Exception as error:
            log.debug("The %s collector failed", self.name, exc_info=True)
            # Only the type: the text could hold one tenant's data, and every job sees the status.
            reason = f"It failed with {type(error).__name__}"
            self._failure = (time.monotonic(), Health(State.DEGRADED, reason, _REPORT_IT))
        self._cpu_seconds += time.thread_time() - start

    def status(self) -> CollectorStatus:
        status = CollectorStatus(name=self.name)
        health, self.is_blind = self._absence, False

        def ask(collector: Collector) -> None:
            nonlocal health
            health, self.is_blind = collector.health(), collector.is_blind()
            status.agent_cpu_seconds = self._cpu_seconds + collector.helper_cpu_seconds()
            status.probe_seconds = self.tracepoint_seconds + self._uprobe_seconds()
            status.lost_events = collector.lost_events() + sum(
                o.lost_events() for o in self.objects
            )

        self.call(ask)
        for trouble in filter(None, (loaded.trouble for loaded in self.objects)):
            health = Health(State.DEGRADED, trouble, "run `gpusleuth --verbose doctor` on the node")
            self.is_blind = True
        if self._failure and time.monotonic() - self._failure[0] < _FAILURE_SHOWN_SECONDS:
            health, self.is_blind = self._failure[1], True
        self.is_blind |= health.state is State.ABSENT
        status.state, status.reason, status.remedy = health
        return status

    def blindness_to(self, ranks: Iterable[Process]) -> Health | None:
        reasons = map(self.collector.blindness_to, ranks) if self.collector else ()
        return next(filter(None, reasons), None)

    def _uprobe_seconds(self) -> float:
        with suppress(Unavailable):
            costs = self._node.uprobes.probe_seconds.copy()
            return sum(seconds for group, seconds in costs.items() if group.bpf in self.objects)
        return 0.0
