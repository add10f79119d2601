"""The IncidentRecording resource.

It lies in the job's namespace, so the API server's own rules decide who may take it home, and a
tenant needs no way to the controller or to Redis.
"""

from typing import Self

import msgspec

from gpusleuth_core.findings import API_VERSION
from gpusleuth_core.kube.client import Object, Resource

INCIDENT_RECORDINGS = Resource(f"/apis/{API_VERSION}", "incidentrecordings")
BYTES_LIMIT = 512 << 10


class IncidentRecording(msgspec.Struct, frozen=True, rename="camel"):
    ranks: int
    job_ranks: int
    seconds: int
    data: bytes

    @classmethod
    def of(cls, item: Object) -> Self:
        return msgspec.convert(item["spec"], cls)

    def resource(self, anomaly: Object) -> Object:
        name, namespace, uid = (anomaly["metadata"][key] for key in ("name", "namespace", "uid"))
        owner = {"apiVersion": API_VERSION, "kind": "GPUAnomaly", "name": name, "uid": uid}
        return {
            "apiVersion": API_VERSION,
            "kind": "IncidentRecording",
            "metadata": {"name": name, "namespace": namespace, "ownerReferences": [owner]},
            "spec": msgspec.to_builtins(self),
        }
