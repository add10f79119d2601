"""Puts the way in which a rank died into words."""

from typing import NamedTuple

from gpusleuth_controller.diagnosis.hangs.errors import cuda_fault, nccl_errors
from gpusleuth_controller.diagnosis.history.progress import Exit
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.deaths import GPU_FAILED, SHARED_MEMORY, WORKER_KILLED, Death
from gpusleuth_core.findings import DeathReason
from gpusleuth_core.signals import host, kernel_log, scheduler

_LATELY = 30.0
_LONGEST_EXIT = 10.0  # Freeing a large process takes seconds.


class _Words(NamedTuple):
    why: str  # Follows how it ended.
    action: str


_WORDS: dict[DeathReason | str, _Words] = {
    DeathReason.CUDA_OUT_OF_MEMORY: _Words(
        "for lack of GPU memory",
        "Use a smaller batch, activation checkpointing or more shards, and check that no other "
        "process holds memory on the GPU.",
    ),
    DeathReason.CUDA_ERROR: _Words(
        "after a CUDA error",
        "Run it again with CUDA_LAUNCH_BLOCKING=1 to find the kernel: the frame is only where the "
        "error was noticed. If it follows the GPU, look for an Xid in that node's kernel log.",
    ),
    DeathReason.NCCL_ERROR: _Words(
        "after an NCCL error", "Run it again with NCCL_DEBUG=WARN, and check that node's links."
    ),
    DeathReason.HOST_OUT_OF_MEMORY: _Words(
        "for lack of memory",
        "Raise the container's memory limit, or use less memory, and restart the job.",
    ),
    DeathReason.DISK_FULL: _Words(
        "because a disk is full", "Free or enlarge the volume, or keep fewer checkpoints."
    ),
    SHARED_MEMORY: _Words(
        f"because {SHARED_MEMORY}",
        "Enlarge /dev/shm (in Kubernetes, an emptyDir with medium: Memory), or use fewer loader "
        "workers or less prefetch.",
    ),
    GPU_FAILED: _Words(
        f"because {GPU_FAILED}", "Drain that node, and look for an Xid in its kernel log."
    ),
    WORKER_KILLED: _Words(
        f"because {WORKER_KILLED}", "Run with num_workers=0 to see what fails in the dataset."
    ),
    DeathReason.EXCEPTION: _Words("", "Fix that error, whose message is in this rank's log."),
    DeathReason.SIGNAL: _Words(
        "", "For a crash, run it again with PYTHONFAULTHANDLER=1; for a kill, find who sent it."
    ),
}


def killed_for_memory_at(rank: RankHistory, pid: int | str) -> float | None:
    kills = rank.events(kernel_log.OOM_KILL)
    return next((at for at, event in kills if event.details.get("pid") == str(pid)), None)


def has_counted_a_kill(rank: RankHistory, ended: Exit) -> bool:
    """Its cgroup says so even where the kernel's log cannot be read, but not which process."""
    frames = (frame for frame in rank.frames if frame.end > ended.at - _LONGEST_EXIT)
    return any(kills > 0 for frame in frames for _, kills in frame.readings(host.OOM_KILLS.name))


def _lost_a_helper_for_memory(rank: RankHistory, ended: Exit) -> bool:
    exits = (event for at, event in rank.events(scheduler.PROCESS_EXIT) if at > ended.at - _LATELY)
    killed = (event.subject for event in exits if event.details.get("signal_name") == "SIGKILL")
    return any(killed_for_memory_at(rank, pid) is not None for pid in killed)


def death_of(rank: RankHistory, ended: Exit) -> Death | None:
    """The kernel's word comes first. A signal from outside has nothing to do with what it wrote."""
    death = rank.progress.death if ended.signal in (None, "SIGABRT") else None
    may_be_memory = ended.signal == "SIGKILL" or (death and death.detail == WORKER_KILLED)
    # Its own exit is among its helpers'.
    if may_be_memory and (
        _lost_a_helper_for_memory(rank, ended) or has_counted_a_kill(rank, ended)
    ):
        return (death or Death(DeathReason.SIGNAL))._replace(
            reason=DeathReason.HOST_OUT_OF_MEMORY, detail=""
        )
    if death is None and (error := cuda_fault(rank)):
        return Death(DeathReason.CUDA_ERROR, exception=error)
    if death is None and (errors := nccl_errors(rank)):
        return Death(DeathReason.NCCL_ERROR, exception=next(iter(errors.values())))
    return death or (Death(DeathReason.SIGNAL) if ended.signal else None)


def account_of(ended: Exit, death: Death | None) -> tuple[str, str]:
    """How it ended, which follows its name, and what to do."""
    if death is None:
        return str(ended), "Read the last lines of this rank's log."
    why, action = _WORDS.get(death.detail) or _WORDS.get(death.reason) or _Words("", "")
    raised = f"raised {death.exception}" + f" at {death.frame}" * bool(death.frame)
    return " ".join(filter(None, (raised if death.exception else str(ended), why))), action
