"""Which jobs a run has, and which faults are planted in them."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from gpusleuth_core.batches import FeatureBatch, JobId
from scale_rig.footage import Fault, footage
from scale_rig.nodes import RANKS_PER_NODE, Job, Node
from scale_rig.timeline import Planted, Timeline

_FAULTY_JOBS = 20  # At least, where there are as many.


def _planted(start: float, fault: Fault, nodes: int, dice: np.random.Generator) -> Planted:
    width = fault.recording.width
    copy = int(dice.integers(nodes * RANKS_PER_NODE // width))
    return Planted(start, fault, copy * width + (fault.rank or 0))


def _shuffled(faults: Sequence[Fault], nodes: int, dice: np.random.Generator) -> list[Fault]:
    """A link is no fault of a job on one node."""
    faults = [fault for fault in faults if nodes > 1 or fault.rank is not None]
    return [faults[number] for number in dice.permutation(len(faults))]


def small_jobs(
    namespace: str,
    nodes: int,
    seconds: float,
    fault_at: float,
    faults: Sequence[Fault],
    size: int = 1,
) -> list[Job]:
    """Of `size` nodes each. A tenth of them or more get a fault."""
    dice, uniform, count = np.random.default_rng(nodes), footage().uniform, nodes // size
    faults, every, jobs = _shuffled(faults, size, dice), min(max(count // _FAULTY_JOBS, 1), 10), []
    for n in range(count):
        fault = faults[n // every % len(faults)] if n % every == 0 else None
        recording = fault.recording if fault else uniform[n % len(uniform)]
        wanted = [_planted(fault_at, fault, size, dice)] if fault else []
        job = JobId(namespace, "PyTorchJob", f"job-{n}", f"{n:036}")
        jobs.append(Job(job, n * size, size, Timeline(recording, seconds, wanted, dice)))
    return jobs


def one_job(
    namespace: str,
    nodes: int,
    seconds: float,
    fault_starts: Sequence[float],
    faults: Sequence[Fault],
) -> list[Job]:
    """Its faults are those of one recording. Only the last may end the job."""
    dice = np.random.default_rng(nodes)
    last, *others = _shuffled(faults, nodes, dice)
    earlier = [f for f in (*others, last) if f.recording is last.recording and not f.is_final]
    chosen = [*(earlier[n % len(earlier)] for n in range(len(fault_starts) - 1)), last]
    wanted = [_planted(at, f, nodes, dice) for at, f in zip(fault_starts, chosen, strict=True)]
    job = JobId(namespace, "PyTorchJob", "large", f"{0:036}")
    return [Job(job, 0, nodes, Timeline(last.recording, seconds, wanted, dice))]


def batches_of(jobs: Sequence[Job], seconds: float) -> Iterator[tuple[float, Node, FeatureBatch]]:
    """All in order, each with its node, after the time at which it is due."""

    def of(node: Node) -> Iterator[tuple[float, Node, FeatureBatch]]:
        return ((at, node, batch) for at, batch in node.batches(seconds))

    return heapq.merge(*(of(node) for job in jobs for node in job.nodes), key=lambda each: each[0])
