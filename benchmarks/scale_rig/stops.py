"""The faults that stop a job: the recorded ones, and two in which a culprit gains one more sign."""

from functools import cache

from gpusleuth_core.batches import FeatureBatch, Rank
from gpusleuth_core.signals import kernel_log, scheduler
from scale_rig.footage import Fault, footage

_KILLED, _LOST_GPU = "killed-rank", "lost-gpu"
_MADE_FROM = {
    "stalled-host/stopped": (_KILLED, "RankExited"),
    "stuck-gpu/idle": (_LOST_GPU, "GPUFault"),
}


@cache
def stops() -> list[Fault]:
    made = [
        stop._replace(name=name, cause=cause, is_final=True)
        for stop in footage().stops
        if stop.name in _MADE_FROM
        for name, cause in [_MADE_FROM[stop.name]]
    ]
    return footage().stops + made


def add_sign(fault: Fault, batch: FeatureBatch, rank: Rank, pci: str, *, is_first: bool) -> None:
    """For each window of the fault. The culprit must be the batch's last rank so far."""
    if fault.name == _LOST_GPU and is_first:
        xid = {"signal": kernel_log.XID.name, "subject": pci, "details": {"xid": "79"}}
        batch.shared.events.add(at_ns=batch.end_ns, **xid)
    elif fault.name == _KILLED and is_first:
        ending = {"signal": scheduler.PROCESS_EXIT.name, "subject": str(rank.pid)}
        details = {"signal": "9", "signal_name": "SIGKILL"}
        rank.measurements.events.add(at_ns=batch.end_ns, details=details, **ending)
    elif fault.name == _KILLED:
        del batch.ranks[-1]
