"""The NCCL functions that are probed, and the events that collector.bpf.c makes of them."""

import ctypes
from ctypes import c_int32, c_uint32, c_uint64
from enum import IntEnum, auto
from typing import NamedTuple


class Kind(IntEnum):
    """enum kind in collector.bpf.c."""

    COLLECTIVE = 0
    GROUP_START = auto()
    GROUP_END = auto()
    INIT_RANK = auto()
    INIT_SCALABLE = auto()
    INIT_ALL = auto()
    SPLIT = auto()
    SHRINK = auto()
    GROW = auto()
    DESTROY = auto()
    RETURNED = auto()
    DELIVERED = auto()  # A constructor's result has appeared where its caller asked for it.
    ASYNC_ERROR = auto()
    LOOKUP = auto()


class Event(ctypes.Structure):
    _fields_ = (
        ("at", c_uint64),
        ("communicator", c_uint64),
        ("destination", c_uint64),
        ("value", c_uint64),
        ("pid", c_uint32),
        ("thread", c_uint32),
        ("generation", c_uint32),
        ("calls_lost", c_uint32),
        ("lifetimes_lost", c_uint32),
        ("rank", c_int32),
        ("size", c_int32),
        ("number", c_int32),
        ("datatype", c_uint32),
        ("function", c_uint32),
        ("kind", c_uint32),
    )


class Function(NamedTuple):
    symbol: str
    kind: Kind
    operation: str = ""
    # Which arguments hold these. The data type follows the count, and the peer the data type.
    count_at: int = 0
    communicator_at: int = 0


def _collective(name: str, operation: str, communicator_at: int) -> list[Function]:
    return [
        Function(f"nccl{name}{variant}", Kind.COLLECTIVE, operation, 2, communicator_at)
        for variant in ("", "Config")
    ]


# ncclBcast is not here because it calls ncclBroadcast.
CALLS = [
    *_collective("AllReduce", "all_reduce", 5),
    *_collective("AllGather", "all_gather", 4),
    *_collective("ReduceScatter", "reduce_scatter", 5),
    *_collective("Broadcast", "broadcast", 5),
    *_collective("Reduce", "reduce", 6),
    *_collective("AlltoAll", "all_to_all", 4),
    *_collective("Gather", "gather", 5),
    *_collective("Scatter", "scatter", 5),
    Function("ncclSend", Kind.COLLECTIVE, "send", 1, 4),
    Function("ncclRecv", Kind.COLLECTIVE, "recv", 1, 4),
    Function("ncclGroupStart", Kind.GROUP_START),
    Function("ncclGroupEnd", Kind.GROUP_END),
    Function("ncclGroupSimulateEnd", Kind.GROUP_END),
]
LIFETIMES = [
    Function("ncclCommInitRank", Kind.INIT_RANK),
    Function("ncclCommInitRankConfig", Kind.INIT_RANK),
    Function("ncclCommInitRankScalable", Kind.INIT_SCALABLE),
    Function("ncclCommInitAll", Kind.INIT_ALL),
    Function("ncclCommSplit", Kind.SPLIT),
    Function("ncclCommShrink", Kind.SHRINK),
    Function("ncclCommGrow", Kind.GROW),
    Function("ncclCommDestroy", Kind.DESTROY),
    Function("ncclCommAbort", Kind.DESTROY),
]
ASYNC_ERROR = Function("ncclCommGetAsyncError", Kind.ASYNC_ERROR)
LOOKUP = Function("ncclGetErrorString", Kind.LOOKUP)
FUNCTIONS = [*CALLS, *LIFETIMES, ASYNC_ERROR, LOOKUP]

# By ncclDataType_t.
ELEMENT_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
ERROR_NAMES = {
    1: "ncclUnhandledCudaError",
    2: "ncclSystemError",
    3: "ncclInternalError",
    4: "ncclInvalidArgument",
    5: "ncclInvalidUsage",
    6: "ncclRemoteError",
    8: "ncclTimeout",
}
