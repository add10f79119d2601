"""A rank makes no progress: it never reached the collective in which the others wait, or all stand.

Convicts: it is stopped, it has gone idle outside any collective, or it spins in one function, calls
no operator and takes no more memory. Its stack then says whether it waits for its loader.

Acquits, for ten minutes: progress of another kind. It or its helpers compute, or move bytes. What
its functions are called is no evidence. A server or a notebook that waits for input is not stalled,
but a trainer that does so while its peers wait for it is.
"""

from collections.abc import Sequence
from functools import partial

from gpusleuth_controller.diagnosis.hangs.errors import named_by_ras, ras_remarks
from gpusleuth_controller.diagnosis.hangs.reasons import (
    Reason,
    activity_of,
    calls_in,
    is_stopped,
    is_waiting,
    lately,
    may_be_waiting,
    names,
    whereabouts,
)
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import host, network, python, scheduler, steps
from gpusleuth_core.stacks import Activity

LONGEST_EXCUSE = 600.0
_BUSY = 0.1  # Of one CPU.
_MOVING = 100_000  # Bytes per second.
_BLOCKED = 0.5  # Threads.
# A library's one call, such as a large decomposition, may take a minute and still end.
_LOOKS_AT_A_LOOP, _LOOKS_IN_A_LIBRARY = 3, 6
_OPERATORS_SECONDS = 6.0  # They are reported every five.
_SPINS = "it uses a CPU, but stays in that function, runs no operator and moves no bytes"
AMONG_PEERS = (Activity.JOINING, Activity.COLLECTIVE)
_IN_A_STEP = (Activity.MODEL, Activity.BACKWARD, Activity.OPTIMIZER, Activity.LOADER)


def _is_spinning(rank: RankHistory) -> bool:
    progress = rank.progress
    own = progress.stall.own_frame if progress.stall and progress.stall.activity else progress.stack
    looks = _LOOKS_AT_A_LOOP if own and progress.stack.startswith(own) else _LOOKS_IN_A_LIBRARY
    if progress.looks_alike < looks:
        return False
    # None is no evidence: probes that have used up their budget sit out a period.
    return lately(rank, _OPERATORS_SECONDS).mean(steps.OPERATOR_CALLS) == 0


def has_excuse(rank: RankHistory) -> bool:
    if is_stopped(rank):
        return False
    time_range = lately(rank)
    if (computing := time_range.computing_share()) is None:
        return True  # Nothing says that it is idle.
    work = 0 if _is_spinning(rank) else computing + (time_range.mean(scheduler.RUN_DELAY) or 0)
    work += time_range.mean(host.HELPER_CPU_TIME) or 0
    if (moved := time_range.mean(host.BYTES_MOVED)) is None:  # Nothing says that its I/O is stuck.
        work += sum(
            time_range.mean(s) or 0 for s in (host.IO_WAIT, host.HELPER_IO_WAIT, host.KERNEL_WAIT)
        )
    traffic = time_range.own_rate(network.SENT) + time_range.own_rate(network.RECEIVED)
    return work > _BUSY or (moved or 0) + traffic > _MOVING


def is_busy_elsewhere(ranks: Sequence[RankHistory], silence: float) -> bool:
    """One of them has a reason to keep the others waiting."""
    return silence < LONGEST_EXCUSE and any(has_excuse(t) for t in ranks if not is_waiting(t))


def has_nothing_to_do(rank: RankHistory) -> bool:
    """It has served its requests, or is at a prompt, or has never been seen to train."""
    if (stall := rank.progress.stall) is None or is_stopped(rank):
        return False
    if stall.requests or stall.held_seconds or stall.activity in _IN_A_STEP:
        return False
    is_alone = not rank.has_peers and stall.history != python.TRAINING
    return is_alone or stall.history == python.SERVING or stall.activity is Activity.IDLE


def _is_behind(rank: RankHistory, furthest: dict[tuple[str, str], int]) -> bool:
    return any(number < furthest[group] for group, number in rank.progress.entered.items())


def stall(ranks: Sequence[RankHistory], since: float, silence: float) -> Reason | None:
    living = [rank for rank in ranks if not rank.progress.exit]
    waiting = dict.fromkeys(filter(is_waiting, living))
    furthest: dict[tuple[str, str], int] = {}
    for rank in living:
        for group, number in rank.progress.entered.items():
            furthest[group] = max(furthest.get(group, 0), number)

    def is_absent(rank: RankHistory) -> bool:
        is_counted = rank not in waiting and rank.progress.counted_at > rank.unheard[1]
        return (is_counted and _is_behind(rank, furthest)) or not may_be_waiting(rank, since)

    absent = list(filter(is_absent, living))
    behind_by_ras = set(named_by_ras(living, "behind"))
    stopped = [rank for rank in absent if is_stopped(rank)]
    if stopped and len(stopped) < len(living):
        behind = [t for t in absent if _is_behind(t, furthest) and not is_stopped(t)]
        absent = stopped if is_excused(behind, silence, bool(waiting)) else [*stopped, *behind]
    elif silent := named_by_ras(living, "missing"):
        return stalled(silent, "their next collective", ras_remarks(living))
    elif behind := [t for t in absent if _is_behind(t, furthest) or t in behind_by_ras]:
        absent = behind
    elif not waiting:
        return all_stalled(living, silence)
    if not absent or is_excused(absent, silence, bool(waiting)):
        return None
    calls = [call for rank in waiting for call in rank.progress.unfinished.values()]
    awaited = str(min(calls, key=lambda call: call.at)) if calls else "their next collective"
    return stalled(absent, awaited, ras_remarks(living))


def _trains(rank: RankHistory) -> bool:
    return rank.progress.stall is not None and rank.progress.stall.history == python.TRAINING


def is_excused(absent: Sequence[RankHistory], silence: float, is_awaited: bool = False) -> bool:
    # A debugger's prompt, or an asyncio.run() that never returns, looks like a server at rest.
    if all(has_nothing_to_do(t) and not (is_awaited and _trains(t)) for t in absent):
        return True
    return silence < LONGEST_EXCUSE and any(map(has_excuse, absent))


def all_stalled(ranks: Sequence[RankHistory], silence: float) -> Reason | None:
    """Nobody waits for anybody, as in a job of one process."""
    if not all(rank.progress.stall and rank.progress.stall.history for rank in ranks):
        return None
    if not ranks or is_excused(ranks, silence):
        return None
    return stalled([rank for rank in ranks if not has_nothing_to_do(rank)])


def _is_blocked_on_storage(rank: RankHistory) -> bool:
    time_range, is_saving = lately(rank), activity_of(rank) is Activity.CHECKPOINT
    blocked = (time_range.mean(host.IO_WAIT) or 0) + is_saving * (
        time_range.mean(host.KERNEL_WAIT) or 0
    )
    return (
        blocked > _BLOCKED
        and time_range.mean(host.BYTES_MOVED) is not None
        and not has_excuse(rank)
    )


def _starved(absent: Sequence[RankHistory], after: Sequence[str]) -> Reason:
    first = next((t for t in absent if t.progress.stall and t.progress.stall.worker), absent[0])
    stall, chain = first.progress.stall, whereabouts(first)
    where = f"pid {first.pid}"
    if stall and stall.worker:
        where = f"its worker, pid {stall.worker},"
        at = f" at {stall.worker_frame}" * bool(stall.worker_frame)
        chain += [f"{where} is stuck{at}, in {calls_in(stall.worker_stack)}"]
    return Reason(
        Cause.DATA_LOADER_STALL,
        absent,
        confidence=90,
        clause=f"the loader of {names(absent)} gives no batch",
        chain=[*chain, *after],
        action=f"See what {where} on {first.node} is reading or waiting for. A timeout on the "
        "DataLoader turns such a hang into an error.",
    )


def stalled(
    absent: Sequence[RankHistory], awaited: str = "", remarks: Sequence[str] = ()
) -> Reason:
    """`awaited` is where the others wait, if any do."""
    # One that stands in torch.distributed may be waiting for another, through the store.
    absent = [t for t in absent if is_stopped(t) or activity_of(t) not in AMONG_PEERS] or absent
    about = partial(_stalled, awaited=awaited, remarks=remarks)
    return about(absent)._replace(about=about)


def _stalled(absent: Sequence[RankHistory], awaited: str, remarks: Sequence[str]) -> Reason:
    first, stall = absent[0], absent[0].progress.stall
    after = [*remarks, *[f"the other ranks wait in {awaited}"] * bool(awaited)]
    if stall and stall.requests:
        after.append(f"{stall.requests} requests wait, for up to {stall.request_seconds:.0f} s")
    if is_stopped(first):
        cause, confidence, state = (
            Cause.RANK_STALLED,
            95,
            "has been stopped by a signal or a debugger",
        )
        others = " and to the other stopped ranks" * any(map(is_stopped, absent[1:]))
        action = f"Send SIGCONT to pid {first.pid}{others}, and find out what stopped it."
    elif all(activity_of(rank) is Activity.LOADER for rank in absent):
        return _starved(absent, after)
    elif all(map(_is_blocked_on_storage, absent)):
        cause, confidence, state = Cause.DISK_IO, 90, "is blocked on storage that moves no bytes"
        action = (
            f"Check the mounts and disks that pid {first.pid} on {first.node} uses (dmesg, df)."
        )
    else:
        if _is_spinning(first) and (lately(first).computing_share() or 0) > _BUSY:
            after.insert(0, _SPINS)
        state = f"never reached {awaited}" if awaited else "makes no progress"
        cause, confidence = Cause.RANK_STALLED, 85
        action = f"See what pid {first.pid} on {first.node} is waiting for, then restart the job."
    chain = [*whereabouts(first), *after]
    clause = f"{names(absent)} {state}"
    return Reason(cause, absent, confidence, clause, chain, action, is_busy=_SPINS in after)
