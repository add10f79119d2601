"""Faults that stop a job, made of the two that the footage has: a stopped rank and a killed one.

In the other three, every rank replays the one that waited, and the culprit gains one sign.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gpusleuth_core.signals import gpu, kernel_log, network, scheduler
from scale_rig.footage import footage

STOP_SECONDS = 13.0
_PCI = "0000:9b:00"


def _calls_another_collective(batch, rank, is_first):
    for call in rank.collectives:
        if not call.HasField("waited_ns"):
            call.operation = "broadcast"


def _loses_its_link(batch, rank, is_first):
    if is_first:
        rank.measurements.events.add(
            signal=network.LINK_CHANGE.name,
            subject="eth0",
            at_ns=batch.start_ns,
            details={"state": "down"},
        )


def _loses_its_gpu(batch, rank, is_first):
    if is_first:
        uuid, add = f"GPU-{rank.rank}", batch.shared.events.add
        rank.measurements.readings.add(signal=gpu.IN_USE.name, subject=uuid, value=1)
        add(signal=gpu.IDENTITY.name, subject=uuid, at_ns=batch.start_ns, details={"pci": _PCI})
        add(signal=kernel_log.XID.name, subject=_PCI, at_ns=batch.start_ns, details={"xid": "79"})


class Stop(NamedTuple):
    cause: str
    batches: list
    waiter: int  # The recorded rank that the victims replay.
    sign: Callable | None = None  # Without one, the culprit replays the other recorded rank.

    seconds = STOP_SECONDS

    def add_rank(self, batch, rank, window, retimer, *, is_culprit):
        """Fills in the rank for that window of the stop, or takes it away if it has ended."""
        source = self.batches[min(window, len(self.batches) - 1)]
        role = 1 - self.waiter if is_culprit and not self.sign else self.waiter
        recorded = [each.rank for each in source.ranks]
        if role not in recorded:
            del batch.ranks[-1]
            return
        index = recorded.index(role)
        first = min(call.sequence for each in self.batches[0].ranks for call in each.collectives)
        calls = retimer.calls_since(source, index, first, retimer.window - window)
        rank.MergeFromString(calls + retimer.signals(source, index))
        for event in rank.measurements.events:
            if event.signal == scheduler.PROCESS_EXIT.name:
                event.subject = str(rank.pid)
        if is_culprit and self.sign:
            self.sign(batch, rank, window == 0)


@cache
def stops():
    """The last one ends the job."""
    stopped, killed = (footage().stops[name] for name in ("stopped-rank", "killed-rank"))
    waiting = stopped.batches, 1 - stopped.rank
    return [
        Stop("RankStalled", *waiting),
        Stop("CollectiveMismatch", *waiting, _calls_another_collective),
        Stop("NetworkFault", *waiting, _loses_its_link),
        Stop("GPUFault", *waiting, _loses_its_gpu),
        Stop("RankExited", killed.batches, 1 - killed.rank),
    ]
