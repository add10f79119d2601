"""Where calls.bpf.c attaches, and what it reports."""

import ctypes
import re
from ctypes import c_char, c_int32, c_int64, c_uint8, c_uint32, c_uint64

from gpusleuth_agent.runtime.rounding import FINE_NS
from gpusleuth_agent.uprobes.groups import Probe
from gpusleuth_core.batches import Collective

SEND, RECV, CREATION = 12, 13, 255
_LARGEST_GROUP = 1 << 20
_DEBUG_LEVELS = 3

# c10d::OpType. Gloo builds its other collectives from these, and they are reported as built.
_OPERATIONS = {
    0: "broadcast",
    1: "all_reduce",
    2: "all_reduce",
    3: "reduce",
    4: "all_gather",
    5: "all_gather",
    6: "all_gather",
    7: "gather",
    8: "scatter",
    9: "reduce_scatter",
    10: "all_to_all",
    11: "all_to_all",
    SEND: "send",
    RECV: "recv",
    15: "barrier",
    16: "reduce_scatter",
    18: "all_reduce",
    19: "reduce_scatter",
    20: "all_gather",
}

_GROUP = "_ZN4c10d16ProcessGroupGloo"
_WORK = f"{_GROUP}9AsyncWorkC2E"
_WORK_WITH_CONTEXT = (
    f"{_WORK}St10shared_ptrIN4gloo7ContextEESt6vectorIS6_IN2at6TensorESaIS8_EESaISA_EENS_6OpTypeEm"
)
ARRIVAL = Probe("on_arrival", f"{_GROUP}10getContextEj")
# The tag says where the arguments are, so a signature that is not known here gets no probe.
COLLECTIVES = tuple(
    Probe("on_collective", signature, tag=tag)
    for tag, signature in enumerate(
        (
            f"{_WORK}St6vectorIS2_IN2at6TensorESaIS4_EESaIS6_EENS_6OpTypeEmPKcRKSt8optional*",
            f"{_WORK_WITH_CONTEXT}PKcRKSt8optional*",
            f"{_WORK_WITH_CONTEXT}NSt6chrono8durationIlSt5ratioILl1ELl1000EEEEPKcRKSt8optional*",
        )
    )
)
PROBES = (
    Probe("on_creation", f"{_GROUP}C2ERKN3c1013intrusive_ptrINS_5StoreE*"),
    Probe("on_peer", f"{_GROUP}4sendERSt6vectorIN2at6TensorESaIS3_EEii"),
    Probe("on_peer", f"{_GROUP}4recvERSt6vectorIN2at6TensorESaIS3_EEii"),
    Probe("on_peer", f"{_GROUP}13recvAnysourceE*", tag=1),
    ARRIVAL,
    *COLLECTIVES,
    Probe("on_exchange", f"{_GROUP}8SendWorkC2ERN2at6TensorE*", tag=SEND),
    Probe("on_exchange", f"{_GROUP}8RecvWorkC2ERN2at6TensorE*", tag=RECV),
    # This calls Work::finish too, but only after it has woken the waiter, who may take its CPU.
    Probe("on_completion", f"{_GROUP}9AsyncWork14finishWorkGlooEv"),
    Probe("on_completion", "_ZN4c10d4Work6finishENSt15__exception_ptr*", tag=1),
    Probe("on_completion", "_ZN4c10d4Work14finishAndThrowENSt15__exception_ptr*", tag=1),
)


class Work(ctypes.Structure):
    _fields_ = (("pid", c_uint64), ("address", c_uint64))


class Call(ctypes.Structure):
    _fields_ = (
        ("group", c_uint64),
        ("arrival", c_uint64),
        ("completion", c_uint64),
        ("sequence", c_uint64),
        ("bytes", c_int64),
        ("counter_places", c_uint64),
        ("pid", c_uint32),
        ("generation", c_uint32),
        ("rank", c_int32),
        ("size", c_int32),
        ("peer", c_int32),
        ("operation", c_uint8),
        ("is_absolute", c_uint8),
        ("failed", c_uint8),
        ("debug_level", c_uint8),
        ("name", c_char * 48),
    )

    @property
    def is_collective(self) -> bool:
        return self.operation not in (SEND, RECV, CREATION)

    @property
    def is_plausible(self) -> bool:
        """Whether the fields of the group were where they are expected."""
        is_member = 0 <= self.rank < self.size <= _LARGEST_GROUP
        return bool(is_member and self.debug_level < _DEBUG_LEVELS)

    @property
    def group_name(self) -> str | None:
        """The name under which the members met, so the same on them all. "0" is the world."""
        valid = self.is_plausible and re.fullmatch(rb"[!-~]{1,46}", self.name)
        return self.name.decode() if valid else None

    def message(self, communicator: Collective) -> Collective:
        message = Collective(
            sequence=self.sequence,
            sequence_is_absolute=bool(self.is_absolute),
            operation=_OPERATIONS.get(self.operation, "unknown"),
            bytes=self.bytes if self.bytes >= 0 else None,
            peer=self.peer if self.peer >= 0 else None,
            arrival_ns=self.arrival & -FINE_NS,
            waited_ns=self.completion - self.arrival & -FINE_NS if self.completion else None,
            error=self.failed,
        )
        message.MergeFrom(communicator)
        return message
