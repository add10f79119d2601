"""One job in a world of its own: a cgroup, a CPU, a volume and a shaped link for each rank.

    rank 0 ── port0 ┐
    rank 1 ── port1 ┼ node (routes, and is the agent's node) ── port3 ── bystander
    outside ─ port2 ┘

The machine's own network is untouched.
"""

import os
import shlex
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from lab.orders import Orders
from lab.truth import Step
from support.cgroups import IS_V2, cgroup
from support.children import child, job_python
from support.disks import loop_device
from support.namespaces import connect, network_namespace
from support.paths import CACHE, IMPORT_PATH

DATA = CACHE / "lab-data"
TABLE_BYTES = 256 << 20
OUTSIDE, BYSTANDER = 2, 3
_LINK = "tbf rate 250mbit burst 32k limit 1m"
_VOLUME_READS_PER_SECOND = 500
_PYTHON_PATH = {"PYTHONPATH": IMPORT_PATH}
_STEP_BEFORE_ANY = 0.06


def address(place):
    return f"10.77.{place}.2"


def _make_data():
    DATA.mkdir(parents=True, exist_ok=True)
    for name in ("table0", "table1", "stream"):
        with (DATA / name).open("ab") as file:
            file.write(os.urandom(TABLE_BYTES - file.tell()))
            os.fsync(file.fileno())
            # Cached pages count against whoever read them first, which must be the rank.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def weigh(group, times_usual):
    name, usual = ("cpu.weight", 100) if IS_V2 else ("cpu.shares", 1024)
    (group.folders["cpu"] / name).write_text(str(round(usual * times_usual)))


@contextmanager
def inside(group):
    """Moves this process into the group's share of the CPUs, and back."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    unified = [Path(f"/sys/fs/cgroup{path}") for _, names, path in lines if IS_V2 and not names]
    home = unified[0] if unified else group.folders["cpu"].parents[1]
    (group.folders["cpu"] / "cgroup.procs").write_text(str(os.getpid()))
    try:
        yield
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))


@contextmanager
def ahead_of_others():
    """Keeps the machine's other processes out of the way of all that this one starts."""
    with cgroup() as group, inside(group.below("all")):
        weigh(group, 100)
        yield


class Rig:
    def __init__(self, workload, resources: ExitStack):
        _make_data()
        self.workload, self.ranks = workload, range(workload.ranks)
        self._enter = resources.enter_context
        # In memory, so that a disk fault cannot hold up the logs or the recording.
        self.folder = Path(self._enter(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.cpus = sorted(os.sched_getaffinity(0))[:2]
        self.orders = [Orders(self.folder / f"orders{rank}") for rank in self.ranks]
        self._make_cgroups()
        self._make_network()
        self.host_root = self.node.as_node(self.folder / "host")
        for shared in ("sys/fs/cgroup", "dev/kmsg"):
            (self.host_root / shared).parent.mkdir(parents=True)
            (self.host_root / shared).symlink_to(f"/{shared}")
        for rank in self.ranks:
            (self.folder / f"steps{rank}").touch()
            self.cache_table(rank)
        starts = " & ".join(shlex.join(self._command(rank)) for rank in self.ranks)
        script = f"while read _; do {starts} & wait; echo ended; done"
        errors = self._enter((self.folder / "errors").open("w"))
        self.launcher = self._enter(child("sh", "-c", script, env=_PYTHON_PATH, stderr=errors))

    def _make_cgroups(self):
        everything = self._enter(cgroup())
        weigh(everything, 20)  # Keeps the machine's other processes out of the experiment.
        self.cgroups = [everything.below(f"rank{rank}") for rank in self.ranks]
        self._neighbours = everything.below("neighbours")
        for group in () if IS_V2 else (*self.cgroups, self._neighbours):
            group.folders["blkio"] = everything.folders["blkio"]  # On v1 no I/O limit is inherited.
        self.volumes = [self._volume(everything) for _ in (*self.ranks, "spare")]
        observers = everything.below("observers")
        weigh(observers, 0.5)
        self._enter(inside(observers))

    def _volume(self, users):
        """A disk whose readers share a fixed rate of requests, as on a cloud's volume."""
        lower = self._enter(loop_device(DATA / "stream"))
        users.limit_reads(lower.number, _VOLUME_READS_PER_SECOND)
        return self._enter(loop_device(lower.path)).path

    def _make_network(self):
        self.node = self._enter(network_namespace())
        self.node.run("tee /proc/sys/net/ipv4/ip_forward", "1")
        self.places = [self._enter(network_namespace()) for _ in range(BYSTANDER + 1)]
        for number, place in enumerate(self.places):
            port, gateway = f"port{number}", f"10.77.{number}.1"
            connect((self.node, port, f"{gateway}/24"), (place, "eth0", f"{address(number)}/24"))
            self.node.run(f"ip link set {port} mtu 9000")
            place.run("ip link set eth0 mtu 9000")
            place.run(f"ip route add default via {gateway}")
            if number != OUTSIDE:
                self.node.run(f"tc qdisc add dev {port} root {_LINK}")
                place.run(f"tc qdisc add dev eth0 root {_LINK}")
            # Where the kernel allows, TCP notices within a second that a link is back.
            if Path(longest_retry := "/proc/sys/net/ipv4/tcp_rto_max_ms").exists():
                place.run(f"tee {longest_retry}", "1000")
                place.run("tee /proc/sys/net/ipv4/tcp_retries2", "100")  # Or it gives up in 13 s.

    def _command(self, rank):
        variables = {"LAB_RUN": self.folder, "LAB_DATA": DATA, "LAB_VOLUME": self.volumes[rank]}
        if self.workload.ranks > 1:
            variables |= {"RANK": rank, "WORLD_SIZE": self.workload.ranks}
            variables |= {"MASTER_ADDR": address(0), "MASTER_PORT": 29500}
            variables |= {"GLOO_SOCKET_IFNAME": "eth0"}
        return [
            *self.cgroups[rank].prefix,
            *self.places[rank].prefix,
            *("taskset", "-c", str(self.cpus[rank])),
            *("env", *(f"{name}={value}" for name, value in variables.items())),
            *(job_python(), "-m", f"lab.jobs.{self.workload.name}"),
        ]

    def cache_table(self, rank):
        reading = ("dd", f"if={DATA}/table{rank}", "of=/dev/null", "bs=1M", "status=none")
        with child(*self.cgroups[rank].prefix, *reading) as reader:
            reader.wait()

    @contextmanager
    def neighbour(self, program, *arguments, cpu=None, place=OUTSIDE):
        """Runs one of neighbours.py, at rest. Gives the process, and its orders."""
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            orders = Orders(file.name)
            pinning = () if cpu is None else ("taskset", "-c", cpu)
            prefix = (*self._neighbours.prefix, *self.places[place].prefix, *pinning)
            command = (sys.executable, "-Sm", "lab.neighbours", program, file.name, *arguments)
            with child(*prefix, *command, env=_PYTHON_PATH) as process:
                yield process, orders

    def pid(self, rank):
        return int((self.folder / f"pid{rank}").read_text())

    def steps(self):
        """Rank 0's, which in a synchronous job are everyone's."""
        rows = map(str.split, (self.folder / "steps0").read_text().split("\n")[:-1])
        return [Step(label, float(start), float(end)) for label, start, end in rows]

    def step_seconds(self):
        recent = [step.end - step.start for step in self.steps()[-40:]]
        return median(recent) if recent else _STEP_BEFORE_ANY
