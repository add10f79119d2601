"""GPU, PCIe and RDMA faults, acted out: a stand-in shows the symptom while the job waits longer.

They test the path from a vendor's interface to a finding, and say nothing of real hardware.
"""

import threading
from contextlib import contextmanager

import pynvml

from support.nvml import StandInNode, busy_gpu

_TICK = 0.1
_TRAFFIC = {"counters/port_xmit_data": 2e9, "counters/port_rcv_data": 2e9}  # A second.
_CONGESTION = {"counters/port_xmit_wait": 5e7, "hw_counters/rp_cnp_handled": 2e4}
_ERRORS = {"counters/symbol_error": 200, "hw_counters/local_ack_timeout_err": 20}


class Hardware:
    """A GPU for each rank, and one RDMA port for the node, below the agent's host root."""

    def __init__(self, rig):
        self._rig = rig
        self.gpus = StandInNode(rig.host_root, *map(busy_gpu, rig.ranks)).gpus
        for gpu in self.gpus:
            gpu.grow("pcie_sent", 1e9)
            gpu.grow("pcie_received", 2e9)
        self._port = rig.host_root / "sys/class/infiniband/mlx5_0/ports/1"
        self.port_rates = dict.fromkeys(_CONGESTION | _ERRORS, 0) | _TRAFFIC
        fixed = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)"}
        for name, text in (dict.fromkeys(self.port_rates, 0) | fixed).items():
            (self._port / name).parent.mkdir(parents=True, exist_ok=True)
            (self._port / name).write_text(f"{text}\n")
        self._done = threading.Event()
        self._counting = threading.Thread(target=self._count)

    def __enter__(self):
        self._counting.start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        self._counting.join()

    def _count(self):
        while not self._done.wait(_TICK):
            for name, rate in self.port_rates.items():
                with (self._port / name).open("r+") as file:  # In place: the agent keeps it open.
                    total = int(file.read()) + round(rate * _TICK)
                    file.seek(0)
                    file.write(f"{total}\n")

    def seat_ranks(self):
        for rank, gpu in enumerate(self.gpus):
            gpu.run(self._rig.pid(rank), utilization=90)


@contextmanager
def _slow_gpu(rig, rank, show):
    def dial(level):
        slowness = level and 0.15 + 0.85 * level
        show(rig.hardware.gpus[rank], slowness)
        rig.orders[rank]["device"] = slowness

    yield dial


def hot_gpu(rig, rank):
    def show(gpu, slowness):
        reasons = pynvml.nvmlClocksEventReasonSwThermalSlowdown if slowness else 0
        clock = round(gpu.values["sm_clock_max"] / (1 + slowness))
        gpu.set(sm_clock=clock, clock_reasons=reasons, temperature=88 if slowness else 60)
        gpu.grow("heat_throttle_ns", 1e9 if slowness else 0)

    return _slow_gpu(rig, rank, show)


@contextmanager
def shared_gpu(rig, rank):
    with rig.neighbour("compute") as (neighbour, _):

        def show(gpu, slowness):
            own = round(90 / (1 + slowness))
            gpu.run(rig.pid(rank), utilization=own)
            gpu.run(neighbour.pid, utilization=90 - own) if slowness else gpu.end(neighbour.pid)

        with _slow_gpu(rig, rank, show) as dial:
            yield dial


def narrow_pcie(rig, rank):
    def show(gpu, slowness):
        gpu.set(pcie_width=4 if slowness else 16)
        gpu.grow("pcie_replays", 300 * slowness)

    return _slow_gpu(rig, rank, show)


@contextmanager
def full_gpu(rig, rank):
    yield lambda level: rig.orders[rank].__setitem__("refill", level and 0.15 + 0.85 * level)


@contextmanager
def lost_gpu(rig, rank):
    def dial(level):
        if level:
            rig.hardware.gpus[rank].fall_off_bus()
            rig.orders[rank]["device"] = 1e4

    yield dial


@contextmanager
def _slow_fabric(rig, rates):
    def dial(level):
        slowness = level and 0.15 + 0.85 * level
        rig.hardware.port_rates.update({name: rate * slowness for name, rate in rates.items()})
        for orders in rig.orders:
            orders["fabric"] = slowness

    yield dial


def rdma_congestion(rig, rank):
    return _slow_fabric(rig, _CONGESTION)


def rdma_errors(rig, rank):
    return _slow_fabric(rig, _ERRORS)
