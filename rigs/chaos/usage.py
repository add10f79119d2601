"""What the services' processes take, as the kernel counts it."""

import os
from pathlib import Path
from typing import NamedTuple

from gpusleuth_agent.discovery import procfs


class Usage(NamedTuple):
    pid: int
    mebibytes: float
    descriptors: int
    cpu_seconds: float  # With those of the children that it has waited for.

    @classmethod
    def of(cls, server):
        pid = server.process.pid
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        resident = procfs.status_number(pid, "VmRSS") / 1024
        cpu_seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        return cls(pid, resident, len(os.listdir(f"/proc/{pid}/fd")), cpu_seconds)


class Row(NamedTuple):
    minute: float
    jobs_ended: int
    services: dict[str, Usage]

    def cells(self, earlier=None):
        """Each service's MiB, descriptors, and percent of a core since the earlier row."""
        yield from (f"{self.minute:.0f}", str(self.jobs_ended))
        for name, usage in self.services.items():
            cpu, before = "-", earlier and earlier.services[name]
            if before and before.pid == usage.pid:
                seconds = 60 * (self.minute - earlier.minute)
                cpu = f"{(usage.cpu_seconds - before.cpu_seconds) / seconds:.1%}"
            yield f"{usage.mebibytes:.0f} MiB, {usage.descriptors} fd, {cpu}"
