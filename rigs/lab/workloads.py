"""What the lab needs to know of each program in jobs/ to aim a fault at it."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    ranks: int
    cpu: float  # Roughly the share of its CPU that a healthy rank uses.
    table_readers: tuple[int, ...]  # Ranks whose input is in the page cache.
    disk_readers: tuple[int, ...]
    loaders: tuple[int, ...]  # Ranks that have a DataLoader.
    workers: int = 0


_BOTH = (0, 1)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", 2, 0.8, _BOTH, (), _BOTH),
        Workload("cnn", 2, 0.85, _BOTH, _BOTH, _BOTH, workers=2),
        Workload("transformer", 2, 0.75, _BOTH, _BOTH, _BOTH),
        Workload("pipeline", 2, 0.65, (0,), (0,), (0,)),
        Workload("sharded", 2, 0.8, _BOTH, _BOTH, _BOTH),
        Workload("classifier", 1, 0.4, (0,), (0,), ()),
        Workload("server", 1, 0.5, (0,), (0,), ()),
    )
}
