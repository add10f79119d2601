"""Repeats a finding's Events on the culprit's pod, where `kubectl describe pod` shows them."""

from gpusleuth_core.findings import GROUP, Phase, label_value
from gpusleuth_core.kube.client import MONITORED_JOBS, Client, Object
from gpusleuth_core.kube.events import post_event

_ROOM = 800  # So that the Event's limit never cuts the command off.


def announce(client: Client, anomaly: Object, reason: str, message: str) -> None:
    metadata, status = anomaly["metadata"], anomaly["status"]
    name, namespace = metadata["name"], metadata["namespace"]
    if not (pod := status["culprit"].get("pod")):
        return
    # kubectl finds a pod's Events by its uid, which its MonitoredJob has while the pod lives.
    selector = f"{GROUP}/job={label_value(anomaly['spec']['job']['name'])}"
    jobs = client.items(MONITORED_JOBS.path(namespace), labelSelector=selector)
    uids = (each["uid"] for job in jobs for each in job["spec"]["pods"] if each["name"] == pod)
    if uid := next(uids, None):
        identity = {"namespace": namespace, "name": pod, "uid": uid}
        about = {"apiVersion": "v1", "kind": "Pod", "metadata": identity}
        text = f"{message[:_ROOM]} See: kubectl gpusleuth explain {name} -n {namespace}"
        post_event(client, about, reason, text, key=name, warning=status["phase"] == Phase.ACTIVE)
