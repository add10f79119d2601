"""Opens NVML while there is a job to watch, and says how well it sees."""

import time
from contextlib import ExitStack

from gpusleuth_agent.collectors.gpu.nvml import library
from gpusleuth_agent.collectors.gpu.nvml.driver import RETRY_SECONDS, Driver
from gpusleuth_agent.collectors.gpu.nvml.placement import Placement
from gpusleuth_agent.collectors.gpu.nvml.reporting import Reporter
from gpusleuth_agent.discovery.pid_namespace import SHARE_HOST_PIDS
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.nvml_helper.protocol import Request, Trouble
from gpusleuth_agent.runtime.collector import Collector
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window

IDLE_SECONDS = 10.0
_FIRST_ANSWER_SECONDS = 5.0
_SAMPLE_AFTER_NS = 350_000_000  # Late in the window, so that what it sends is fresh.
_CHECK_GPU = "look for Xids with `dmesg | gpusleuth xid -`, and drain the node if it lasts"
_CHECK_ACCESS = "check that nvidia-smi works on the node and that the agent may open /dev/nvidia*"


class NvmlCollector(Collector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._node = node
        self._driver: Driver | None = None
        self._placement = Placement()
        self._reporter = Reporter(node, self._placement)
        self._open_wanted = False
        self._opened_at = self._busy_at = time.monotonic()
        resources.callback(self._close)
        self._open()
        if self._driver:
            self._driver.wait_for_first_answers(_FIRST_ANSWER_SECONDS)

    def _open(self) -> None:
        self._open_wanted = False
        self._opened_at = self._busy_at = time.monotonic()
        settings = self._node.settings
        if path := library.find_library(settings.host_root, settings.driver_root):
            self._driver = self._driver or Driver(path)
            self._driver.library = path
            self._driver.open()

    def _close(self) -> None:
        if self._driver:
            self._driver.close(patience=0.5)

    def watch(self, process: Process) -> None:
        # Also where there was no driver: the GPU Operator installs it after the agent has started.
        self._open_wanted = not (self._driver and self._driver.is_open)

    def collect(self, window: Window) -> None:
        now = time.monotonic()
        if now - self._opened_at < RETRY_SECONDS:
            should_open = self._open_wanted and not (self._driver and self._driver.failure)
        else:
            is_open = self._driver and self._driver.is_open
            should_open = self._open_wanted or (bool(window.processes) and not is_open)
        if should_open:
            self._open()
        if not (driver := self._driver):
            return
        driver.update()
        self._node.gpus_in_use = None if driver.failure else set()
        if not driver.is_open:
            return
        if window.processes:
            self._busy_at = now
        elif now - self._busy_at > IDLE_SECONDS:
            driver.close()
            return
        processes = window.processes | self._node.processes.by_pid
        self._placement.update(driver.gpus, processes, window.end_ns)
        wanted = {place.gpu.name for places in self._placement.jobs.values() for place in places}
        driver.request(Request(window.end_ns + _SAMPLE_AFTER_NS, frozenset(wanted)))
        for process, contexts in self._placement.contexts.items():
            # Holding a context is not enough: launchers and loader workers often do.
            if not process.helper_of and any(context.utilization for context in contexts.values()):
                process.saw_work()
        self._reporter.report(window, driver)

    def health(self) -> Health:
        if not (driver := self._driver):
            root = self._node.settings.host_root / self._node.settings.driver_root.lstrip("/")
            remedy = "on a GPU node, install NVIDIA's driver or point --host-root at the node's /"
            return Health(State.ABSENT, f"There is no {library.NAME} under {root}", remedy)
        if driver.failure:
            state = State.DEGRADED if driver.gpus else State.ABSENT
            return Health(state, f"NVML did not start ({driver.failure})", _CHECK_ACCESS)
        problems = self._problems(driver)
        if not problems:
            return Health()
        return Health(State.DEGRADED, "; ".join(reason for reason, _ in problems), problems[0][1])

    def is_blind(self) -> bool:
        return bool(self._driver and self._driver.failure)

    def _problems(self, driver: Driver) -> list[tuple[str, str]]:
        problems = []
        if driver.stuck_call:
            problems.append((f"NVML is stuck in {driver.stuck_call}", _CHECK_GPU))
        for gpu in driver.gpus:
            if gpu.stuck_call:
                problems.append((f"{gpu.name} does not answer {gpu.stuck_call}", _CHECK_GPU))
            elif gpu.trouble:
                remedy = _CHECK_ACCESS if gpu.trouble is Trouble.UNREADABLE else _CHECK_GPU
                problems.append((f"{gpu.name} is {gpu.trouble} ({gpu.error})", remedy))
            elif gpu.unread and gpu.identity and not (driver.stuck_call or driver.crashes):
                problems.append((f"{gpu.name} has not answered since NVML restarted", _CHECK_GPU))
        if driver.crashes:
            problems.append(
                ("The process that reads NVML crashed", "run with --verbose to see why")
            )
        if not (problems or driver.has_answered):
            problems.append(("NVML has not answered yet", "keep nvidia-persistenced running"))
        if self._placement.guessed:
            reason = "NVML's pids are the host's, so use per process and sharing are missing"
            problems.append((reason, SHARE_HOST_PIDS))
        return problems

    def helper_cpu_seconds(self) -> float:
        return self._driver.cpu_seconds if self._driver else 0.0
