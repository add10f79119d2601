"""What a batch may hold, whether it comes from the wire or from a recording.

A batch whose frame is wrong is refused whole. Inside a sound one, a value that cannot be true is
taken out and counted, so that one broken collector does not cost the job its other signals.
"""

import re
from collections.abc import Callable
from math import isfinite
from typing import Any

from gpusleuth_core.batches import (
    BATCH_VERSION,
    COLUMNS_VERSION,
    SECOND_NS,
    TICK_NS,
    Batch,
    Collective,
    FeatureBatch,
    JobId,
    KernelWindow,
    Measurements,
    ProcessGroup,
    Rank,
    Step,
)
from gpusleuth_core.signals import all_signals
from gpusleuth_core.transport import BATCH_BYTES_LIMIT

RANKS_LIMIT = 1024  # Of one job on one node.
WORLD_SIZE_LIMIT = 1 << 18
GROUPS_LIMIT = 128  # Of one rank. The next four are of one group.
GROUP_TEXT_LIMIT = 32
MEMBER_RUNS_LIMIT = 256
UNFINISHED_LIMIT = 4
BATCH_PEERS_LIMIT = 32
_NAME_LIMIT = 512
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_LARGEST_COUNT = 1 << 53
_LONGEST_WINDOW_NS = 3600 * SECOND_NS
_LONGEST_STEP_NS = 7 * 24 * 3600 * SECOND_NS
# A collector may hand in its ticks some windows late, and a step ends a little after its window.
_LEEWAY_NS = 60 * SECOND_NS


def _flaw_of_header(batch: Batch | FeatureBatch, version: int) -> str:
    if batch.version != version:
        return f"This gpusleuth reads batches of version {version}, not {batch.version}."
    if not 0 < batch.end_ns - batch.start_ns <= _LONGEST_WINDOW_NS:
        return "A batch must end after it starts, and within an hour."
    return ""


def _too_many(ranks: int) -> str:
    return f"A batch of {ranks} ranks is over the limit of {RANKS_LIMIT} per node."


def flaw(batch: FeatureBatch) -> str:
    """Why nothing in the batch can be used, if so."""
    ranks = len(batch.ranks)
    return _flaw_of_header(batch, BATCH_VERSION) or _too_many(ranks) * (ranks > RANKS_LIMIT)


def refusal(batch: Batch, size: int) -> str:
    """Why a controller must not store the batch, if so."""
    if size > BATCH_BYTES_LIMIT:
        return f"A batch of {size} bytes is over the limit of {BATCH_BYTES_LIMIT}."
    if reason := _flaw_of_header(batch, COLUMNS_VERSION):
        return reason
    if (ranks := len(batch.states) // 2) > RANKS_LIMIT:
        return _too_many(ranks)
    lengths = list(map(len, (*(job := JobId.of(batch)), batch.node, batch.agent_run)))
    if not 0 < min(lengths) <= max(lengths) <= _NAME_LIMIT:
        return f"A batch must name its job, node and agent, in up to {_NAME_LIMIT} characters each."
    if not _NAMESPACE.fullmatch(job.namespace):
        return "The job's namespace is not a valid name."
    return ""


def sanitise(batch: FeatureBatch) -> int:
    """Takes out what cannot be true, or means nothing to this version. Returns how much."""
    start, end = batch.start_ns, batch.end_ns
    count = sanitise_ranks(batch) + _weed_signals(batch.shared, start, end)
    for rank in batch.ranks:
        count += _keep(rank.steps, lambda step: is_possible_step(step, end))
        count += _keep(rank.collectives, lambda call: is_possible_call(call, end))
        count += _weed_signals(rank.measurements, start, end)
    return count


def sanitise_ranks(batch: FeatureBatch) -> int:
    """The part of that which is about the ranks themselves, their groups and their kernels."""
    pids: set[int] = set()

    def is_first_with_its_pid(rank: Rank) -> bool:
        is_first = rank.pid not in pids
        pids.add(rank.pid)
        return is_first

    count = _keep(batch.ranks, is_first_with_its_pid)
    for rank in batch.ranks:
        # Both come from the job's own environment.
        for field in ("rank", "world_size"):
            if getattr(rank, field) > WORLD_SIZE_LIMIT:
                rank.ClearField(field)
                count += 1
        if rank.HasField("kernels") and not _has_even_columns(rank.kernels):
            rank.ClearField("kernels")
            count += 1
        if len(rank.groups) > GROUPS_LIMIT:
            count += len(rank.groups)
            rank.ClearField("groups")
        elif rank.groups:
            count += _keep(rank.groups, is_possible_group)
    return count


def _keep(items: Any, is_sound: Callable[[Any], bool]) -> int:
    return _drop(items, [index for index, item in enumerate(items) if not is_sound(item)])


def _drop(items: Any, indexes: list[int]) -> int:
    if indexes:
        # Deleting one by one would take quadratic time.
        unwanted = set(indexes)
        kept = [item.SerializeToString() for i, item in enumerate(items) if i not in unwanted]
        del items[:]
        for data in kept:
            items.add().ParseFromString(data)
    return len(indexes)


def _weed_signals(place: Measurements, start_ns: int, end_ns: int) -> int:
    known = all_signals()
    readings = [
        index
        for index, reading in enumerate(place.readings)
        if not (reading.signal in known and isfinite(reading.value))
    ]
    series = [
        index
        for index, each in enumerate(place.series)
        if not (
            each.signal in known
            and is_timely(each.start_ns, len(each.values), start_ns, end_ns)
            and isfinite(sum(each.values[:]))
        )
    ]
    events = [index for index, event in enumerate(place.events) if event.signal not in known]
    return (
        _drop(place.readings, readings) + _drop(place.series, series) + _drop(place.events, events)
    )


def is_timely(first_ns: int, ticks: int, start_ns: int, end_ns: int) -> bool:
    """Of a series in a batch with that window."""
    return start_ns - _LEEWAY_NS <= first_ns <= end_ns + _LEEWAY_NS - ticks * TICK_NS


def is_possible_step(step: Step, end_ns: int) -> bool:
    phases = (
        step.data_ns,
        step.forward_ns,
        step.backward_ns,
        step.communication_wait_ns,
        step.optimizer_ns,
    )
    return (
        0 < step.duration_ns <= _LONGEST_STEP_NS
        and -2 * _LONGEST_STEP_NS <= step.start_ns - end_ns - _LEEWAY_NS <= -step.duration_ns
        and min(phases) >= 0
        and max(phases) <= _LONGEST_STEP_NS
    )


def is_possible_call(call: Collective, end_ns: int) -> bool:
    return (
        call.arrival_ns <= end_ns + _LEEWAY_NS
        and 0 <= call.waited_ns <= _LONGEST_STEP_NS
        and max(call.size, call.rank) <= WORLD_SIZE_LIMIT
    )


def is_possible_group(group: ProcessGroup) -> bool:
    runs, unfinished = group.members, group.unfinished
    if len(runs) > MEMBER_RUNS_LIMIT or len(unfinished) > UNFINISHED_LIMIT:
        return False
    floor = 0  # Runs rise and do not overlap, which bounds how many members they list.
    for run in runs:
        if run.first < floor or not run.count or (run.count > 1 and not run.stride):
            return False
        floor = run.first + (run.count - 1) * run.stride + 1
    return (
        floor <= WORLD_SIZE_LIMIT
        and _are_short_and_plain(group.name, group.description)
        and max(group.completed, group.started) <= group.enqueued < _LARGEST_COUNT
        and 0 <= group.device_seconds <= _LONGEST_STEP_NS / SECOND_NS
        and all(map(_is_possible_queued, unfinished))
    )


def _is_possible_queued(queued: ProcessGroup.Queued) -> bool:
    return (
        len(queued.destinations) + len(queued.sources) <= BATCH_PEERS_LIMIT
        and max([queued.peer, *queued.destinations, *queued.sources]) < WORLD_SIZE_LIMIT
        and queued.sequence < _LARGEST_COUNT
        and _are_short_and_plain(queued.operation, queued.shape)
    )


def _are_short_and_plain(first: str, second: str) -> bool:
    return max(len(first), len(second)) <= GROUP_TEXT_LIMIT and (first + second).isprintable()


def _has_even_columns(window: KernelWindow) -> bool:
    columns = window.shape, window.lane, window.correlation_step, window.start_step, window.duration
    return len(set(map(len, columns))) == 1
