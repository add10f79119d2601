"""A real two-rank run from the fault lab, cut into its healthy stretches and its faults.

The lab's machine changes speed between one stretch and the next, so each is scaled to steps of
100 ms, and a fault like the stretch before it. The noise within a stretch is left as it was.
"""

from collections import defaultdict
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

import msgspec
import numpy as np

from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.recordings import read_recording
from gpusleuth_core.signals import host
from lab.truth import Truth
from support.paths import ROOT

RUN = ROOT / "tests" / "recordings" / "lab" / "sharded"
FAULTS = ("slow-decoding", "traffic-in", "gc-churn", "cpu-neighbour", "memory-limit")
FAULT_SECONDS = 6.5
_STEP_NS = 100e6
_MOST_DISK_WAIT = 0.05
_WARM_UP, _AFTERMATH, _SHORTEST_STRETCH = 6.5, 1.5, 3.0


class Clip(NamedTuple):
    batches: list
    # By step, rank and phase: data, forward, backward, optimizer and other, in nanoseconds.
    phases: np.ndarray
    transfer: np.ndarray  # By step: what even the later rank waited.
    work: np.ndarray


class Fault(NamedTuple):
    cause: str
    rank: int  # Of the two.
    clip: Clip

    seconds = FAULT_SECONDS


class RecordedStop(NamedTuple):
    rank: int
    batches: list


class Footage(NamedTuple):
    healthy: Clip
    faults: list[Fault]
    stops: dict[str, RecordedStop]


def _own_phases(step):
    phases = [step.data_ns, step.forward_ns, step.backward_ns, step.optimizer_ns]
    return [*phases, max(step.duration_ns - step.communication_wait_ns - sum(phases), 0)]


def _cut(arrivals, start, end):
    """A clip, and its median step."""
    batches = [a.batch for a in arrivals if start < a.at <= end and len(a.batch.ranks) == 2]
    ranks = [sorted(batch.ranks, key=lambda rank: rank.rank) for batch in batches]
    first, second = ([step for pair in ranks for step in pair[n].steps] for n in (0, 1))
    pairs = [(one, min(second, key=lambda s: abs(s.start_ns - one.start_ns))) for one in first]
    clip = Clip(
        batches,
        np.array([[_own_phases(step) for step in pair] for pair in pairs], float),
        np.array([min(step.communication_wait_ns for step in pair) for pair in pairs], float),
        np.array([step.work for step in first]),
    )
    return clip, median(step.duration_ns for step in first)


def _waits_for_its_disk(clip):
    """In one stretch a rank is still reading back what a memory limit made it drop."""
    waits = defaultdict(list)
    for rank in (rank for batch in clip.batches for rank in batch.ranks):
        for series in rank.measurements.series:
            waits[rank.rank] += series.values if series.signal == host.IO_WAIT.name else ()
    return any(fmean(shares) > _MOST_DISK_WAIT for shares in waits.values())


def _scaled(clip, usual_ns):
    scale = _STEP_NS / usual_ns
    return clip._replace(phases=clip.phases * scale, transfer=clip.transfer * scale)


@cache
def footage():
    truth = msgspec.json.decode(RUN.with_suffix(".truth.json").read_bytes(), type=Truth)
    arrivals = list(read_recording(RUN.with_suffix(".rec")))
    stretches, faults, stops, since = [], {}, {}, truth.start + _WARM_UP
    for episode in truth.episodes:
        if episode.start - since >= _SHORTEST_STRETCH:
            clip, usual = _cut(arrivals, since, episode.start)
            is_long = len(clip.work) * usual / SECOND_NS >= _SHORTEST_STRETCH - 1
            if is_long and not _waits_for_its_disk(clip):
                stretches.append(_scaled(clip, usual))
        if episode.shape == "steady" and (injected := episode.injections[0]).fault not in faults:
            clip, _ = _cut(arrivals, episode.start + 0.5, episode.end)
            faults[injected.fault] = Fault(injected.cause, injected.rank, _scaled(clip, usual))
        if episode.shape == "hang":
            during = [a.batch for a in arrivals if episode.start < a.at <= episode.end]
            stops[episode.injections[0].fault] = RecordedStop(episode.injections[0].rank, during)
        # After a hang the job starts again.
        since = episode.end + _AFTERMATH * (2 if episode.shape == "hang" else 1)
    batches, *columns = zip(*stretches, strict=True)
    healthy = Clip([batch for some in batches for batch in some], *map(np.concatenate, columns))
    return Footage(healthy, [faults[name] for name in FAULTS], stops)
