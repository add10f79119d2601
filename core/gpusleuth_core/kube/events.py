"""Kubernetes Events."""

import logging
import time
from http import HTTPStatus

from gpusleuth_core.findings import resource_name, timestamp
from gpusleuth_core.kube.client import EVENTS, ApiError, Client, Object

log = logging.getLogger(__name__)

_MESSAGE_LIMIT = 1000
_IDENTITY = ("namespace", "name", "uid")


def post_event(
    client: Client, about: Object, reason: str, message: str, *, key: object, warning: bool = True
) -> None:
    """One Event per object and key, however often it is posted. Raises if a retry may help."""
    metadata, now = about["metadata"], timestamp(time.time())
    event = {
        "metadata": {"name": resource_name(metadata["name"], metadata["uid"], reason, key)},
        "involvedObject": {
            **{field: about[field] for field in ("apiVersion", "kind")},
            **{field: metadata[field] for field in _IDENTITY if field in metadata},
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_MESSAGE_LIMIT],
        "source": {"component": "gpusleuth"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        # A node has no namespace, and the API server takes its Events only in the default one.
        client.request("POST", EVENTS.path(metadata.get("namespace", "default")), event)
    except ApiError as error:
        if error.is_outage or error.code == HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        if error.code != HTTPStatus.CONFLICT:
            log.warning("Could not post an Event about %s. %s", metadata["name"], error)
