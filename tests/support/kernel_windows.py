"""The real agent and diagnosis on a job that has the CUPTI library, at a test's pace."""

import time
from contextlib import contextmanager
from unittest.mock import patch

from gpusleuth_agent.collectors.gpu.kernels.collector import Kernels
from gpusleuth_agent.collectors.gpu.kernels.mailbox import LIBRARY
from gpusleuth_agent.collectors.gpu.kernels.schedule import Pace
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from support.feeding import feed
from support.observing import JOB, observe
from support.waiting import eventually

INJECTED = {"CUDA_INJECTION64_PATH": str(LIBRARY)}


class KernelObservation:
    def __init__(self, observation, passes_requests_on):
        self._passes_requests_on = passes_requests_on
        self.observation, self.diagnoser, self.changes = observation, Diagnoser(JOB), []
        self._fed, self._epoch = 0, time.time() - time.monotonic()

    def windows(self):
        return [rank.kernels for rank in self.observation.ranks() if rank.HasField("kernels")]

    def wait_windows(self, count):
        wanted = len(self.windows()) + count
        self.wait(lambda: len(self.windows()) >= wanted, "kernel windows")
        return self.windows()[-1]

    def wait_status(self, phase):
        self.wait(lambda: self.changes and self.changes[-1].status.phase == phase, phase)
        return self.changes[-1].status

    def wait_trouble(self):
        self.wait(lambda: self.observation.status("kernels").reason, "a reason")
        return self.observation.status("kernels").reason

    def wait(self, condition, what):
        def diagnosed():
            self._diagnose()
            return condition()

        try:
            eventually(diagnosed, what, timeout=25)
        except AssertionError as error:
            raise AssertionError(f"{error}; {self.observation.status('kernels')}") from None
        self._diagnose()

    def _diagnose(self):
        for batch in self.observation.batches[self._fed :]:
            self._fed += 1
            self.changes += feed(self.diagnoser, batch, self._epoch + batch.end_ns / 1e9)
            if self._passes_requests_on:
                wanted = self.diagnoser.kernel_requests().get(batch.node, [])
                self.observation.agent.node.targets.kernel_pids = wanted


@contextmanager
def observe_kernels(pid, window, first=0.0, period=0.0, more=(), **options):
    """By default each window follows the last at once."""
    pace = Pace(window=window, first=first, period=period, period_per_rank=0)
    only = ["kernels", "stuck_stacks", *more]
    with patch.object(Kernels, "pace", pace), observe(pid, only=only, **options) as seen:
        seen.process(pid).saw_work()
        yield KernelObservation(seen, "targets" not in options)
