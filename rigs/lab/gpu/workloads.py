"""What the lab needs to know of each program in jobs/."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    command: str  # A module, and its arguments.
    nodes: int
    gpus_per_node: int
    link_slowdown: float  # Roughly what makes its steps a quarter longer.
    has_light_hosts: bool = False  # The lab's CPU limits slow these, and would halt the others.

    @property
    def ranks(self):
        return self.nodes * self.gpus_per_node


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("ddp", "lab.gpu.jobs.ddp", 2, 2, 3, has_light_hosts=True),
        Workload("fsdp", "lab.gpu.jobs.fsdp", 2, 4, 5),
        Workload("tensor", "lab.gpu.jobs.tensor 49152 1", 2, 4, 2),
        Workload("pipeline", "lab.gpu.jobs.pipeline", 3, 2, 6, has_light_hosts=True),
        # Just over 2,000 collectives a second on each rank.
        Workload("chatty", "lab.gpu.jobs.tensor 32768 32", 2, 2, 3),
    )
}
