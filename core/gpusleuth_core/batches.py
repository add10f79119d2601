"""The messages of features.proto, and the constants that give them meaning."""

from typing import NamedTuple, Self

from gpusleuth_core.features_pb2 import (
    Ack,
    Arrival,
    Batch,
    Collective,
    CollectorStatus,
    Event,
    FeatureBatch,
    Job,
    KernelWindow,
    Measurements,
    MemoryUse,
    ProcessGroup,
    Rank,
    Reading,
    Series,
    StackAnswer,
    StackRequest,
    Step,
)

__all__ = [
    "BATCH_VERSION",
    "COLUMNS_VERSION",
    "SECOND_NS",
    "TICK_NS",
    "Ack",
    "Arrival",
    "Batch",
    "Collective",
    "CollectorStatus",
    "Event",
    "FeatureBatch",
    "JobId",
    "KernelWindow",
    "Measurements",
    "MemoryUse",
    "ProcessGroup",
    "Rank",
    "Reading",
    "Series",
    "StackAnswer",
    "StackRequest",
    "Step",
]

BATCH_VERSION, COLUMNS_VERSION = 1, 2  # Of a FeatureBatch, and of a Batch.
SECOND_NS = 1_000_000_000
TICK_NS = 10_000_000  # The period of every series.

NODE_KIND = "Node"


class JobId(NamedTuple):
    """A job's identity in a form that can key a dictionary."""

    namespace: str
    kind: str
    name: str
    uid: str

    @classmethod
    def of(cls, message: Batch | FeatureBatch | StackRequest) -> Self:
        job = message.job
        return cls(job.namespace, job.kind, job.name, job.uid)

    @classmethod
    def of_node(cls, namespace: str, node: str) -> Self:
        """Stands for the node itself, in faults of devices that no monitored job uses."""
        return cls(namespace, NODE_KIND, node, NODE_KIND)

    @property
    def is_node(self) -> bool:
        return self.kind == self.uid == NODE_KIND

    def message(self) -> Job:
        return Job(**self._asdict())
