"""Each way of stopping, with the finding that it must get."""

from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(__file__).with_name("job.py")
BACKENDS = ("gloo", "nccl")
# In a round, one node dies, or loses power, or has its agent replaced.
MISHAPS = ("node-killed", "agent-replaced", "node-frozen")


class Case(NamedTuple):
    name: str
    way: str  # The job's argument.
    ranks: int
    causes: tuple[str, ...] = ()  # Any of these. None is right for an innocent twin.
    reason: str | None = None
    words: tuple[str, ...] = ()
    deed: str = ""  # What the rig does beside telling the job.
    backends: tuple[str, ...] = BACKENDS
    within: float = 15

    @property
    def has_one_culprit(self):
        return self.deed not in ("all", "suspend")

    @property
    def symptom(self):
        return "Crash" if self.reason or self.causes == ("RankExited",) else "Hang"


def _line_of(text):
    return next(n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if text in line)


_STALLED, _STARVED, _EXITED = ("RankStalled",), ("DataLoaderStall",), ("RankExited",)
_LOST, _MISSING, _STUCK = ("NodeLost",), ("RankMissing",), ("GPUStuck",)
_IN_THE_LOCK = (f"at deadlock (lab/stops/job.py:{_line_of('with lock, lock')})",)
_IN_THE_DATASET = ("its loader", "its worker, pid ", "__iter__ (lab/stops/job.py:")
_RAISED = (f"raised KeyError at misbehave (job.py:{_line_of('raise KeyError')})",)
_CPU, _GPU = ("gloo",), ("nccl",)

CASES = {
    case.name: case
    for case in (
        Case("node killed", "none", 2, _LOST, deed="node-killed"),
        Case("node frozen", "none", 2, _LOST, deed="node-frozen"),
        Case("pod evicted", "none", 2, _LOST, "Evicted", deed="disrupt"),
        Case("pod preempted", "none", 2, _LOST, "Preempted", deed="disrupt"),
        Case("already hung", "deadlock", 2, _STALLED, words=_IN_THE_LOCK, deed="watch-late"),
        Case("already hung, alone", "deadlock", 1, _STALLED, words=_IN_THE_LOCK, deed="watch-late"),
        Case("already hung, alone, asleep", "blocked-validation", 1, _STALLED, deed="watch-late"),
        Case("already hung, its peer in wait()", "own-wait", 2, _STALLED, deed="watch-late"),
        Case("hung across an agent's restart", "deadlock", 2, _STALLED, deed="agent-replaced"),
        Case("hung across an emptied Redis", "deadlock", 2, _STALLED, deed="forget"),
        Case("one process, loader", "loader", 1, _STARVED, words=_IN_THE_DATASET),
        Case("one rank's loader", "loader", 2, _STARVED, words=_IN_THE_DATASET),
        Case("all ranks' loaders", "loader", 2, _STARVED, words=_IN_THE_DATASET, deed="all"),
        Case("one process, deadlock", "deadlock", 1, _STALLED, words=_IN_THE_LOCK),
        Case("server, requests wait", "stuck-server", 1, _STALLED, words=("requests wait",)),
        Case("server, not on TCP", "stuck-engine", 1, _STALLED, words=_IN_THE_LOCK),
        Case("server, GPU never returns", "server", 1, _STUCK, deed="stick", backends=_GPU),
        Case("never joins", "never-joins", 2, _MISSING, within=90),
        Case("never starts", "none", 2, _MISSING, deed="leave-out", within=90),
        Case("blocked in save", "blocked-save", 2, _STALLED, words=_IN_THE_LOCK),
        Case("blocked in the last save", "blocked-last-save", 2, _STALLED, words=_IN_THE_LOCK),
        Case("blocked in an event loop", "blocked-upload", 2, _STALLED, words=("save_checkpoint",)),
        Case("blocked in validate", "blocked-validation", 2, _STALLED, words=("validate",)),
        Case("endless loop in score", "busy-loop", 2, _STALLED, words=("score_outputs",)),
        Case("dead mount", "dead-mount", 2, (*_STALLED, "DiskIO"), deed="freeze"),
        Case("exits with 0", "early-exit", 2, _EXITED, words=("exited with code 0",)),
        Case("exception", "exception", 2, _EXITED, "Exception", _RAISED),
        Case("failed allocation", "allocation", 1, _EXITED, "HostOutOfMemory", backends=_CPU),
        Case("CUDA out of memory", "allocation", 2, _EXITED, "CudaOutOfMemory", backends=_GPU),
        Case("CUDA error", "illegal-address", 2, _EXITED, "CudaError", backends=_GPU),
        Case("NCCL error", "bad-root", 2, _EXITED, "NcclError", backends=_GPU),
        Case("OOM killer", "hoarding", 1, _EXITED, "HostOutOfMemory", deed="limit", backends=_CPU),
        Case("full disk", "full-disk", 1, _EXITED, "DiskFull", ("OSError at save_checkpoint",)),
        Case("full disk in the last save", "failed-last-save", 2, _EXITED, "DiskFull"),
        Case("full shared memory", "none", 1, _EXITED, "DiskFull", ("/dev/shm",), "fill-shm"),
        Case("segmentation fault", "segfault", 1, _EXITED, "Signal", ("SIGSEGV",)),
        Case("one rank told to stop", "none", 2, _EXITED, "Signal", ("SIGTERM",), "terminate-one"),
        Case("all ranks suspended", "none", 2, _STALLED, words=("SIGCONT",), deed="suspend"),
        Case("idle server", "idle-server", 1),
        Case("idle server, not on TCP", "idle-engine", 1),
        Case("long scoring", "long-scoring", 2),
        Case("slow start", "slow-start", 2),
        Case("long checkpoint", "long-save", 2),
        Case("long validation", "long-validation", 2),
        Case("compilation", "compilation", 2),
        Case("agents' upgrade", "none", 2, deed="agent-replaced"),
        Case("job ends", "end", 2),
        Case("job cancelled", "none", 2, deed="terminate"),
        Case("job interrupted", "none", 2, deed="interrupt"),
    )
}
