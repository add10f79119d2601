"""A virtual GPU and a virtual node's link, and the faults that can be switched on and off in them.

A `slowdown` of 0.2 makes something take 1.2 times as long, and 0 ends the fault.
"""

import uuid

import pynvml

from support.nvml import busy_gpu

MODELS = ("H100", "A100")  # In the order of device/machine.h.
STUCK_KINDS = ("full-grid", "one-block", "idle")
SLOW_LINK_KINDS = ("congested", "lossy", "narrow")
_PORT_GIGABITS = {"H100": 400, "A100": 200}
_HOPPER = {
    "gpm": 1,
    **dict.fromkeys(("sm_clock", "sm_clock_max"), 1980),
    "memory_clock": 2619,
    "power_limit_mw": 700_000,
    **dict.fromkeys(("pcie_generation", "pcie_generation_max"), 5),
}
_FROM_THE_DEVICE = (
    *("utilization", "memory_utilization", "memory_used", "power_mw"),
    *("temperature", "memory_temperature", "pcie_sent", "pcie_received"),
)


def nvml_script(model, node, index):
    """What NVML says of a GPU whatever it is doing."""
    return busy_gpu(
        index,
        model=f"Virtual {model}",
        uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'virtual {node} {index}')}",
        **dict.fromkeys(_FROM_THE_DEVICE),
        **_HOPPER if model == "H100" else {},
    )


class Gpu:
    def __init__(self, set_faults, node, index, nvml):
        self._set = set_faults
        self.node, self.index, self.nvml, self.uuid = node, index, nvml, nvml.uuid

    def slow(self, slowdown, *, power_falls=False):
        """Its kernels take longer, while its clocks and throttle reasons stay clean."""
        self._set(slowdown=slowdown, power_falls=power_falls)

    def stick(self, kind="full-grid"):
        """Its next kernel never ends, or with "idle" never starts."""
        self._set(stuck=1 + STUCK_KINDS.index(kind))

    def release(self):
        self._set(stuck=0)

    def overheat(self, slowdown):
        self.slow(slowdown, power_falls=True)
        self.nvml.set(
            sm_clock=round(self.nvml.values["sm_clock_max"] / (1 + slowdown)),
            clock_reasons=pynvml.nvmlClocksEventReasonSwThermalSlowdown if slowdown else 0,
            temperature=88 if slowdown else None,
        )
        self.nvml.grow("heat_throttle_ns", 1e9 if slowdown else 0)

    def share(self, pid, slowdown):
        """That process takes time slices."""
        self._set(intruder_pid=pid if slowdown else 0, intruder_load=slowdown)

    def narrow_pcie(self, width, *, replays_per_second=0):
        """Copies, and transfers to other nodes, get `width` lanes of the 16."""
        self._set(pcie_slowdown=16 / width - 1)
        self.nvml.set(pcie_width=width)
        self.nvml.grow("pcie_replays", replays_per_second)

    def take_memory(self, size):
        self._set(memory_taken=size)

    def fall_off_bus(self):
        self.stick("idle")
        self.nvml.fall_off_bus()


class Node:
    """`root` is its agent's host root. Port mlx5_0 carries the job, and mlx5_1 none of it."""

    def __init__(self, set_faults, number, root, model):
        self._set = set_faults
        self.number, self.name, self.root = number, f"node{number}", root
        self._gigabits = _PORT_GIGABITS[model]
        self._times_downed = 0
        ports = [root / f"sys/class/infiniband/mlx5_{device}/ports/1" for device in (1, 0)]
        for self._port in ports:
            for folder in ("counters", "hw_counters"):
                (self._port / folder).mkdir(parents=True)
            for name in ("link_downed", "link_error_recovery", "excessive_buffer_overrun_errors"):
                self._write(f"counters/{name}", 0)
            self._write("hw_counters/rnr_nak_retry_err", 0)
            self._write("state", "4: ACTIVE")
            self._write_rate(self._gigabits)

    def _write(self, name, text):
        path = self._port / name
        path.touch()
        with path.open("r+") as file:  # In place, and never empty: the agent keeps it open.
            file.write(f"{text}\n")
            file.truncate()

    def _write_rate(self, gigabits):
        self._write("rate", f"{gigabits:g} Gb/sec")

    def slow_link(self, slowdown, kind="congested"):
        """Others' traffic fills it, it damages packets, or it has retrained at a lower rate."""
        if kind not in SLOW_LINK_KINDS:
            raise ValueError(f"{kind} is not one of {SLOW_LINK_KINDS}")
        kind = kind if slowdown else None
        self._set(slowdown=slowdown, is_congested=kind == "congested", is_lossy=kind == "lossy")
        self._write_rate(self._gigabits / (1 + slowdown if kind == "narrow" else 1))

    def link_down(self):
        """Transfers stall. After 30 s their retries run out, and NCCL reports an error."""
        self._set(is_down=True)
        self._times_downed += 1
        self._write("counters/link_downed", self._times_downed)
        self._write("state", "1: DOWN")

    def link_up(self):
        self._write("state", "4: ACTIVE")
        self._set(is_down=False)

    def stray_errors(self, per_second):
        """On the port that the job does not use."""
        self._set(stray_errors=per_second)
