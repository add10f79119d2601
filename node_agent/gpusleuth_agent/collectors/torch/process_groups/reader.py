"""Finds one process's recorders as they appear, and reads its groups from them."""

from collections.abc import Callable
from typing import NamedTuple

from gpusleuth_agent.collectors.torch.process_groups.containers import (
    STRING_SIZE,
    WORD,
    Memory,
    Unreadable,
    require,
    words,
)
from gpusleuth_agent.collectors.torch.process_groups.recorder import is_enabled, recognise
from gpusleuth_agent.collectors.torch.process_groups.symbols import Variables
from gpusleuth_agent.collectors.torch.process_groups.tracker import TooManyGroups, Tracker
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_core.batches import ProcessGroup
from gpusleuth_core.validation import GROUPS_LIMIT

_MOST_BACKENDS = 16
_MOST_RECORDERS = 4  # Of NCCL's backends, which are three, and ProcessGroupNCCL's own.
_ATTEMPTS = 3
_FAILURES_TO_COMPLAIN = 4  # Reads in a row. One can fail because the job was writing.


def _degraded(reason: str, remedy: str) -> Health:
    return Health(State.DEGRADED, f"A job's process groups are not read ({reason})", remedy)


SWITCHED_OFF = _degraded(
    "PyTorch's Flight Recorder is off",
    "set TORCH_FR_BUFFER_SIZE=2000 in the job (TORCH_NCCL_TRACE_BUFFER_SIZE before PyTorch 2.8)",
)
NO_SYMBOLS = _degraded(
    "its libtorch_cuda has no symbol for Flight Recorder",
    "use a build of PyTorch 2.6 or later that keeps its symbol table, as the official wheels do",
)
UNKNOWN_LAYOUT = _degraded(
    "its Flight Recorder has an unknown layout", "report the job's release of PyTorch"
)
UNWATCHED = _degraded(
    "PyTorch runs no watchdog, so it does not note what has finished",
    "remove TORCH_NCCL_BLOCKING_WAIT from the job",
)
UNTRACKED_BATCHES = _degraded(
    "it sends and receives, which PyTorch 2.15 may mark as finished too soon",
    "use another release, or set TORCH_DIST_USE_NCCL2=0 in the job",
)
TOO_MANY = _degraded(f"a rank is in over {GROUPS_LIMIT}", "destroy the groups that it does not use")
FORBIDDEN = _degraded("its memory may not be read", "give the agent CAP_SYS_PTRACE")


class Result(NamedTuple):
    groups: list[ProcessGroup]
    health: Health


class Reader:
    """Every method can block."""

    def __init__(self, memory: Memory, variables: Variables, forked_ns: int = 0) -> None:
        """A fork holds a copy of what its parent recorded up to `forked_ns`, in Unix time."""
        self._memory, self._variables, self._forked_ns = memory, variables, forked_ns
        self._trackers: dict[int, Tracker] = {}
        self._backends: dict[int, bool] = {}  # Each recorder's address, and whether it is hooked.
        self._heads = b""
        self._is_off = False
        self._failures = 0

    @property
    def is_crowded(self) -> bool:
        return any(tracker.is_crowded for tracker in self._trackers.values())

    def keep_up(self) -> None:
        """Between two reads, so that the ring loses nothing."""
        self._attempt(lambda: Result([], Health()))

    def read(self, follows_last: bool) -> Result:
        """`follows_last` says that the last read was for the window before."""
        follows_last &= not self._failures

        def report() -> Result:
            trackers = [t for t in self._trackers.values() if t.latest_ns > self._forked_ns]
            groups = [g for t in trackers for g in t.report(follows_last, len(trackers) > 1)]
            if len(groups) > GROUPS_LIMIT:
                raise TooManyGroups
            # Its other groups alone would make a rank that waits for a peer seem to wait for none.
            if self._variables.has_hasty_hook and any(t.has_hooked_transfers for t in trackers):
                return Result([], UNTRACKED_BATCHES)
            if any(tracker.is_unwatched for tracker in trackers):
                return Result(groups, UNWATCHED)
            return Result(groups, SWITCHED_OFF if self._is_off else Health())

        if not (self._variables.instance or self._variables.registry):
            return Result([], NO_SYMBOLS)
        result = self._attempt(report)
        self._failures = self._failures + 1 if result is None else 0
        is_lasting = self._failures >= _FAILURES_TO_COMPLAIN
        return result or Result([], UNKNOWN_LAYOUT if is_lasting else Health())

    def _attempt(self, report: Callable[[], Result]) -> Result | None:
        for _ in range(_ATTEMPTS):
            try:
                self._find_recorders()
                for tracker in self._trackers.values():
                    tracker.poll()
                return report()
            except Unreadable:
                continue
            except TooManyGroups:
                return Result([], TOO_MANY)
            except PermissionError:
                return Result([], FORBIDDEN)
        return None

    def _find_recorders(self) -> None:
        instance, registry, _ = self._variables
        ranges = [(instance, WORD)] if instance else []
        ranges += [(registry, 4 * WORD)] if registry else []
        if (heads := self._memory.gather(ranges)) != self._heads:
            backends = {words(heads, 0, 1)[0]: False} if instance else {}
            items = self._memory.unordered_map_items(
                registry or 0, STRING_SIZE + WORD, _MOST_BACKENDS
            )
            for address, data in items if registry else ():
                if self._memory.string(address, data[:STRING_SIZE]).startswith(b"nccl"):
                    [recorder] = words(data, STRING_SIZE, 1)
                    require(recorder)  # Else it is being made.
                    backends[recorder] = True
            require(len(backends) <= _MOST_RECORDERS)
            self._backends, self._heads = backends, bytes(heads)
            self._trackers = {at: t for at, t in self._trackers.items() if at in backends}
        self._is_off = False
        for address, is_hooked in self._backends.items():
            if not address or address in self._trackers:
                continue
            if not is_enabled(self._memory, address):
                self._is_off = True
            elif found := recognise(self._memory, address):
                self._trackers[address] = Tracker(found, is_hooked)
