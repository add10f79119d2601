"""Runs several cases at once on three nodes, and leaves their batches and the truth."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from gpusleuth_core.batches import Arrival
from gpusleuth_core.recordings import pack, read_recording
from lab.rig import inside, weigh
from lab.stops.cases import CASES, MISHAPS, SCRIPT
from support.cgroups import cgroup
from support.children import child, descendants, job_python
from support.disks import loop_device
from support.paths import IMPORT_PATH, ROOT
from support.servers import free_port
from virtual_gpu.machine import Machine

NODES, GPUS_PER_NODE = 3, 5
_TROUBLED = 2  # The node of the round's mishap.
_LEAD_IN, _AFTERMATH = 8, 2
_REPLACED_AFTER, _AWAY = 10, 2
_TO_ALL = {"terminate": signal.SIGTERM, "interrupt": signal.SIGINT, "suspend": signal.SIGSTOP}


class Trial(msgspec.Struct):
    case: str
    job: str
    backend: str
    rank: int | None = None  # The culprit's.
    node: str = ""
    pid: int | None = None
    began: float = 0.0


def nodes_for(case, room):
    """For each rank, the culprit's last. None if they do not fit."""
    roomiest = sorted(range(_TROUBLED), key=lambda node: -room[node])
    nodes = [roomiest[0], _TROUBLED] if case.deed in MISHAPS else roomiest[: case.ranks]
    return nodes if all(room[node] for node in nodes) else None


@contextmanager
def _frozen_mount(folder):
    with tempfile.NamedTemporaryFile(dir=ROOT / ".cache") as image:
        image.truncate(8 << 20)
        subprocess.run(["mkfs.ext4", "-q", image.name], check=True, capture_output=True)
        with loop_device(image.name) as disk:
            subprocess.run(["mount", disk.path, folder], check=True)
            try:
                subprocess.run(["fsfreeze", "--freeze", folder], check=True)
                yield
            finally:
                subprocess.run(["fsfreeze", "--unfreeze", folder], check=False)
                subprocess.run(["umount", "--lazy", folder], check=True)


class _Job:
    def __init__(self, rig, case, nodes, draw):
        self.case, self.nodes, self.address = case, nodes, None
        self.trial = Trial(case.name, f"job{len(rig.jobs)}", rig.backend, node=f"node{nodes[-1]}")
        (folder := rig.folder / self.trial.job).mkdir()
        self.folder, numbers = folder, draw.sample(range(case.ranks), case.ranks)
        self.trial.rank = numbers[-1] if case.ranks > 1 else None
        shared = {"WORLD_SIZE": case.ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = job_python(), SCRIPT, case.way, round(draw.uniform(0.1, 0.6), 2), folder
        self.group = rig.cgroup.below(self.trial.job) if case.deed == "limit" else rig.ranks_cgroup
        self.ranks, self._rig = [], rig
        for node, number in zip(nodes, numbers, strict=True):
            variables = {"GLOO_SOCKET_IFNAME": "lo", **rig.take_gpu(node)}
            variables |= {"RANK": number, **shared} if case.ranks > 1 else {}
            if number == numbers[-1] or case.deed == "all":
                variables["CULPRIT"] = 1
            if "CULPRIT" not in variables or case.deed != "leave-out":
                env = {name: str(value) for name, value in variables.items()}
                prefix = *self.group.prefix, "prlimit", "--core=0"
                prefix += ("unshare", "--mount") * (case.deed == "fill-shm")
                self.ranks.append(rig.enter(child(*prefix, *command, env=env, stderr=rig.errors)))
                self.gpu = rig.last_gpu
        self.trial.pid = None if case.deed == "leave-out" else self.ranks[-1].pid
        self.trial.began = time.time()

    @property
    def stops_at_once(self):
        return self.case.within > 15

    def await_work(self):
        for rank in () if self.stops_at_once else self.ranks:
            word = rank.hear()
            self.address = None if word == "working" else word

    def ask(self, *, awaits_answer):
        if not self.address.isdecimal():
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
                client.sendto(b"?", self.address)
        elif awaits_answer:
            urllib.request.urlopen(f"http://127.0.0.1:{self.address}/", timeout=60).close()
        else:
            request = self._rig.enter(socket.create_connection(("127.0.0.1", int(self.address))))
            request.sendall(b"GET / HTTP/1.0\r\n\r\n")

    def signal(self, number, ranks):
        for pid in (pid for rank in ranks for pid in (rank.pid, *descendants(rank.pid))):
            with suppress(ProcessLookupError):
                os.kill(pid, number)


class Rig:
    def __init__(self, backend, seed, resources):
        self.backend, self.enter, self.jobs = backend, resources.enter_context, []
        self.cgroup = self.enter(cgroup())
        weigh(self.cgroup, 20)  # Keeps the machine's other processes out of the experiment.
        self.ranks_cgroup, observers = self.cgroup.below("ranks"), self.cgroup.below("observers")
        weigh(observers, 8)
        self.folder = Path(self.enter(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.errors = self.enter((self.folder / "errors").open("a"))
        self._machine, self._taken, self.last_gpu = None, [0] * NODES, None
        if backend == "nccl":
            self._machine = self.enter(Machine(NODES, GPUS_PER_NODE, seed=seed))
            self._machine.environment()
        self.enter(inside(observers))
        self.recordings, self.agents = [], {}

    def take_gpu(self, node):
        if not self._machine:
            return {}
        index, self._taken[node] = self._taken[node], self._taken[node] + 1
        self.last_gpu = self._machine.gpus[node * GPUS_PER_NODE + index]
        return {**self._machine.environment(node), "LOCAL_RANK": index}

    def start_agent(self, node):
        self.recordings.append(path := self.folder / f"recording{len(self.recordings)}")
        root = self._machine.nodes[node].root if self._machine else "/"
        command = sys.executable, "-m", "lab.stops.agent", f"node{node}", root, path
        env = {"PYTHONPATH": IMPORT_PATH}
        self.agents[node] = self.enter(child(*command, env=env, stderr=self.errors))
        assert self.agents[node].hear() == "ready"

    def watch(self, job, nodes=range(NODES)):
        for node, rank in zip(job.nodes, job.ranks, strict=False):
            if node in nodes:
                self.agents[node].tell(f"{job.trial.job} {rank.pid}")


def _keep_asking(servers, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for job in servers:
            job.ask(awaits_answer=True)
        time.sleep(0.1)


def _stop(rig, job):
    deed, culprit = job.case.deed, job.ranks[-1:]
    if deed == "watch-late":
        rig.watch(job)
    elif deed in ("disrupt", "terminate-one"):
        job.signal(signal.SIGTERM, culprit)
    elif deed in _TO_ALL:
        job.signal(_TO_ALL[deed], job.ranks)
    elif deed in ("node-killed", "node-frozen"):
        number = signal.SIGKILL if deed == "node-killed" else signal.SIGSTOP
        job.signal(number, [rig.agents[_TROUBLED], *culprit])
        if job.gpu:
            job.gpu.stick("idle")
    elif deed == "stick":
        job.gpu.stick("full-grid")
    elif deed == "freeze":
        rig.enter(_frozen_mount(job.folder))
    elif deed == "fill-shm":
        inside_it = "nsenter", "--mount", "--target", str(job.trial.pid)
        fill = "mount -t tmpfs -o size=4k small /dev/shm && fallocate -l 4k /dev/shm/full"
        subprocess.run([*inside_it, "sh", "-c", fill], check=True)
    elif deed == "limit":
        job.group.limit_memory(1 << 30)
    for rank in job.ranks if job.case.way != "none" else ():
        rank.tell()
    if job.address and job.case.causes:
        time.sleep(0.1)
        job.ask(awaits_answer=False)
    job.trial.began = time.time()


def _perform(rig, plan, draw):
    for node in sorted({node for _, nodes in plan for node in nodes}):
        rig.start_agent(node)
    for case, nodes in sorted(plan, key=lambda each: -each[0].within):
        rig.jobs.append(job := _Job(rig, case, nodes, draw))
        if case.deed != "watch-late":
            rig.watch(job)
    for job in rig.jobs:
        job.await_work()
    _keep_asking([job for job in rig.jobs if job.address], _LEAD_IN / 2)
    for job in (job for job in rig.jobs if job.case.deed == "watch-late"):
        job.ranks[-1].tell()
    _keep_asking([job for job in rig.jobs if job.address], _LEAD_IN / 2 + draw.random())
    for job in (job for job in rig.jobs if not job.stops_at_once):
        _stop(rig, job)
    forgets = any(job.case.deed == "forget" for job in rig.jobs)
    end = max(job.trial.began + job.case.within for job in rig.jobs) + 3 * forgets
    if replaced := [job for job in rig.jobs if job.case.deed == "agent-replaced"]:
        time.sleep(_REPLACED_AFTER)
        rig.agents[_TROUBLED].terminate()
        time.sleep(_AWAY)
        rig.start_agent(_TROUBLED)
        for job in replaced:
            rig.watch(job, [_TROUBLED])
        end = max(end, time.time() + 8)
    time.sleep(max(end - time.time(), 0) + _AFTERMATH)


def record(plan, backend, draw, path):
    """`plan` has each case with its nodes. Writes `path` and, beside it, the truth."""
    with ExitStack() as resources:
        rig = Rig(backend, draw.randrange(1 << 30), resources)
        try:
            _perform(rig, plan, draw)
        except AssertionError as error:
            error.add_note((rig.folder / "errors").read_text()[-6000:])
            raise
        end = time.time()
        for agent in rig.agents.values():
            agent.kill()
        arrivals = [each for recording in rig.recordings for each in read_recording(recording)]
        path.write_bytes(pack([*sorted(arrivals, key=lambda each: each.at), Arrival(at=end)]))
        trials = [job.trial for job in rig.jobs]
    path.with_suffix(".trials.json").write_bytes(msgspec.json.encode(trials))


def trials_of(path):
    trials = msgspec.json.decode(path.with_suffix(".trials.json").read_bytes(), type=list[Trial])
    return [(CASES[trial.case], trial) for trial in trials]
