"""One real agent, and light jobs that come and go under it. It is never restarted."""

import itertools
from collections import Counter
from contextlib import contextmanager

from support.children import python_child
from support.patches import patched_pages
from support.paths import ROOT
from support.pods import container_cgroup, systemd_cgroup
from support.servers import free_port
from support.waiting import eventually
from virtual_gpu.libraries import libcuda, libnccl

NODE = "live-node"
# Both sleep for most of the time, and end with their input.
_TRAINING = """
import select, sys, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
print("ready")
while not select.select([sys.stdin], [], [], 0.25)[0]:
    optimizer.zero_grad()
    model(torch.ones(8)).sum().backward()
    optimizer.step()
"""
_CALLS = """
import itertools, select, subprocess, sys
load(*sys.argv[1:])
init_all("c")
print("ready")
for turn in itertools.count():
    if select.select([sys.stdin], [], [], 0.1)[0]:
        break
    launch("cuLaunchKernel")
    all_reduce("c")
    call("cuCtxSynchronize")
    if turn % 10 == 0:
        subprocess.run(["sleep", "0.6"])
"""


class LiveNode:
    def __init__(self, rig, stack):
        self._rig, self._numbers, self.http = rig, itertools.count(), free_port()
        calls = (ROOT / "tests/jobs/cuda_calls.py").read_text() + _CALLS
        # Each kind's program, and for how many seconds it runs once it is probed.
        self.kinds = {"pytorch": ((_TRAINING,), 180), "cuda": ((calls, libcuda(), libnccl()), 10)}
        self.outcomes = Counter()
        relay, credentials = rig.link(NODE)
        flags = {
            "node-name": NODE,
            "controller": relay.address,
            "tls-ca": credentials.ca,
            "token-file": credentials.token_file,
            "http": f"127.0.0.1:{self.http}",
            "log-format": "json",
        }
        agent = rig.cluster.service("agent", *(f"--{k}={v}" for k, v in flags.items()))
        self.agent = stack.enter_context(agent)

    def keep_launching(self, kind, stop):
        program, seconds = self.kinds[kind]
        while not stop.is_set():
            name = f"live-{kind}-{next(self._numbers)}"
            try:
                with self._rank(name, program) as rank:
                    eventually(lambda: patched_pages(rank.pid), "probes", timeout=240, every=1)
                    stop.wait(seconds)
                    rank.stdin.close()
                    assert rank.wait(60) == 0, "it failed"
                self.outcomes["probed and unharmed"] += 1
            except Exception as error:
                print(f"{name}: {error!r}", flush=True)
                self.outcomes["failed or never probed"] += 1
                stop.wait(seconds)

    @contextmanager
    def _rank(self, name, program):
        env = {"RANK": "0", "WORLD_SIZE": "1"}
        with (
            self._rig.pods(name, [NODE]) as job,
            container_cgroup(systemd_cgroup(job.pods[0].uid)) as cgroup,
            python_child(*program, prefix=cgroup.prefix, env=env) as rank,
        ):
            assert rank.hear() == "ready"
            yield rank
