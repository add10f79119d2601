"""`helm test`: a monitored pod that waits until gpusleuth says that it is watched and has no ranks.

For that the operator must group it, its node's agent must find it and be accepted by the
controller, and the batch must pass through Redis.
"""

import json
import os
import ssl
import sys
import time
from http.client import HTTPSConnection
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PATIENCE_SECONDS = 240


def own_status(pod: str) -> dict[str, str]:
    server = HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"),
        timeout=30,
    )
    namespace, token = ((ACCOUNT / name).read_text() for name in ("namespace", "token"))
    path = f"/apis/gpusleuth.io/v1alpha1/namespaces/{namespace}/monitoredjobs"
    headers = {"Authorization": f"Bearer {token}"}
    server.request("GET", f"{path}?fieldSelector=spec.job.name={pod}", headers=headers)
    answer = json.load(server.getresponse())
    for job in answer.get("items", []):
        return job["status"]
    return {"message": answer.get("message", "The operator has made no MonitoredJob of this pod.")}


deadline = time.monotonic() + PATIENCE_SECONDS
while (status := own_status(sys.argv[1])).get("coverage") != "NoRanks":
    if time.monotonic() > deadline:
        sys.exit(f"This pod is not monitored. {status.get('message')}")
    time.sleep(2)
print("The operator, this node's agent, the controller and Redis work together.")
