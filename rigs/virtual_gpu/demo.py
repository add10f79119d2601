"""The demo's slow GPU, live. Usage: python -m virtual_gpu.demo [RECORDING]"""

import subprocess
import sys
from pathlib import Path

from gpusleuth_agent.runtime.node import Settings
from gpusleuth_cli.demo import show
from gpusleuth_cli.local.session import LocalSession
from gpusleuth_cli.render.finding_text import announcer, terminal
from virtual_gpu.machine import Machine


class SlowGpuStage:
    victim = show.GPU_VICTIM

    def __init__(self, machine):
        self._gpu = machine.gpus[self.victim]
        self.ranks = machine.start_ranks("-m", "virtual_gpu.ddp", stdout=subprocess.DEVNULL)

    def disturb(self):
        self._gpu.slow(0.2)
        return f"The virtual GPU of rank {self.victim} is now 20% slower."

    def relieve(self):
        self._gpu.slow(0)
        return "It has its speed back."


def main():
    console, record = terminal(), Path(sys.argv[1]) if sys.argv[1:] else None
    with (
        Machine(nodes=1, gpus_per_node=4) as machine,
        LocalSession(None, record, announcer(console=console)) as session,
    ):
        settings = Settings("virtual-node", host_root=machine.nodes[0].root)
        show.perform(console, session, show.VIRTUAL, lambda _: SlowGpuStage(machine), settings)


if __name__ == "__main__":
    main()
