"""What the agent lends its collectors."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gpusleuth_agent.bpf.kernel import Kernel
from gpusleuth_agent.bpf.threads import ThreadHooks
from gpusleuth_agent.discovery.processes import ProcessTable
from gpusleuth_agent.discovery.targets import Targets
from gpusleuth_agent.runtime.health import Unavailable
from gpusleuth_agent.runtime.sampler import Sampler
from gpusleuth_agent.runtime.switches import Switches
from gpusleuth_agent.uprobes.service import Uprobes
from gpusleuth_core.batches import JobId


@dataclass(frozen=True)
class Settings:
    node_name: str
    # Names of collectors, and of single probe groups, that are switched off.
    disabled: frozenset[str] = frozenset()
    # Where the node's own files are, for an agent that runs in a container.
    host_root: Path = Path("/")
    # Where on the node NVIDIA's driver is, if not in one of the usual places.
    driver_root: str = ""
    # Where faults of the devices that no job uses are reported. Empty for nowhere.
    namespace: str = ""


class Node:
    """`kernel`, `threads` and `uprobes` raise Unavailable where eBPF is, and the rest works."""

    def __init__(self, settings: Settings, targets: Targets, resources: ExitStack) -> None:
        self.settings = settings
        self.switches = Switches(settings.disabled)
        self.targets = targets
        self.processes = ProcessTable()
        self.sampler = Sampler()
        resources.callback(self.sampler.stop)
        self.stack_requests: dict[JobId, int] = {}  # Those of the last window's acknowledgements.
        self.gpus_in_use: set[str] | None = None  # The jobs', by PCI address, if NVML works.
        self._kernel: Kernel | Unavailable
        self._uprobes: Uprobes | Unavailable
        try:
            self._kernel = Kernel(resources, settings.host_root)
        except Unavailable as error:
            self._kernel = error
        try:
            self._uprobes = Uprobes(self.kernel, resources, self.switches)
        except Unavailable as error:
            self._uprobes = error
        self._threads: ThreadHooks | Unavailable
        try:
            self._threads = ThreadHooks(self.kernel, resources, settings.disabled)
        except Unavailable as error:
            self._threads = error

    @property
    def threads(self) -> ThreadHooks:
        if isinstance(self._threads, Unavailable):
            raise self._threads.with_traceback(None)
        return self._threads

    @property
    def kernel(self) -> Kernel:
        if isinstance(self._kernel, Unavailable):
            raise self._kernel.with_traceback(None)
        return self._kernel

    @property
    def uprobes(self) -> Uprobes:
        if isinstance(self._uprobes, Unavailable):
            raise self._uprobes.with_traceback(None)
        return self._uprobes
