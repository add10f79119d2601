"""The CUDA functions that are probed, in groups that share a budget."""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from gpusleuth_agent.uprobes.budget import CYCLE_SECONDS
from gpusleuth_agent.uprobes.schedule import Purpose


class Tally(IntEnum):
    """Which of a process's counters a call goes to. The copies follow enum cudaMemcpyKind."""

    HOST_TO_HOST = 0
    HOST_TO_DEVICE = auto()
    DEVICE_TO_HOST = auto()
    DEVICE_TO_DEVICE = auto()
    ANY_DIRECTION = auto()
    KERNEL = auto()
    GRAPH = auto()
    SYNC = auto()
    POLL = auto()
    DEVICE = auto()
    PINNED = auto()
    MANAGED = auto()
    POOL = auto()
    FREE = auto()
    LOOKUP = auto()


class Shape(IntEnum):
    """Where the arguments say how many bytes, and which way: enum shape in collector.bpf.c."""

    NONE = 0
    ALLOCATION = auto()
    PITCHED_ALLOCATION = auto()
    COPY = auto()
    COPY_WITH_KIND = auto()
    PEER_COPY = auto()
    COPY_2D = auto()
    DESCRIBED_COPY_2D = auto()


class Clock(IntEnum):
    """Which timeline takes the time inside a call."""

    SYNC = 0
    COPY = auto()
    ALLOCATION = auto()
    NONE = auto()


class Function(NamedTuple):
    symbol: str
    tally: Tally
    shape: Shape

    @property
    def is_runtime(self) -> bool:
        return self.symbol.startswith("cuda")


class Part(NamedTuple):
    """One probe group, named cuda.<name>."""

    name: str
    budget: float
    shortest_exposure: float
    functions: list[Function]
    clock: Clock = Clock.NONE
    sees_returns: bool = True
    cycle: float = CYCLE_SECONDS
    purpose: Purpose = Purpose.NONE


def _functions(symbols: str, tally: Tally, shape: Shape = Shape.NONE) -> Iterator[Function]:
    """In `symbols`, name/suffix also stands for the twin that uses a per-thread default stream."""
    for word in symbols.split():
        name, _, suffix = word.partition("/")
        yield Function(name, tally, shape)
        if suffix:
            yield Function(f"{name}_{suffix}", tally, shape)


# The code that nvcc writes for <<<…>>> may call __cudaLaunchKernel. It goes on to one of these.
_LAUNCHES = _functions(
    "cudaLaunchKernel/ptsz cudaLaunchKernelExC/ptsz cudaLaunchCooperativeKernel/ptsz "
    "cuLaunchKernel/ptsz cuLaunchKernelEx/ptsz cuLaunchCooperativeKernel/ptsz",
    Tally.KERNEL,
)
_GRAPHS = _functions("cudaGraphLaunch/ptsz cuGraphLaunch/ptsz", Tally.GRAPH)
_WAITS = _functions(
    "cudaStreamSynchronize/ptsz cudaEventSynchronize cudaDeviceSynchronize "
    "cuStreamSynchronize/ptsz cuEventSynchronize cuCtxSynchronize cuCtxSynchronize_v2",
    Tally.SYNC,
)
_POLLS = _functions(
    "cudaStreamQuery/ptsz cudaEventQuery cuStreamQuery/ptsz cuEventQuery", Tally.POLL
)
_COPIES = [
    *_functions("cudaMemcpy/ptds cudaMemcpyAsync/ptsz", Tally.ANY_DIRECTION, Shape.COPY_WITH_KIND),
    *_functions("cudaMemcpy2D/ptds cudaMemcpy2DAsync/ptsz", Tally.ANY_DIRECTION, Shape.COPY_2D),
    *_functions("cuMemcpy/ptds cuMemcpyAsync/ptsz", Tally.ANY_DIRECTION, Shape.COPY),
    *_functions("cuMemcpyHtoD_v2/ptds cuMemcpyHtoDAsync_v2/ptsz", Tally.HOST_TO_DEVICE, Shape.COPY),
    *_functions("cuMemcpyDtoH_v2/ptds cuMemcpyDtoHAsync_v2/ptsz", Tally.DEVICE_TO_HOST, Shape.COPY),
    *_functions(
        "cuMemcpyDtoD_v2/ptds cuMemcpyDtoDAsync_v2/ptsz", Tally.DEVICE_TO_DEVICE, Shape.COPY
    ),
    *_functions(
        "cudaMemcpyPeer cudaMemcpyPeerAsync cuMemcpyPeer/ptds cuMemcpyPeerAsync/ptsz",
        Tally.DEVICE_TO_DEVICE,
        Shape.PEER_COPY,
    ),
    *_functions(
        "cuMemcpy2D_v2/ptds cuMemcpy2DUnaligned_v2/ptds cuMemcpy2DAsync_v2/ptsz",
        Tally.ANY_DIRECTION,
        Shape.DESCRIBED_COPY_2D,
    ),
]
_MEMORY = [
    *_functions("cudaMalloc cuMemAlloc_v2 cuMemCreate", Tally.DEVICE, Shape.ALLOCATION),
    *_functions("cudaMallocPitch cuMemAllocPitch_v2", Tally.DEVICE, Shape.PITCHED_ALLOCATION),
    *_functions("cudaMallocManaged cuMemAllocManaged", Tally.MANAGED, Shape.ALLOCATION),
    *_functions(
        "cudaMallocHost cudaHostAlloc cuMemAllocHost_v2 cuMemHostAlloc",
        Tally.PINNED,
        Shape.ALLOCATION,
    ),
    *_functions("cudaFree cudaFreeHost cuMemFree_v2 cuMemFreeHost cuMemRelease", Tally.FREE),
]
_POOLS = _functions(
    "cudaMallocAsync/ptsz cudaMallocFromPoolAsync/ptsz "
    "cuMemAllocAsync/ptsz cuMemAllocFromPoolAsync/ptsz",
    Tally.POOL,
    Shape.ALLOCATION,
)
_LOOKUPS = _functions(
    "cudaGetErrorString cudaGetErrorName cuGetErrorString cuGetErrorName", Tally.LOOKUP
)

HOT_PARTS = (
    # Probing their returns too would double the cost, and slow the very rate that is sampled.
    Part(
        "launches", 0.0007, 0.002, [*_LAUNCHES], sees_returns=False, cycle=2, purpose=Purpose.HANGS
    ),
    Part("graphs", 0.0003, 0.01, [*_GRAPHS], purpose=Purpose.HANGS),
    Part("waits", 0.001, 0.02, [*_WAITS], Clock.SYNC, cycle=0.9, purpose=Purpose.SLOWDOWNS),
    Part("copies", 0.0006, 0.01, _COPIES, Clock.COPY, cycle=0.9, purpose=Purpose.SLOWDOWNS),
    Part("polls", 0.0002, 0.002, [*_POLLS], cycle=9, purpose=Purpose.HANGS),
    Part("pools", 0.0002, 0.002, [*_POOLS], cycle=9, purpose=Purpose.SLOWDOWNS),
)
# A job that is running steadily makes none of these calls. The budgets let a warm-up stay exact.
RARE_PARTS = (
    Part("memory", 0.002, 0.01, _MEMORY, Clock.ALLOCATION),
    Part("errors", 0.0002, 0.002, [*_LOOKUPS], sees_returns=False),
)
PARTS = (*HOT_PARTS, *RARE_PARTS)
FUNCTIONS = [function for part in PARTS for function in part.functions]
