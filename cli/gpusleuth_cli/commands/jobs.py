import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpusleuth_cli.options import (
    AllNamespaces,
    Context,
    Kubeconfig,
    Namespace,
    Style,
    Styled,
    is_plugin,
)
from gpusleuth_core.text import printable

if TYPE_CHECKING:
    from gpusleuth_core.kube.monitored_jobs import MonitoredJob

log = logging.getLogger(__name__)

_SHOWN_PODS = 3


def command(
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            "-f",
            metavar="FILE",
            readable=False,
            help="Group the pods in this file (`kubectl get pods -o json`; - for standard input).",
        ),
    ] = None,
    namespace: Namespace = "",
    all_namespaces: AllNamespaces = False,
    context: Context = "",
    kubeconfig: Kubeconfig = None,
    output: Styled = Style.TEXT,
) -> None:
    """List the monitored jobs and their coverage, or show how a file of pods would be grouped."""
    from gpusleuth_cli.printing import print_object

    if file:
        jobs = _from_file(file, "" if all_namespaces else namespace.strip())
    else:
        # Only kubectl's plugin keeps to the context's namespace.
        everywhere = all_namespaces or not (namespace.strip() or is_plugin())
        jobs = _from_cluster(namespace, everywhere, context, kubeconfig)
    rows = [_row(job, with_coverage=not file) for job in jobs]
    if output.is_data:
        print_object({"jobs": rows}, output)
    elif rows:
        _print_table(rows, wide=output is Style.WIDE)
    else:
        print('No monitored jobs. A pod opts in with the annotation gpusleuth.io/monitor: "true".')


def _from_file(file: Path, namespace: str) -> list["MonitoredJob"]:
    from gpusleuth_operator.grouping import group
    from gpusleuth_operator.pod_files import read_pod_file

    pods = [pod for pod in read_pod_file(file) if namespace in ("", pod.namespace)]
    for pod in pods:
        name = f"{pod.namespace}/{pod.name}"
        if pod.problem:
            log.warning("Pod %r is not monitored: %s.", name, pod.problem)
        for complaint in () if pod.problem else pod.complaints:
            log.warning("A setting of pod %r is ignored: %s.", name, printable(complaint))
    return group(pods)


def _from_cluster(
    namespace: str, everywhere: bool, context: str, kubeconfig: Path | None
) -> list["MonitoredJob"]:
    from gpusleuth_cli.kubectl import connect
    from gpusleuth_core.kube.client import MONITORED_JOBS
    from gpusleuth_core.kube.monitored_jobs import MonitoredJob

    scope = connect(namespace, everywhere, context, kubeconfig)
    scope.client.require(MONITORED_JOBS, namespace=scope.namespace)
    return [MonitoredJob.of(item) for item in scope.items(MONITORED_JOBS)]


def _row(monitored: "MonitoredJob", with_coverage: bool) -> dict[str, Any]:
    import msgspec

    job, pods = monitored.job, [pod.name for pod in monitored.pods]
    row = {"namespace": job.namespace, "kind": job.kind, "name": job.name, "pods": pods}
    if launchers := [pod.name for pod in monitored.pods if pod.launcher]:
        row["launchers"] = launchers
    return {**row, **(msgspec.to_builtins(monitored.status) if with_coverage else {})}


def _print_table(rows: list[dict[str, Any]], *, wide: bool) -> None:
    from gpusleuth_cli.printing import print_table

    def cell(row: dict[str, Any], column: str) -> str:
        if column != "pods":
            return str(row[column])
        names = [
            f"{pod}(launcher)" if pod in row.get("launchers", ()) else pod for pod in row["pods"]
        ]
        hidden = 0 if wide else len(names[_SHOWN_PODS:])
        return ",".join(names[: len(names) - hidden]) + (f" and {hidden} more" if hidden else "")

    columns = ["namespace", "kind", "name", "ranks", "model", "coverage", "pods"]
    columns = [key for key in (*columns, *(["message"] if wide else [])) if key in rows[0]]
    print_table(columns, ([cell(row, column) for column in columns] for row in rows))
