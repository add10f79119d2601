"""Cuts the batches around the start of each incident out of a job's stream, for export.

Diagnosis already holds every rank's last seconds, so a healthy job costs nothing here. When a
finding opens, those of the culprit and a few peers are set aside, and followed for a while.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpusleuth_controller.diagnosis.history.frames import Frame
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.timelines.builder import Shown
from gpusleuth_controller.diagnosis.timelines.timeline_rows import (
    lateness,
    names_of,
    suspects,
    unbroken_frames,
)
from gpusleuth_core.batches import Arrival, FeatureBatch, JobId
from gpusleuth_core.columns.conversion import expand
from gpusleuth_core.findings import Finding, Phase, seconds_of
from gpusleuth_core.kube.incident_recordings import BYTES_LIMIT, IncidentRecording
from gpusleuth_core.recordings import pack

log = logging.getLogger(__name__)

_MOST_RANKS = 8
_MOST_FOLLOWED = 4
_FOLLOWED_SECONDS = 30.0
_NEW_SECONDS = 5.0


class _Part(NamedTuple):
    node: str
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Excerpt:
    """Nothing in it changes, so another thread may pack it."""

    finding: Finding
    parts: tuple[_Part, ...]  # One for each rank, the culprit's first.
    job_ranks: int
    opened_at: float

    def recording(self) -> IncidentRecording | None:
        """To fit the limit it gives up the aftermath, and then peers. None if it cannot fit."""
        count = len(self.parts)
        tries = [(count, _FOLLOWED_SECONDS), (count, _NEW_SECONDS)]
        tries += [(fewer, _NEW_SECONDS) for fewer in (4, 3, 2) if fewer < count]
        for ranks, after in tries:
            arrivals = list(_arrivals(self.finding.job, self.parts[:ranks], self.opened_at + after))
            if len(data := pack(arrivals)) <= BYTES_LIMIT:
                seconds = round(arrivals[-1].at - arrivals[0].at)
                return IncidentRecording(ranks, self.job_ranks, seconds, data)
        return None


Keep = Callable[[Excerpt], object]


def _arrivals(job: JobId, parts: Iterable[_Part], until: float) -> Iterator[Arrival]:
    placed = [(f.end, node, f) for node, frames in parts for f in frames if f.end <= until]
    placed.sort(key=lambda each: each[:2])
    groups = itertools.groupby(placed, key=lambda each: each[:2])
    for sequence, ((end, _), group) in enumerate(groups, 1):
        frames = [frame for _, _, frame in group]
        batch = expand(frames[0].part.message(), [frame.position for frame in frames])
        batch.MergeFrom(FeatureBatch(job=job.message(), agent_run="excerpt", sequence=sequence))
        yield Arrival(at=end, batch=batch)
    yield Arrival(at=placed[-1][0])


class _Following:
    def __init__(
        self, finding: Finding, ranks: Sequence[RankHistory], count: int, opened_at: float
    ) -> None:
        self._finding, self._opened_at, self._job_ranks = finding, opened_at, count or len(ranks)
        culprit = max(suspects(finding.status.culprit, ranks), key=lateness)
        peers = [rank for rank in names_of(ranks) if rank is not culprit]
        spread = peers[:: max(len(peers) // (_MOST_RANKS - 1), 1)][: _MOST_RANKS - 1]
        self._frames = {rank: unbroken_frames(rank) for rank in (culprit, *spread)}

    def extend(self) -> bool:
        """Says whether it is long enough."""
        for rank, frames in self._frames.items():
            if rank.heard_until > frames[-1].end:
                frames += [frame for frame in rank.frames if frame.end > frames[-1].end]
        end = max(frames[-1].end for frames in self._frames.values())
        return end - self._opened_at >= _FOLLOWED_SECONDS

    def excerpt(self) -> Excerpt:
        parts = tuple(_Part(rank.node, tuple(frames)) for rank, frames in self._frames.items())
        return Excerpt(self._finding, parts, self._job_ranks, self._opened_at)


class Excerpts:
    """Hands each excerpt over twice: when its finding opens, and when it is complete."""

    def __init__(self, keep: Keep | None) -> None:
        self._keep = keep
        self._following: dict[str, _Following] = {}
        self._active: set[str] = set()

    def follow(self, changed: Sequence[Finding], ranks: Shown) -> None:
        """Call it after each step of diagnosis, with the findings that this returned."""
        if self._keep and (changed or self._following):
            try:
                self._follow(changed, ranks, self._keep)
            except Exception:  # An excerpt must never cost a finding.
                log.warning("An incident could not be recorded.", exc_info=True)
                self._following.clear()

    def conclude(self) -> None:
        """When the ranks' histories are replaced, and the old ones grow no more."""
        following, self._following = self._following, {}
        if self._keep:
            for each in following.values():
                self._keep(each.excerpt())

    def _follow(self, changed: Sequence[Finding], ranks: Shown, keep: Keep) -> None:
        for finding in changed:
            if finding.name not in self._active and (new := self._start(finding, ranks)):
                self._following[finding.name] = new
                keep(new.excerpt())
            self._active.add(finding.name)
        resolved = {each.name for each in changed if each.status.phase is Phase.RESOLVED}
        self._active -= resolved
        for name, following in list(self._following.items()):
            if following.extend() or name in resolved:
                keep(self._following.pop(name).excerpt())

    def _start(self, finding: Finding, shown: Shown) -> _Following | None:
        detected, (ranks, count) = finding.status.detected_at, shown(finding.status.culprit)
        if not (ranks and detected) or len(self._following) >= _MOST_FOLLOWED:
            return None
        latest, opened_at = max(rank.heard_until for rank in ranks), seconds_of(detected)
        # A worker that took the job over must not replace the start of an incident with its middle.
        return (
            _Following(finding, ranks, count, opened_at)
            if latest - opened_at < _NEW_SECONDS
            else None
        )
