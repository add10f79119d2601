"""Sums up the steps of ranks that move together into one sample every half second or every step.

The mixture learns these samples, so its cost does not grow with the number of ranks.
"""

import msgspec
import numpy as np

from gpusleuth_controller.diagnosis.history.frames import Part
from gpusleuth_controller.diagnosis.history.windows import Floats
from gpusleuth_core.columns.rows import COLUMN

_SHORTEST_INTERVAL = 0.45
_STALE_AFTER = 10.0
_STEPS, _FIRST, _LAST, _PERIOD, _WAIT = map(
    COLUMN.__getitem__, ("steps", "first", "last", "period", "wait")
)
_OWN = slice(COLUMN["data"], _WAIT)


class Sample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    start: float
    end: float
    period: float  # Seconds from one step to the next.
    pace: float  # The same, less the time in which a server had no request.
    # How the rank that waited least spent its own time: data, forward, backward, optimizer, other.
    # A checkpoint changes this, and a rank that merely runs slower does not.
    make_up: tuple[float, ...]
    # By what share of a step the other ranks waited longer than that one.
    wait_gap: float
    held: float = 0.0  # The share of a step in which most ranks had no CPU. Only in a young job.


class _Pending(msgspec.Struct, gc=False):
    """Of one kind of step, since its last sample."""

    # By node: which of its ranks have stepped, when its latest batch ended, and their rows.
    nodes: dict[str, tuple[int, float, bytes]] = {}
    count: int = 0  # Of those ranks.
    half_since: float | None = None


def _table(rows: bytes) -> Floats:
    return np.frombuffer(rows, "<f2").reshape(-1, len(COLUMN)).astype(np.float32)


def _only(rows: bytes, mask: int) -> bytes:
    size = 2 * len(COLUMN)
    starts = enumerate(range(0, len(rows), size))
    return b"".join([rows[at : at + size] if mask >> n & 1 else bytes(size) for n, at in starts])


def _joined(earlier: bytes, later: bytes, seconds_apart: float) -> bytes:
    first, second = _table(earlier), _table(later)
    first[:, _FIRST : _LAST + 1] += seconds_apart
    joined = first + second
    joined[:, _FIRST] = np.where(first[:, _STEPS] > 0, first[:, _FIRST], second[:, _FIRST])
    joined[:, _LAST] = np.where(second[:, _STEPS] > 0, second[:, _LAST], first[:, _LAST])
    return joined.clip(-60_000, 60_000).astype("<f2").tobytes()


class Sampler:
    def __init__(self) -> None:
        self._pending: dict[int, _Pending] = {}
        self._taken_at = 0.0

    def add(self, part: Part, among: int) -> None:
        """`among` has a bit for each of the part's ranks that is in this cohort."""
        for kind, mask in part.states.kinds:
            if not (mask := mask & among):
                continue
            pending = self._pending.get(kind) or self._pending.setdefault(kind, _Pending())
            rows = part.rows if mask == part.states.everyone else _only(part.rows, mask)
            if earlier := pending.nodes.get(part.node):
                pending.count -= earlier[0].bit_count()
                if part.end - earlier[1] <= _STALE_AFTER and len(earlier[2]) == len(rows):
                    mask, rows = mask | earlier[0], _joined(earlier[2], rows, part.end - earlier[1])
            pending.nodes[part.node] = mask, part.end, rows
            pending.count += mask.bit_count()

    def take(self, at: float, ranks: int) -> list[tuple[int, Sample]]:
        """A sample for each kind of step that all ranks have made, or half of them a while ago."""
        if abs(at - self._taken_at) < _SHORTEST_INTERVAL:
            return []
        ready = []
        for kind, pending in self._pending.items():
            if 2 * pending.count >= ranks:
                pending.half_since = pending.half_since or at
                if pending.count >= ranks or abs(at - pending.half_since) > 2 * _SHORTEST_INTERVAL:
                    ready.append(kind)
                    self._taken_at = at
        if not ready:
            return []
        samples = [(kind, _sample(self._pending.pop(kind))) for kind in ready]
        return [(kind, sample) for kind, sample in samples if sample]


def _sample(pending: _Pending) -> Sample | None:
    _, ends, rows = zip(*pending.nodes.values(), strict=True)
    table, origin = _table(b"".join(rows)), ends[0]
    if len(rows) > 1:
        counts = [len(each) // (2 * len(COLUMN)) for each in rows]
        table[:, _FIRST : _LAST + 1] -= np.repeat(np.array(ends) - origin, counts)[:, None]
    sums = table[:, : _WAIT + 1]
    is_sound = (sums[:, _STEPS] > 0) & (sums[:, _PERIOD] > 0) & np.isfinite(sums.sum(axis=1))
    if not (count := len(sums := sums if is_sound.all() else sums[is_sound])):
        return None
    steps, period, wait = sums[:, _STEPS], sums[:, _PERIOD], sums[:, _WAIT]
    shares, busy = wait / period, sums[:, _OWN.start :].sum(axis=1)
    figures = np.array([sums[:, _FIRST], sums[:, _LAST], period / steps, busy / steps, shares])
    figures.sort()
    low, high = figures[:, [(count - 1) // 2, count // 2]].T.tolist()
    first, last, usual_period, pace = [(a + b) / 2 for a, b in zip(low[:4], high, strict=False)]
    waits, least = figures[4], sums[shares.argmin(), _OWN].tolist()
    others = (waits.item(count // 2) + waits.item(min((count + 1) // 2, count - 1))) / 2
    own = sum(least) or 1
    return Sample(
        start=origin - first,
        end=origin - last,
        period=usual_period,
        pace=max(pace, 1e-9),
        make_up=tuple([round(spent / own, 3) for spent in least]),
        wait_gap=others - waits.item(0),
    )
