"""The operator's process with everything on, beside a real controller, on the real clock."""

import socket
import ssl
import time
from contextlib import ExitStack

import pytest

from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_core.findings import Cause, Culprit, Phase, Severity, Symptom, timestamp
from gpusleuth_core.kube.client import ANOMALIES
from gpusleuth_core.kube.job_paces import JOB_PACES, JobPace
from gpusleuth_core.kube.monitored_jobs import MonitoredJob
from gpusleuth_operator.credentials.stored import CONFIG_MAPS, Stored
from gpusleuth_operator.nodes.marking import KEY, NODES
from support.pods import pod, pytorch_job
from support.servers import free_port
from support.services import full_finding, running
from support.simulated_job import WINDOW, SimulatedJob
from support.vitals import metrics
from support.waiting import eventually

pytestmark = pytest.mark.long


def test_each_duty_is_done_and_shows_in_the_metrics(cluster, namespace, redis_server):
    client, ingest = cluster.client, f"127.0.0.1:{free_port()}"
    http, webhook_port = free_port(), free_port()
    shared = {**cluster.env, "GPUSLEUTH_NAMESPACE": namespace.name}
    settings = {
        "HTTP": f"127.0.0.1:{http}",
        "FINDING_TTL": "10s",
        "NODE_POLICY": "Taint",
        "CA_SECRET": "ca",
        "CA_CONFIGMAP": "ca",
        "WEBHOOK_SECRET": "webhook",
        "WEBHOOK_DNS": "127.0.0.1",
        "WEBHOOK_LISTEN": f"127.0.0.1:{webhook_port}",
        "KERNELS_IMAGE": "gpusleuth",
    }
    operator = cluster.service(
        "operator", env=shared | {f"GPUSLEUTH_{k}": v for k, v in settings.items()}
    )
    controller = cluster.service(
        "controller", "--listen", ingest, "--redis", redis_server.url, env=shared
    )

    def expect(coverage):
        def shown():
            return [
                job
                for job in map(MonitoredJob.of, namespace.jobs())
                if job.status.coverage == coverage
            ]

        return eventually(shown, coverage, timeout=120, every=0.5)[0]

    def has_taint():
        return KEY in [
            t["key"] for t in client.find(NODES.path(name="node-0"))["spec"].get("taints", ())
        ]

    with ExitStack() as stack:
        stack.enter_context(operator)
        stack.enter_context(controller)
        for n in range(2):
            namespace.create_pod(pod(f"pod-{n}", pytorch_job("llama"), node="node-0"))
        monitored, uplink = expect("NoAgent"), stack.enter_context(Uplink(ingest))

        def train(stop):
            for batch, _ in SimulatedJob(ranks=2, job=monitored.job).batches(3600):
                if stop.wait(WINDOW):
                    return
                uplink.send(batch)

        stack.enter_context(running(train))
        expect("Full")
        pace = eventually(
            lambda: client.find(JOB_PACES.path(namespace.name, monitored.name)), "its pace"
        )
        assert [row.pod for row in JobPace.of(pace).ranks] == ["pod-0", "pod-1"]
        controller.kill()
        assert expect("NoController").status.model == "Waiting"
        assert metrics(http)["gpusleuth_operator_controller_silent"] == 1
        controller.start()
        expect("Full")

        trusted = ssl.create_default_context(
            cadata=Stored(client, CONFIG_MAPS, namespace.name, "ca").data["ca.crt"].decode()
        )
        trusted.verify_flags |= ssl.VERIFY_X509_STRICT
        with socket.create_connection(("127.0.0.1", webhook_port)) as connection:
            trusted.wrap_socket(connection, server_hostname="127.0.0.1").close()

        client.request("POST", NODES.path(), {"metadata": {"name": "node-0"}})
        stack.callback(client.request, "DELETE", NODES.path(name="node-0"))
        fault = full_finding(
            monitored.job,
            symptom=Symptom.HARDWARE_FAULT,
            cause=Cause.GPU_FAULT,
            severity=Severity.CRITICAL,
            culprit=Culprit(node="node-0"),
            phase=Phase.RESOLVED,
            resolved_at=timestamp(time.time() + 10),
        )
        client.request("POST", ANOMALIES.path(namespace.name), fault.resource())
        eventually(has_taint, "the taint", every=0.5)
        eventually(lambda: not has_taint(), "the finding to expire and free the node", every=0.5)
        assert metrics(http)["gpusleuth_operator_findings_deleted_total"] >= 1
        assert (operator.terminate(), "Traceback" in operator.output()) == (0, False)
