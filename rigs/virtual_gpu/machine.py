"""Virtual nodes with virtual GPUs, and the ranks that run on them."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from support.nvml import StandInNode
from support.paths import IMPORT_PATH
from virtual_gpu.hardware import MODELS, Gpu, Node, nvml_script
from virtual_gpu.libraries import device_program
from virtual_gpu.stubs import libraries_for
from virtual_gpu.wheel import DEFAULT_RELEASE, cuda_wheel


def _end(process):
    process.kill()
    process.__exit__(None, None, None)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Machine:
    """A context manager, which on leaving ends the ranks that it started. Rank n has `gpus[n]`."""

    def __init__(self, nodes=2, gpus_per_node=2, *, model="H100", release=DEFAULT_RELEASE, seed=0):
        self.model, self.release = model, release
        self._shape = (MODELS.index(model), nodes, gpus_per_node, seed)
        self._lock = threading.Lock()
        self.nodes, self.gpus = [], []

    def __enter__(self):
        with ExitStack() as self._resources:
            folder = tempfile.TemporaryDirectory(prefix="virtual-gpu-", dir="/dev/shm")
            self.folder = Path(self._resources.enter_context(folder))
            for number in range(self._shape[1]):
                self._add_node(number)
            command = [device_program(), *map(str, self._shape)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._device = subprocess.Popen(command, cwd=self.folder, bufsize=1, **pipes)
            self._resources.callback(_end, self._device)
            if self._device.stdout.readline() != "ready\n":
                raise RuntimeError("the virtual GPU's device process did not start")
            self._resources = self._resources.pop_all()
        return self

    def __exit__(self, *exception):
        self._resources.close()

    def _add_node(self, number):
        root = self.folder / f"node{number}"
        node = Node(partial(self._set, "node", number), number, root, self.model)
        self.nodes.append(node)
        scripts = [nvml_script(self.model, number, index) for index in range(self._shape[2])]
        for index, nvml in enumerate(StandInNode(root, *scripts).gpus):
            self.gpus.append(Gpu(partial(self._set, "gpu", len(self.gpus)), node, index, nvml))
        (root / "sys/fs").mkdir()
        (root / "sys/fs/cgroup").symlink_to("/sys/fs/cgroup")

    def _set(self, part, number, **faults):
        with self._lock:
            for name, value in faults.items():
                print(f"{part}.{name} {number} {float(value)}", file=self._device.stdin)
                if (answer := self._device.stdout.readline().strip()) != "ok":
                    raise RuntimeError(f"{part}.{name}: {answer or 'the device has gone'}")

    def driver_environment(self, node=0):
        """Puts a process that loads the libraries itself on that node."""
        return {"VIRTUAL_GPU": str(self.folder / "machine"), "VIRTUAL_GPU_NODE": str(node)}

    def environment(self, node=0):
        """Gives a Python process the CUDA wheel of PyTorch, and that node's GPUs."""
        return self.driver_environment(node) | {
            "PYTHONPATH": f"{cuda_wheel(self.release)}:{IMPORT_PATH}",
            "LD_LIBRARY_PATH": str(libraries_for(self.release)),
            "PYTHONDONTWRITEBYTECODE": "",  # Or every rank would compile PyTorch anew.
            "OMP_NUM_THREADS": "1",
        }

    def start_ranks(self, *arguments, env=None, prefix=lambda rank: (), **options):
        """Runs `python *arguments` for each GPU, with torchrun's variables and Popen's options."""
        port, ranks = _free_port(), []
        for rank, gpu in enumerate(self.gpus):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": len(self.gpus),
                "LOCAL_RANK": gpu.index,
                "LOCAL_WORLD_SIZE": self._shape[2],
                "GROUP_RANK": gpu.node.number,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                **self.environment(gpu.node.number),
                **(env or {}),
            }
            command = [*map(str, (*prefix(rank), sys.executable, *arguments))]
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            ranks.append(subprocess.Popen(command, env=environment, **options))
            self._resources.callback(_end, ranks[-1])
        return ranks
