"""What each way of hanging reports, and what they all ask about a rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpusleuth_controller.diagnosis.cases import Change, name_of
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.history.trails import Trail
from gpusleuth_core.findings import Cause, Culprit, DeathReason, Symptom
from gpusleuth_core.stacks import Activity

_LATELY = 3.0
_CALLS_SHOWN = 5
_FOR_PEERS = (Activity.JOINING, Activity.COLLECTIVE, Activity.BACKWARD)


class Reason(NamedTuple):
    cause: Cause
    culprits: Sequence[Trail]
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
    about: Callable[[Sequence[Trail]], "Reason"] | None = None
    others: Sequence["Reason"] = ()  # Where other waits end.


def lately(trail: Trail, seconds: float = _LATELY) -> TimeRange:
    end = trail.heard_until
    return TimeRange(trail, end - seconds, end, kind=0)


def may_be_waiting(trail: Trail, since: float) -> bool:
    """If it was unheard as the job stopped, the call that it then entered is not known."""
    start, end = trail.unheard
    is_unknown = start <= since < end and not (is_stopped(trail) or activity_of(trail))
    return is_waiting(trail) or is_unknown


def activity_of(trail: Trail) -> Activity | None:
    return trail.progress.stall.activity if trail.progress.stall else None


def is_stopped(trail: Trail) -> bool:
    return trail.progress.is_stopped


def waits_for_device(trail: Trail) -> bool:
    return lately(trail).device_wait_share() > 0.5


def was_waiting(trail: Trail) -> bool:
    """For its peers, as far as can be told: an NCCL rank waits for them in its GPU's queue."""
    is_queued = any(group.enqueued > group.completed for group in trail.progress.groups)
    # Its stack is the lesser witness, for when its last calls were not seen.
    is_by_stack = (
        trail.progress.moved_at <= trail.unheard[1] + 1 and activity_of(trail) in _FOR_PEERS
    )
    return bool(trail.progress.unfinished) or is_queued or is_by_stack or waits_for_device(trail)


def is_waiting(trail: Trail) -> bool:
    return not (trail.progress.exit or is_stopped(trail)) and was_waiting(trail)


def names(trails: Sequence[Trail]) -> str:
    first = f"{name_of(trails[0].culprit)} on {trails[0].node}"
    return f"{first} (and {len(trails) - 1} more)" if trails[1:] else first


def calls_in(stack: str) -> str:
    return " < ".join(stack.splitlines()[:_CALLS_SHOWN])


def whereabouts(trail: Trail) -> list[str]:
    """What it is doing and its own code come first: the innermost calls are seldom telling."""
    name, stall, calls = (
        name_of(trail.culprit),
        trail.progress.stall,
        calls_in(trail.progress.stack),
    )
    if not (stall and stall.activity):
        return [f"{name} is in {calls}"] if calls else []
    at = f", at {stall.own_frame}" * bool(stall.own_frame)
    return [f"{name} is {stall.activity}{at}", f"its innermost calls are {calls}"]
