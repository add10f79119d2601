"""What CUPTI costs a job that is bound by its launches: in a window, and between windows."""

import json
import time
from statistics import quantiles

import pytest

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_core.batches import KernelWindow
from support.children import child, job_python
from support.gpu_watch import keep_measurement
from support.kernel_windows import INJECTED
from support.paths import ROOT
from support.waiting import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60)]

WINDOWS = 4  # Attaching again has crashed jobs with graphs at the second try.


def measure(env):
    """Each figure is a step's time over that before the first window."""
    with child(job_python(), ROOT / "tests/jobs/tiny_kernels.py", env=INJECTED | env) as job:

        def steps(wait):
            job.ask()
            wait()
            return json.loads(job.ask())

        def usual(times):  # Other processes only ever add to a step.
            return {kind: quantiles(each, n=10)[0] for kind, each in times.items()}

        def at_rest():
            return usual(steps(lambda: time.sleep(1)))

        def window(serial):
            mailbox.request(path, serial, 0.3, with_origins=serial % 2 == 0)
            answer = eventually(lambda: mailbox.answer(path, serial), "a window", 20)
            assert isinstance(answer, KernelWindow) and answer.shape, answer

        assert job.hear() == "stepping"
        path, before, after = mailbox.find(job.pid), [at_rest(), at_rest()], []
        lost, longest, attachments = [], 0, []
        for serial in range(1, WINDOWS + 1):
            times = steps(lambda serial=serial: window(serial))
            extra = (sum(each) - len(each) * before[-1][kind] for kind, each in times.items())
            lost.append(round(sum(extra), 3))
            longest = max(longest, *map(max, times.values()))
            after.append(at_rest())
            attachments.append(mailbox.attachment(path).name)
        figures = {
            f"{kind} between windows": round(
                min(a[kind] for a in after) / min(b[kind] for b in before), 3
            )
            for kind in before[0]
        }
        figures |= {"seconds lost in each window": lost, "longest step": round(longest, 3)}
        return figures | {"CUPTI": ", ".join(dict.fromkeys(attachments))}


def test_between_windows_a_job_pays_nothing():
    keep_measurement("CUPTI, detached", figures := measure({}))
    keep_measurement("CUPTI, left attached", measure({"TEARDOWN_CUPTI": "0"}))
    assert figures["CUPTI"] == "DETACHED"
    assert max(figures["launches between windows"], figures["graph between windows"]) < 1.02
