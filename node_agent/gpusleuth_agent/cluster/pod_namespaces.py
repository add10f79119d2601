"""Which namespace a pod is really in, by the kubelet's word.

A MonitoredJob names pods by uid, so whoever could write one could name another tenant's pod. The
kubelet makes a log folder, NAMESPACE_NAME_UID, before it starts a pod's first process. Where it
keeps its logs elsewhere, only the API server's permissions stand in the way.
"""

import os
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path


class PodNamespaces:
    def __init__(self, host_root: Path) -> None:
        self._logs = host_root / "var/log/pods"
        self._known: dict[str, str] = {}

    def of(self, uids: Set[str]) -> Mapping[str, str]:
        """By uid. It leaves out the pods that the kubelet has no folder for."""
        known = dict(self._known)
        if not uids <= known.keys():
            with suppress(OSError):
                for name in os.listdir(self._logs):
                    known[name.rpartition("_")[2]] = name.partition("_")[0]
        self._known = {uid: known[uid] for uid in uids if uid in known}
        return self._known
