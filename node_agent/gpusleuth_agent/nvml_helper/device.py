"""One GPU, read by one thread at a time."""

import itertools
import time
from collections.abc import Iterator

import pynvml

from gpusleuth_agent.nvml_helper.calls import Calls, GpuLost
from gpusleuth_agent.nvml_helper.contexts import Contexts, Instance, mig_instances
from gpusleuth_agent.nvml_helper.gpm import Gpm
from gpusleuth_agent.nvml_helper.pcie import PcieCounters
from gpusleuth_agent.nvml_helper.protocol import Address, Identity, Sample, Trouble, Xid
from gpusleuth_agent.nvml_helper.readings import DeviceReadings, Readings, memory
from gpusleuth_core.signals import gpu as signals

_ROUNDS_PER_MODERATE, _ROUNDS_PER_GRADUAL, _ROUNDS_PER_SLOW = 2, 5, 10  # A round is half a second.
_XIDS_PER_ROUND = 256
_TROUBLES = {
    pynvml.NVML_ERROR_GPU_IS_LOST: Trouble.LOST,
    pynvml.NVML_ERROR_NOT_FOUND: Trouble.LOST,  # It was there, by its bus id, and now is not.
    pynvml.NVML_ERROR_RESET_REQUIRED: Trouble.NEEDS_RESET,
}


def _add(sample: Sample, readings: Readings, instance: str | None = None) -> dict[str, float]:
    """Returns all that the sample has for that place."""
    values = sample.values.setdefault(instance or "", {})
    for signal, value in readings:
        if value is not None:
            values[signal.name] = float(value)
    return values


class _Meters:
    """All that compares one reading with the last, so it lives only while the GPU is wanted."""

    def __init__(self, calls: Calls, handle: object) -> None:
        self.readings = DeviceReadings(calls, handle)
        self.pcie: PcieCounters | None = None
        self._calls = calls
        self._handle = handle
        self._gpm: dict[str | None, Gpm] = {}
        self._has_traffic = False  # GPM gives PCIe's too.

    def close(self) -> None:
        while self._gpm:
            self._gpm.popitem()[1].close()

    def activity(self, sample: Sample, instances: list[Instance]) -> None:
        """In every round: it is what tells a slow GPU from those that wait for it."""
        places: dict[str | None, int | None] = {i.uuid: i.gpu_instance for i in instances}
        places[None] = None  # The whole GPU.
        for gone in self._gpm.keys() - places.keys():
            self._gpm.pop(gone).close()
        for uuid, gpu_instance in places.items():
            if uuid not in self._gpm:
                self._gpm[uuid] = Gpm(self._calls, self._handle, gpu_instance)
            _add(sample, self._gpm[uuid].read(), uuid)
        self._has_traffic = signals.PCIE_SENT.name in sample.values[""]

    def traffic(self, sample: Sample) -> None:
        if self._has_traffic:
            self.pcie = None
        else:
            self.pcie = self.pcie or PcieCounters(self._calls, self._handle)
            _add(sample, self.pcie.rates())

    def gradual(self, sample: Sample, instances: list[Instance]) -> None:
        _add(sample, self.readings.gradual())
        for instance in instances:
            _add(sample, memory(self._calls, instance.handle), instance.uuid)


class Device:
    def __init__(self, address: Address) -> None:
        self.calls = Calls(address)
        self._address = address
        self._identity: Identity | None = None
        self._handle: object = None
        self._events: object = None
        self._asks_for_xids = False  # In every other round. The kernel's log has them sooner.
        self._contexts: Contexts | None = None
        self._instances: list[Instance] | None = None
        self._meters: _Meters | None = None
        self._rounds = itertools.count()

    @property
    def next_poll_ns(self) -> int | None:
        return self._meters.pcie.next_poll_ns if self._meters and self._meters.pcie else None

    def poll(self) -> None:
        """What cannot wait for the next sample."""
        if self._meters and self._meters.pcie and self.next_poll_ns:
            try:
                self._meters.pcie.poll()
            except GpuLost:
                self._meters.pcie = None  # The next sample reports it.

    def sample(self, wanted: frozenset[str]) -> Sample:
        sample = Sample(self._address)
        try:
            self._fill(sample, wanted)
        except (GpuLost, pynvml.NVMLError) as error:
            sample.trouble, sample.error = (
                _TROUBLES.get(error.value, Trouble.UNREADABLE),
                str(error),
            )
            self._contexts = None  # A handle does not outlive a reset.
        sample.identity, sample.mig = self._identity, self._instances is not None
        return sample

    def _fill(self, sample: Sample, wanted: frozenset[str]) -> None:
        self._asks_for_xids = not (self._asks_for_xids and self._contexts)
        if self._asks_for_xids:  # First: the Xid may be why the rest fails.
            sample.xids.extend(self._xids())
        contexts = self._contexts = self._contexts or self._open()
        is_wanted = bool(self._identity and self._identity.uuid in wanted)
        if is_wanted != bool(self._meters):
            self._close_meters()
            self._meters = _Meters(self.calls, self._handle) if is_wanted else None
            self._rounds = itertools.count()
        round = next(self._rounds)
        slow, moderate = round % _ROUNDS_PER_SLOW == 0, round % _ROUNDS_PER_MODERATE == 0
        if slow:
            self._instances = mig_instances(self.calls, self._handle)
        if moderate:
            sample.contexts = contexts.current(self._instances, thorough=slow)
        if not (meters := self._meters):
            return
        if not _add(sample, meters.readings.fast()):  # Every GPU has a clock: find what is wrong.
            self.calls.require("nvmlDeviceGetMemoryInfo", self._handle, pynvml.nvmlMemory_v2)
        meters.activity(sample, self._instances or [])
        if moderate:
            if slow or not contexts.has_one_worker:
                contexts.add_utilization(sample.contexts or [], meters.readings.utilization)
            meters.traffic(sample)
        if round % _ROUNDS_PER_GRADUAL == 0:
            meters.gradual(sample, self._instances or [])
        if slow:
            _add(sample, meters.readings.slow())

    def _close_meters(self) -> None:
        meters, self._meters = self._meters, None
        if meters:
            meters.close()

    def _open(self) -> Contexts:
        self._close_meters()
        self._rounds = itertools.count()
        calls = self.calls
        address = self._identity.bus_id if self._identity else self._address
        by = "Index" if isinstance(address, int) else "PciBusId"
        handle = self._handle = calls.require(f"nvmlDeviceGetHandleBy{by}", address)
        self._identity = Identity(
            uuid=calls.require("nvmlDeviceGetUUID", handle),
            bus_id=calls.require("nvmlDeviceGetPciInfo_v3", handle).busId,
            index=calls.get("nvmlDeviceGetIndex", handle),
            minor=calls.get("nvmlDeviceGetMinorNumber", handle),
            model=calls.get("nvmlDeviceGetName", handle),
        )
        self._events = self._events or calls.get("nvmlEventSetCreate")
        if self._events:
            xids = pynvml.nvmlEventTypeXidCriticalError
            calls.get("nvmlDeviceRegisterEvents", handle, xids, self._events)
        return Contexts(calls, handle)

    def _xids(self) -> Iterator[Xid]:
        for _ in range(_XIDS_PER_ROUND if self._events else 0):
            try:
                event = self.calls.get("nvmlEventSetWait_v2", self._events, 0)
            except GpuLost:  # Here it means that some GPU is, not that this one is.
                return
            if event is None:
                return
            hit = [i.uuid for i in self._instances or () if i.gpu_instance == event.gpuInstanceId]
            yield Xid(event.eventData, time.monotonic_ns(), hit)
