"""Loads threads.bpf.c once, with the parts of those collectors that are switched on."""

from collections.abc import Collection
from contextlib import ExitStack

from gpusleuth_agent.bpf.kernel import Kernel
from gpusleuth_agent.bpf.maps import possible_cpus
from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.runtime.health import Unavailable

# The programs that each needs, in the order of enum part.
_PARTS = {
    "scheduler": {"on_switch", "on_wakeup", "on_timer"},
    "io_wait": {"on_switch", "on_wakeup"},
    "throttling": {"on_switch", "on_wakeup"},
    "python_gil": {"on_switch", "on_wakeup"},
    "python_gc": {"on_timer"},
}


class ThreadHooks:
    def __init__(self, kernel: Kernel, resources: ExitStack, disabled: Collection[str]) -> None:
        self._kernel = kernel
        self._refusals: dict[str, Unavailable] = {}
        self._object: BpfObject | None = None
        if not (wanted := [name for name in _PARTS if name not in disabled]):
            return
        try:
            self._object = self._load(wanted, resources)
        except Unavailable:  # A part that this kernel refuses must fail alone.
            if accepted := list(filter(self._is_accepted, wanted)):
                self._object = self._load(accepted, resources)

    def _load(self, names: list[str], resources: ExitStack) -> BpfObject:
        needed = {program for name in names for program in _PARTS[name]}
        return self._kernel.load(
            __file__,
            resources,
            entries={"cpus": possible_cpus()},
            without=_PARTS["scheduler"] - needed,
            parts=sum(1 << bit for bit, name in enumerate(_PARTS) if name in names),
        )

    def _is_accepted(self, name: str) -> bool:
        try:
            with ExitStack() as trial:
                self._load([name], trial)
        except Unavailable as error:
            self._refusals[name] = error
        return name not in self._refusals

    def part(self, name: str) -> BpfObject:
        """For the collector of that name."""
        if name in self._refusals:
            raise self._refusals[name]
        assert self._object
        self._kernel.lent.append(self._object)
        return self._object
