"""Runs the real agent in a thread, on processes that a test started."""

import threading
from contextlib import contextmanager

from gpusleuth_agent.discovery.targets import Descendants
from gpusleuth_agent.runtime.agent import Agent
from gpusleuth_agent.runtime.catalog import collector_modules
from gpusleuth_agent.runtime.node import Settings
from gpusleuth_core.batches import JobId
from support.waiting import eventually

JOB = JobId("", "Process", "test", "1")


class Observation:
    """With a pid, the queries read that rank; without, the batches' shared measurements."""

    def __init__(self, agent):
        self.agent = agent
        self.batches = []

    def wait_windows(self, count=2):
        """With two, everything that happened before the call has been collected."""
        wanted = len(self.batches) + count
        eventually(lambda: len(self.batches) >= wanted, "the agent's next windows")

    def process(self, pid):
        def candidate():
            process = self.agent.node.processes.by_pid.get(pid)
            return process if process and process.is_candidate else None

        return eventually(candidate, f"pid {pid} to load a compute library")

    def as_rank(self, pid):
        """For tests of collectors that measure ranks but do not discover them."""
        self.process(pid).saw_work()
        self.wait_windows()

    def wait_attached(self, pid, *names):
        uprobes, process = self.agent.node.uprobes, self.process(pid)
        for name in names:
            [group] = [group for group in uprobes.groups if group.name == name]
            eventually(lambda g=group: uprobes.is_measuring(g, process), f"the {name} probes")

    def status(self, name):
        return next(status for status in self.agent.statuses() if status.name == name)

    def ranks(self, pid=None):
        return [r for batch in list(self.batches) for r in batch.ranks if pid in (None, r.pid)]

    def steps(self, pid=None):
        return [step for rank in self.ranks(pid) for step in rank.steps]

    def collectives(self, pid=None):
        return [collective for rank in self.ranks(pid) for collective in rank.collectives]

    def _select(self, field, signal, pid, subject):
        places = (
            [r.measurements for r in self.ranks(pid)] if pid else [b.shared for b in self.batches]
        )
        return [
            item
            for measurements in places
            for item in getattr(measurements, field)
            if item.signal == signal.name and subject in (None, item.subject)
        ]

    def readings(self, signal, pid=None, subject=None):
        return self._select("readings", signal, pid, subject)

    def series(self, signal, pid=None, subject=None):
        return self._select("series", signal, pid, subject)

    def events(self, signal, pid=None, subject=None):
        return self._select("events", signal, pid, subject)

    def total(self, signal, pid=None, subject=None):
        return sum(reading.value for reading in self.readings(signal, pid, subject))


@contextmanager
def observe(*pids, only=None, targets=None, **settings):
    """Watches the pids and their descendants, with all collectors or `only` those named."""
    disabled = frozenset(set(collector_modules()) - set(only)) if only else frozenset()
    disabled |= settings.pop("disabled", frozenset())
    stop = threading.Event()
    with Agent(
        Settings("test-node", disabled, **settings), targets or Descendants(JOB, pids)
    ) as agent:
        observation = Observation(agent)

        def run():
            for batches in agent.windows(stop):
                observation.batches.extend(batches)

        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield observation
        finally:
            stop.set()
            thread.join()
