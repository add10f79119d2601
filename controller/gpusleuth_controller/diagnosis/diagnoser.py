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
from gpusleuth_controller.diagnosis.efficiency.watch import EfficiencyWatch
from gpusleuth_controller.diagnosis.hangs.lone import LoneWatches
from gpusleuth_controller.diagnosis.hangs.watch import ENDED, UNWATCHED, HangWatch
from gpusleuth_controller.diagnosis.hardware.memory_growth import MemoryWatch
from gpusleuth_controller.diagnosis.hardware.watch import HardwareWatch
from gpusleuth_controller.diagnosis.history.clocks import Clocks
from gpusleuth_controller.diagnosis.history.membership import TOGETHER, Membership, cohort_key
from gpusleuth_controller.diagnosis.history.trails import Trail, gpus_of
from gpusleuth_controller.diagnosis.kernels.live.watch import KernelWatch
from gpusleuth_controller.diagnosis.migration import STATE_VERSION, upgraded
from gpusleuth_controller.diagnosis.paces import paces_later, paces_of
from gpusleuth_controller.diagnosis.slowdown.baseline import (
    HealthyPast,
    Span,
    baselines,
    next_baselines,
)
from gpusleuth_controller.diagnosis.slowdown.cohorts import Cohort
from gpusleuth_controller.diagnosis.slowdown.samples import Sampler
from gpusleuth_controller.diagnosis.thresholds import SENSITIVITIES
from gpusleuth_controller.diagnosis.timelines.builder import Timelines
from gpusleuth_controller.diagnosis.tuning import Muting
from gpusleuth_core.batches import SECOND_NS, FeatureBatch, JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import RECOVERY, Cause, Ending, Finding, Phase, Severity
from gpusleuth_core.paces import RankPace
from gpusleuth_core.summaries import Summary

_COHORT_SILENCE = 30.0
_MODEL_KEPT_SECONDS = 600.0  # Of a lone rank, whose agent may be being replaced.
_TICK_INTERVAL = 0.45
_SHORTEST_STOP = 2.0
_RANKS_TICKED_PER_SECOND = 8192  # In a hang, a tick looks closely at each.


class Coverage(NamedTuple):
    ranks_seen: int
    ranks_expected: int | None
    model_ready: bool


class _State(msgspec.Struct):
    version: int
    clocks: Clocks
    cohorts: dict[str, Cohort]
    hang: HangWatch
    hardware: HardwareWatch
    kernels: KernelWatch
    muting: Muting = msgspec.field(default_factory=Muting)
    timelines: Timelines = msgspec.field(default_factory=Timelines)
    loss: HangWatch | None = None  # Of all its nodes at once.
    aliases: dict[str, str] = {}  # The names by which users know some findings, by their own.
    lone: LoneWatches = msgspec.field(default_factory=LoneWatches)
    memory: MemoryWatch = msgspec.field(default_factory=MemoryWatch)
    efficiency: EfficiencyWatch = msgspec.field(default_factory=EfficiencyWatch)


def _present(findings: Iterable[Finding | None]) -> list[Finding]:
    return [finding for finding in findings if finding]


def _ending(*cohorts: Cohort | None) -> Ending:
    return ENDED if any(cohort and cohort.has_ended for cohort in cohorts) else UNWATCHED


class Diagnoser:
    def __init__(self, job: JobId) -> None:
        self.job = job
        self._state = _State(
            STATE_VERSION, Clocks(), {}, HangWatch(job), HardwareWatch(job), KernelWatch(job)
        )
        self._membership = Membership()
        self._samplers: defaultdict[str, Sampler] = defaultdict(Sampler)
        self._sampled = SampledRanks()
        self._ticked_at = 0.0
        self._disruptions: Sequence[Disruption] = ()
        self.tune()

    @classmethod
    def restore(cls, job: JobId, data: bytes) -> Self:
        """Raises ValueError for anything but a snapshot."""
        diagnoser = cls(job)
        try:
            diagnoser._state = msgspec.msgpack.decode(upgraded(data), type=_State)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a snapshot of a diagnosis: {error}") from error
        if diagnoser._state.version != STATE_VERSION:
            raise ValueError(f"a snapshot of unknown version {diagnoser._state.version}")
        return diagnoser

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

    def has_had(self, batch: FeatureBatch) -> bool:
        return self._state.clocks.has_had(batch)

    def end_of(self, batch: FeatureBatch) -> float:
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
        trails = self._membership.present()
        wanted = {trail: own for trail in trails if (own := spans.get(cohort_key(trail)))}
        return self._membership.past.pack(wanted, [span for own in spans.values() for span in own])

    def tune(self, sensitivity: str = "normal", muted: Collection[Cause] = ()) -> None:
        """It is not part of a snapshot."""
        self._sensitivity, self._muted = SENSITIVITIES[sensitivity], frozenset(muted)

    def note_disruptions(self, disruptions: Sequence[Disruption]) -> None:
        """What the cluster says now. It is not part of a snapshot either."""
        self._disruptions = disruptions

    def ranks(self) -> list[Trail]:
        return [*self._membership.present(), *self._membership.departed]

    def ranks_on(self, node: str) -> list[Trail]:
        return self._membership.on(node)

    def summary(self, *, is_settled: bool = False) -> Summary:
        """A settled one leaves out the last seconds' steps, and costs next to nothing."""
        return self._state.efficiency.summary(None if is_settled else self._sampled)

    def paces(self) -> list[RankPace]:
        return paces_of(self._membership.present())

    def paces_later(self) -> Callable[[], list[RankPace]] | None:
        return paces_later(self._membership.present())

    def _to_publish(self, changed: Iterable[Finding | None], now: float) -> list[Finding]:
        if not (present := _present(changed)):
            return []
        self._state.efficiency.tolls.note(present)
        shown = self._state.muting.sift(present, self._muted, now)
        return list(map(self._as_known, self._state.timelines.attach(shown, self.ranks, now)))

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
        trails = self._membership.present()
        cohorts = (self._state.cohorts.get(key) for key in {TOGETHER, *map(cohort_key, trails)})
        expected = max((trail.latest.world_size for trail in trails), default=0)
        return Coverage(len(trails), expected or None, any(c and c.is_ready for c in cohorts))

    def inherit(self, healthy_past: bytes) -> None:
        """Before `recall`. Raises ValueError for anything but what `healthy_past` gave."""
        self._membership.past = HealthyPast(healthy_past)

    def recall(self, batches: Iterable[FeatureBatch]) -> None:
        """Takes the raw signals back from batches that were fed before the snapshot."""
        for batch, offset in self._state.clocks.already_fed(batches):
            self._membership.file(batch, offset, batch.end_ns / SECOND_NS + offset)

    def excuse_silence(self, batch: FeatureBatch, now: float) -> None:
        """Before the batch that ends it is fed. If its agent has restarted, it wasn't the job's."""
        if self._state.clocks.has_restarted(batch):
            for cohort in self._state.cohorts.values():
                cohort.heard_at = now

    def feed(self, batch: FeatureBatch, now: float, data: bytes = b"") -> list[Finding]:
        """It is quicker with `data`, the bytes from which the batch was parsed."""
        if (offset := self._state.clocks.offset_for(batch, now)) is None:
            return []
        if self._state.clocks.have_parted and not self._incidents():
            self._learn_anew()
            return self.feed(batch, now)
        trails = self._membership.file(batch, offset, now, data)
        end = batch.end_ns / SECOND_NS + offset
        changed = [
            *self._state.hardware.look(batch, trails, now),
            *self._state.memory.look(self.job, batch, trails, now),
            *self._follow_movement(trails, now),
            *self._follow_hung_ranks(batch, trails, now),
            *self._follow_lone_ranks(batch, trails, now),
            *self._follow_pace(trails, end, now),
            *self._follow_kernels(trails, now),
            *self._follow_efficiency(trails, end, now),
        ]
        self._follow_ends(trails)
        return self._to_publish(changed, now) + self.tick(now)

    def tick(self, now: float) -> list[Finding]:
        """Lets time pass, so that a job that has stopped or gone silent is noticed."""
        interval = max(_TICK_INTERVAL, len(self._membership.present()) / _RANKS_TICKED_PER_SECOND)
        if abs(now - self._ticked_at) < interval:
            return []
        self._ticked_at, state = now, self._state
        changed = [*self._look_for_hangs(now), *state.hardware.resolve_quiet(now), *self._lost(now)]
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
        self._membership.tidy(now, lambda key, end: self._cohort(key, now).spans_needed(end))
        published = self._to_publish(changed, now)
        return published + self._to_publish(state.muting.outdated(self._active(), self._muted), now)

    def look_for_loss(self, now: float) -> list[Finding]:
        """Lets no time pass, for a silent job whose agents' backlog may yet come."""
        return self._to_publish(self._lost(now), now)

    def _lost(self, now: float) -> list[Finding]:
        state = self._state
        if not (state.loss or self._disruptions) or (state.hang.finding and not state.loss):
            return []
        watch = state.loss or HangWatch(self.job, key="loss")
        ranks = [*self._membership.present(), *self._membership.unheard()]
        changed = watch.look_for_loss(ranks, self._disruptions, now)
        state.loss = watch if watch.finding else None
        return changed

    def finish(self, now: float) -> list[Finding]:
        state = self._state
        ending = _ending(*state.cohorts.values())
        changed = [*self._look_for_hangs(now, is_over=True), *state.hang.close(now, ending)]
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
        fresh = Diagnoser(self.job)
        fresh._state.hardware = self._state.hardware
        fresh._state.efficiency = self._state.efficiency
        fresh._state.muting, fresh._state.aliases = self._state.muting, self._state.aliases
        self._state, self._membership, self._samplers = (
            fresh._state,
            fresh._membership,
            fresh._samplers,
        )
        self._sampled = fresh._sampled

    def _slowdowns(self) -> list[Finding]:
        return [c.incident.finding for c in self._state.cohorts.values() if c.incident]

    def _follow_efficiency(self, trails: list[Trail], end: float, now: float) -> list[Finding]:
        state = self._state
        self._sampled.add(trails)
        ratios = [cohort.ratio for cohort in state.cohorts.values() if cohort.ratio]
        if ratios or state.hang.finding or state.lone.findings or state.kernels.finding:
            state.efficiency.note_incident(max(ratios, default=1))
        return state.efficiency.look(
            self.job, self._sampled, len(self._membership.present()), end, now
        )

    def _follow_kernels(self, trails: list[Trail], now: float) -> list[Finding]:
        changed = []
        for trail in (trail for trail in trails if trail.latest.HasField("kernels")):
            ranks = self._membership.present()
            changed += self._state.kernels.look(trail, ranks, self._slowdowns(), now)
        return changed

    def _cohort(self, key: str, now: float) -> Cohort:
        if key not in self._state.cohorts:
            self._state.cohorts[key] = Cohort(self.job, key, heard_at=now)
        return self._state.cohorts[key]

    def _follow_ends(self, trails: list[Trail]) -> None:
        for trail in trails:
            if cohort := self._state.cohorts.get(
                TOGETHER if trail.has_peers else cohort_key(trail)
            ):
                ended = trail.progress.exit is not None
                cohort.has_ended = ended or (cohort.has_ended and not trail.frames[-1].sums)
                if ended and trail.has_peers:
                    return

    def _follow_movement(self, trails: list[Trail], now: float) -> list[Finding]:
        together = [trail for trail in trails if trail.has_peers]
        if not together:
            return []
        cohort, at = self._cohort(TOGETHER, now), max(t.progress.moved_at for t in together)
        is_step = any(trail.frames[-1].sums for trail in together)
        cohort.heard_at = now
        since = max(trail.followed_since if trail.has_stepped else 0 for trail in together)
        if not since or self._stopping_fault():
            since = now  # Neither a start-up nor a failed GPU is a pause in the job's rhythm.
        hang, has_ended = self._state.hang, cohort.has_ended
        if resolved := hang.saw_movement(at, since, is_step=is_step, now=now, has_ended=has_ended):
            self._membership.departed.clear()
            cohort.resume(at)
        return resolved

    def _follow_hung_ranks(
        self, batch: FeatureBatch, trails: list[Trail], now: float
    ) -> list[Finding]:
        """A new agent or worker has never seen them communicate, but does see that they exist."""
        if not self._state.hang.has_ranks_in(batch) or any(t.has_peers for t in trails):
            return []
        self._cohort(TOGETHER, now).heard_at = now
        if self._membership.communicating():
            return []
        return self._state.hang.count_loss(now - self._state.hang.moved_at, now)

    def _follow_lone_ranks(
        self, batch: FeatureBatch, trails: list[Trail], now: float
    ) -> list[Finding]:
        changed = self._state.lone.follow(self.job, batch, trails, now)
        for trail in trails if any(changed) else ():
            cohort = self._state.cohorts.get(cohort_key(trail))
            if cohort and any(each.status.culprit.pid == trail.pid for each in changed):
                cohort.resume(trail.progress.moved_at)
        return changed

    def _follow_pace(self, trails: list[Trail], end: float, now: float) -> list[Finding]:
        stepping, changed = [trail for trail in trails if trail.has_stepped], []
        for trail in stepping:
            self._samplers[cohort_key(trail)].add(trail, trail.frames[-1])
        for key in dict.fromkeys(map(cohort_key, stepping)):
            cohort, ranks = self._cohort(key, now), self._membership.stepping[key]
            cohort.heard_at = now
            for kind, sample in self._samplers[key].take(end, len(ranks)):
                is_new = cohort.incident is None
                change = cohort.add(kind, sample, list(ranks), now, self._sensitivity)
                changed += self._state.kernels.merge(change, is_new=is_new)
        return _present(changed)

    def _look_for_hangs(self, now: float, *, is_over: bool = False) -> list[Finding]:
        state = self._state
        # A GPU that has failed has a finding of its own.
        faults = (fault.finding.status for fault in state.hardware.faults.values())
        failed = {
            (s.culprit.node, s.culprit.pid) for s in faults if s.severity is Severity.CRITICAL
        }
        ranks = (
            [t for t in self.ranks() if (t.node, t.pid) not in failed] if state.lone.by_rank else []
        )
        lone = state.lone.look(ranks, state.cohorts, self._disruptions, now, is_over=is_over)
        changed = [*self._look_for_hang(now, is_over), *lone]
        cohort = state.cohorts.get(TOGETHER)
        if state.hang.finding and cohort and cohort.incident and cohort.incident.quiet_samples:
            changed += state.kernels.merge(
                cohort.close(now)
            )  # It had let up before the job stopped.
        return changed

    def _look_for_hang(self, now: float, is_over: bool) -> list[Finding]:
        if (cohort := self._state.cohorts.get(TOGETHER)) is None:
            return []
        hang, ranks = self._state.hang, self._membership.communicating()
        if ranks and (fault := self._stopping_fault()):
            seconds = hang.standstill(ranks, cohort.period)
            return _present([self._state.hardware.count_loss(fault, seconds, gpus_of(ranks))])
        ranks += self._membership.unheard() if ranks else ()
        return hang.look(ranks, cohort.period, now, self._disruptions, is_over=is_over)

    def _stopping_fault(self) -> str | None:
        """Of several, the first bears the whole loss, so that none of it is counted twice."""
        faults, follows_from = self._state.hardware.faults.items(), self._state.hang.follows_from
        return next((key for key, fault in faults if follows_from([fault.finding.status])), None)
