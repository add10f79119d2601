"""Makes a Batch of each of one job's windows on one node. Nothing else reads every rank."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import nan

from gpusleuth_core.batches import COLUMNS_VERSION, SECOND_NS, Batch, Collective, FeatureBatch, Rank
from gpusleuth_core.columns import roster, rows, states, steps
from gpusleuth_core.columns.devices import Devices
from gpusleuth_core.columns.indicators import Indicators
from gpusleuth_core.columns.packing import pack
from gpusleuth_core.columns.readings import Encoder, Value, codes
from gpusleuth_core.columns.states import State
from gpusleuth_core.columns.steps import Account, StepTimes
from gpusleuth_core.signals import (
    all_signals,
    cuda,
    gloo,
    gpu,
    host,
    loaders,
    nccl,
    python,
    scheduler,
)
from gpusleuth_core.validation import is_possible_call, is_possible_step, sanitise_ranks

POINT_TO_POINT = frozenset(("send", "recv"))
_ESTIMATE_SECONDS = 10.0
_BUSY_NEIGHBOUR = 0.05
_MOST_OPEN = 256
_FAULT_COUNTS = gpu.REMAP_FAILED.name, gpu.ECC_UNCORRECTED.name
_GAUGES = gpu.UTILIZATION.name, gpu.SM_ACTIVITY.name, gpu.POWER.name
_LEVELS = loaders.WORKERS.name, loaders.CPUS.name, host.CPU_LIMIT.name
_MOST_SENDERS = 16384


@cache
def _blocking() -> frozenset[str]:
    return frozenset(name for name, signal in all_signals().items() if signal.blocks_rank)


class _RankMemory:
    """What a rank's row needs of its earlier windows."""

    def __init__(self, since: float) -> None:
        self.indicators = Indicators(since)
        self._estimates: dict[str, tuple[float, float]] = {}
        self._open: dict[tuple[str, int], None] = {}
        self._completed: int | None = None
        self.has_aborted = False

    def blocked(self, readings: Sequence[Value], spun: float, at: float) -> float:
        """Seconds of a window. A sampled wait's last estimate stands in until the next look."""
        blocking, exact = _blocking(), 0.0
        for name, _, seconds, is_estimate in readings:
            if name in blocking:
                exact += seconds * (not is_estimate)
                self._estimates[name] = at, seconds * is_estimate
        estimated = sum(s for seen, s in self._estimates.values() if at - seen < _ESTIMATE_SECONDS)
        # Probes see the same waits as the samples do, and also those in which a thread sleeps.
        return max(spun, exact if 2 * spun > estimated else exact + estimated)

    def has_finished_any(self, rank: Rank) -> bool:
        """On its GPU. What follows an abort is no progress."""
        if self.has_aborted or not rank.groups:
            return False
        before, self._completed = self._completed, sum([group.completed for group in rank.groups])
        return before is not None and before != self._completed

    def notable(self, calls: Sequence[Collective]) -> list[Collective]:
        """Those that are or were open, that failed, and the last of each form in its group."""
        kept, last = set(), {}
        for index, call in enumerate(calls):
            place, is_open = (call.communicator, call.sequence), not call.HasField("waited_ns")
            if is_open or call.error or place in self._open:
                kept.add(index)
                self._open.pop(place, None)
                if is_open:
                    self._open[place] = None
                if len(self._open) > _MOST_OPEN:  # The end of the oldest was missed.
                    del self._open[next(iter(self._open))]
            else:
                last[call.backend, call.communicator, call.operation, call.bytes] = index
        return [calls[index] for index in sorted(kept.union(last.values()))]


def _collective_share(rank: Rank, seconds: float) -> float:
    timed = [group.device_seconds for group in rank.groups if group.HasField("device_seconds")]
    return sum(timed) / seconds if timed and len(timed) == len(rank.groups) else nan


def _subject(readings: Iterable[Value], name: str) -> str | None:
    return next((each.subject for each in readings if each.name == name), None)


class Summariser:
    def __init__(self) -> None:
        self._devices = Devices()
        self._indicators: Indicators | None = None
        self._ranks: dict[int, _RankMemory] = {}
        self._strengths: dict[str, float] = {}  # Of the node's indicators.
        self._skipped = 0

    def summarise(self, window: FeatureBatch) -> Batch:
        """The window must have no `flaw`. What cannot be true in it is left out, and counted."""
        self._skipped, at = sanitise_ranks(window), window.end_ns / SECOND_NS
        encoder, rest, ranks = (
            Encoder(window.start_ns, window.end_ns),
            FeatureBatch(),
            window.ranks[:],
        )
        has_news = self._add_node(window, encoder.add(window.shared), rest, at)
        self._ranks = {r.pid: self._ranks.get(r.pid) or _RankMemory(at) for r in ranks}
        each = [self._summarise(window, rank, encoder, rest.ranks.add()) for rank in ranks]
        marks, summed, accounts, times, values = zip(*each, strict=True) if each else [()] * 5
        self._devices.note_containers(ranks, values)
        readings, subjects = encoder.encode()
        return Batch(
            version=COLUMNS_VERSION,
            job=window.job,
            node=window.node,
            agent_run=window.agent_run,
            sequence=window.sequence,
            start_ns=window.start_ns,
            end_ns=window.end_ns,
            waited_ms=window.waited_ms,
            is_last=window.is_last,
            stacks=window.stacks if window.HasField("stacks") else None,
            roster=roster.encode(window),
            states=states.encode(marks),
            rows=b"".join(summed),
            steps=steps.encode(accounts, times),
            readings=readings,
            subjects=subjects,
            rest=pack(rest.SerializeToString()),
            kernels=_kernels(ranks),
            has_news=has_news,
            memory=self._devices.take_memory(),
            skipped=min(self._skipped + encoder.skipped, 2**31),
        )

    def _summarise(
        self, window: FeatureBatch, rank: Rank, encoder: Encoder, rest: Rank
    ) -> tuple[int, bytes, Account, list[StepTimes], dict[str, float]]:
        readings, times = encoder.add(rank.measurements), self._steps(rank, window.end_ns)
        by_name = {name: value for name, _, value, _ in readings}
        kind, row = steps.summed(times)
        state = kind | self._add_rank(window, rank, readings, by_name, rest, times)
        state, row = self._with_device(window, rank, readings, by_name, state, row)
        seconds = (window.end_ns - window.start_ns) / SECOND_NS
        writes = (each for each in readings if each.name == loaders.WRITTEN.name)
        written = {w.subject: w.value for w in writes} if loaders.WRITTEN.name in by_name else {}
        account = Account(
            len(times),
            encoder.means.get(scheduler.RUN_DELAY.name, 0) * seconds,
            by_name.get(loaders.WORKER_CPU_TIME.name, 0),
            encoder.means.get(python.GC_PAUSED.name, 0) * seconds,
            written.get(loaders.TO_STORAGE, 0),
            written.get(loaders.TO_ANYTHING, 0),
            sum([each.signal == scheduler.PROCESS_EXIT.name for each in rest.measurements.events]),
            self._devices.wire_share,
            *[by_name.get(name, nan) for name in _LEVELS],
        )
        return state, rows.encode(row), account, times, by_name

    def _steps(self, rank: Rank, end_ns: int) -> list[StepTimes]:
        sound = [StepTimes.of(s, end_ns) for s in rank.steps[:] if is_possible_step(s, end_ns)]
        del sound[: -steps.MOST_STEPS]
        self._skipped += len(rank.steps) - len(sound)
        return sound

    def _add_node(
        self, window: FeatureBatch, readings: list[Value], rest: FeatureBatch, at: float
    ) -> bool:
        self._devices.note(readings, at, (window.end_ns - window.start_ns) / SECOND_NS)
        self._indicators = self._indicators or Indicators(at)
        self._indicators.note(readings, at)
        self._strengths = self._indicators.strengths(at)
        events = [event for event in window.shared.events if event.signal in codes()]
        self._skipped += len(window.shared.events) - len(events)
        rest.shared.events.extend(events)
        for name, subject, value, _ in readings:
            if name in _FAULT_COUNTS and value > 0:
                rest.shared.readings.add(signal=name, subject=subject, value=value)
        for status in window.collectors:
            rest.collectors.add(name=status.name, state=status.state)
        return bool(events or rest.shared.readings or rest.collectors)

    def _add_rank(
        self,
        window: FeatureBatch,
        rank: Rank,
        readings: list[Value],
        by_name: dict[str, float],
        rest: Rank,
        times: list[StepTimes],
    ) -> int:
        """Returns its state, as far as its calls and events tell."""
        memory, state = self._ranks[rank.pid], 0
        calls = [call for call in rank.collectives[:] if is_possible_call(call, window.end_ns)]
        events = [event for event in rank.measurements.events if event.signal in codes()]
        self._skipped += len(rank.collectives) + len(rank.measurements.events)
        self._skipped -= len(calls) + len(events)
        rest.collectives.extend(calls := memory.notable(calls))
        rest.groups.extend(rank.groups)
        if (name := gloo.COLLECTIVES_ENTERED.name) in by_name:  # A count that must be exact.
            for each in (each for each in readings if each.name == name):
                rest.measurements.readings.add(signal=name, subject=each.subject, value=each.value)
        launches = by_name.get(cuda.LAUNCHES.name, 0) + by_name.get(cuda.GRAPH_LAUNCHES.name, 0)
        has_finished = any(call.HasField("waited_ns") and not call.error for call in calls)
        if memory.has_finished_any(rank) or times or has_finished or launches > 0:
            state |= State.MOVED
        if calls or rank.groups or any(step.communication_wait for step in times):
            state |= State.COMMUNICATES
        is_piped = any(call.operation in POINT_TO_POINT for call in calls)
        if is_piped or any(group.has_peer_to_peer for group in rank.groups):
            state |= State.IS_STAGE
        memory.has_aborted &= not times
        for event in events:
            rest.measurements.events.append(event)
            memory.has_aborted |= event.signal == nccl.ABORT.name
            is_exit = event.signal == scheduler.PROCESS_EXIT.name and event.subject == str(rank.pid)
            is_stall = event.signal == python.STUCK_STACK.name
            state |= State.HAS_EVENTS | State.EXITED * is_exit | State.STALLED * is_stall
        return state | State.HAS_KERNELS * rank.HasField("kernels")

    def _with_device(
        self,
        window: FeatureBatch,
        rank: Rank,
        readings: list[Value],
        by_name: dict[str, float],
        state: int,
        row: rows.Row,
    ) -> tuple[int, rows.Row]:
        memory, at, level = self._ranks[rank.pid], window.end_ns / SECOND_NS, self._devices.level
        device = _subject(readings, gpu.IN_USE.name) if gpu.IN_USE.name in by_name else None
        gauges = [nan] * len(_GAUGES)
        if device is not None or rank.groups:
            state |= State.ON_GPU
        if device is not None and level(gpu.ANSWERING.name, device) != 0:
            place = _subject(readings, gpu.MIG_IN_USE.name) or device
            gauges = [level(name, place) for name in _GAUGES]
            if level(gpu.NEIGHBOUR_UTILIZATION.name, place) > _BUSY_NEIGHBOUR:
                state |= State.SHARES_GPU
        memory.indicators.note(readings, at)
        others = self._devices.gpus - {device}
        strengths = [value for subject, value in self._strengths.items() if subject not in others]
        return state, rows.Row._make(
            (
                *row[: rows.COLUMN["blocked"]],
                memory.blocked(readings, by_name.get(cuda.SPIN_WAIT.name, 0.0), at),
                *gauges,
                _collective_share(rank, (window.end_ns - window.start_ns) / SECOND_NS),
                max([0.0, *strengths, *memory.indicators.strengths(at).values()]),
            )
        )


def _kernels(ranks: Sequence[Rank]) -> bytes:
    if not any(rank.HasField("kernels") for rank in ranks):
        return b""
    each = [Rank(kernels=rank.kernels) if rank.HasField("kernels") else Rank() for rank in ranks]
    return pack(FeatureBatch(ranks=each).SerializeToString())


class Summarisers:
    """For the windows of any jobs and agents, in the order in which each agent made them."""

    def __init__(self, most: int = _MOST_SENDERS) -> None:
        self._most, self._by_sender = most, dict[tuple[bytes, str, str], Summariser]()

    def summarise(self, window: FeatureBatch) -> Batch:
        key = window.job.SerializeToString(), window.node, window.agent_run
        known = self._by_sender.pop(key, None)
        summariser = self._by_sender[key] = known or Summariser()
        if len(self._by_sender) > self._most:
            del self._by_sender[next(iter(self._by_sender))]
        return summariser.summarise(window)
