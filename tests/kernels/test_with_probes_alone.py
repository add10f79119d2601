"""With no CUPTI library, the uprobes see a new `.item()` in a job on the virtual GPU."""

import pytest

from support.children import child, job_python
from support.command_line import wait_for_phase, wait_for_steps, written_findings
from support.paths import GPUSLEUTH, ROOT
from virtual_gpu.libraries import libcuda, libcudart

# The device's 60 ms hide the host's 50 ms, until the host reads a value before its own work.
JOB = """
import select, sys, torch
load(*sys.argv[1:])
model = torch.nn.Linear(8, 8)
optimizer, reads = torch.optim.SGD(model.parameters(), lr=0.01), False
print("stepping")
while True:
    optimizer.zero_grad()
    launch(blocks=55_000)
    if reads:
        call("cudaMemcpyAsync", 0, 0, 4, 2, 0)
        call("cudaStreamSynchronize", 0)
    time.sleep(0.05)
    model(torch.ones(8)).sum().backward()
    launch(blocks=5_000)
    optimizer.step()
    call("cudaDeviceSynchronize")
    if select.select([sys.stdin], [], [], 0)[0]:
        reads = sys.stdin.readline() == "reads\\n"
"""


@pytest.mark.long
@pytest.mark.ebpf
@pytest.mark.parametrize("seconds", [15, 36], ids=["a young job", "once its probes rest"])
def test_a_new_synchronisation_is_a_finding_that_resolves(tmp_path, seconds):
    out, recording = tmp_path / "findings", tmp_path / "recording"
    source = (ROOT / "tests" / "jobs" / "cuda_calls.py").read_text() + JOB
    job = job_python(), "-c", source, libcuda(), libcudart()
    with child(GPUSLEUTH, "run", "--out", out, "--record", recording, "--", *job) as run:
        assert run.hear() == "stepping"
        wait_for_steps(recording, seconds)
        assert written_findings(out) == []
        run.tell("reads")
        wait_for_phase(out, "Active")
        run.tell("healthy")
        status = wait_for_phase(out, "Resolved")["status"]
    assert status["cause"] == "KernelBlocked"
    assert "synchronises 2 times a step" in status["chain"][0]
    assert len({finding["metadata"]["name"] for finding in written_findings(out)}) == 1
