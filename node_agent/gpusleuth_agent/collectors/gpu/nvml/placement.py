"""Works out which GPUs each watched process and each job uses."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gpusleuth_agent.collectors.gpu.nvml.driver import Gpu
from gpusleuth_agent.discovery import pid_namespace, procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.nvml_helper.protocol import Context
from gpusleuth_core.batches import SECOND_NS, JobId

_LINGER_NS = 10 * SECOND_NS  # An Xid can come after the process that it killed has gone.
_DEVICE_FILES_EVERY_NS = 2 * SECOND_NS


class Place(NamedTuple):
    gpu: Gpu
    instance: str | None = None

    @property
    def uuid(self) -> str:
        return self.instance or self.gpu.name


class Placement:
    def __init__(self) -> None:
        self.contexts: dict[Process, dict[Place, Context]] = {}
        # For processes that NVML names by pids which mean nothing here.
        self.guessed: dict[Process, list[Place]] = {}
        self.jobs: dict[JobId, dict[Place, int]] = {}  # With when it last used each.
        self._pids_match = pid_namespace.sees_host_pids()
        self._opened: dict[Process, set[int]] = {}
        self._guessed_at_ns = 0

    def update(self, gpus: list[Gpu], processes: Mapping[int, Process], now_ns: int) -> None:
        """A GPU that cannot be read keeps its last list of processes, and so its jobs."""
        found: defaultdict[Process, dict[Place, Context]] = defaultdict(dict)
        for gpu in gpus:
            for context in gpu.contexts:
                if process := processes.get(context.pid):
                    found[process][Place(gpu, context.instance)] = context
        self.contexts = dict(found)
        self._guess(gpus, processes, now_ns)
        before, self.jobs = self.jobs, {process.job: {} for process in processes.values()}
        for job, places in self.jobs.items():
            for place, used_ns in before.get(job, {}).items():
                if place.gpu in gpus and (place.gpu.is_silent or now_ns - used_ns < _LINGER_NS):
                    places[place] = used_ns
        for process, used in (*self.contexts.items(), *self.guessed.items()):
            self.jobs[process.job].update(dict.fromkeys(used, now_ns))

    def of(self, process: Process) -> list[Place]:
        """The one that holds most of its memory first."""
        if contexts := self.contexts.get(process):
            return sorted(contexts, key=lambda place: -(contexts[place].memory or 0))
        # CUDA opens every GPU that it may use, so several say nothing about the rank.
        guessed = self.guessed.get(process, [])
        return guessed if len(guessed) == 1 else []

    def _guess(self, gpus: list[Gpu], processes: Mapping[int, Process], now_ns: int) -> None:
        self._pids_match |= bool(self.contexts)  # Some drivers translate them.
        if self._pids_match:
            self.guessed = {}
        elif now_ns - self._guessed_at_ns < _DEVICE_FILES_EVERY_NS:
            self.guessed = {p: used for p, used in self.guessed.items() if p in processes.values()}
        else:
            self._guessed_at_ns = now_ns
            by_minor = {gpu.identity.minor: Place(gpu) for gpu in gpus if gpu.identity}
            before = self._opened
            self._opened = {p: _open_devices(p.pid) for p in processes.values() if p.is_rank}
            self.guessed = {
                process: places
                for process, minors in self._opened.items()
                # A device is opened a moment before NVML lists the context on it.
                if before.get(process)
                and (places := [by_minor[minor] for minor in minors if minor in by_minor])
            }


def _open_devices(pid: int) -> set[int]:
    return set(procfs.open_files(pid, r"/dev/nvidia([0-9]{1,3})"))
