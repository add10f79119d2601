"""How a collector says which functions to probe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gpusleuth_agent.bpf.objects import BpfObject
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.uprobes.budget import CYCLE_SECONDS
from gpusleuth_agent.uprobes.schedule import Purpose


class At(Enum):
    ENTRY = auto()
    # Near the entry, on an instruction that is cheap to probe. The arguments may be gone by then.
    START = auto()
    # On each of the function's `ret` instructions and tail calls. The stack is left alone, so this
    # is safe where exceptions or coroutines may pass. A call that throws is not seen to end.
    EXITS = auto()
    # A kernel return probe, which rewrites the return address and would crash a C++ exception that
    # unwinds through it. Only for plain C interfaces. Skipped where the trial finds it unsafe.
    RETURN = auto()
    # A statically defined tracepoint; `symbol` is "provider:name".
    USDT = auto()


@dataclass(frozen=True)
class Probe:
    program: str
    symbol: str  # A trailing * matches any rest, for C++ signatures that change between releases.
    at: At = At.ENTRY
    tag: int = 0  # The program sees it as `hit.tag`. It has 24 bits.


def always(process: Process) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class ProbeGroup:
    """Probes that come and go together. A symbol that a file lacks is skipped."""

    name: str
    bpf: BpfObject
    files: str  # A regular expression for the start of a mapped file's name.
    probes: Sequence[Probe]
    budget: float  # The share of one process's time that hits may cost, in the long run.
    shortest_exposure: float = 0.01  # Seconds for which it must stay attached to learn anything.
    in_program: bool = False  # Also look in the executable, for libraries linked statically.
    wanted: Callable[[Process], bool] = always
    # While it is too hot to stay, the least seconds from one look to the next. Each look costs the
    # agent about a millisecond, so a group that diagnosis needs in no hurry takes fewer and longer.
    cycle: float = CYCLE_SECONDS
    purpose: Purpose = Purpose.NONE  # With one, it rests while the job is healthy, if it is hot.
