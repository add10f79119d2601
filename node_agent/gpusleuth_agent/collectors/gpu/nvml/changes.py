"""Sends a reading when it has moved or is due again. Most of a GPU's never move."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from gpusleuth_agent.runtime.window import Sink
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import Form, Signal
from gpusleuth_core.signals.gpu import REFRESH_SECONDS

# Early enough that a reading taken every five seconds is still sent in time.
_DUE_NS = (REFRESH_SECONDS - 1) * SECOND_NS
_AMOUNT = Form.AMOUNT
_NOISE = 0.02
_NOISY_UNITS = frozenset({"W", "°C", "bytes", "bytes/s"})


def _moved(signal: Signal, before: float, now: float) -> bool:
    if signal.form is _AMOUNT:
        return bool(now)
    if now == before:
        return False
    if signal.unit == "share":
        return abs(now - before) > _NOISE + 1e-9
    return abs(now - before) > (_NOISE * before if signal.unit in _NOISY_UNITS else 0)


class Changes:
    """Remembers what each receiver, a job or a rank, was last told."""

    def __init__(self) -> None:
        # By receiver and subject, and then by signal: when it was sent, and its value.
        self._sent: defaultdict[Hashable, dict[Hashable, tuple[int, float]]] = defaultdict(dict)
        self._now_ns = self._swept_ns = 0

    def begin_window(self, now_ns: int) -> None:
        self._now_ns = now_ns
        if now_ns - self._swept_ns >= _DUE_NS:
            self._swept_ns = now_ns
            for key, told in list(self._sent.items()):
                self._sent[key] = {
                    k: sent for k, sent in told.items() if now_ns - sent[0] < _DUE_NS
                }
                if not self._sent[key]:
                    del self._sent[key]

    def readings(
        self,
        receiver: Hashable,
        sink: Sink,
        subject: str,
        values: Iterable[tuple[Signal, float | None]],
    ) -> None:
        told, now_ns = self._sent[receiver, subject], self._now_ns
        for signal, value in values:
            if value is None:
                continue
            sent = told.get(signal.name)
            if sent and now_ns - sent[0] < _DUE_NS and not _moved(signal, sent[1], value):
                continue
            told[signal.name] = now_ns, value
            sink.reading(signal, value, subject)

    def is_due(self, receiver: Hashable, signal: str, subject: str, *state: Hashable) -> bool:
        """For an event that describes a state: true at first, and then once per refresh."""
        told, key = self._sent[receiver, subject], (signal, *state)
        if key in told and self._now_ns - told[key][0] < _DUE_NS:
            return False
        told[key] = self._now_ns, 0
        return True

    def forget(self, receiver: Hashable, subject: str) -> None:
        """After a gap, what was sent before it no longer holds."""
        self._sent.pop((receiver, subject), None)
