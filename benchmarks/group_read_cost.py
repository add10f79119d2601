"""What reading one rank's process groups costs the agent, and adds to a batch, in each window.

The rank runs PyTorch's CUDA wheel on the virtual GPU, with timing on, and is in four groups.

PYTHONPATH=rigs:tests python benchmarks/group_read_cost.py
"""

import statistics
import subprocess
import time

from gpusleuth_agent.collectors.torch.process_groups.containers import Memory
from gpusleuth_core.batches import Rank
from support.group_jobs import SCRIPT, GroupJob
from virtual_gpu.machine import Machine

WINDOW_SECONDS, WINDOWS = 0.5, 9


class CountedMemory(Memory):
    calls = 0

    def gather(self, ranges):
        CountedMemory.calls += 1
        return super().gather(ranges)


def measure(name, job, reader, each_window):
    rows = []
    for _ in range(WINDOWS):
        job.run(each_window, 0)
        time.sleep(WINDOW_SECONDS / 2)
        start, CountedMemory.calls = time.thread_time(), 0
        groups = reader.read(follows_last=True).groups
        rows.append(
            (time.thread_time() - start, CountedMemory.calls, Rank(groups=groups).ByteSize())
        )
    seconds, calls, size = map(statistics.median, zip(*rows, strict=True))
    print(f"{name}: {seconds * 1000:.2f} ms, {calls} system calls, {size} bytes before packing")


def main():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Machine(nodes=1, gpus_per_node=2) as machine:
        job = GroupJob(machine.start_ranks(SCRIPT, env={"TORCH_NCCL_ENABLE_TIMING": 1}, **pipes))
        for name in ("mesh_dp", "mesh_tp", "mesh_pp"):
            job.new_group(name, 0, 1)
        job.new_group("alone", 0)
        start, reader = time.thread_time(), job.reader(0, CountedMemory)
        print(f"Finding the symbols, once for each image: {time.thread_time() - start:.2f} s")
        measure("Idle", job, reader, "0")
        for rate in (100, 2000):
            work = f"reduce('alone', {int(rate * WINDOW_SECONDS)}), settle()"
            measure(f"{rate} collectives a second", job, reader, work)
        job.run("reduce('mesh_tp', 200)", 0)
        measure("Hung, with 200 queued", job, reader, "0")


if __name__ == "__main__":
    main()
