from typing import Annotated

import typer

from gpusleuth_cli.options import setting
from gpusleuth_cli.service_options import Http, LogFormat
from gpusleuth_cli.services import Logs, running_service
from gpusleuth_core.transport import address
from gpusleuth_operator.settings import NodeAction, Settings, hosts, seconds

_WEBHOOK_PORT = 9443


def command(
    namespace: Annotated[
        str, setting("--namespace", "NAME", "Where its Secrets and the controllers' Lease are.")
    ] = "",
    restart_grace: Annotated[
        str, setting("--restart-grace", "TIME", "How long a job without pods keeps its model.")
    ] = "30s",
    finding_ttl: Annotated[
        str, setting("--finding-ttl", "TIME", "How long a resolved finding is kept; 0 for ever.")
    ] = "7d",
    findings_per_job: Annotated[
        int, setting("--findings-per-job", "N", "The most kept of one job; 0 for all.", min=0)
    ] = Settings.findings_per_job,
    node_policy: Annotated[
        NodeAction,
        setting("--node-policy", None, "What a node with a broken GPU gets.", case_sensitive=False),
    ] = NodeAction.OFF,
    node_policy_dry_run: Annotated[
        bool, setting("--node-policy-dry-run", None, "Only post Events on what it would do.")
    ] = False,
    node_policy_max_nodes: Annotated[
        int, setting("--node-policy-max-nodes", "N", "The most nodes marked at once.", min=0)
    ] = Settings.node_policy_max_nodes,
    node_policy_confidence: Annotated[
        int, setting("--node-policy-confidence", "PERCENT", "The least to act on.", min=0, max=100)
    ] = Settings.node_policy_confidence,
    redis_secret: Annotated[
        str, setting("--redis-secret", "NAME", "Create this Secret once, with a password.")
    ] = "",
    ca_secret: Annotated[
        str, setting("--ca-secret", "NAME", "Keep a certificate authority in this Secret.")
    ] = "",
    ca_configmap: Annotated[
        str, setting("--ca-configmap", "NAME", "Publish the authority in this ConfigMap.")
    ] = "",
    controller_secret: Annotated[
        str, setting("--controller-secret", "NAME", "Keep the controller's certificate here.")
    ] = "",
    controller_dns: Annotated[
        str, setting("--controller-dns", "HOST,…", "The names in that certificate.")
    ] = "",
    webhook_listen: Annotated[
        str, setting("--webhook-listen", "HOST:PORT", "Serve the webhook for kernel windows here.")
    ] = "",
    kernels_image: Annotated[
        str, setting("--kernels-image", "IMAGE", "The image that holds the CUPTI library.")
    ] = "",
    webhook_secret: Annotated[
        str, setting("--webhook-secret", "NAME", "The Secret with the webhook's certificate.")
    ] = "",
    webhook_dns: Annotated[
        str, setting("--webhook-dns", "HOST,…", "Issue that certificate, for these names.")
    ] = "",
    webhook_configuration: Annotated[
        str, setting("--webhook-configuration", "NAME", "Keep this one's caBundle current.")
    ] = "",
    clean_up: Annotated[
        bool, typer.Option("--clean-up", help="Unmark nodes, delete all MonitoredJobs, and exit.")
    ] = False,
    http: Http = "",
    log_format: LogFormat = Logs.TEXT,
    node_policy_role: Annotated[
        str,
        setting(
            "--node-policy-role",
            "NAME",
            "With the policy off, unmark all nodes and delete this ClusterRole and its binding.",
        ),
    ] = "",
) -> None:
    """Run the operator, which turns annotated pods into MonitoredJobs."""
    with running_service("operator", http, log_format) as (stop, vitals):
        settings = Settings(
            namespace=namespace.strip(),
            restart_grace=seconds("--restart-grace", restart_grace),
            finding_ttl=seconds("--finding-ttl", finding_ttl),
            findings_per_job=findings_per_job,
            node_policy=node_policy,
            node_policy_dry_run=node_policy_dry_run,
            node_policy_max_nodes=node_policy_max_nodes,
            node_policy_confidence=node_policy_confidence,
            node_policy_role=node_policy_role.strip(),
            redis_secret=redis_secret.strip(),
            ca_secret=ca_secret.strip(),
            ca_configmap=ca_configmap.strip(),
            controller_secret=controller_secret.strip(),
            controller_dns=hosts("--controller-dns", controller_dns),
            webhook_secret=webhook_secret.strip(),
            webhook_dns=hosts("--webhook-dns", webhook_dns),
            webhook_configuration=webhook_configuration.strip(),
            webhook_listen=webhook_listen.strip() and address(webhook_listen, _WEBHOOK_PORT),
            kernels_image=kernels_image.strip(),
        )
        if clean_up:
            from gpusleuth_core.kube.client import Client
            from gpusleuth_operator.clean_up import clean_up as remove_leftovers

            remove_leftovers(Client(), settings)
        else:
            from gpusleuth_operator.service import serve

            serve(stop, vitals, settings)
