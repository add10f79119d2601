"""The lines of JSON between the agent and its helper. Times are on CLOCK_MONOTONIC."""

from enum import StrEnum

from msgspec import Struct

# A GPU's PCI bus id or, until that is known, its index. Indices shift when a GPU vanishes.
Address = str | int


class Request(Struct):
    """Once per window: have a sample of every GPU ready by `due_ns`."""

    due_ns: int
    wanted: frozenset[str]  # UUIDs of the GPUs to read in full. The others only list processes.


class Identity(Struct, frozen=True):
    uuid: str
    bus_id: str
    index: int | None
    minor: int | None  # The N of /dev/nvidiaN.
    model: str | None


class Context(Struct):
    """A process on a GPU."""

    pid: int
    instance: str | None  # The MIG instance's UUID.
    memory: int | None
    utilization: float | None = None


class Xid(Struct):
    xid: int
    at_ns: int
    instances: list[str]  # Empty where it concerns the whole GPU.


class Trouble(StrEnum):
    LOST = "lost"
    NEEDS_RESET = "in need of a reset"
    UNREADABLE = "unreadable"  # For a reason that need not be the GPU's, such as a permission.


class Sample(Struct, tag=True, omit_defaults=True):
    address: Address
    identity: Identity | None = None
    mig: bool = False
    values: dict[str, dict[str, float]] = {}  # By MIG instance, or "" for the GPU, and by signal.
    contexts: list[Context] | None = None  # None where they were not listed this time.
    xids: list[Xid] = []
    trouble: Trouble | None = None
    error: str = ""


class Call(Struct, frozen=True):
    address: Address | None  # None while NVML starts.
    name: str
    since_ns: int


class Heartbeat(Struct, tag=True):
    """The answer to a request, from a thread that never calls NVML."""

    at_ns: int
    cpu_seconds: float
    waiting: list[Call]  # Calls that were already in progress at the last heartbeat.


class Started(Struct, tag=True):
    addresses: list[Address]


class Failed(Struct, tag=True):
    """NVML cannot be used here, and the helper ends."""

    error: str


Message = Sample | Heartbeat | Started | Failed
