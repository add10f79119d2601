"""Tells a trainer that stopped before it was found from a server that rests.

PyTorch names the threads that its first backward pass on a GPU starts, and its loaders' workers.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from gpusleuth_agent.discovery import procfs

_MOST_TASKS = 1024
_THREADS, _WORKER = (b"pt_autograd_", b"pt_data_pin"), b"pt_data_worker"


def has_trained(pid: int, children: Iterable[int]) -> bool:
    if any(procfs.read(each, "comm").startswith(_WORKER) for each in islice(children, _MOST_TASKS)):
        return True
    with suppress(OSError), os.scandir(f"/proc/{pid}/task") as tasks:
        names = (procfs.read(pid, f"task/{task.name}/comm") for task in islice(tasks, _MOST_TASKS))
        return any(name.startswith(_THREADS) for name in names)
    return False
