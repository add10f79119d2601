"""One job on a virtual machine room: its ranks, and an agent for each node."""

import signal
import sys
import time
from contextlib import ExitStack
from statistics import median

from gpusleuth_core.recordings import pack, read_recording
from lab.orders import Orders
from lab.rig import inside, weigh
from lab.truth import Step
from support.cgroups import cgroup
from support.children import child
from support.paths import IMPORT_PATH
from virtual_gpu.machine import Machine


class Rig:
    def __init__(self, plan, resources: ExitStack):
        workload, setting, enter = plan.workload, plan.setting, resources.enter_context
        self.workload, self.synchronisers = workload, setting.synchronisers
        everything = enter(cgroup())
        weigh(everything, 20)  # Keeps the machine's other processes out of the experiment.
        # A spinning thread yields only within its cgroup. With one for each rank, the spins would
        # starve the hosts that have work, which on real nodes have cores of their own.
        self.cgroup, self.limited = everything.below("ranks"), everything.below("limited")
        observers = everything.below("observers")
        weigh(observers, 8)  # On a real node they would not have to share a core with a spin.
        shape = workload.nodes, workload.gpus_per_node
        self.machine = enter(Machine(*shape, model=setting.model, seed=plan.seed))
        self.machine.environment()  # Any download or build comes before the run.
        enter(inside(observers))
        self.folder = self.machine.folder
        self.orders = [Orders(self.folder / f"orders{rank}") for rank in range(workload.ranks)]
        (self.folder / "steps0").touch()
        self._errors = enter((self.folder / "errors").open("a"))
        self.ranks = self._start_ranks(setting)
        self._agents = [enter(self._agent(node)) for node in self.machine.nodes]

    def _start_ranks(self, setting):
        variables = {
            "LAB_RUN": self.folder,
            "LAB_SYNCHRONISERS": " ".join(map(str, setting.synchronisers)),
            "TORCH_FR_DUMP_TEMP_FILE": self.folder / "dump",
            # After a timeout the watchdog waits four times this long before it ends the rank.
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500,
            **({"TORCH_NCCL_ENABLE_TIMING": 1} if setting.timing else {}),
        }
        return self.machine.start_ranks(
            *("-m", *self.workload.command.split()),
            env=variables,
            prefix=lambda rank: (*self.cgroup.prefix, "prlimit", "--core=0"),
            stderr=self._errors,
        )

    def ranks_on(self, node):
        pairs = zip(self.ranks, self.machine.gpus, strict=True)
        return [rank for rank, gpu in pairs if gpu.node is node]

    def _agent(self, node):
        pids = (rank.pid for rank in self.ranks_on(node))
        arguments = (self.workload.name, node.root, node.root / "recording", *pids)
        environment = {"PYTHONPATH": IMPORT_PATH}
        command = (sys.executable, "-m", "lab.gpu.agent", *arguments)
        return child(*command, env=environment, stderr=self._errors)

    def check(self):
        if any(process.poll() is not None for process in (*self.ranks, *self._agents)):
            raise AssertionError(f"a rank or an agent ended early:\n{self._last_errors()}")

    def _last_errors(self):
        return (self.folder / "errors").read_text()[-6000:]

    def await_watchdog(self, seconds):
        """As torchrun does, a node's launcher ends its other ranks when one has failed.

        The watchdogs report to rank 0's store first. If that is stopped, someone cancels the job.
        """
        deadline = time.monotonic() + seconds
        while any(rank.poll() is None for rank in self.ranks):
            is_cancelled = time.monotonic() > deadline
            for ranks in map(self.ranks_on, self.machine.nodes):
                if is_cancelled or any(rank.poll() is not None for rank in ranks):
                    for rank in ranks:
                        rank.terminate()
                        rank.send_signal(signal.SIGCONT)
            time.sleep(0.1)

    def finish_recording(self):
        """The nodes' batches in the order of their arrival, and then the job's end."""
        for agent in self._agents:
            agent.terminate()
        codes = [agent.wait(30) for agent in self._agents]
        assert not any(codes), f"the agents ended with {codes}:\n{self._last_errors()}"
        paths = (node.root / "recording" for node in self.machine.nodes)
        arrivals = sorted((x for path in paths for x in read_recording(path)), key=lambda x: x.at)
        return pack([*(x for x in arrivals if x.HasField("batch")), arrivals[-1]])

    def steps(self):
        """Rank 0's, on its host, which may be some steps ahead of its device."""
        rows = map(str.split, (self.folder / "steps0").read_text().split("\n")[:-1])
        return [Step(label, float(start), float(end)) for label, start, end in rows]

    def step_seconds(self):
        return median(step.end - step.start for step in self.steps()[10:60])
