"""The agent's foothold in the kernel: checks that eBPF can work here, and loads objects."""

import ctypes
import errno
import itertools
import os
import platform
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from gpusleuth_agent.bpf.libbpf import library
from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.health import Unavailable
from gpusleuth_core.batches import JobId

_HOST_PID_NAMESPACE = 0xEFFFFFFC
_CAP_SYS_ADMIN = 21
# The newest helpers that the programs call. They came in 5.15, and RHEL 9's "5.14" has them too.
_HELPERS = {"bpf_get_attach_cookie": 174, "bpf_task_pt_regs": 175}
_UPROBE_PROGRAM = 2  # enum bpf_prog_type
# Multi-uprobe links came in 6.6, but their filter by process was wrong until this release.
_MULTI_UPROBE_KERNEL = (6, 12)
_MOST_UNNOTICED_FORKS = 4096
_WINDOWS_PER_SWEEP = 4
_PRIVILEGES = "run it as root (with sudo), or in a privileged container"


class Watch(ctypes.Structure):
    _fields_ = (("owner", ctypes.c_uint32), ("job", ctypes.c_uint32))


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def check_support() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        here = f"{platform.system()} on {platform.machine()}"
        raise Unavailable(f"eBPF probes do not run on {here}", "use Linux on x86-64 or arm64")
    capabilities = re.search(rb"CapEff:\s+(\w+)", procfs.read(os.getpid(), "status"))
    if not (capabilities and int(capabilities[1], 16) >> _CAP_SYS_ADMIN & 1):
        raise Unavailable("gpusleuth lacks the privileges to load eBPF probes", _PRIVILEGES)
    if not os.path.exists("/sys/kernel/btf/vmlinux"):
        raise Unavailable("The kernel has no BTF", "use one built with CONFIG_DEBUG_INFO_BTF=y")
    # A negative answer is a refusal to be asked, which loading explains better.
    probe = library().libbpf_probe_bpf_helper
    if lacking := [name for name, id_ in _HELPERS.items() if not probe(_UPROBE_PROGRAM, id_, None)]:
        reason = f"Linux {platform.release()} lacks {' and '.join(lacking)}"
        raise Unavailable(reason, "use Linux 5.15 or later, or RHEL 9's kernel")


def is_locked_down(host_root: Path) -> bool:
    """In the mode that forbids reading kernel memory. Secure Boot's usual mode does no harm."""
    with suppress(OSError):
        return "[confidentiality]" in (host_root / "sys/kernel/security/lockdown").read_text()
    return False


class Kernel:
    def __init__(self, resources: ExitStack, host_root: Path = Path("/")) -> None:
        check_support()
        self._is_locked_down = is_locked_down(host_root)
        self.multi_uprobes = kernel_version() >= _MULTI_UPROBE_KERNEL
        namespace = os.stat("/proc/self/ns/pid").st_ino
        self._pid_namespace = 0 if namespace == _HOST_PID_NAMESPACE else namespace
        self.objects: list[BpfObject] = []
        self.lent: list[BpfObject] = []  # To the collector that is starting.
        self.is_tracing = False
        self.shared = self.load(Path(__file__).with_name("shared.py"), resources)
        self._watched = self.shared.map("watched", ctypes.c_uint32, Watch)
        self._written: dict[Process, int] = {}
        self._unaccounted: set[int] = set()
        self._job_numbers: dict[JobId, int] = {}
        self._windows = itertools.count()

    def load(
        self,
        module_file: str | Path,
        resources: ExitStack,
        *,
        entries: Mapping[str, int] | None = None,
        without: Collection[str] = (),
        parts: int = 0,
    ) -> BpfObject:
        """Loads the .bpf.c beside a module's `__file__`, resizing maps and omitting programs."""
        source = Path(module_file)
        try:
            loaded = BpfObject(source)
            resources.callback(loaded.close)
            loaded.load(
                shared=self.objects[0] if self.objects else None,
                pid_namespace=self._pid_namespace,
                multi_uprobes=self.multi_uprobes,
                entries=entries or {},
                without=without,
                parts=parts,
            )
            if self.is_tracing:
                loaded.attach_tracepoints()
        except OSError as error:
            if self._is_locked_down:
                reason = f"Kernel lockdown (confidentiality) forbids the {source.stem} probes"
                raise Unavailable(reason, "boot the node with lockdown=integrity") from error
            reason = f"The kernel refused the {source.stem} probes ({error.strerror})"
            refused = error.errno == errno.EPERM
            remedy = _PRIVILEGES if refused else "run `gpusleuth --verbose doctor` to see why"
            raise Unavailable(reason, remedy) from error
        self.objects.append(loaded)
        self.lent.append(loaded)
        resources.callback(self.objects.remove, loaded)
        return loaded

    def start_tracing(self) -> None:
        """Tracepoints run for the whole node, so they wait until there is something to watch."""
        if not self.is_tracing:
            self.is_tracing = True
            for loaded in self.objects:
                try:
                    loaded.attach_tracepoints()
                except OSError as error:
                    loaded.trouble = f"Its tracepoints could not be attached ({error.strerror})"

    def has_seen_reuse(self, process: Process) -> bool:
        """Whether a later process has had its pid, however briefly. See on_fork."""
        if (owner := self._written.get(process)) is None:
            return False
        watch = self._watched.get(process.pid)
        return watch is None or watch.owner != owner

    def watch_only(self, processes: Iterable[Process]) -> None:
        """Makes the `watched` map hold these processes' ranks, candidates and helpers."""
        owners = {
            process: (process.helper_of or process).pid
            for process in processes
            if process.is_candidate or process.helper_of
        }
        is_settled = owners == self._written and not self._unaccounted
        if next(self._windows) % _WINDOWS_PER_SWEEP and is_settled:
            return
        pids = {process.pid for process in owners}
        # An entry that the kernel made for a fork gets one window for the fork to be noticed,
        # unless a storm of forks is filling the map.
        present = {key.value for key in self._watched.all_keys()}
        unaccounted, stale = present - pids, self._unaccounted | {p.pid for p in self._written}
        if len(unaccounted) > _MOST_UNNOTICED_FORKS:
            stale = unaccounted
        for pid in unaccounted & stale:
            self._watched.discard(pid)
        self._unaccounted = unaccounted - stale
        numbers = self._job_numbers
        self._job_numbers = numbers = {p.job: numbers[p.job] for p in owners if p.job in numbers}
        written, self._written = self._written, {}
        for process, owner in owners.items():
            if process.job not in numbers:
                numbers[process.job] = max(numbers.values(), default=0) + 1
            with suppress(OSError):  # The map has filled again; the next window has another try.
                if written.get(process) != owner:
                    self._watched.put(process.pid, Watch(owner, numbers[process.job]))
                self._written[process] = owner
