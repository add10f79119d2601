"""The agent as a node's service."""

import gc
import logging
import threading
from functools import partial

from gpusleuth_agent.cluster import probe_metrics
from gpusleuth_agent.cluster.credentials import Credentials
from gpusleuth_agent.cluster.device_metrics import DeviceMetrics
from gpusleuth_agent.cluster.pods import JobsOnNode, MonitoredPods
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_agent.runtime import heap
from gpusleuth_agent.runtime.agent import Agent
from gpusleuth_agent.runtime.node import Settings
from gpusleuth_core.batches import JobId
from gpusleuth_core.columns.summariser import Summariser
from gpusleuth_core.kube.client import Client
from gpusleuth_core.kube.monitored_nodes import MONITORED_NODES
from gpusleuth_core.kube.service_account import ServiceAccount
from gpusleuth_core.transport import is_loopback
from gpusleuth_core.vitals import Vitals

log = logging.getLogger(__name__)


def _show_delivery(vitals: Vitals, uplink: Uplink) -> None:
    backlog = uplink.backlog
    vitals.gauge("uplink_backlog_batches", "Batches not yet acknowledged.", lambda: len(backlog))
    vitals.gauge("uplink_backlog_bytes", "Their size.", lambda: backlog.size)
    vitals.counter("uplink_batches", "Batches that were stored.", lambda: uplink.delivered)
    vitals.counter("uplink_batches_refused", "Batches refused for good.", lambda: uplink.refused)
    vitals.counter("uplink_batches_dropped", "Lost from a full backlog.", lambda: backlog.dropped)


def serve(
    settings: Settings,
    controller: str,
    stop: threading.Event,
    *,
    credentials: Credentials | None = None,
    vitals: Vitals | None = None,
) -> None:
    client, vitals = Client(ServiceAccount.of_this_pod()), vitals or Vitals()
    client.require(MONITORED_NODES)
    with (
        JobsOnNode(client, settings.node_name) as mirror,
        Uplink(controller, credentials) as uplink,
        Agent(settings, pods := MonitoredPods(mirror, settings.host_root)) as agent,
    ):
        agent.require_ebpf()
        if not ((credentials and credentials.ca) or is_loopback(controller)):
            log.warning("Batches go to %s unencrypted; set --tls-ca.", controller)
        _show_delivery(vitals, uplink)
        vitals.show((devices := DeviceMetrics()).samples)
        vitals.show(partial(probe_metrics.samples, agent))
        beat = vitals.heartbeat("measuring loop")
        heap.limit_slack()
        gc.freeze()  # So that no collection walks the modules again.
        vitals.started()
        log.info("The agent is watching the monitored pods of node %s.", settings.node_name)
        summarisers: dict[JobId, Summariser] = {}
        for batches in agent.windows(stop):
            jobs = [JobId.of(batch) for batch in batches]
            summarisers = {job: summarisers.get(job) or Summariser() for job in jobs}
            for job, batch in zip(jobs, batches, strict=True):
                try:
                    uplink.send(summarisers[job].summarise(batch))
                except Exception:  # One job's window must not end the watch on the others.
                    log.exception("A window of %s/%s is lost.", job.namespace, job.name)
            devices.note(batches)
            pods.kernel_pids = uplink.take_kernel_pids()
            agent.node.stack_requests = uplink.take_stack_requests()
            beat()
