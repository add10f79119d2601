"""Measured activity (GPM) of a GPU or a MIG instance, on Hopper and later."""

import ctypes
import math
import struct
from typing import Any

import pynvml

from gpusleuth_agent.nvml_helper.calls import Calls
from gpusleuth_agent.nvml_helper.readings import Readings
from gpusleuth_core.signals import gpu as signals

# nvmlGpmMetric_t's result and value.
_METRIC = struct.Struct(f"4xId{ctypes.sizeof(pynvml.c_nvmlGpmMetric_t) - 16}x")
_PERCENT, _MIB = 0.01, 1 << 20
_ACTIVITY = [
    (signals.SM_ACTIVITY, pynvml.NVML_GPM_METRIC_SM_UTIL, _PERCENT),
    (signals.SM_OCCUPANCY, pynvml.NVML_GPM_METRIC_SM_OCCUPANCY, _PERCENT),
    (signals.TENSOR_ACTIVITY, pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL, _PERCENT),
    (signals.MEMORY_BANDWIDTH, pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, _PERCENT),
]
_TRAFFIC = [
    (signals.PCIE_SENT, pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, _MIB),
    (signals.PCIE_RECEIVED, pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC, _MIB),
]


class Gpm:
    def __init__(self, calls: Calls, handle: object, gpu_instance: int | None = None) -> None:
        self._calls = calls
        self._metrics = _ACTIVITY + _TRAFFIC if gpu_instance is None else _ACTIVITY
        self._take = (
            ("nvmlGpmSampleGet", handle)
            if gpu_instance is None
            else ("nvmlGpmMigSampleGet", handle, gpu_instance)
        )
        support = calls.get("nvmlGpmQueryDeviceSupport", handle)
        wanted = 2 if support and support.isSupportedDevice else 0
        self._samples = [s for _ in range(wanted) if (s := calls.get("nvmlGpmSampleAlloc"))]
        self._has_earlier = False
        # One for each order of the samples. pynvml runs Python code for every member that is used.
        orders = (self._samples, self._samples[::-1]) if len(self._samples) == 2 else ()
        self._queries = [self._query(*order) for order in orders]
        first, size = pynvml.c_nvmlGpmMetricsGet_t.metrics.offset, _METRIC.size * len(self._metrics)
        self._answers = [memoryview(q).cast("B")[first : first + size] for q in self._queries]

    def _query(self, earlier: object, later: object) -> Any:
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(self._metrics)
        query.sample1, query.sample2 = earlier, later
        for (_, metric, _), slot in zip(self._metrics, query.metrics, strict=False):
            slot.metricId = metric
        return query

    def close(self) -> None:
        while self._samples:
            self._calls.get("nvmlGpmSampleFree", self._samples.pop())

    def read(self) -> Readings:
        """The means since the last call."""
        if len(self._samples) < 2:
            return
        for pair in (self._samples, self._queries, self._answers):
            pair.reverse()
        had_earlier = self._has_earlier
        self._has_earlier = self._calls.get(*self._take, self._samples[1]) is not None
        if not (had_earlier and self._has_earlier):
            return
        if self._calls.get("nvmlGpmMetricsGet", self._queries[0]) is None:
            return
        for (signal, _, scale), (result, value) in zip(
            self._metrics, _METRIC.iter_unpack(self._answers[0]), strict=True
        ):
            if result == pynvml.NVML_SUCCESS and math.isfinite(value):
                yield signal, round(value) * scale  # The fraction would not compress.
