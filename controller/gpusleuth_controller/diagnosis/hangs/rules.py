"""The order in which a stopped job's reasons are tried. The first that holds is the cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpusleuth_controller.diagnosis.hangs.blockage import (
    PATIENCE_WITHOUT_CAUSE,
    blockage,
    downed_link,
    lost_packets,
    unexplained_wait,
)
from gpusleuth_controller.diagnosis.hangs.departure import departure, has_given_up, is_victim
from gpusleuth_controller.diagnosis.hangs.lost_node import disrupted, out_of_sight, vanished
from gpusleuth_controller.diagnosis.hangs.mismatch import mismatch
from gpusleuth_controller.diagnosis.hangs.missing import are_joining, missing
from gpusleuth_controller.diagnosis.hangs.on_device import has_groups, on_device
from gpusleuth_controller.diagnosis.hangs.reasons import Reason, is_stopped, lately, was_waiting
from gpusleuth_controller.diagnosis.hangs.stall import (
    LONGEST_EXCUSE,
    all_stalled,
    is_busy_elsewhere,
    stall,
    stalled,
)
from gpusleuth_controller.diagnosis.hangs.stuck_gpu import odd_gpu, stuck_gpus
from gpusleuth_controller.diagnosis.history.ranks import RankHistory, gpus_of
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import Cause, Status

STALE = 3.0
_SHORTEST_TIMEOUT = 30.0  # Where steps are long. In shorter ones, half of what makes a hang.
_AFTERMATH = 2.0  # For the other ranks' reactions to an exit to arrive.
_LONGEST_SHUTDOWN = 6.0  # Of a rank that has raised an exception.
_LONG_AGO = 25.0  # The others may have regrouped since an exit.
_AS_IT_STOPPED = 3.0  # Seconds, beside a step.
_ALL_THE_TIME = 0.8


@dataclass
class Stop:
    ranks: Sequence[RankHistory]  # With those that have lately ended, or are no longer heard.
    since: float
    silence: float
    allowed: float  # The silence that makes a hang.
    period: float
    now: float
    is_over: bool  # Nothing more will be heard.
    known: Status | None
    disruptions: Sequence[Disruption]

    @cached_property
    def ended(self) -> list[RankHistory]:
        return [rank for rank in self.ranks if rank.progress.exit]

    @cached_property
    def silent(self) -> list[RankHistory]:
        return [t for t in self.ranks if not t.progress.exit and self.now - t.heard_at > STALE]

    @cached_property
    def heard(self) -> list[RankHistory]:
        """Alive or not."""
        silent = set(self.silent)
        return [rank for rank in self.ranks if rank not in silent]


def _vanished(stop: Stop) -> Reason | None:
    if not all(is_victim(rank) or was_waiting(rank) for rank in stop.heard):
        return None
    return vanished(stop.silent, stop.since, _AS_IT_STOPPED + 1.5 * stop.period)


def _before_the_timeout(stop: Stop) -> Reason:
    ranks = stop.heard
    if has_groups(ranks) and (reason := on_device(ranks, stop.since, stop.silence)):
        return reason
    if reason := mismatch(ranks) or (
        missing(ranks, LONGEST_EXCUSE) if are_joining(ranks) else None
    ):
        return reason
    absent = [rank for rank in ranks if not (was_waiting(rank) or is_victim(rank))]
    if absent and stop.silence > stop.allowed / 2:
        return stalled(absent, "the collective in which the others timed out")
    if len(ranks) < gpus_of(stop.ranks):
        return _vanished(stop) or out_of_sight(stop.silent)
    return (
        downed_link(ranks, stop.since)
        or odd_gpu(ranks, (), "the collective in which its peers timed out")
        or lost_packets(ranks, stop.since)
        or unexplained_wait(ranks)
    )


def _after_an_exit(stop: Stop) -> Reason | None:
    times = [rank.progress.exit.at for rank in stop.ranks if rank.progress.exit]
    living = [rank for rank in stop.heard if not rank.progress.exit]
    is_resting = stop.silence < stop.allowed or is_busy_elsewhere(living, stop.silence)
    if stop.now - max(times) > _LONG_AGO and is_resting:
        return None
    if not stop.is_over and stop.now - min(times) <= _AFTERMATH:
        return None
    if has_given_up(stop.ranks, stop.since + min(stop.allowed / 2, _SHORTEST_TIMEOUT)):
        # The true culprit may be on its way out, or on a node that has only just fallen silent.
        is_early = stop.now - min(times) < _LONGEST_SHUTDOWN and is_victim(stop.ended[0])
        return None if is_early and living and not stop.is_over else _before_the_timeout(stop)
    is_bad = any(rank.progress.exit and rank.progress.exit.code != 0 for rank in stop.ended)
    is_overdue = stop.silence >= stop.allowed
    if reason := (is_bad and mismatch(stop.heard)) or departure(stop.heard, is_overdue):
        return reason
    return _outlived(stop, living) if is_overdue else None


def _outlived(stop: Stop, living: Sequence[RankHistory]) -> Reason | None:
    """Ranks that stand after their peers have ended, as in a last save to a dead mount."""
    if any(rank.progress.exit and rank.progress.exit.was_asked for rank in stop.ended):
        return None
    # Those that were started since belong to the next attempt, and may still be starting.
    return all_stalled([t for t in living if t.has_stepped and not was_waiting(t)], stop.silence)


def _alone(stop: Stop) -> Reason | None:
    [rank] = stop.heard
    if lately(rank, stop.allowed - 1).device_wait_share() > _ALL_THE_TIME:
        return stuck_gpus([rank], "does not finish the work that its host waits for")
    return all_stalled([rank], stop.silence)


def _among_the_living(stop: Stop) -> Reason | None:
    ranks, lacks_ranks = stop.heard, len(stop.heard) < gpus_of(stop.ranks)
    if all(map(is_stopped, ranks)):  # Unlike a cancelled job, it keeps its GPUs.
        return stalled(ranks)
    if not ranks[0].has_peers or (gpus_of(stop.ranks) == 1 and not has_groups(ranks)):
        return _alone(stop)
    if are_joining(ranks) and not stop.silent and (reason := missing(ranks, stop.silence)):
        return reason
    is_on_device = has_groups(ranks)
    if is_on_device and (reason := on_device(ranks, stop.since, stop.silence)):
        return reason
    if not is_on_device or any(rank.progress.waits_on_host for rank in ranks):
        if reason := mismatch(ranks) or stall(ranks, stop.since, stop.silence):
            return reason
        if not lacks_ranks:
            overdue = stop.silence / stop.allowed
            return blockage(ranks, stop.since, overdue, is_known=stop.known is not None)
    if not (lacks_ranks and all(map(was_waiting, ranks))):
        return None
    # Until it was last heard, it may have been at work on a checkpoint.
    unexplained = min([stop.silence, *(stop.now - rank.heard_at for rank in stop.silent)])
    is_overdue = unexplained >= PATIENCE_WITHOUT_CAUSE * stop.allowed
    return _vanished(stop) or (out_of_sight(stop.silent) if is_overdue else None)


def reason_for(stop: Stop) -> Reason | None:
    is_open = not stop.known or stop.known.cause in (
        Cause.RANK_EXITED,
        Cause.NODE_LOST,
        Cause.UNKNOWN,
    )
    if is_open and stop.disruptions:
        silent = stop.silent if stop.silence >= stop.allowed or stop.ended else []
        if reason := disrupted([*stop.ended, *silent], stop.disruptions):
            return reason
    if stop.ended:
        # Timeouts end the ranks that waited, which changes nothing.
        return None if stop.known else _after_an_exit(stop)
    reason = _among_the_living(stop) if stop.heard else None
    # Blame that several nodes share must not fall on those that happen still to be heard.
    shared = stop.known.cause if stop.known and not stop.known.culprit.node else None
    return None if reason and stop.silent and reason.cause is shared else reason
