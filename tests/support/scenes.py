"""A held job behind uplinks that can be cut off, on a virtual clock."""

import itertools
from collections import defaultdict

import msgspec
import pytest

from gpusleuth_controller.store.leases import Lease
from gpusleuth_controller.store.reads import Entry
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_core.findings import Finding
from support.servers import RedisServer
from support.simulated_job import JOB, WINDOW, SimulatedJob

NODES = ("node-0", "node-1")
ONE_INCIDENT = [("Resolved", "Slowdown", "CPUInterference", 1)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.client


class Scene:
    """A job on two nodes or more, whose uplinks keep their batches while they are cut off."""

    def __init__(self, client, tally=None, nodes=NODES, **first_seconds):
        client.flushall()
        self._nodes, self.job = nodes, SimulatedJob(ranks=len(nodes), per_node=1, step=0.25)
        self.held = JobSession(Lease.take(client, JOB, 300), taken_at=0, tally=tally)
        self._client, self.keys = client, self.held.lease.keys
        self.redis_clock_error, self.agents_know_the_wait = 0.0, True
        self.transit = 0.0  # Of a backlog, in sockets. Its agent cannot know that.
        self.sent, self.backlogs = [], defaultdict(list)
        self._numbers, self._last_ms = itertools.count(1), 0
        self.run(20, **first_seconds)

    def run(self, seconds, cut_off=(), dead=()):
        for _ in range(round(seconds / WINDOW)):
            for batch, at in self.job.arrivals(WINDOW):
                if batch.node not in dead:
                    self.backlogs[batch.node].append((self.job.agents.summarise(batch), at))
            reachable = [node for node in self._nodes if node not in (*cut_off, *dead)]
            for node in reachable:
                for batch, made_at in self.backlogs.pop(node):
                    self.deliver(batch, made_at)
            if self.sent and not reachable:  # No worker holds a job before its first batch.
                self.held.tick(self.job.now + self.redis_clock_error)

    def fill_redis(self, seconds):
        """It takes no batch for so long, and the job is then saved."""
        self.run(seconds, cut_off=self._nodes)
        self._client.config_set("maxmemory", 1)
        try:
            self.held.save()
        finally:
            self._client.config_set("maxmemory", 0)

    def deliver(self, batch, made_at):
        now = self.job.now + 0.01
        waited = max(now - made_at - self.transit, 0)
        batch.waited_ms = round(waited * 1000) * self.agents_know_the_wait
        # A stream's ids never go back, whatever Redis's clock does.
        stamp = round((now + self.redis_clock_error) * 1000)
        self._last_ms = max(self._last_ms, stamp)
        entry_id = f"{self._last_ms}-{next(self._numbers)}".encode()
        self._client.xadd(self.keys.batches, {"batch": batch.SerializeToString()}, entry_id)
        self.held.feed([Entry(entry_id, batch.SerializeToString(), stamp)])
        self.sent.append((batch, made_at))

    def fall_ill(self):
        self.job.ranks[1].neighbour = 0.5

    def recover(self):
        self.job.ranks[1].heal()
        self.run(20)

    def findings(self):
        self.held.save()
        resources = map(msgspec.json.decode, self.held.lease.unpublished().values())
        return sorted(map(Finding.of, resources), key=lambda finding: finding.status.started_at)

    def story(self):
        statuses = (finding.status for finding in self.findings())
        return [(s.phase, s.symptom, s.cause, s.culprit.rank) for s in statuses]


@pytest.fixture
def scene(client, caplog):
    yield Scene(client)
    assert [r.message for r in caplog.get_records("call") if r.levelname == "ERROR"] == []
