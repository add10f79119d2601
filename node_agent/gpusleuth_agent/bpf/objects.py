"""One compiled .bpf.c in the kernel.

Nothing is pinned: every program, map and link is a descriptor of this process, so the kernel
removes them all when the process ends, however it ends.
"""

import ctypes
import platform
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

from gpusleuth_agent.bpf.libbpf import checked, library
from gpusleuth_agent.bpf.maps import Key, Map, Value
from gpusleuth_agent.bpf.rings import Ring

UPROBE_MULTI = 48  # enum bpf_attach_type
_SHARED_MAPS = ("watched", "gates", "alarms", "thread_waits")


class BpfObject:
    def __init__(self, source: Path) -> None:
        self._bpf = library()
        self._resources = ExitStack()
        path = source.with_name(f"{source.stem}.{platform.machine()}.bpf.o")
        self._handle = checked(self._bpf.bpf_object__open_file(bytes(path), None))
        self._resources.callback(self._bpf.bpf_object__close, self._handle)
        self.trouble = ""
        self.programs: dict[str, int] = {}
        program = None
        while program := self._bpf.bpf_object__next_program(self._handle, program):
            self.programs[self._bpf.bpf_program__name(program).decode()] = program

    def load(
        self,
        *,
        shared: "BpfObject | None",
        pid_namespace: int,
        multi_uprobes: bool,
        entries: Mapping[str, int],
        without: Collection[str],
        parts: int,
    ) -> None:
        """Loads the programs, and attaches none."""
        bpf = self._bpf
        settings = (ctypes.c_uint32 * 2)(pid_namespace, parts)
        checked(bpf.bpf_map__set_initial_value(self._map(".rodata.agent"), settings, 8))
        for name in _SHARED_MAPS:
            if shared and (own := bpf.bpf_object__find_map_by_name(self._handle, name.encode())):
                checked(bpf.bpf_map__reuse_fd(own, bpf.bpf_map__fd(shared._map(name))))
        for name, count in entries.items():
            checked(bpf.bpf_map__set_max_entries(self._map(name), count))
        for name in without:
            checked(bpf.bpf_program__set_autoload(self.programs.pop(name), False))
        tracepoints = []
        for program in self.programs.values():
            if bpf.bpf_program__section_name(program) != b"uprobe":
                tracepoints.append(program)
            elif multi_uprobes:
                checked(bpf.bpf_program__set_expected_attach_type(program, UPROBE_MULTI))
        checked(bpf.bpf_object__load(self._handle))
        self._tracepoints = tracepoints
        self._lost = self.map("lost", ctypes.c_uint32, ctypes.c_uint64)

    def attach_tracepoints(self) -> None:
        for program in self._tracepoints:
            link = checked(self._bpf.bpf_program__attach(program))
            self._resources.callback(self._bpf.bpf_link__destroy, link)

    def _map(self, name: str) -> int:
        return checked(self._bpf.bpf_object__find_map_by_name(self._handle, name.encode()))

    def map(self, name: str, key: type[Key], value: type[Value]) -> Map[Key, Value]:
        return Map(self._map(name), key, value)

    def ring(self, name: str, event: type[Value]) -> Ring[Value]:
        ring = Ring(self._map(name), event)
        self._resources.callback(ring.close)
        return ring

    def lost_events(self) -> int:
        count = self._lost.get(0)
        return count.value if count else 0

    def tracepoint_run_time_ns(self) -> int:
        """It grows only while the kernel's BPF statistics are on."""
        total = 0
        for program in self._tracepoints:
            info = Path(f"/proc/self/fdinfo/{self._bpf.bpf_program__fd(program)}").read_text()
            total += sum(map(int, re.findall(r"run_time_ns:\s+(\d+)", info)))
        return total

    def close(self) -> None:
        self._resources.close()
