"""Measures what the lab does not control, so that a spoiled run is known without its findings."""

import ctypes
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from gpusleuth_agent.discovery import procfs
from lab.truth import Load

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_KERNEL_THREADS = 2  # The pid of their parent.
_PR_SET_CHILD_SUBREAPER = 36


def _load():
    rows = {pid: procfs.read(pid, "stat").rpartition(b")")[2].split() for pid in procfs.pids()}
    rows = {pid: row for pid, row in rows.items() if row}
    excused = [os.getpid(), _KERNEL_THREADS]
    for known in excused:
        excused += [pid for pid, row in rows.items() if int(row[1]) == known]
    # Its own time and its reaped children's, so that short-lived processes count too.
    ticks = sum(int(n) for pid in rows.keys() - set(excused) for n in rows[pid][11:15])
    stolen = int(Path("/proc/stat").read_text().split()[8])
    return Load(round(time.time(), 2), round(ticks * _TICK, 2), round(stolen * _TICK, 2))


@contextmanager
def measuring_loads():
    """Gives a list that grows by a Load every two seconds."""
    # A killed rank's loader workers must stay the lab's descendants, and not become outsiders.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    loads, done = [_load()], threading.Event()

    def measure():
        while not done.wait(2):
            loads.append(_load())

    thread = threading.Thread(target=measure)
    thread.start()
    try:
        yield loads
    finally:
        done.set()
        thread.join()
