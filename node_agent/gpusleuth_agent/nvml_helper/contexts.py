"""Which processes are on a GPU, on which of its MIG instances, and how much each runs."""

from collections import defaultdict
from typing import NamedTuple

import pynvml

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.nvml_helper.calls import Calls
from gpusleuth_agent.nvml_helper.protocol import Context

_MPS_SERVER = b"nvidia-cuda-mps"
_Places = list[tuple[str | None, object]]  # Handles, each with its MIG instance's UUID if any.


class Instance(NamedTuple):
    uuid: str
    handle: object
    gpu_instance: int | None


def mig_instances(calls: Calls, handle: object) -> list[Instance] | None:
    """None where MIG is off."""
    mode = calls.get("nvmlDeviceGetMigMode", handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(calls.get("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
    handles = (calls.get("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
    return [
        Instance(uuid, instance, calls.get("nvmlDeviceGetGpuInstanceId", instance))
        for instance in handles
        if instance is not None and (uuid := calls.get("nvmlDeviceGetUUID", instance))
    ]


class Contexts:
    def __init__(self, calls: Calls, handle: object) -> None:
        self._calls = calls
        self._handle = handle
        self._compute_pids: set[int] = set()
        self._graphics: list[Context] = []
        self._mps_clients: list[Context] = []
        self._sampled_until_us = 0
        self._listed: set[int] = set()
        self._working: set[int] = set()

    @property
    def has_one_worker(self) -> bool:
        """Its only process has been seen to run, so the GPU's own load says all that is urgent."""
        return len(self._listed) == 1 and self._listed == self._working

    def current(self, instances: list[Instance] | None, thorough: bool) -> list[Context] | None:
        """None where they cannot be listed. The rare kinds are listed less often."""
        places: _Places = [(instance.uuid, instance.handle) for instance in instances or ()]
        places = places or [(None, self._handle)]
        compute = self._list("nvmlDeviceGetComputeRunningProcesses_v3", places)
        if compute is None:
            return None
        pids, before = {context.pid for context in compute}, self._compute_pids
        self._compute_pids = pids
        if thorough or pids != before or self._mps_clients:
            self._graphics = self._list("nvmlDeviceGetGraphicsRunningProcesses_v3", places) or []
            clients = self._list("nvmlDeviceGetMPSComputeRunningProcesses_v3", places)
            self._mps_clients = clients or []
        if self._mps_clients:  # Their server only runs their kernels for them.
            compute = [c for c in compute if not procfs.read(c.pid, "comm").startswith(_MPS_SERVER)]
        listed = (*self._graphics, *self._mps_clients, *compute)
        before, self._listed = self._listed, {context.pid for context in listed}
        if self._listed != before:
            self._working = set()
        return list(
            {(c.pid, c.instance): Context(c.pid, c.instance, c.memory) for c in listed}.values()
        )

    def _list(self, name: str, places: _Places) -> list[Context] | None:
        answers = [(uuid, self._calls.get(name, handle)) for uuid, handle in places]
        if all(processes is None for _, processes in answers):
            return None
        return [
            Context(process.pid, uuid, process.usedGpuMemory)
            for uuid, processes in answers
            for process in processes or ()
        ]

    def add_utilization(self, contexts: list[Context], whole_gpu: float | None) -> None:
        if not contexts or self._mps_clients:  # Under MPS all work is booked to the server.
            return
        percents = defaultdict(list)
        try:
            name = "nvmlDeviceGetProcessUtilization"
            for sample in self._calls.require(name, self._handle, self._sampled_until_us):
                self._sampled_until_us = max(self._sampled_until_us, sample.timeStamp)
                if sample.pid and sample.smUtil <= 100:
                    percents[sample.pid].append(sample.smUtil)
        except pynvml.NVMLError as error:
            # pynvml raises even for success, when there is nothing to fetch.
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                return
        # Only a process that ran has samples. With none at all, either none ran or they are late.
        if percents or whole_gpu == 0:
            for context in contexts:
                own = percents.get(context.pid, [0])
                context.utilization = sum(own) / len(own) / 100
            self._working = {context.pid for context in contexts if context.utilization}
