"""The histogram of how long batches waited. It takes many at once, which Prometheus's does not."""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from gpusleuth_core.metrics import PREFIX

_BOUNDS = (0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0)


class Delays(Collector):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts, self._sum = [0] * (len(_BOUNDS) + 1), 0.0

    def observe(self, arrivals: Iterable[float], now: float) -> None:
        with self._lock:
            for at in arrivals:
                delay = now - at if now > at else 0.0  # Two clocks can make one negative.
                self._counts[bisect_left(_BOUNDS, delay)] += 1
                self._sum += delay

    def collect(self) -> Iterator[HistogramMetricFamily]:
        with self._lock:
            counts, total = list(accumulate(self._counts)), self._sum
        buckets = list(zip((*map(str, _BOUNDS), "+Inf"), counts, strict=True))
        name, meaning = f"{PREFIX}worker_delay_seconds", "From stored to diagnosed, by batch."
        yield HistogramMetricFamily(name, meaning, buckets, total)
