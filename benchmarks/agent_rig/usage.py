"""What processes and their BPF programs use, by the kernel's accounts."""

import os
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from gpusleuth_agent.bpf.libbpf import checked, library
from support.children import descendants

_TRACING = 26  # enum bpf_prog_type


def own_cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid gives.


def children_cpu_seconds(pid):
    """Of those that run, and those that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    total = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    for child in descendants(pid):
        with suppress(OSError):
            total += own_cpu_seconds(child)
    return total


def memory_mib(pid, field):
    """A line of smaps_rollup, such as Rss."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.search(rf"^{field}:\s+(\d+)", text, re.M)[1]) / 1024


def _descriptors(pid):
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            yield dict(re.findall(r"^(\w+):\s+(\d+)$", path.read_text(), re.M))


def maps_mib(pid):
    sizes = {d["map_id"]: int(d["memlock"]) for d in _descriptors(pid) if "map_type" in d}
    return sum(sizes.values()) / 2**20


def _of_tracepoints(pid, field):
    """It grows only within `timing_bpf`."""
    return sum(int(d[field]) for d in _descriptors(pid) if d.get("prog_type") == str(_TRACING))


def tracepoint_seconds(pid):
    return _of_tracepoints(pid, "run_time_ns") / 1e9


def tracepoint_runs(pid):
    return _of_tracepoints(pid, "run_cnt")


def timer_interrupts(cpu):
    rows = re.findall(
        r"^ *(?:LOC:(.*)|\d+:(.*)arch_timer)", Path("/proc/interrupts").read_text(), re.M
    )
    return sum(int("".join(row).split()[cpu]) for row in rows)


def switches_of(pid):
    texts = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(int(n) for text in texts for n in re.findall(r"ctxt_switches:\s+(\d+)", text))


@contextmanager
def timing_bpf():
    statistics = checked(library().bpf_enable_stats(0))
    try:
        yield
    finally:
        os.close(statistics)


def context_switches():
    return int(re.search(r"^ctxt (\d+)", Path("/proc/stat").read_text(), re.M)[1])
