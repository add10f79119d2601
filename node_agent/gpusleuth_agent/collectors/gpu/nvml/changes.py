"""Sends a reading when it has moved or is due again. Most of a GPU's never move."""

from collections.abc import Hashable
from itertools import takewhile

from gpusleuth_agent.runtime.window import Sink
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import Form, Signal
from gpusleuth_core.signals.gpu import REFRESH_SECONDS

# Early enough that a reading taken every five seconds is still sent in time.
_DUE_NS = (REFRESH_SECONDS - 1) * SECOND_NS
_NOISE = 0.02
_NOISY_UNITS = frozenset({"W", "°C", "bytes", "bytes/s"})


def _moved(signal: Signal, before: float, now: float) -> bool:
    if signal.form is Form.AMOUNT:
        return bool(now)
    if now == before:
        return False
    if signal.unit == "share":
        return abs(now - before) > _NOISE + 1e-9
    return abs(now - before) > (_NOISE * before if signal.unit in _NOISY_UNITS else 0)


class Changes:
    """Remembers what each receiver, a job or a rank, was last told."""

    def __init__(self) -> None:
        self._sent: dict[tuple[Hashable, ...], tuple[int, float]] = {}
        self._now_ns = 0

    def begin_window(self, now_ns: int) -> None:
        self._now_ns = now_ns
        # They are in the order in which they were sent.
        for key in list(takewhile(lambda key: now_ns - self._sent[key][0] >= _DUE_NS, self._sent)):
            del self._sent[key]

    def reading(
        self, receiver: Hashable, sink: Sink, signal: Signal, value: float | None, subject: str
    ) -> None:
        key = (receiver, signal.name, subject)
        sent = self._sent.get(key)
        if value is not None and (sent is None or _moved(signal, sent[1], value)):
            self._sent.pop(key, None)
            self._sent[key] = (self._now_ns, value)
            sink.reading(signal, value, subject)

    def is_due(self, *key: Hashable) -> bool:
        """For an event that describes a state: true at first, and then once per refresh."""
        if key in self._sent:
            return False
        self._sent[key] = (self._now_ns, 0)
        return True

    def forget(self, receiver: Hashable, subject: str) -> None:
        """After a gap, what was sent before it no longer holds."""
        self._sent = {
            key: sent
            for key, sent in self._sent.items()
            if not (key[0] == receiver and key[2] == subject)
        }
