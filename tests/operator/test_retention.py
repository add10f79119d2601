import time

import pytest

from gpusleuth_core.findings import Phase, timestamp
from gpusleuth_core.kube.client import ANOMALIES
from gpusleuth_operator.retention import Retention
from gpusleuth_operator.settings import Settings
from support.services import full_finding
from support.simulated_job import JOB

DAY = 86_400


@pytest.fixture
def create(cluster, namespace):
    def create(name, days_ago=None, job="llama", where=namespace):
        """Active without `days_ago`. Either way it started years ago."""
        ended = {
            "phase": Phase.RESOLVED,
            "resolved_at": timestamp(time.time() - (days_ago or 0) * DAY),
        }
        owner = JOB._replace(namespace=where.name, name=job)
        finding = full_finding(owner, name, **({} if days_ago is None else ended))
        cluster.client.request("POST", ANOMALIES.path(where.name), finding.resource())

    return create


@pytest.fixture
def kept(namespace, account):
    client = account(everywhere=[("gpuanomalies", "list delete")])

    def kept(**settings):
        Retention(client, Settings(**settings), beat=lambda: None).turn()
        return [anomaly["metadata"]["name"] for anomaly in namespace.anomalies()]

    return kept


def test_a_finding_expires_counting_from_its_end(create, kept):
    create("active")
    create("old", days_ago=7.1)
    create("recent", days_ago=6.9)
    assert kept(finding_ttl=0) == ["active", "old", "recent"]
    assert kept() == ["active", "recent"]


def test_the_cap_takes_a_jobs_oldest_resolved_findings_and_no_others(cluster, create, kept):
    for name, days in {"a": 1, "b": 3, "c": 2, "live-1": None, "live-2": None}.items():
        create(name, days)
    create("other-job", 5, job="bert")
    create("other-tenant", 5, where=(other := cluster.new_namespace()))
    assert len(kept(findings_per_job=0)) == 6
    assert kept(findings_per_job=4) == ["a", "c", "live-1", "live-2", "other-job"]
    assert kept(findings_per_job=1) == ["live-1", "live-2", "other-job"]
    assert len(other.anomalies()) == 1
