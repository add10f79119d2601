"""A node whose GPUs are the stand-in libnvidia-ml, scripted while the agent runs.

    node = StandInNode(tmp_path, busy_gpu(0), busy_gpu(1))
    node.gpus[0].run(rank.pid, utilization=90)
    with observe(rank.pid, host_root=node.root):
        node.gpus[0].set(sm_clock=600, clock_reasons=pynvml.nvmlClocksEventReasonSwPowerCap)

The keys are those that standins/nvml reads. A value of None makes that reading unsupported.
"""

import shutil
import time
import uuid

import pynvml

from support.native import compile_c, vendor_file
from support.paths import ROOT

GIB = 1 << 30
LIBRARY = "libnvidia-ml.so.1"


def stand_in_library():
    header = vendor_file("nvidia-nvml-dev==13.5.79", "nvml.h")
    sources = sorted((ROOT / "rigs/standins/nvml").glob("*.c"))
    linking = ("-shared", "-pthread", f"-Wl,-soname,{LIBRARY},-Bsymbolic")
    return compile_c(LIBRARY, sources, "-isystem", header.parent, *linking)


def busy_gpu(index=0, **changes):
    """A healthy GPU with the features of an 80 GB A100 and made-up figures."""
    links = {"state": 1, "crc": 0, "replays": 0, "recoveries": 0}
    return {
        "driver": "570.86.15",
        "model": "Stand-in GPU",
        "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'stand-in {index}')}",
        "bus_id": f"00000000:{0x1A + 0x10 * index:02X}:00.0",
        "minor": index,
        "mig_mode": 0,
        "utilization": 95,
        "memory_utilization": 40,
        "memory_total": 80 * GIB,
        "memory_reserved": GIB // 2,
        "memory_used": 30 * GIB,
        "sm_clock": 1410,
        "sm_clock_max": 1410,
        "memory_clock": 1593,
        "clock_reasons": 0,
        "power_mw": 320_000,
        "power_limit_mw": 400_000,
        "temperature": 60,
        "memory_temperature": 65,
        **dict.fromkeys(("pcie_width", "pcie_width_max"), 16),
        **dict.fromkeys(("pcie_generation", "pcie_generation_max"), 4),
        **dict.fromkeys(("pcie_sent", "pcie_received", "pcie_replays"), 0),
        **dict.fromkeys(("ecc_corrected", "ecc_uncorrected"), 0),
        **dict.fromkeys(("power_throttle_ns", "heat_throttle_ns"), 0),
        **dict.fromkeys(("rows_corrected", "rows_uncorrected", "rows_pending", "rows_failed"), 0),
        "nvlinks": 12,
        **{f"nvlink{link}_{key}": value for link in range(12) for key, value in links.items()},
        **changes,
    }


class _Script:
    def __init__(self, path, values):
        self.values = {}
        self._path = path
        self.set(**values)

    def set(self, **values):
        self.values.update(values)
        lines = (f"{key} {value}\n" for key, value in self.values.items() if value is not None)
        partial = self._path.with_suffix(".new")
        partial.write_text("".join(lines))
        partial.rename(self._path)

    def hang(self, function="*", *, holding_library_lock=False):
        self.set(**{"hang_with_lock" if holding_library_lock else "hang": function})

    def recover(self):
        self.set(hang=None, hang_with_lock=None, crash=None, error=None)


class StandInGpu(_Script):
    def __init__(self, folder, index, values):
        super().__init__(folder / f"gpu{index}", {**values, "index": index})
        self.uuid = values["uuid"]
        self._xids = folder / "xids"
        self._processes = {}

    def run(self, pid, *, memory=GIB, utilization=0, mig_slot=-1, kinds="C"):
        """Adds or changes a process. `kinds` has C (compute), G (graphics) or M (MPS)."""
        self._processes[pid] = f"{kinds} {pid} {memory} {utilization} {mig_slot}"
        self._write_processes()

    def end(self, pid):
        del self._processes[pid]
        self._write_processes()

    def _write_processes(self):
        lines = [*self._processes.values(), None]
        self.set(**{f"process{index}": line for index, line in enumerate(lines)})

    def grow(self, key, per_second):
        """Makes a counter rise steadily from where it stands."""
        base, rate, since = map(float, [*str(self.values[key]).split(), 0, 0][:3])
        now = time.monotonic()
        self.set(**{key: f"{base + rate * (now - since)} {per_second} {now}"})

    def xid(self, number, gpu_instance=0xFFFFFFFF):
        with self._xids.open("a") as file:
            file.write(f"{self.values['index']} {number} {gpu_instance}\n")

    def fall_off_bus(self):
        self.xid(79)
        self.set(error=pynvml.NVML_ERROR_GPU_IS_LOST)


class StandInNode:
    """`root` is the agent's host root. `system` scripts the calls that concern no single GPU."""

    def __init__(self, root, *gpus, folder="usr/lib64"):
        self.root = root
        scripts = root / folder / "nvml-script"
        scripts.mkdir(parents=True)
        (scripts / "xids").touch()
        self.gpus = [StandInGpu(scripts, index, values) for index, values in enumerate(gpus)]
        bus_ids = {f"bus_id{index}": values["bus_id"] for index, values in enumerate(gpus)}
        self.system = _Script(scripts / "system", {"count": len(gpus), **bus_ids})
        self.library = root / folder / LIBRARY
        shutil.copy(stand_in_library(), self.library)
