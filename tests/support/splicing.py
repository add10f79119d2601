"""A second planter of faults, which shares no code with planting.py.

It edits a timeline's tables and not a file, so a trial is quick. A fault's delay moves:

- clock: all that comes after the moment at which the target starts on the device;
- launches: the host from the target's launch on, and all the work that it launches from then on;
- device: all later work on the device, while the host goes on as it did.
"""

from dataclasses import replace

import numpy as np

from gpusleuth_controller.diagnosis.kernels.records import NONE, Launch, Span, Work

SHIFTS = ("clock", "launches", "device")
_SIDE_STREAM = 977


class Splicer:
    def __init__(self, timeline):
        self._timeline, self._texts = timeline, list(timeline.texts)
        self._launches = [*timeline.launches, Launch((2048, 1, 1), (512, 1, 1), 40, 0)]
        self.work, self.calls, self.spans = (
            table.copy() for table in (timeline.work, timeline.calls, timeline.spans)
        )
        rows = {number: row for row, number in enumerate(self.calls["correlation"].tolist())}
        self._call = np.array([rows.get(n, NONE) for n in self.work["correlation"].tolist()])
        is_mark = np.array([text.startswith("ProfilerStep#") for text in self._texts])
        marks = np.sort(self.spans[is_mark[self.spans["name"]]], order="start")
        self.step_time = float(np.median(marks["end"] - marks["start"]))
        kernels = np.flatnonzero((self.work["kind"] == Work.KERNEL) & (self._call != NONE))
        streams = self.work["stream"][kernels]
        kernels = kernels[streams == np.bincount(streams).argmax()]
        step = np.searchsorted(marks["start"], self._launched()[kernels]) - 1
        self.steps = [kernels[step == number] for number in range(len(marks))]

    def timeline(self):
        work, calls, spans = self.work, self.calls, self.spans
        return replace(
            self._timeline,
            work=work[np.lexsort((work["start"], work["stream"], work["device"]))],
            calls=calls[np.lexsort((calls["start"], calls["thread"]))],
            spans=spans[np.lexsort((-spans["end"], spans["start"], spans["thread"]))],
            texts=self._texts,
            launches=self._launches,
        )

    def sync(self, target, delay, shift, copies=False):
        """An `.item()` before the target's launch."""
        call = self._call[target]
        at = (self.work["start"][target] if shift == "clock" else self.calls["start"][call]) - 0.5
        until = at + delay
        self._shift(shift, target, at, delay)
        self._add_spans(call, at, until, ["aten::item", "aten::_local_scalar_dense"])
        if copies:
            self._add_call(call, at + 0.1, until - 3, "cudaMemcpyAsync")
            name, stream = "Memcpy DtoH (Device -> Pageable)", self.work["stream"][target]
            copied = self.work["start"][target] - delay / 2
            self._add_work(target, name, copied, copied + 1, stream, Work.COPY)
        self._add_call(call, until - 2 if copies else at + 0.1, until, "cudaStreamSynchronize")
        return "KernelBlocked", "cudaStreamSynchronize", "aten::item"

    def late_peer(self, target, delay):
        """The next collective waits that much longer."""
        work = self.work
        later = (work["kind"] == Work.COLLECTIVE) & (work["start"] > work["start"][target])
        row = np.flatnonzero(later)[work["start"][later].argmin()]
        start, end = work["start"][row], work["end"][row]
        self._shift("clock", row, end, delay)
        work["start"][row], work["end"][row] = start, end + delay

    def helper(self, target, delay, shift, linked=True):
        at = self.work["start"][target]
        self._shift(shift, target, at, delay)
        stream = self.work["stream"][target]
        self._launch(target, "spliced_cast", "aten::to", at, at + delay - 0.5, stream, linked)
        return "KernelBlocked", "spliced_cast", "aten::to" * linked

    def rival(self, target, delay, shift, victims=1):
        """It shares the delay out among so many kernels, from the target on."""
        step = next(kernels for kernels in self.steps if target in kernels)
        rows = step[step >= target][:victims]
        durations = self.work["end"][rows] - self.work["start"][rows] + 1
        for row, part in zip(rows, delay * durations / durations.sum(), strict=True):
            start, end = self.work["start"][row], self.work["end"][row]
            self._shift(shift, row, end, part)
            self.work["start"][row], self.work["end"][row] = start, end + part
        times = self.work["start"][target] - 1, self.work["end"][rows[-1]] + 1
        self._launch(target, "spliced_sort", "aten::sort", *times, _SIDE_STREAM, True)
        return "KernelSlowed", "spliced_sort", "aten::sort"

    def _launched(self):
        return np.where(self._call == NONE, -np.inf, self.calls["start"][self._call])

    def _shift(self, shift, target, at, delay):
        work, launched = self.work, self._launched()
        rest = (work["stream"] == work["stream"][target]) & (work["start"] >= work["start"][target])
        moves = rest | (launched > launched[target] if shift == "launches" else work["start"] >= at)
        work["start"] += delay * moves
        work["end"] += delay * moves
        if shift == "clock":
            self._shift_host(at, delay)
        elif shift == "launches":
            self._shift_host(min(at, self.calls["end"][self._call[target]]), delay)

    def _shift_host(self, at, delay):
        for table in (self.calls, self.spans):
            # A call that is under way keeps its length, and an operator grows.
            moves = table["start"] >= at
            table["end"] += delay * (moves if table is self.calls else table["end"] > at)
            table["start"] += delay * moves

    def _text(self, text):
        if text not in self._texts:
            self._texts.append(text)
        return self._texts.index(text)

    def _launch(self, target, name, operator, start, end, stream, linked):
        call = self._call[target]
        if linked:
            at = self.calls["start"][call]
            self._add_spans(call, at - 0.6, at - 0.1, [operator])
            self._add_call(call, at - 0.5, at - 0.2, "cudaLaunchKernel")
        self._add_work(target, name, start, end, stream, Work.KERNEL, linked)

    def _add_spans(self, like, start, end, names):
        thread = self.calls["thread"][like]
        rows = [(start, end, self._text(name), Span.OPERATOR, thread, NONE, 0, 0) for name in names]
        self.spans = np.append(self.spans, np.array(rows, self.spans.dtype))

    def _add_call(self, like, start, end, name):
        thread, correlation = self.calls["thread"][like], self.calls["correlation"].max() + 1
        row = start, end, self._text(name), thread, correlation, NONE
        self.calls = np.append(self.calls, np.array([row], self.calls.dtype))

    def _add_work(self, like, name, start, end, stream, kind, linked=True):
        place = self.work["device"][like], stream, self.calls["correlation"][-1] if linked else NONE
        size = (len(self._launches) - 1, 0) if kind == Work.KERNEL else (0, 4)
        row = start, end, self._text(name), kind, *place, *size, 0
        self.work = np.append(self.work, np.array([row], self.work.dtype))
        self._call = np.append(self._call, len(self.calls) - 1 if linked else NONE)
