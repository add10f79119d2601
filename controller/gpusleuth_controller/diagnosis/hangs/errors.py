"""What CUDA, NCCL and NCCL's RAS service say about a job that has stopped."""

from collections.abc import Iterable, Mapping, Sequence

from gpusleuth_controller.diagnosis.hangs.reasons import Reason, names
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import Signal, cuda, nccl

# After these a context runs nothing more: cudaErrorECCUncorrectable, …NvlinkUncorrectable,
# …Contained, …IllegalAddress, …LaunchTimeout, …Assert, and …HardwareStackError to …LaunchFailure.
_FATAL_CUDA_ERRORS = frozenset(map(str, (214, 220, 226, 700, 702, 710, *range(714, 720))))
_NETWORK_ERRORS = ("2", "6")  # ncclSystemError and ncclRemoteError.
_NO_NCCL_ERRORS = ("0", "7")  # ncclSuccess and ncclInProgress.
_MOST_REPORTED = 2
_REMARKS = 3


def _errors(rank: RankHistory, returned: Mapping[str, str], lookup: Signal) -> Mapping[str, str]:
    """A job looks an error up to report it, which shows those of calls that no probe saw.

    One that looks up several is making a table of them.
    """
    asked = rank.progress.looked_up.items()
    own = {code: name for (signal, code), name in asked if signal == lookup.name}
    return {**returned, **own} if len(own) <= _MOST_REPORTED else returned


def cuda_fault(rank: RankHistory) -> str | None:
    """The name of an error that has ended the rank's work on its GPU."""
    errors = _errors(rank, rank.progress.cuda_errors, cuda.ERROR_LOOKED_UP).items()
    return next((name for code, name in errors if code in _FATAL_CUDA_ERRORS), None)


def nccl_errors(rank: RankHistory) -> Mapping[str, str]:
    """Their names, by their codes."""
    errors = _errors(rank, rank.progress.nccl_errors, nccl.ERROR_LOOKED_UP)
    return {code: name for code, name in errors.items() if code not in _NO_NCCL_ERRORS}


def network_error(rank: RankHistory) -> str | None:
    return next((name for code, name in nccl_errors(rank).items() if code in _NETWORK_ERRORS), None)


def nccl_fault(ranks: Sequence[RankHistory]) -> Reason | None:
    """Both ends of a broken connection report it, so neither is named."""
    if not (errors := {rank: name for rank in ranks if (name := network_error(rank))}):
        return None
    clause = f"NCCL reports {next(iter(errors.values()))} on {names(list(errors))}"
    action = "Read that rank's log with NCCL_DEBUG=WARN, and check the link to the peer it names."
    return Reason(Cause.NETWORK_FAULT, [], 80, clause, [clause, *ras_remarks(ranks)], action)


def _problems(ranks: Iterable[RankHistory]) -> list[dict[str, str]]:
    """The latest answer of any node: each is about the whole job."""
    return max((rank.progress.ras for rank in ranks), key=lambda ras: ras[0], default=(0, []))[1]


def ras_remarks(ranks: Iterable[RankHistory]) -> list[str]:
    return [
        f"NCCL's RAS says that {each.get('count', 'some')} of a communicator's "
        f"{each.get('size', 'own')} members are {each.get('problem', 'in trouble')}"
        for each in _problems(ranks)[:_REMARKS]
    ]


def named_by_ras(ranks: Sequence[RankHistory], problem: str) -> list[RankHistory]:
    """Only a communicator of the whole job numbers its members as the job does."""
    world = str(max((rank.member.world_size for rank in ranks), default=0))
    numbers = {
        number
        for each in _problems(ranks)
        if (each.get("problem"), each.get("size")) == (problem, world)
        for number in each.get("ranks", "").split(",")
    }
    return [t for t in ranks if t.member.rank is not None and str(t.number) in numbers]
