"""Turns one process's events into Collective messages, errors and time on the host."""

import itertools
from dataclasses import dataclass, field

from gpusleuth_agent.collectors.comms.nccl.communicators import (
    Communicator,
    Communicators,
    put_bounded,
)
from gpusleuth_agent.collectors.comms.nccl.functions import (
    ELEMENT_BYTES,
    ERROR_NAMES,
    FUNCTIONS,
    Event,
    Function,
    Kind,
)
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.rounding import FINE_NS
from gpusleuth_agent.runtime.window import Window
from gpusleuth_agent.uprobes.attachment import Exposure
from gpusleuth_core.batches import SECOND_NS, Collective
from gpusleuth_core.ras import IN_PROGRESS
from gpusleuth_core.signals import nccl as signals

# A call that has not returned by now is stuck, and is sent without its wait.
_PATIENCE_NS = SECOND_NS // 10
_MOST_EVENTS = 8  # Of each kind, for one process in one window.
_COLLECTIVE, _RETURNED = Kind.COLLECTIVE.value, Kind.RETURNED.value
_UNPROBED = -1  # A generation that no probe has.


@dataclass
class _Thread:
    depth: int = 0  # Of groups.
    group: int = 0
    in_call_since: int | None = None
    unfinished: list[Collective] = field(default_factory=list)


class Calls:
    def __init__(self, process: Process, sees_returns: bool) -> None:
        self._process, self._sees_returns = process, sees_returns
        self._communicators = Communicators()
        self._threads: dict[int, _Thread] = {}
        self._constructing: dict[int, int] = {}  # Since when, by thread. Destructors count too.
        self._groups = itertools.count(1)
        self._call_generation = self._lifetime_generation = 0
        self._calls_lost = self._lifetimes_lost = 0
        self._unsent: list[Collective] = []
        self._spans: list[tuple[int, int]] = []
        self._errors: dict[tuple[Function, int], list[int]] = {}
        self._aborts: list[tuple[int, str]] = []
        self._placed_by: Communicator | None = None
        self._begun = 0
        self._may_miss_a_wait = False
        self.last_event_ns = 0

    def take_all(self, events: list[Event]) -> None:
        """Most come as a call and its return, with nothing between, which need no bookkeeping."""
        call: Event | None = None
        for event in events:
            if call is not None:
                is_pair = event.kind == _RETURNED and self._take_pair(call, event)
                if not is_pair:
                    self._take(call)
                call = None
                if is_pair:
                    continue
            if event.kind == _COLLECTIVE:
                call = event
            else:
                self._take(event)
        if call is not None:
            self._take(call)

    def _take_pair(self, call: Event, end: Event) -> bool:
        """False where there is more to it: a group, an error, another thread or a gap."""
        if (
            end.number
            or end.function != call.function
            or end.thread != call.thread
            or call.thread in self._threads
            or not call.generation == end.generation == self._call_generation
            or end.calls_lost > self._calls_lost
            or end.lifetimes_lost > self._lifetimes_lost
        ):
            return False
        began, ended = call.at, end.at
        collective = self._collective(call, FUNCTIONS[call.function].operation, 0)
        collective.waited_ns = ended - (began & -FINE_NS) & -FINE_NS
        self._unsent.append(collective)
        self._spans.append((began, ended))
        self._begun += 1
        self.last_event_ns = ended
        return True

    def _take(self, event: Event) -> None:
        function = FUNCTIONS[event.function]
        if event.kind in (Kind.ASYNC_ERROR, Kind.LOOKUP):
            self._errors.setdefault((function, event.number), []).append(event.at)
            return
        is_lifetime = function.kind >= Kind.INIT_RANK
        self._notice_gaps(event, is_lifetime)
        self.last_event_ns = event.at
        if event.kind == Kind.DELIVERED:
            late = event.thread not in self._constructing
            self._communicators.deliver(event.destination, event.communicator, late=late)
        elif event.kind == Kind.RETURNED:
            self._end(event, function, is_lifetime)
        elif is_lifetime:
            self._begin_lifetime(event, function)
        else:
            self._begin_call(event, function)

    def follow_probes(self, call_generation: int, lifetime_generation: int) -> None:
        """If probes have been away since their last event, a call may have returned unseen."""
        self._may_miss_a_wait = self._call_generation not in (0, call_generation)
        if call_generation != self._call_generation:
            self._threads.clear()
        if self._lifetime_generation not in (0, lifetime_generation):
            self._miss_lifetimes()

    def miss_calls(self) -> None:
        """Its calls are not being probed, even if none has been seen yet."""
        self._call_generation = _UNPROBED

    def _notice_gaps(self, event: Event, is_lifetime: bool) -> None:
        last = self._lifetime_generation if is_lifetime else self._call_generation
        was_detached = last not in (0, event.generation)
        if event.calls_lost > self._calls_lost or (was_detached and not is_lifetime):
            self._calls_lost = max(event.calls_lost, self._calls_lost)
            self._communicators.calls_were_missed()
            self._threads.clear()
        if event.lifetimes_lost > self._lifetimes_lost or (was_detached and is_lifetime):
            self._lifetimes_lost = max(event.lifetimes_lost, self._lifetimes_lost)
            self._miss_lifetimes()
        if is_lifetime:
            self._lifetime_generation = event.generation
        else:
            self._call_generation = event.generation

    def _miss_lifetimes(self) -> None:
        self._communicators.lifetimes_were_missed()
        self._constructing.clear()
        self._lifetime_generation = 0

    def _begin_lifetime(self, event: Event, function: Function) -> None:
        if self._sees_returns:
            put_bounded(self._constructing, event.thread, event.at)
        if function.kind is not Kind.DESTROY:
            self._place_process(self._communicators.construct(event))
            return
        gone = self._communicators.destroy(event.communicator)
        if function.symbol == "ncclCommAbort":
            self._aborts.append((event.at, gone.name))

    def _place_process(self, member: Communicator) -> None:
        self._process.saw_work()
        if member.places_process and member.rank is not None and member.size is not None:
            self._process.saw_communicator(member.rank, member.size)
            self._placed_by = member

    def _begin_call(self, event: Event, function: Function) -> None:
        if (thread := self._threads.get(event.thread)) is None:
            put_bounded(self._threads, event.thread, thread := _Thread())
        if function.kind is Kind.GROUP_START:
            thread.group = thread.group or next(self._groups)
            thread.depth += 1
        elif function.kind is Kind.GROUP_END:
            thread.depth = max(thread.depth - 1, 0)
            thread.group = thread.group if thread.depth else 0
        else:
            self._unsent.append(self._collective(event, function.operation, thread.group))
            self._begun += 1
            if self._sees_returns:
                thread.unfinished.append(self._unsent[-1])
        if self._sees_returns:
            thread.in_call_since = event.at

    def _collective(self, event: Event, operation: str, group: int) -> Collective:
        member = self._communicators.at(event.communicator)
        if member.rank is None:
            member.place(event.rank, event.size)
        if member is not self._placed_by:
            self._place_process(member)
        number, datatype = event.number, event.datatype
        peer = number if number >= 0 else None
        size = event.value * ELEMENT_BYTES[datatype] if datatype < len(ELEMENT_BYTES) else None
        return Collective(
            backend="nccl",
            communicator=member.name,
            communicator_is_global=member.is_global,
            rank=member.rank,
            size=member.size,
            sequence=member.next_sequence(operation, peer),
            sequence_is_absolute=member.is_absolute,
            operation=operation,
            bytes=None if size is None or size >> 64 else size,
            peer=peer,
            arrival_ns=event.at & -FINE_NS,
            group=group,
        )

    def _end(self, event: Event, function: Function, is_lifetime: bool) -> None:
        error = 0 if event.number == IN_PROGRESS else event.number
        if error:
            self._errors.setdefault((function, error), []).append(event.at)
        began = None
        if is_lifetime:
            began = self._constructing.pop(event.thread, None)
        elif thread := self._threads.get(event.thread):
            began, thread.in_call_since = thread.in_call_since, None
            if not thread.depth:  # In a group, the work is only done at its end.
                for collective in thread.unfinished:
                    collective.waited_ns = event.at - collective.arrival_ns & -FINE_NS
                    collective.error = collective.error or error
                del self._threads[event.thread]
            elif error and function.kind is Kind.COLLECTIVE and thread.unfinished:
                thread.unfinished[-1].error = error
        if began is not None:
            self._spans.append((began, event.at))

    def report(self, window: Window, exposure: Exposure | None) -> None:
        sink = window.rank(self._process)
        sink.collectives += self._take_ready(window.end_ns)
        waited = self._take_waited_seconds(window)
        # Until its first event, it may be inside a call that began before the probes came.
        if exposure and self.last_event_ns:
            estimated = exposure.sampled
            sink.reading(signals.CALLS, exposure.scale(self._begun), estimated=estimated)
            if self._sees_returns and (waited or not self._may_miss_a_wait):
                waited = min(exposure.scale(waited), window.seconds)
                sink.reading(signals.HOST_WAIT, waited, estimated=estimated)
            self._begun = 0
        for (function, code), times in list(self._errors.items())[:_MOST_EVENTS]:
            signal = signals.ERROR_LOOKED_UP if function.kind is Kind.LOOKUP else signals.ERROR
            name = ERROR_NAMES.get(code)
            sink.event(signal, times[0], function.symbol, code=code, name=name, count=len(times))
        for at, communicator in self._aborts[:_MOST_EVENTS]:
            sink.event(signals.ABORT, at, communicator)
        self._errors, self._aborts = {}, []

    def _take_ready(self, now_ns: int) -> list[Collective]:
        """In order of arrival, up to the first call that is about to return."""
        hold_from = None
        for thread in self._threads.values():
            young = [c for c in thread.unfinished if c.arrival_ns > now_ns - _PATIENCE_NS]
            thread.unfinished = young
            if young and (hold_from is None or young[0].arrival_ns < hold_from):
                hold_from = young[0].arrival_ns
        ready, self._unsent = self._unsent, []
        if hold_from is None:
            return ready
        self._unsent = [c for c in ready if c.arrival_ns >= hold_from]
        return [c for c in ready if c.arrival_ns < hold_from]

    def _take_waited_seconds(self, window: Window) -> float:
        calling = (t.in_call_since for t in self._threads.values() if t.in_call_since is not None)
        open_spans = [(at, window.end_ns) for at in (*calling, *self._constructing.values())]
        total, counted_until, end_ns = 0, window.start_ns, window.end_ns
        for start, end in sorted(self._spans + open_spans):
            start = start if start > counted_until else counted_until
            end = end if end < end_ns else end_ns
            if end > start:
                total, counted_until = total + end - start, end
        self._spans = [span for span in self._spans if span[1] > end_ns]
        return total / SECOND_NS
