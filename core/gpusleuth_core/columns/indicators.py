"""How far the readings of a rank's GPU and links lie from their own usual values.

A slow GPU or link makes every rank wait alike, so only its own readings give it away. This one
number tells which of thousands of ranks are worth examining then. It convicts nobody.
"""

from collections.abc import Iterable
from typing import NamedTuple

from gpusleuth_core.columns.readings import Value
from gpusleuth_core.signals import Bad, Form, Signal, cuda, gpu, network, rdma

_MOST_TRACKED = 512
_USUAL_SECONDS = 600.0
_WINDOW_SECONDS = 0.5
_AMOUNT_SECONDS, _LEVEL_SECONDS = 1.5, 15.0  # For which a reading counts.

# The smallest change that can matter to any cause: of a level, or of an amount per second.
LINK_ERRORS: dict[Signal, float] = {
    rdma.LINK_DOWNED: 0.01,
    rdma.LINK_RECOVERIES: 0.01,
    rdma.SYMBOL_ERRORS: 10,
    rdma.RECEIVE_ERRORS: 1,
    rdma.ACK_TIMEOUTS: 1,
    rdma.SEQUENCE_ERRORS: 1,
    rdma.RECEIVE_DROPS: 10,
    rdma.RETRANSMITS: 10,
    network.ERRORS: 1,
    network.FILTER_DROPS: 2,
    network.RETRANSMITS: 4,
}
CONGESTION: dict[Signal, float] = {
    network.QUEUE_PEAK: 16_000,
    network.QUEUE_DROPS: 20,
    rdma.SEND_WAIT: 100_000,
    rdma.CNP_HANDLED: 100,
}
_OTHERS: dict[Signal, float] = {
    network.QUEUE_LENGTH: CONGESTION[network.QUEUE_PEAK],
    **dict.fromkeys((rdma.PORT_ACTIVE, network.LINK_UP, gpu.NEIGHBOUR_UTILIZATION), 0.05),
    **dict.fromkeys((rdma.PORT_SPEED, network.LINK_SPEED), 1e7),
    **dict.fromkeys((gpu.PCIE_RECEIVED, gpu.PCIE_SENT), 1e9),
    gpu.PCIE_WIDTH: 1,
    gpu.PCIE_REPLAYS: 10,
    gpu.SM_CLOCK: 50,
    cuda.ALLOCATION_FAILURES: 0.1,
    cuda.SYNCS: 1,
}
# Times the usual value. Healthy links have bursts of errors, and a job's own traffic fills queues.
ERROR_GROWTH, GROWTH = 4.0, 2.0


class _Kind(NamedTuple):
    smallest: float  # In one reading.
    growth: float
    is_level: bool  # It holds until it is sent again. An amount is zero until then.
    falls: bool


_KINDS = {
    signal.name: _Kind(
        smallest * (1 if signal.form is Form.LEVEL else _WINDOW_SECONDS),
        ERROR_GROWTH if signal in LINK_ERRORS else GROWTH,
        signal.form is Form.LEVEL,
        signal.bad is Bad.LOW,
    )
    for signal, smallest in (LINK_ERRORS | CONGESTION | _OTHERS).items()
}


class _Tracked(NamedTuple):
    kind: _Kind
    latest: float
    usual: float
    at: float


class Indicators:
    """Of one rank, or of one node."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._known: dict[tuple[str, str], _Tracked] = {}

    def note(self, readings: Iterable[Value], at: float) -> None:
        for name, subject, value, _ in readings:
            # Nearly all are counts of errors, at zero.
            if (kind := _KINDS.get(name)) and (value or kind.is_level):
                self._note((name, subject), kind, value, at)

    def _note(self, key: tuple[str, str], kind: _Kind, value: float, at: float) -> None:
        if (known := self._known.get(key)) is None:
            if len(self._known) < _MOST_TRACKED:
                self._known[key] = _Tracked(kind, value, value * kind.falls, at)
            return
        span = min(max(at - self._since, _WINDOW_SECONDS), _USUAL_SECONDS)
        passed = min(max(at - known.at, 0), span)
        held = passed if kind.is_level else min(passed, _WINDOW_SECONDS)
        usual = known.usual + (held * known.latest - passed * known.usual) / span
        self._known[key] = _Tracked(kind, value, usual, at)

    def strengths(self, at: float) -> dict[str, float]:
        """By subject, where something has changed enough to matter, which is from 1 on."""
        found: dict[str, float] = {}
        for (_, subject), (kind, latest, usual, seen_at) in self._known.items():
            if kind.falls:
                strength = (usual - latest) / kind.smallest
            else:
                strength = (latest - usual) / max(kind.smallest, (kind.growth - 1) * usual)
            lasts = _LEVEL_SECONDS if kind.is_level else _AMOUNT_SECONDS
            if strength >= 1 and at - seen_at <= lasts:
                found[subject] = max(strength, found.get(subject, 0))
        return found
