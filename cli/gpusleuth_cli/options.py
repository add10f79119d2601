"""Options that several commands share, so that each has one name and one meaning."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth_cli import suggestions
from gpusleuth_core.errors import BadInput


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class Style(StrEnum):
    """The formats of the commands that follow kubectl."""

    TEXT = "text"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"

    @property
    def is_data(self) -> bool:
        return self in (Style.JSON, Style.YAML)


Styled = Annotated[
    Style,
    typer.Option(
        "--output", "-o", case_sensitive=False, help="wide shows more; json and yaml one object."
    ),
]
Namespace = Annotated[
    str,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        autocompletion=suggestions.namespaces,
        help="The namespace, if not the context's.",
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Every namespace.")]
Context = Annotated[
    str,
    typer.Option(
        metavar="NAME", autocompletion=suggestions.contexts, help="The kubeconfig context to use."
    ),
]
Kubeconfig = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this file, and not KUBECONFIG.")
]
FindingsFile = Annotated[
    Path | None,
    typer.Option(
        "--file",
        "-f",
        metavar="FILE",
        readable=False,
        help="Read findings from this file (from --out, or JSON or YAML; - for standard input).",
    ),
]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a self-contained page for a ticket.")
]
Output = Annotated[
    Format, typer.Option("--output", "-o", case_sensitive=False, help="json prints one object.")
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Append a GPUAnomaly line whenever a finding opens, changes or resolves.",
    ),
]
Record = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Keep a recording that `replay` can read.")
]
Disable = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        envvar="GPUSLEUTH_DISABLE",
        help="Switch off a collector or a probe group; `doctor` lists them. Repeat, or use commas.",
    ),
]
HostRoot = Annotated[
    Path,
    typer.Option(
        metavar="DIR",
        envvar="GPUSLEUTH_HOST_ROOT",
        exists=True,
        file_okay=False,
        help="Where the node's own files are, for an agent in a container.",
    ),
]


def is_plugin() -> bool:
    """Whether kubectl started this, as `kubectl gpusleuth`."""
    return Path(sys.argv[0]).name.startswith("kubectl")


def process_ids(texts: list[str]) -> list[int]:
    """Also takes what pgrep and pidof print: several, between spaces, commas or lines."""
    words = " ".join(texts).replace(",", " ").split()
    for word in words or [""]:
        if not re.fullmatch(r"[0-9]{1,18}", word):
            raise BadInput(f"--pid takes a process id, not {word!r}; find the job's pid with ps.")
    return [int(word) for word in words]


def switches(disable: list[str] | None) -> frozenset[str]:
    names = (name.strip().lower() for text in disable or () for name in text.split(","))
    return frozenset(name.replace("-", "_") for name in names if name)
