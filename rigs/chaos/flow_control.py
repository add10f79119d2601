"""Makes a real API server answer 429 to the services, and to nobody else."""

import ssl
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection

import kubernetes

from gpusleuth_core.kube.client import ANOMALIES, ApiError, Client, authorization
from support.waiting import eventually

_PATH = "/apis/flowcontrol.apiserver.k8s.io/v1"
_NAMED = {"metadata": {"name": "no-room"}}
_LIMITS = {
    "nominalConcurrencyShares": 0,
    "borrowingLimitPercent": 0,
    "limitResponse": {"type": "Reject"},
}
_EVERYTHING = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
_RULE = {
    "subjects": [{"kind": "Group", "group": {"name": "services"}}],
    "resourceRules": [{**_EVERYTHING, "clusterScope": True}],
}
_SPECS = {
    "prioritylevelconfigurations": {"type": "Limited", "limited": _LIMITS},
    "flowschemas": {
        "matchingPrecedence": 2,
        "priorityLevelConfiguration": _NAMED["metadata"],
        "rules": [_RULE],
    },
}


@contextmanager
def refusing(cluster):
    """For up to a minute."""
    configuration = kubernetes.client.Configuration()
    kubeconfig = cluster.kubeconfig.with_name("controller.kubeconfig")
    kubernetes.config.load_kube_config(str(kubeconfig), None, configuration)

    def take_the_only_seat():
        """Even a level with no share admits one request. This one's body never comes."""
        trust = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        connection = HTTPSConnection(configuration.host.removeprefix("https://"), context=trust)
        stack.enter_context(closing(connection))
        headers = {"Content-Type": "application/json", "Content-Length": "2"}
        headers["Authorization"] = authorization(configuration)
        connection.request("POST", ANOMALIES.path("default"), headers=headers)

    def is_refused():
        try:
            Client(configuration).require(ANOMALIES)
        except ApiError as error:
            return error.code == 429 and error.retry_after
        take_the_only_seat()
        return False

    with ExitStack() as stack:
        for plural, spec in _SPECS.items():
            cluster.client.request("POST", f"{_PATH}/{plural}", {**_NAMED, "spec": spec})
            stack.callback(cluster.client.request, "DELETE", f"{_PATH}/{plural}/no-room")
        eventually(is_refused, "a 429", every=1)
        yield
        assert is_refused()
