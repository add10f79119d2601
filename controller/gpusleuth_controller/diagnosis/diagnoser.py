"""One job's diagnosis: batches and a clock go in, findings come out.

A worker, `run`, `watch` and `replay` all drive this class, and the same calls give the same
findings. Each call returns the findings that opened, changed or resolved. `now` is Unix time.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple, Self

import msgspec

from gpusleuth_controller.diagnosis.efficiency.sampling import SampledRanks
from gpusleuth_controller.diagnosis.hangs.watch import ENDED, UNWATCHED
from gpusleuth_controller.diagnosis.history.membership import TOGETHER, Membership, cohort_key
from gpusleuth_controller.diagnosis.history.ranks import Node, RankHistory, Ranks
from gpusleuth_controller.diagnosis.history.windows import Spans
from gpusleuth_controller.diagnosis.migration import STATE_VERSION, upgraded
from gpusleuth_controller.diagnosis.paces import paces_later
from gpusleuth_controller.diagnosis.slowdown import baseline
from gpusleuth_controller.diagnosis.slowdown.baseline import (
    Span,
    baselines,
    next_baselines,
)
from gpusleuth_controller.diagnosis.slowdown.cohorts import Cohort
from gpusleuth_controller.diagnosis.slowdown.samples import Sample, Sampler
from gpusleuth_controller.diagnosis.state import State
from gpusleuth_controller.diagnosis.stops import Stops
from gpusleuth_controller.diagnosis.thresholds import HISTORY_SECONDS, SENSITIVITIES
from gpusleuth_controller.diagnosis.timelines.timeline_rows import MOST_READ, representatives
from gpusleuth_core.batches import SECOND_NS, Batch, JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import RECOVERY, Cause, Culprit, Ending, Finding, Phase
from gpusleuth_core.paces import RankPace
from gpusleuth_core.summaries import Summary

_COHORT_SILENCE = 30.0
_MODEL_KEPT_SECONDS = 600.0  # Of a lone rank, whose agent may be being replaced.
_TICK_INTERVAL = 0.45
_SHORTEST_STOP = 2.0
_PREPARED_FROM = 1024  # Ranks.
_RANKS_TICKED_PER_SECOND = 8192  # In a hang, a tick looks closely at each.


class Coverage(NamedTuple):
    ranks_seen: int
    ranks_expected: int | None
    model_ready: bool


def _present(findings: Iterable[Finding | None]) -> list[Finding]:
    return [finding for finding in findings if finding]


def _ending(*cohorts: Cohort | None) -> Ending:
    return ENDED if any(cohort and cohort.has_ended for cohort in cohorts) else UNWATCHED


class Diagnoser:
    def __init__(self, job: JobId, state: State | None = None) -> None:
        self.job = job
        self._begin(state or State.new(job))
        self.tune()

    def _begin(self, state: State) -> None:
        self._state, self._membership = state, Membership()
        self._stops = Stops(state, self._membership)
        self._samplers: defaultdict[str, Sampler] = defaultdict(Sampler)
        self._sampled, self._ticked_at = SampledRanks(), 0.0

    @classmethod
    def restore(cls, job: JobId, data: bytes) -> Self:
        """Raises ValueError for anything but a snapshot."""
        try:
            state = msgspec.msgpack.decode(upgraded(data), type=State)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a snapshot of a diagnosis: {error}") from error
        if state.version != STATE_VERSION:
            raise ValueError(f"a snapshot of unknown version {state.version}")
        return cls(job, state)

    def snapshot(self) -> bytes:
        """The models and open incidents. The last seconds' raw signals are left out."""
        return msgspec.msgpack.encode(self._state)

    @property
    def findings(self) -> list[Finding]:
        """Those that are active."""
        shown = [each for each in self._active() if each.name not in self._state.muting.hidden]
        return list(map(self._as_known, self._state.timelines.as_published(shown)))

    @property
    def is_troubled(self) -> bool:
        """By an incident. What a job has always lost is none."""
        return any(each.name not in self._state.muting.hidden for each in self._incidents())

    @property
    def has_stopped(self) -> bool:
        """For long enough that it may turn out to be a hang."""
        cohort, moved_at = self._state.cohorts.get(TOGETHER), self._state.hang.moved_at
        if cohort is None or not moved_at:
            return False
        return cohort.heard_at - moved_at > max(_SHORTEST_STOP, 1.5 * (cohort.period or 0))

    @property
    def fed_at(self) -> float:
        """When it was last given a batch, or infinity."""
        return max((agent.heard_at for agent in self._state.clocks.agents.values()), default=inf)

    def has_had(self, batch: Batch) -> bool:
        return self._state.clocks.has_had(batch)

    def end_of(self, batch: Batch) -> float:
        return self._state.clocks.end_of(batch)

    def healthy_at(self, after: float) -> float:
        """When the signals begin with which a new slowdown would be compared, if after that."""
        cohorts = (cohort for cohort in self._state.cohorts.values() if not cohort.incident)
        starts = (span.needed_from for cohort in cohorts for span in next_baselines(cohort))
        return min((start for start in starts if start > after), default=inf)

    def baselines_before(self, moment: float) -> dict[str, list[Span]]:
        """By cohort, those that the batches from then on do not give."""
        older = (
            (key, [span for span in baselines(cohort) if span.needed_from < moment])
            for key, cohort in self._state.cohorts.items()
        )
        return {key: spans for key, spans in older if spans}

    def healthy_past(self, spans: Mapping[str, list[Span]]) -> bytes:
        """The raw signals of these baselines, for `inherit`."""
        return baseline.pack(self._membership.history, [s for own in spans.values() for s in own])

    def tune(self, sensitivity: str = "normal", muted: Collection[Cause] = ()) -> None:
        """It is not part of a snapshot."""
        self._sensitivity, self._muted = SENSITIVITIES[sensitivity], frozenset(muted)

    def note_disruptions(self, disruptions: Sequence[Disruption]) -> None:
        """What the cluster says now. It is not part of a snapshot either."""
        self._stops.disruptions = disruptions

    def ranks(self) -> list[RankHistory]:
        return self._membership.known()

    @property
    def size(self) -> int:
        """The bytes of the batches that it holds."""
        return self._membership.history.size

    def shown(self, culprit: Culprit) -> tuple[Sequence[RankHistory], int]:
        """The ranks that are worth showing beside this culprit, and how many the job has."""
        membership = self._membership
        if membership.count_together <= MOST_READ or membership.stepping()[0].member.rank is None:
            return self.ranks(), 0
        some = representatives(membership.stepping(), culprit, self._membership.heard_until)
        gone = [rank for rank in membership.departed if rank.node == culprit.node]
        return [*some, *gone], membership.count

    def ranks_on(self, node: str) -> list[RankHistory]:
        return self._membership.on(node)

    def summary(self, *, is_settled: bool = False) -> Summary:
        """A settled one leaves out the last seconds' steps, and costs next to nothing."""
        return self._state.efficiency.summary(None if is_settled else self._sampled)

    def paces(self) -> list[RankPace]:
        return later() if (later := self.paces_later()) else []

    def paces_later(self) -> Callable[[], list[RankPace]] | None:
        return paces_later(self._membership.nodes.values())

    def _to_publish(self, changed: Iterable[Finding | None], now: float) -> list[Finding]:
        if not (present := _present(changed)):
            return []
        self._state.efficiency.tolls.note(present)
        shown = self._state.muting.sift(present, self._muted, now)
        return list(map(self._as_known, self._state.timelines.attach(shown, self.shown, now)))

    def publish_as(self, names: Mapping[str, str]) -> None:
        """Swaps each pair of names: a later finding may start in the second that gave the other."""
        aliases = self._state.aliases
        active = {aliases.get(each.name, each.name): each.name for each in self._active()}
        for name, known in names.items():
            aliases.setdefault(known, name)
            if name in active:
                aliases[active[name]] = known

    def _as_known(self, finding: Finding) -> Finding:
        if (name := self._state.aliases.get(finding.name)) is None:
            return finding
        if finding.status.phase is Phase.RESOLVED and finding.name not in self._state.muting.hidden:
            del self._state.aliases[finding.name]
        return msgspec.structs.replace(finding, name=name)

    def _active(self) -> list[Finding]:
        return [*self._incidents(), *self._state.efficiency.findings]

    def _incidents(self) -> list[Finding]:
        state = self._state
        slowdowns = [each for each in self._slowdowns() if not state.kernels.speaks_for(each)]
        slowdowns = list(map(state.kernels.speeds.told, slowdowns))
        faults = [fault.finding for fault in state.hardware.faults.values()]
        hangs = (
            *state.hang.findings,
            state.loss.finding if state.loss else None,
            *state.lone.findings,
        )
        return _present(
            [*slowdowns, state.kernels.finding, *hangs, *faults, *state.memory.findings]
        )

    def kernel_requests(self) -> dict[str, list[int]]:
        """By node, the pids of which a kernel window is wanted now."""
        requests: dict[str, list[int]] = {}
        for node, pid in sorted(set(self._state.kernels.wanted(self._slowdowns()))):
            requests.setdefault(node, []).append(pid)
        return requests

    def coverage(self) -> Coverage:
        membership, cohorts = self._membership, self._state.cohorts
        is_ready = TOGETHER in cohorts and cohorts[TOGETHER].is_ready
        lone = (cohorts.get(cohort_key(t)) for node in membership.nodes.values() for t in node.lone)
        is_ready = is_ready or any(cohort and cohort.is_ready for cohort in lone)
        return Coverage(membership.count, membership.world_size or None, is_ready)

    def inherit(self, healthy_past: bytes) -> None:
        """Before `recall`. Raises ValueError for anything but what `healthy_past` gave."""
        if healthy_past:
            self._membership.inherit(baseline.unpack(healthy_past), self.fed_at)

    def recall(self, batches: Iterable[Batch]) -> None:
        """Takes the raw signals back from batches that were fed before the snapshot."""
        for batch, offset in self._state.clocks.already_fed(batches):
            self._membership.file(batch, offset, batch.end_ns / SECOND_NS + offset)

    def excuse_silence(self, batch: Batch, now: float) -> None:
        """Before the batch that ends it is fed. If its agent has restarted, it wasn't the job's."""
        if self._state.clocks.has_restarted(batch):
            for cohort in self._state.cohorts.values():
                cohort.heard_at = now

    def feed(self, batch: Batch, now: float) -> list[Finding]:
        """Raises ValueError if its parts do not fit together."""
        state = self._state
        if (offset := state.clocks.offset_for(batch, now)) is None:
            return []
        if state.clocks.have_parted and not self._incidents():
            self._learn_anew()
            return self.feed(batch, now)
        node, changed = self._membership.file(batch, offset, now), list[Finding]()
        # Each test keeps a healthy batch from a look at its single ranks.
        if batch.has_news or node.name in state.hardware.stuck:
            changed += state.hardware.look(node, now)
        if node.is_troubled or batch.memory:
            changed += state.memory.look(self.job, node, batch.memory, now)
        changed += self._stops.follow_movement(node, now)
        if node.is_troubled or state.lone.by_rank:
            changed += self._stops.follow_lone_ranks(node, now)
        if node.has_stepped:
            changed += self._follow_pace(node, now)
        if node.latest.states.has_kernels:
            changed += self._follow_kernels(node, now)
        changed += self._follow_efficiency(node, now)
        self._stops.follow_ends(node)
        changed = self._to_publish(changed, now) if changed else changed
        return changed if 0 <= now - self._ticked_at < _TICK_INTERVAL else changed + self.tick(now)

    def tick(self, now: float) -> list[Finding]:
        """Lets time pass, so that a job that has stopped or gone silent is noticed."""
        interval = max(_TICK_INTERVAL, self._membership.count / _RANKS_TICKED_PER_SECOND)
        if abs(now - self._ticked_at) < interval:
            return []
        self._ticked_at, state = now, self._state
        changed = [
            *self._stops.look(now),
            *state.hardware.resolve_quiet(now),
            *self._stops.look_for_loss(now),
        ]
        for cohort in [c for c in state.cohorts.values() if now - c.heard_at > _COHORT_SILENCE]:
            changed += state.kernels.merge(cohort.close(now, _ending(cohort)))
            if cohort.key == TOGETHER:  # It stays, so that a restart keeps the model.
                changed += state.hang.close(now, _ending(cohort))
            elif not cohort.is_ready or now - cohort.heard_at > _MODEL_KEPT_SECONDS:
                del state.cohorts[cohort.key]
                self._samplers.pop(cohort.key, None)
        changed += state.kernels.resolve_stale(self._membership, now)
        changed += state.memory.resolve_unheard(now)
        if now - state.efficiency.heard_until > _MODEL_KEPT_SECONDS:
            changed += state.efficiency.close(now, _ending(*state.cohorts.values()))
        self._membership.tidy(now, self._needed)
        published = self._to_publish(changed, now)
        return published + self._to_publish(state.muting.outdated(self._active(), self._muted), now)

    def _needed(self) -> tuple[float, Callable[[], Spans]]:
        cohorts = sorted(self._state.cohorts.values(), key=lambda cohort: not cohort.incident)
        seconds = max((cohort.seconds_needed for cohort in cohorts), default=HISTORY_SECONDS)
        return seconds, lambda: [span for cohort in cohorts for span in cohort.spans_needed()]

    def look_for_loss(self, now: float) -> list[Finding]:
        """Lets no time pass, for a silent job whose agents' backlog may yet come."""
        return self._to_publish(self._stops.look_for_loss(now), now)

    def finish(self, now: float) -> list[Finding]:
        state = self._state
        ending = _ending(*state.cohorts.values())
        changed = [*self._stops.look(now, is_over=True), *state.hang.close(now, ending)]
        for cohort in state.cohorts.values():
            if cohort.incident:
                own = RECOVERY if cohort.incident.quiet_samples else _ending(cohort)
                changed += state.kernels.merge(cohort.close(now, own))
        changed += state.kernels.close(now, ending)
        changed += state.memory.close(now, ending)
        changed += state.efficiency.close(now, ending)
        changed += state.loss.close(now, ending) if state.loss else []
        return self._to_publish([*changed, *state.hardware.close(now, ending.outcome)], now)

    def _learn_anew(self) -> None:
        """The receiver's clock has jumped ahead of every time that is remembered."""
        fresh, old = State.new(self.job), self._state
        fresh.hardware, fresh.efficiency = old.hardware, old.efficiency
        fresh.muting, fresh.aliases = old.muting, old.aliases
        self._begin(fresh)

    def _slowdowns(self) -> list[Finding]:
        return [c.incident.finding for c in self._state.cohorts.values() if c.incident]

    def _follow_efficiency(self, node: Node, now: float) -> list[Finding]:
        state = self._state
        if node.sampled == [] and node.latest.end - state.efficiency.heard_until < _TICK_INTERVAL:
            return []
        self._sampled.add(node)
        ratios = [cohort.ratio for cohort in state.cohorts.values() if cohort.ratio]
        if ratios or state.hang.finding or state.lone.findings or state.kernels.finding:
            state.efficiency.note_incident(max(ratios, default=1))
        ranks, end = self._membership.count, node.latest.end
        return state.efficiency.look(self.job, self._sampled, ranks, end, now)

    def _follow_kernels(self, node: Node, now: float) -> list[Finding]:
        changed, ranks = [], self._membership.present()
        for rank in (t for t in node.ranks if node.latest.states.has_kernels >> t.position & 1):
            changed += self._state.kernels.look(rank, ranks, self._slowdowns(), now)
        return changed

    def _follow_pace(self, node: Node, now: float) -> list[Finding]:
        membership, part, changed = self._membership, node.latest, []
        for lone in [None] * bool(node.has_stepped & node.communicates) + node.lone:
            key = cohort_key(lone) if lone else TOGETHER
            cohort, sampler = self._state.cohort(key, now), self._samplers[key]
            cohort.heard_at = now
            sampler.add(part, 1 << lone.position if lone else node.communicates)
            for kind, sample in sampler.take(part.end, 1 if lone else membership.count_together):
                changed += self._judge(cohort, kind, sample, membership.stepping(lone), now)
        return changed

    def _judge(
        self, cohort: Cohort, kind: int, sample: Sample, ranks: Ranks, now: float
    ) -> list[Finding]:
        if len(ranks) >= _PREPARED_FROM:
            self._membership.history.prepare(self._membership.heard_until)
        is_new = cohort.incident is None
        change = cohort.add(kind, sample, ranks, now, self._sensitivity)
        return self._state.kernels.merge(change, is_new=is_new) if change else []
