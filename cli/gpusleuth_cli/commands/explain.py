from pathlib import Path
from typing import Annotated

import typer

from gpusleuth_cli import suggestions
from gpusleuth_cli.options import (
    AllNamespaces,
    Context,
    FindingsFile,
    Html,
    Kubeconfig,
    Namespace,
    Style,
    Styled,
)


def command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NAME]",
            autocompletion=suggestions.findings,
            show_default=False,
            help="A finding, or a job for its latest one. Without a name, the latest of all.",
        ),
    ] = "",
    file: FindingsFile = None,
    html: Html = None,
    namespace: Namespace = "",
    all_namespaces: AllNamespaces = False,
    context: Context = "",
    kubeconfig: Kubeconfig = None,
    output: Styled = Style.TEXT,
) -> None:
    """Tell a finding's story: what happened, why, what was ruled out, and what to do."""
    from gpusleuth_cli import lookup
    from gpusleuth_cli.outputs import check_target

    # No finding's name has a dot, so this can only mean the file.
    if not file and (name == "-" or ("." in Path(name).name and Path(name).is_file())):
        file, name = Path(name), ""
    if html:
        check_target(html, [file])
    if file:
        from gpusleuth_cli.finding_files import read_findings

        findings = [each for each in read_findings(file) if namespace in ("", each.job.namespace)]
        finding = lookup.choose(findings, name, f"in {file}")
    else:
        from gpusleuth_cli.kubectl import connect

        scope = connect(namespace, all_namespaces, context, kubeconfig)
        finding = lookup.finding_in_cluster(scope, name)
    if html:
        from gpusleuth_cli.incident_page import write_page

        write_page(html, finding.name, [finding])
    if output.is_data:
        from gpusleuth_cli.printing import print_object

        print_object({"findings": [finding.resource()]}, output)
    elif not html:
        from gpusleuth_cli.story import Story
        from gpusleuth_cli.telling import tell

        tell(Story(finding), is_wide=output is Style.WIDE)
