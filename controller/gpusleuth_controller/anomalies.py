"""Writes GPUAnomaly resources and their Events."""

from collections.abc import Callable

from gpusleuth_controller import pod_events, shared_nodes
from gpusleuth_core.findings import GROUP, Phase
from gpusleuth_core.kube.client import ANOMALIES, Client, Object
from gpusleuth_core.kube.events import post_event

# A label as well as a field, because selecting by a field needs Kubernetes 1.31.
PHASE_LABEL = f"{GROUP}/phase"


def write(client: Client, wanted: Object, check_lease: Callable[[], object]) -> Object:
    """Creates or updates the resource, keeping what others have added to its metadata.

    The lease is checked between the read and the write, and the write names the version that was
    read. So if a successor has written, either the check fails or the write conflicts.
    """
    found = client.find(ANOMALIES.path_of(wanted))
    check_lease()
    metadata = (found or wanted)["metadata"]
    labels = {k: v for k, v in metadata.get("labels", {}).items() if not k.startswith(f"{GROUP}/")}
    labels |= {**wanted["metadata"]["labels"], PHASE_LABEL: wanted["status"]["phase"]}
    annotations = {**metadata.get("annotations", {}), **wanted["metadata"].get("annotations", {})}
    body = {**wanted, "metadata": {**metadata, "labels": labels, "annotations": annotations}}
    if found:
        body = shared_nodes.carry_over(found, body)
        return client.request("PUT", ANOMALIES.path_of(wanted), body)
    return client.request("POST", ANOMALIES.path(metadata["namespace"]), body)


def event_reason(anomaly: Object) -> str:
    """There is one Event when a finding opens, one for each later cause, and one at its end."""
    status = anomaly["status"]
    return str(status["cause" if status["phase"] == Phase.ACTIVE else "phase"])


def announce(client: Client, anomaly: Object, message: str) -> None:
    job, active = anomaly["spec"]["job"], anomaly["status"]["phase"] == Phase.ACTIVE
    text = f"{job['kind']} {job['name']}: {message}"
    post_event(client, anomaly, event_reason(anomaly), text, key="", warning=active)
    pod_events.announce(client, anomaly, event_reason(anomaly), text)
