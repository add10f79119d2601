import copy
import secrets

import pytest

from gpusleuth_core.kube.client import Client
from support.cluster_fixtures import namespace, redis_server  # noqa: F401
from support.clusters import running_cluster
from support.waiting import eventually

RBAC = "/apis/rbac.authorization.k8s.io/v1"


# One for the folder: starting an API server costs more than all of these tests together.
@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def account(cluster, namespace):  # noqa: F811
    """Makes a client with just these rights: each is a resource, verbs, and any names."""

    def account(*, here=(), everywhere=()):
        post = cluster.client.request
        name = f"account-{secrets.token_hex(4)}"
        named = {"metadata": {"name": name}}
        accounts = f"/api/v1/namespaces/{namespace.name}/serviceaccounts"
        post("POST", accounts, named)
        subject = {"kind": "ServiceAccount", "name": name, "namespace": namespace.name}
        scopes = {"Role": f"{RBAC}/namespaces/{namespace.name}", "ClusterRole": RBAC}
        for (kind, path), rights in zip(scopes.items(), (here, everywhere), strict=True):
            # The last is a sign that the authorizer has caught up.
            rules = [
                {
                    "apiGroups": ["*"],
                    "resources": [resource],
                    "verbs": verbs.split(),
                    "resourceNames": names,
                }
                for resource, verbs, *names in (*rights, ("limitranges", "get", kind.lower()))
            ]
            post("POST", f"{path}/{kind.lower()}s", {**named, "rules": rules})
            binding = {**named, "roleRef": {"kind": kind, "name": name}, "subjects": [subject]}
            post("POST", f"{path}/{kind.lower()}bindings", binding)
            asked = {
                "namespace": namespace.name,
                "verb": "get",
                "resource": "limitranges",
                "name": kind.lower(),
            }
            user = f"system:serviceaccount:{namespace.name}:{name}"
            review = {"spec": {"user": user, "resourceAttributes": asked}}
            reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
            eventually(
                lambda r=review, p=reviews: post("POST", p, r)["status"]["allowed"], "the rights"
            )
        token = post("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]
        configuration = copy.copy(cluster.client.configuration)
        configuration.refresh_api_key_hook = None
        configuration.api_key = dict.fromkeys(configuration.api_key, f"Bearer {token}")
        return Client(configuration)

    return account


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()
