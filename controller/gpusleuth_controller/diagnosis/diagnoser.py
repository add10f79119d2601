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
from gpusleuth_controller.diagnosis.history.trails import Node, Ranks, Trail, gpus_of
from gpusleuth_controller.diagnosis.history.windows import Spans
from gpusleuth_controller.diagnosis.kernels.live.watch import KernelWatch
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
from gpusleuth_controller.diagnosis.thresholds import HISTORY_SECONDS, SENSITIVITIES
from gpusleuth_controller.diagnosis.timelines.builder import Timelines
from gpusleuth_controller.diagnosis.timelines.timeline_rows import MOST_READ, representatives
from gpusleuth_controller.diagnosis.tuning import Muting
from gpusleuth_core.batches import SECOND_NS, Batch, JobId
from gpusleuth_core.disruptions import Disruption
from gpusleuth_core.findings import RECOVERY, Cause, Culprit, Ending, Finding, Phase, Severity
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
        self._ticked_at = self._heard_until = 0.0
        self._troubled: set[str] = set()  # Nodes on which a rank has stalled or ended.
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
        self._disruptions = disruptions

    def ranks(self) -> list[Trail]:
        return [*self._membership.present(), *self._membership.departed]

    @property
    def size(self) -> int:
        """The bytes of the batches that it holds."""
        return self._membership.history.size

    def shown(self, culprit: Culprit) -> tuple[Sequence[Trail], int]:
        """The ranks that are worth showing beside this culprit, and how many the job has."""
        membership = self._membership
        if membership.count_together <= MOST_READ or membership.stepping()[0].member.rank is None:
            return self.ranks(), 0
        some = representatives(membership.stepping(), culprit, self._heard_until)
        gone = [trail for trail in membership.departed if trail.node == culprit.node]
        return [*some, *gone], membership.count

    def ranks_on(self, node: str) -> list[Trail]:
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
            self._file(batch, offset, batch.end_ns / SECOND_NS + offset)

    def _file(self, batch: Batch, offset: float, now: float) -> Node:
        node = self._membership.file(batch, offset, now)
        if node.latest.end > self._heard_until:
            self._heard_until = node.latest.end
        if node.is_troubled or self._troubled:
            (self._troubled.add if node.is_troubled else self._troubled.discard)(node.name)
        return node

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
        node, changed = self._file(batch, offset, now), list[Finding]()
        # Each test keeps a healthy batch from a look at its single ranks.
        if batch.has_news or node.name in state.hardware.stuck:
            changed += state.hardware.look(node, now)
        if node.is_troubled or batch.memory:
            changed += state.memory.look(self.job, node, batch.memory, now)
        changed += self._follow_movement(node, now)
        if node.is_troubled or state.lone.by_rank:
            changed += self._follow_lone_ranks(node, now)
        if node.has_stepped:
            changed += self._follow_pace(node, now)
        if node.latest.states.has_kernels:
            changed += self._follow_kernels(node, now)
        changed += self._follow_efficiency(node, now)
        self._follow_ends(node)
        changed = self._to_publish(changed, now) if changed else changed
        return changed if 0 <= now - self._ticked_at < _TICK_INTERVAL else changed + self.tick(now)

    def tick(self, now: float) -> list[Finding]:
        """Lets time pass, so that a job that has stopped or gone silent is noticed."""
        interval = max(_TICK_INTERVAL, self._membership.count / _RANKS_TICKED_PER_SECOND)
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
        self._membership.tidy(now, self._needed)
        published = self._to_publish(changed, now)
        return published + self._to_publish(state.muting.outdated(self._active(), self._muted), now)

    def _needed(self) -> tuple[float, Callable[[], Spans]]:
        spans = [cohort.spans_needed(0) for cohort in self._state.cohorts.values()]
        seconds = max([HISTORY_SECONDS, *(-recent[0] for recent, *_ in spans)])
        return seconds, lambda: [span for _, *older in spans for span in older]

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
        self._sampled, self._troubled, self._heard_until = fresh._sampled, set(), 0.0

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
        for trail in (t for t in node.trails if node.latest.states.has_kernels >> t.position & 1):
            changed += self._state.kernels.look(trail, ranks, self._slowdowns(), now)
        return changed

    def _cohort(self, key: str, now: float) -> Cohort:
        if key not in self._state.cohorts:
            self._state.cohorts[key] = Cohort(self.job, key, heard_at=now)
        return self._state.cohorts[key]

    def _follow_ends(self, node: Node) -> None:
        cohorts = self._state.cohorts
        together = cohorts.get(TOGETHER)
        if not (node.is_troubled or node.lone or (together and together.has_ended)):
            return
        for trail in node.trails:
            if cohort := together if trail.has_peers else cohorts.get(cohort_key(trail)):
                cohort.has_ended = trail.has_exited or (cohort.has_ended and not trail.latest.kind)
                if trail.has_exited and trail.has_peers:
                    return

    def _follow_movement(self, node: Node, now: float) -> list[Finding]:
        part, hang, together = node.latest, self._state.hang, node.communicates
        at = part.end if part.states.moved & together else 0.0
        if node.is_troubled:  # Then a rank may tell of a time before it was first heard.
            peers = [trail for trail in node.trails if trail.has_peers]
            together = sum(1 << trail.position for trail in peers)
            at = max([at, *(trail.progress.moved_at for trail in peers)])
        if not together:
            return self._follow_hung_ranks(now) if hang.has_ranks_in(node) else []
        cohort, since = self._cohort(TOGETHER, now), node.followed_since
        cohort.heard_at = now
        if not since or (self._state.hardware.faults and self._stopping_fault()):
            since = now  # Neither a start-up nor a failed GPU is a pause in the job's rhythm.
        is_step, has_ended = bool(part.states.stepped & together), cohort.has_ended
        if resolved := hang.saw_movement(at, since, is_step=is_step, now=now, has_ended=has_ended):
            self._membership.departed.clear()
            cohort.resume(at)
        return resolved

    def _follow_hung_ranks(self, now: float) -> list[Finding]:
        """A new agent or worker has never seen them communicate, but does see that they exist."""
        self._cohort(TOGETHER, now).heard_at = now
        if self._membership.communicating():
            return []
        return self._state.hang.count_loss(now - self._state.hang.moved_at, now)

    def _follow_lone_ranks(self, node: Node, now: float) -> list[Finding]:
        changed = self._state.lone.follow(self.job, node, now)
        for trail in node.trails if any(changed) else ():
            cohort = self._state.cohorts.get(cohort_key(trail))
            if cohort and any(each.status.culprit.pid == trail.pid for each in changed):
                cohort.resume(trail.progress.moved_at)
        return changed

    def _follow_pace(self, node: Node, now: float) -> list[Finding]:
        membership, part, changed = self._membership, node.latest, []
        for lone in [None] * bool(node.has_stepped & node.communicates) + node.lone:
            key = cohort_key(lone) if lone else TOGETHER
            cohort, sampler = self._cohort(key, now), self._samplers[key]
            cohort.heard_at = now
            sampler.add(part, 1 << lone.position if lone else node.communicates)
            for kind, sample in sampler.take(part.end, 1 if lone else membership.count_together):
                changed += self._judge(cohort, kind, sample, membership.stepping(lone), now)
        return changed

    def _judge(
        self, cohort: Cohort, kind: int, sample: Sample, ranks: Ranks, now: float
    ) -> list[Finding]:
        if len(ranks) >= _PREPARED_FROM:
            self._membership.history.prepare(self._heard_until)
        is_new = cohort.incident is None
        change = cohort.add(kind, sample, ranks, now, self._sensitivity)
        return self._state.kernels.merge(change, is_new=is_new) if change else []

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
        hang, membership = self._state.hang, self._membership
        self._troubled &= membership.nodes.keys()
        if not (self._troubled or membership.departed or hang.may_have_stopped(self._heard_until)):
            return []
        ranks = membership.communicating()
        if ranks and (fault := self._stopping_fault()):
            seconds = hang.standstill(ranks, cohort.period)
            return _present([self._state.hardware.count_loss(fault, seconds, gpus_of(ranks))])
        ranks += self._membership.unheard() if ranks else ()
        return hang.look(ranks, cohort.period, now, self._disruptions, is_over=is_over)

    def _stopping_fault(self) -> str | None:
        """Of several, the first bears the whole loss, so that none of it is counted twice."""
        faults, follows_from = self._state.hardware.faults.items(), self._state.hang.follows_from
        return next((key for key, fault in faults if follows_from([fault.finding.status])), None)
