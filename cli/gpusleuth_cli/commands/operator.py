from typing import Annotated, Any

import typer

from gpusleuth_cli.services import Http, LogFormat, Logs, running_service
from gpusleuth_core.transport import address
from gpusleuth_operator.settings import NodeAction, Settings, hosts, seconds

_WEBHOOK_PORT = 9443
_JOBS, _NODES, _SECRETS, _WEBHOOK = "Jobs and findings", "Node policy", "Credentials", "Webhook"


def _option(flag: str, panel: str, text: str, metavar: str | None = "NAME", **more: Any) -> Any:
    variable = f"GPUSLEUTH_{flag.upper().replace('-', '_')}"
    return typer.Option(
        f"--{flag}", envvar=variable, rich_help_panel=panel, help=text, metavar=metavar, **more
    )


def command(
    namespace: Annotated[
        str, _option("namespace", _SECRETS, "Where its Secrets and the controllers' Lease are.")
    ] = "",
    restart_grace: Annotated[
        str,
        _option(
            "restart-grace", _JOBS, "How long a job that lost all its pods keeps its model.", "TIME"
        ),
    ] = "30s",
    finding_ttl: Annotated[
        str,
        _option("finding-ttl", _JOBS, "How long a resolved finding is kept; 0 for ever.", "TIME"),
    ] = "7d",
    findings_per_job: Annotated[
        int,
        _option(
            "findings-per-job", _JOBS, "The most findings kept of one job; 0 for all.", "N", min=0
        ),
    ] = Settings.findings_per_job,
    node_policy: Annotated[
        NodeAction,
        _option(
            "node-policy", _NODES, "What a node with a broken GPU gets.", None, case_sensitive=False
        ),
    ] = NodeAction.OFF,
    node_policy_dry_run: Annotated[
        bool, _option("node-policy-dry-run", _NODES, "Only post Events on what it would do.", None)
    ] = False,
    node_policy_max_nodes: Annotated[
        int, _option("node-policy-max-nodes", _NODES, "The most nodes marked at once.", "N", min=0)
    ] = Settings.node_policy_max_nodes,
    node_policy_confidence: Annotated[
        int,
        _option(
            "node-policy-confidence", _NODES, "The least confidence.", "PERCENT", min=0, max=100
        ),
    ] = Settings.node_policy_confidence,
    redis_secret: Annotated[
        str, _option("redis-secret", _SECRETS, "Create this Secret once, with a password.")
    ] = "",
    ca_secret: Annotated[
        str, _option("ca-secret", _SECRETS, "Keep a certificate authority in this Secret.")
    ] = "",
    ca_configmap: Annotated[
        str, _option("ca-configmap", _SECRETS, "Publish the authority in this ConfigMap.")
    ] = "",
    controller_secret: Annotated[
        str, _option("controller-secret", _SECRETS, "Keep the controller's certificate here.")
    ] = "",
    controller_dns: Annotated[
        str, _option("controller-dns", _SECRETS, "The names in that certificate.", "HOST,…")
    ] = "",
    webhook_listen: Annotated[
        str,
        _option(
            "webhook-listen", _WEBHOOK, "Serve the webhook for kernel windows here.", "HOST:PORT"
        ),
    ] = "",
    kernels_image: Annotated[
        str, _option("kernels-image", _WEBHOOK, "The image that holds the CUPTI library.", "IMAGE")
    ] = "",
    webhook_secret: Annotated[
        str, _option("webhook-secret", _WEBHOOK, "The Secret with the webhook's certificate.")
    ] = "",
    webhook_dns: Annotated[
        str, _option("webhook-dns", _WEBHOOK, "Issue that certificate, for these names.", "HOST,…")
    ] = "",
    webhook_configuration: Annotated[
        str,
        _option("webhook-configuration", _WEBHOOK, "Keep this configuration's caBundle current."),
    ] = "",
    clean_up: Annotated[
        bool, typer.Option("--clean-up", help="Unmark nodes, delete all MonitoredJobs, and exit.")
    ] = False,
    http: Http = "",
    log_format: LogFormat = Logs.TEXT,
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
