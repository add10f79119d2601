"""A GPU's own readings, in three groups by how fast they change. None stands for missing."""

from collections.abc import Iterator

import pynvml

from gpusleuth_agent.nvml_helper.calls import Calls, Field
from gpusleuth_core.signals import Signal
from gpusleuth_core.signals import gpu as signals

Readings = Iterator[tuple[Signal, float | None]]

# Bits of nvmlClocksEventReasons. Being idle (1) is no throttle.
_THROTTLES = {
    signals.THROTTLED_BY_POWER: 0x4,
    signals.THROTTLED_BY_HEAT: 0x20 | 0x40,
    signals.THROTTLED_BY_HARDWARE: 0x8 | 0x40 | 0x80,
    signals.THROTTLED_BY_SETTING: 0x2 | 0x10 | 0x100,
}
_COUNTERS = {
    signals.ECC_CORRECTED: (pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL, 1),
    signals.ECC_UNCORRECTED: (pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL, 1),
    signals.PCIE_REPLAYS: (pynvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER, 1),
    signals.POWER_THROTTLE_TIME: (pynvml.NVML_FI_DEV_PERF_POLICY_POWER, 1e9),
    signals.HEAT_THROTTLE_TIME: (pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL, 1e9),
}
# A GPU has the first field of each before Blackwell, and the second from then on.
_NVLINK_COUNTERS = {
    signals.NVLINK_ERRORS: (
        pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
        pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
    ),
    signals.NVLINK_RECOVERIES: (
        pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
        pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
    ),
    signals.NVLINK_REPLAYS: (pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,),
}
_NVLINK_STATE = pynvml.NVML_FI_DEV_NVLINK_GET_STATE
_NVLINK_DOWN = 0  # A link that sleeps to save power is not down.
_LINK_CALLS = {
    signals.PCIE_WIDTH: "nvmlDeviceGetCurrPcieLinkWidth",
    signals.PCIE_WIDTH_MAX: "nvmlDeviceGetMaxPcieLinkWidth",
    signals.PCIE_GENERATION: "nvmlDeviceGetCurrPcieLinkGeneration",
    signals.PCIE_GENERATION_MAX: "nvmlDeviceGetMaxPcieLinkGeneration",
}


def _divided(value: float | None, divisor: float) -> float | None:
    return None if value is None else value / divisor


def memory(calls: Calls, handle: object) -> Readings:
    # The first version of this call counts the driver's reserve as used.
    if info := calls.get("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2):
        yield signals.MEMORY_USED, info.used
        yield signals.MEMORY_TOTAL, info.total - info.reserved


class DeviceReadings:
    def __init__(self, calls: Calls, handle: object) -> None:
        self.utilization: float | None = None
        self._calls = calls
        self._handle = handle
        self._memory_utilization: float | None = None
        self._totals: dict[Field, float] = {}

    def _get(self, name: str, *arguments: object) -> float | None:
        value: float | None = self._calls.get(name, self._handle, *arguments)
        return value

    def fast(self) -> Readings:
        rates = self._calls.get("nvmlDeviceGetUtilizationRates", self._handle)
        self.utilization = rates.gpu / 100 if rates else None
        self._memory_utilization = rates.memory / 100 if rates else None
        yield signals.UTILIZATION, self.utilization
        yield signals.SM_CLOCK, self._get("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)
        yield signals.POWER, _divided(self._get("nvmlDeviceGetPowerUsage"), 1000)
        reasons = self._get("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:  # Its name before driver 535.
            reasons = self._get("nvmlDeviceGetCurrentClocksThrottleReasons")
        if reasons is not None:
            for signal, bits in _THROTTLES.items():
                yield signal, bool(int(reasons) & bits)

    def gradual(self) -> Readings:
        yield signals.MEMORY_UTILIZATION, self._memory_utilization
        sensor = pynvml.NVML_TEMPERATURE_GPU
        yield signals.TEMPERATURE, self._get("nvmlDeviceGetTemperature", sensor)
        yield from memory(self._calls, self._handle)

    def slow(self) -> Readings:
        yield signals.SM_CLOCK_MAX, self._get("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM)
        yield signals.MEMORY_CLOCK, self._get("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_MEM)
        yield signals.POWER_LIMIT, _divided(self._get("nvmlDeviceGetEnforcedPowerLimit"), 1000)
        for signal, name in _LINK_CALLS.items():
            yield signal, self._get(name)
        yield from self._remapping()
        temperature, links = pynvml.NVML_FI_DEV_MEMORY_TEMP, pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT
        counters = [field for field, _ in _COUNTERS.values()]
        values = self._calls.fields(self._handle, [temperature, links, *counters])
        # Some boards with no such sensor answer 0.
        yield signals.MEMORY_TEMPERATURE, values.get(temperature) or None
        yield signals.ECC_UNCORRECTED_TOTAL, values.get(pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL)
        for signal, (field, divisor) in _COUNTERS.items():
            yield signal, _divided(self._growth(values, [field]), divisor)
        if count := int(values.get(links, 0)):
            yield from self._nvlinks(range(count))

    def _remapping(self) -> Readings:
        rows = self._calls.get("nvmlDeviceGetRemappedRows", self._handle)
        if rows is None:
            yield signals.REMAP_PENDING, self._get("nvmlDeviceGetRetiredPagesPendingStatus")
            return
        corrected, uncorrected, pending, failed = rows
        yield signals.ROWS_REMAPPED_CORRECTED, corrected
        yield signals.ROWS_REMAPPED_UNCORRECTED, uncorrected
        yield signals.REMAP_PENDING, bool(pending)
        yield signals.REMAP_FAILED, bool(failed)

    def _nvlinks(self, links: range) -> Readings:
        ids = [_NVLINK_STATE, *(id for ids in _NVLINK_COUNTERS.values() for id in ids)]
        values = self._calls.fields(self._handle, [(id, link) for id in ids for link in links])
        states = [values[_NVLINK_STATE, link] for link in links if (_NVLINK_STATE, link) in values]
        yield signals.NVLINKS_UP, sum(s != _NVLINK_DOWN for s in states) if states else None
        for signal, counters in _NVLINK_COUNTERS.items():
            yield signal, self._growth(values, [(id, link) for id in counters for link in links])

    def _growth(self, values: dict[Field, float], fields: list[Field]) -> float | None:
        """Since the last reading. A counter that fell was reset, and says nothing this time."""
        steps = [values[f] - self._totals[f] for f in fields if f in values and f in self._totals]
        self._totals.update({field: values[field] for field in fields if field in values})
        rises = [step for step in steps if step >= 0]
        return sum(rises) if rises else None
