"""The rank waited for its DataLoader.

Convicts: the data phase grew to twice its length or more, or the loader's workers took the rank's
own CPU, by about as much as a step lost.

Acquits: a measured reason for the loader's slowness, such as storage or a CPU limit, takes its
place. A loader that was always slow is the job's design, and time that the hypervisor withheld is
not the loader's. In a job with no healthy past, a peer whose workers fall behind too acquits:
of equally slow loaders, one is the last to deliver, and mending it alone would gain nothing.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Context, Depth, Hypothesis
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import loaders, scheduler, steps


def _is_peer_starved_too(context: Context) -> bool:
    """Workers fetch ahead, so those with time to spare keep nobody waiting. Phases drift apart."""
    if not context.peer:
        return False
    own, peer = (
        TimeRange(t, 0, context.slowdown.end, context.kind) for t in (context.rank, context.peer)
    )
    if not peer.mean(loaders.WORKERS):
        return False
    least = (
        max(thresholds.HANDOVER_SECONDS, thresholds.HANDOVER_SHARE * context.slowdown.pace)
        * SECOND_NS
    )
    waits, peers = (sum(step.data_ns > least for *_, step in life.steps) for life in (own, peer))
    return peers > thresholds.LOADER_PEER_SHARE * waits


def examine(context: Context) -> Hypothesis | None:
    data = context.change(steps.DATA)
    if data is None or not data.observed:
        return None
    lost, chain, changes = 0.0, [], []
    if data.observed * (1 - context.stolen_share) >= thresholds.LOADER_GROWTH * (
        data.baseline or 0
    ):
        lost += data.rise
        share = min(data.observed / context.slowdown.pace, 1)
        chain.append(f"{context.name} waits for its next batch for {share:.0%} of each step")
        changes.append(data)
    workers = context.change(scheduler.CPU_TAKEN, scheduler.OWN_HELPERS)
    if workers and workers.observed >= thresholds.LOADER_GROWTH * (workers.baseline or 0):
        lost += context.per_step(scheduler.CPU_TAKEN, scheduler.OWN_HELPERS)
        chain.append(f"its loader's workers hold its CPU for {workers.observed:.0%} of the time")
        changes.append(workers)
    if lost <= 0 or _is_peer_starved_too(context):
        return None
    return Hypothesis(
        Cause.DATA_LOADER_STALL,
        explained=lost / context.slowdown.lost_per_step,
        correlation=None,
        clause=f"{context.where} is held up by its DataLoader",
        chain=chain,
        changes=changes,
        action="Look at the dataset's __getitem__ and what it reads from. More workers "
        "(num_workers), with CPUs to run on, or a deeper prefetch hide a slow source.",
        depth=Depth.PHASE,
    )
