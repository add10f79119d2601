"""What each way of hanging reports, and what they all ask about a rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Change, name_of
from gpusleuth_core.findings import Cause, Culprit, DeathReason, Symptom
from gpusleuth_core.stacks import Activity

_LATELY = 3.0
_CALLS_SHOWN = 5
_FOR_PEERS = (Activity.JOINING, Activity.COLLECTIVE, Activity.BACKWARD)


class Reason(NamedTuple):
    cause: Cause
    culprits: Sequence[RankHistory]
    confidence: int
    clause: str  # Completes "The job has stopped because …".
    chain: list[str]
    action: str
    nic: str | None = None
    gpu: str | None = None
    changes: Sequence[Change] = ()
    symptom: Symptom = Symptom.HANG
    death: DeathReason | None = None
    place: Culprit | None = None  # Of a culprit that was never seen.
    is_busy: bool = False  # If it goes on by itself, that was a long computation.
    # The same verdict on some of its culprits, where each would stop the job by itself.
    about: Callable[[Sequence[RankHistory]], "Reason"] | None = None
    others: Sequence["Reason"] = ()  # Where other waits end.


def lately(rank: RankHistory, seconds: float = _LATELY) -> TimeRange:
    end = rank.heard_until
    return TimeRange(rank, end - seconds, end, kind=0)


def may_be_waiting(rank: RankHistory, since: float) -> bool:
    """If it was unheard as the job stopped, the call that it then entered is not known."""
    start, end = rank.unheard
    is_unknown = start <= since < end and not (is_stopped(rank) or activity_of(rank))
    return is_waiting(rank) or is_unknown


def activity_of(rank: RankHistory) -> Activity | None:
    return rank.progress.stall.activity if rank.progress.stall else None


def is_stopped(rank: RankHistory) -> bool:
    return rank.progress.is_stopped


def waits_for_device(rank: RankHistory) -> bool:
    return lately(rank).device_wait_share() > 0.5


def was_waiting(rank: RankHistory) -> bool:
    """For its peers, as far as can be told: an NCCL rank waits for them in its GPU's queue."""
    is_queued = any(group.enqueued > group.completed for group in rank.progress.groups)
    # Its stack is the lesser witness, for when its last calls were not seen.
    is_by_stack = rank.progress.moved_at <= rank.unheard[1] + 1 and activity_of(rank) in _FOR_PEERS
    return bool(rank.progress.unfinished) or is_queued or is_by_stack or waits_for_device(rank)


def is_waiting(rank: RankHistory) -> bool:
    return not (rank.progress.exit or is_stopped(rank)) and was_waiting(rank)


def names(ranks: Sequence[RankHistory]) -> str:
    first = f"{name_of(ranks[0].culprit)} on {ranks[0].node}"
    return f"{first} (and {len(ranks) - 1} more)" if ranks[1:] else first


def calls_in(stack: str) -> str:
    return " < ".join(stack.splitlines()[:_CALLS_SHOWN])


def whereabouts(rank: RankHistory) -> list[str]:
    """What it is doing and its own code come first: the innermost calls are seldom telling."""
    name, stall, calls = (
        name_of(rank.culprit),
        rank.progress.stall,
        calls_in(rank.progress.stack),
    )
    if not (stall and stall.activity):
        return [f"{name} is in {calls}"] if calls else []
    at = f", at {stall.own_frame}" * bool(stall.own_frame)
    return [f"{name} is {stall.activity}{at}", f"its innermost calls are {calls}"]
