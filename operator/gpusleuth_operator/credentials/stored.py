"""One Secret or ConfigMap, which is written only if the operator made it.

It is created by server-side apply, whose request carries the name: a Role can then allow these few
objects and no others, which it cannot for a plain create.
"""

import base64
import logging
import secrets

from gpusleuth_core.errors import SleuthError
from gpusleuth_core.kube.client import Client, Object, Resource

log = logging.getLogger(__name__)

SECRETS = Resource("/api/v1", "secrets")
CONFIG_MAPS = Resource("/api/v1", "configmaps")
_OURS = {"app.kubernetes.io/managed-by": "gpusleuth-operator"}


class Stored:
    """Reads the object when it is made."""

    def __init__(self, client: Client, resource: Resource, namespace: str, name: str) -> None:
        self._client, self._path = client, resource.path(namespace, name)
        self._kind = "Secret" if resource is SECRETS else "ConfigMap"
        self._metadata = {"namespace": namespace, "name": name}
        self._item = client.find(self._path)

    def __str__(self) -> str:
        return f"{self._kind} {self._metadata['name']}"

    @property
    def exists(self) -> bool:
        return self._item is not None

    @property
    def data(self) -> dict[str, bytes]:
        texts: dict[str, str] = (self._item or {}).get("data") or {}
        if self._kind == "Secret":
            return {key: base64.b64decode(text) for key, text in texts.items()}
        return {key: text.encode() for key, text in texts.items()}

    def save(self, data: dict[str, bytes]) -> None:
        """Fails if somebody else has written since the read."""
        if data == self.data:
            return
        texts: Object = {
            key: (base64.b64encode(value) if self._kind == "Secret" else value).decode()
            for key, value in data.items()
        }
        if self._item is None:
            self._item = self._create(texts)
            log.info("Created the %s.", self)
            return
        metadata = self._item["metadata"]
        if not _OURS.items() <= metadata.get("labels", {}).items():
            advice = "give the operator another name, or delete it"
            raise SleuthError(
                f"The {self} was not made by the operator, which leaves it alone; {advice}."
            )
        patch = {
            "metadata": {"resourceVersion": metadata["resourceVersion"]},
            "data": {**dict.fromkeys(self.data), **texts},  # None removes a key.
        }
        self._item = self._client.request("PATCH", self._path, patch)
        log.info("Updated the %s.", self)

    def _create(self, texts: Object) -> Object:
        metadata = {**self._metadata, "labels": {**_OURS, "app.kubernetes.io/name": "gpusleuth"}}
        item = {"apiVersion": "v1", "kind": self._kind, "metadata": metadata, "data": texts}
        if "tls.key" in texts:
            item["type"] = "kubernetes.io/tls"
        # Under a new manager's name, so that the second of two racing operators gets a conflict.
        return self._client.apply(self._path, item, manager=f"gpusleuth-{secrets.token_hex(4)}")
