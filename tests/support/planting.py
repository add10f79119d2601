"""Plants a fault in a profiler trace, and moves what depends on it.

It shares no code with the diagnosis. What follows a fault can move in four ways, because no one
model of a GPU is the truth:

- replay: delays travel along streams, event waits and synchronisations, and idle time absorbs them;
- launch: everything that was launched from the target on moves, on the host and the device;
- cut: everything after an instant moves, as if the clock had jumped;
- stream: only the rest of the target's stream moves.
"""

import gc
import gzip
from bisect import bisect_right
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import numpy as np

FAULTS = ("sync", "helper", "rival")
MOVES = ("replay", "launch", "cut", "stream")
_WORK = {"kernel", "memcpy", "memset", "gpu_memcpy", "gpu_memset"}
_CALLS = {"runtime", "cuda_runtime", "cuda_driver"}
_HOST = {"operator", "cpu_op", "user_annotation", "python_function", *_CALLS}
_BACK_TO_BACK, _LAUNCH_LATENCY, _HANDOVER = 2, 8, 20


class Planted(NamedTuple):
    cause: str
    blocker: str
    operator: str
    step_cost: float  # How much later the target's step finished on its stream.


@contextmanager
def no_garbage_collection():
    """A trace is a million objects with no cycles, and looking for them only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@no_garbage_collection()
def load(path):
    with gzip.open(path) as file:
        return msgspec.json.decode(file.read())


class Planter:
    """Keeps new times beside the document's events, which it leaves as they are."""

    def __init__(self, document):
        self._document = document
        self._events = [
            event
            for event in document["traceEvents"]
            if event["ph"] == "X" and event["cat"].lower() in _WORK | _HOST
        ]
        self._origin = min(event["ts"] for event in self._events)
        self.start = np.array([event["ts"] - self._origin for event in self._events], float)
        self.end = self.start + [event["dur"] for event in self._events]
        self._on_device = np.array([event["cat"].lower() in _WORK for event in self._events])
        self._stream = np.array([e.get("args", {}).get("stream", -1) for e in self._events])
        calls = {self._correlation(at): at for at in self._where(_CALLS)}
        self._launch = np.full(len(self._events), -1)
        for at in self._where(_WORK):
            self._launch[at] = calls.get(self._correlation(at), -1)
        self._blocking = [at for at in calls.values() if "Synchronize" in self._events[at]["name"]]
        self._blocking += [
            self._launch[at]
            for at in self._where(_WORK)
            if "Pageable" in self._events[at]["name"] and self._launch[at] >= 0
        ]
        self._next_id = max(calls) + 1
        self.steps = self._kernels_by_step()

    def _where(self, categories):
        return [at for at, event in enumerate(self._events) if event["cat"].lower() in categories]

    def _correlation(self, at):
        return self._events[at]["args"]["correlation"]

    def _kernels_by_step(self):
        """Each step's kernels on the busiest stream."""
        marks = [at for at, e in enumerate(self._events) if e["name"].startswith("ProfilerStep#")]
        self.step_time = float(np.median(self.end[marks] - self.start[marks]))
        kernels = np.array([at for at in self._where({"kernel"}) if self._launch[at] >= 0])
        kernels = kernels[self._stream[kernels] == np.bincount(self._stream[kernels]).argmax()]
        kernels = kernels[np.argsort(self.start[kernels], kind="stable")]
        step = np.searchsorted(np.sort(self.start[marks]), self.start[self._launch[kernels]]) - 1
        return [kernels[step == number] for number in range(len(marks))]

    def copy(self):
        twin = object.__new__(Planter)
        twin.__dict__ = {**self.__dict__, "_events": list(self._events)}
        twin.start, twin.end = self.start.copy(), self.end.copy()
        return twin

    @no_garbage_collection()
    def document(self):
        times = zip(self.start.tolist(), self.end.tolist(), self._events, strict=True)
        events = [{**e, "ts": self._origin + start, "dur": end - start} for start, end, e in times]
        return {**self._document, "traceEvents": events}

    def write(self, path):
        path.write_bytes(msgspec.json.encode(self.document()))
        return path

    def plant(self, fault, target, delay, move, variant):
        last = next(kernels[-1] for kernels in self.steps if target in kernels)
        finished = self.end[last]
        names = getattr(self, f"_plant_{fault}")(target, delay, move, variant)
        return Planted(*names, float(self.end[last] - finished))

    def _plant_sync(self, target, delay, move, variant):
        name = ("cudaStreamSynchronize", "cudaDeviceSynchronize")[variant]
        call = self._launch[target]
        at = self.start[call]
        if move == "replay":
            # The host waits for the queue, and then spends `delay` on the value that it got.
            queued = self._on_device & (self._launch >= 0) & (self.start[self._launch] < at)
            if not variant:
                queued &= self._stream == self._stream[target]
            until = max(self.end[queued].max(initial=at), at) + 5
            self._replay(host_pause=(call, until - at + delay))
        else:
            self._move(move, target, at, delay)
            until = at + delay - 1
        self._add_host(call, at, until, "aten::item", "aten::_local_scalar_dense", name)
        return "KernelBlocked", name, "aten::item"

    def _plant_helper(self, target, delay, move, variant):
        name = ("planted_permute_kernel", "Memcpy DtoD (Device -> Device)")[variant]
        operator = ("aten::contiguous", "aten::clone")[variant]
        call, at = self._launch[target], self.start[target]
        issued = self.start[call]
        if move == "replay":
            self._replay(late_start=(target, delay))
        else:
            self._move(move, target, at, delay)
        self._add_host(call, issued - 1, issued - 0.25, operator, "cudaLaunchKernel")
        self._add_work(target, name, at, at + delay - 1, self._stream[target], copy=variant)
        return "KernelBlocked", name, operator

    def _plant_rival(self, target, delay, move, variant):
        name, call = "planted_background_gemm", self._launch[target]
        issued, end = self.start[call], self.end[target]
        if move == "replay":
            self._replay(late_end=(target, delay))
        else:
            start, launched = self.start[target], self.end[call]
            self._move(move, target, end, delay)
            self.start[[target, call]] = start, issued
            self.end[[target, call]] = end + delay, launched
        start, end = self.start[target], self.end[target]
        self._add_host(call, issued - 1, issued - 0.25, "aten::baddbmm", "cudaLaunchKernel")
        self._add_work(target, name, start + variant * (end - start) / 4, end, 99, copy=False)
        return "KernelSlowed", name, "aten::baddbmm"

    def _move(self, move, target, instant, delay):
        same_stream = self._on_device & (self._stream == self._stream[target])
        rest = same_stream & (self.start >= self.start[target])
        if move == "stream":
            starts = ends = rest
        elif move == "cut":
            starts = self.start >= instant
            ends = starts | (~self._on_device & (self.end > instant))
        else:
            issued = self.start[self._launch[target]]
            later = self._on_device & (self._launch >= 0) & (self.start[self._launch] >= issued)
            starts = np.where(self._on_device, rest | later, self.start >= issued)
            ends = starts | (~self._on_device & (self.end > issued))
        self.start += delay * starts
        self.end += delay * ends

    @no_garbage_collection()
    def _replay(self, host_pause=(-1, 0), late_start=(-1, 0), late_end=(-1, 0)):
        """Walks the trace in time order, starting each work when all that it waits for is done."""
        start, end = self.start.tolist(), self.end.tolist()
        work = np.flatnonzero(self._on_device).tolist()
        happenings = [(start[at], 2, at) for at in work] + [(end[at], 0, at) for at in work]
        happenings += [(end[at], 1, at) for at in self._blocking]
        happenings += [(start[at], 1, at) for at in host_pause[:1] if at >= 0]
        changes, shifts = [-np.inf], [0.0]  # From each time on, the host runs so much later.
        previous, finished, moved = {}, -1, {}

        def host(time):
            return time + shifts[bisect_right(changes, time) - 1]

        for time, what, at in sorted(happenings):
            if what == 0:
                finished = at if at in moved else finished
            elif at == host_pause[0]:
                changes.append(time)
                shifts.append(shifts[-1] + host_pause[1])
            elif what == 1:
                if finished >= 0 and end[finished] >= start[at]:
                    returns = max(moved[finished][1] + time - end[finished], host(start[at]))
                    changes.append(time)
                    shifts.append(returns - time)
            else:
                stream, call = self._stream[at], self._launch[at]
                needs = [(start[call], host(start[call]), _LAUNCH_LATENCY)] if call >= 0 else []
                ahead = {previous.get(stream, -1)}
                if finished >= 0 and time - end[finished] <= _HANDOVER:
                    ahead.add(finished)
                needs += [(end[each], moved[each][1], _BACK_TO_BACK) for each in ahead - {-1}]
                binding = max((was for was, _, _ in needs), default=time)
                begins = max(
                    (
                        now + (time - was if was == binding else min(time - was, lag))
                        for was, now, lag in needs
                    ),
                    default=time,
                )
                begins += late_start[1] * (at == late_start[0])
                moved[at] = begins, begins + end[at] - time + late_end[1] * (at == late_end[0])
                previous[stream] = at
        for times in (self.start, self.end):
            times += np.array(shifts)[np.searchsorted(changes, times, "right") - 1]
        self.start[list(moved)], self.end[list(moved)] = np.array(list(moved.values())).T

    def _add_host(self, like, start, end, *nested):
        """Operators, outermost first, and the call inside them."""
        model = self._events[like]
        self._next_id += 1
        for depth, name in enumerate(nested):
            call = name == nested[-1]
            category = model["cat"] if call else "cpu_op"
            args = {"correlation": self._next_id} if call else {"External id": depth}
            self._add({**model, "cat": category, "name": name, "args": args}, start, end)

    def _add_work(self, like, name, start, end, stream, copy):
        model, stream = self._events[like], int(stream)
        args = {"bytes": 1 << 20} if copy else {**model["args"], "grid": [4096, 1, 1]}
        args |= {"stream": stream, "correlation": self._next_id, "device": model["args"]["device"]}
        category = "gpu_memcpy" if copy else model["cat"]
        event = {**model, "cat": category, "name": name, "tid": stream, "args": args}
        self._add(event, start, end, stream, launch=len(self._events) - 1)

    def _add(self, event, start, end, stream=-1, launch=-1):
        self._events.append(event)
        self.start, self.end = np.append(self.start, start), np.append(self.end, end)
        self._on_device = np.append(self._on_device, stream >= 0)
        self._stream, self._launch = (
            np.append(self._stream, stream),
            np.append(self._launch, launch),
        )
