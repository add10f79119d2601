"""Each service is killed in turn during one incident of a real job, under real agents."""

import signal
import time
from contextlib import ExitStack

import pytest

from support.paced_job import NODES, PacedJob
from support.servers import free_port

pytestmark = [pytest.mark.ebpf, pytest.mark.long]

OUTAGE_SECONDS = 35  # Longer than a lease, and than any silence that diagnosis puts up with.


@pytest.fixture
def services(cluster, redis_server):
    address = f"127.0.0.1:{free_port()}"
    return {
        "operator": cluster.service("operator"),
        "controller": cluster.service(
            "controller", "--listen", address, "--redis", redis_server.url
        ),
        **{n: cluster.service("agent", "--node-name", n, "--controller", address) for n in NODES},
    }


@pytest.fixture
def job(services, namespace):
    with ExitStack() as stack:
        for service in services.values():
            stack.enter_context(service)
        job = PacedJob(namespace, stack)
        stack.callback(lambda: print(job.statuses(), *(s.output() for s in services.values())))
        job.wait_learned()
        yield job


@pytest.mark.timeout(1200)
def test_there_is_one_finding_and_it_resolves(cluster, redis_server, services, job):
    victims = {**services, "Redis": redis_server, "API server": cluster.api_server}
    with job.throttled(1):
        job.wait_for(("Active", "CPUThrottled", 1))
        for name, victim in victims.items():
            victim.kill()
            time.sleep(OUTAGE_SECONDS)
            victim.start()
            for _ in range(2):
                job.wait_refreshed()
            assert job.story() == [("Active", "CPUThrottled", 1)], name
    job.wait_for(("Resolved", "CPUThrottled", 1))
    assert "stopped reporting" not in job.statuses()[0]["summary"]
    assert [rank.poll() for rank in job.ranks] == [None, None]


@pytest.mark.timeout(600)
def test_a_hang_stays_one_finding_although_new_agents_never_see_its_ranks_work(services, job):
    job.ranks[1].send_signal(signal.SIGSTOP)
    try:
        job.wait_for(("Active", "RankStalled", 1))
        for node in NODES:
            services[node].kill()
        time.sleep(OUTAGE_SECONDS)
        for node in NODES:
            services[node].start()
        for _ in range(5):  # Longer than any silence that diagnosis puts up with, again.
            job.wait_refreshed()
            assert job.story() == [("Active", "RankStalled", 1)]
    finally:
        job.ranks[1].send_signal(signal.SIGCONT)
    job.wait_for(("Resolved", "RankStalled", 1))
    assert "stopped reporting" not in job.statuses()[0]["summary"]
