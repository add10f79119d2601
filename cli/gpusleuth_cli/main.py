"""Gathers the commands."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from gpusleuth_cli.arguments import as_kubectl_reads
from gpusleuth_cli.options import is_plugin
from gpusleuth_cli.process import run_and_exit, start_logging
from gpusleuth_core.plugins import names_in

_COMMANDS = "gpusleuth_cli.commands"
_NOT_FOR_KUBECTL = {"agent", "controller", "demo", "operator", "run", "watch"}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gpusleuth {version('gpusleuth')}")
        raise typer.Exit


def _common_options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", envvar="GPUSLEUTH_VERBOSE", help="Log every detail.")
    ] = False,
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Says which rank of a GPU job is slow, on which node, and why."""
    start_logging(verbose=verbose)


def build_app(*, offers_completion: bool = True, first_word: str = "") -> typer.Typer:
    if "_GPUSLEUTH_COMPLETE" in os.environ:
        os.environ["COLUMNS"] = "10000"  # Typer would wrap a choice's help into further choices.
    app = typer.Typer(
        add_completion=offers_completion,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_common_options)
    names = names_in(_COMMANDS)
    for name in [first_word] if first_word in names else names:  # Building them all takes time.
        module = import_module(f"{_COMMANDS}.{name}")
        app.command(
            name,
            context_settings=getattr(module, "CONTEXT", None),
            short_help=module.command.__doc__.partition("\n")[0],  # Typer would cut it short.
            hidden=is_plugin() and name in _NOT_FOR_KUBECTL,
        )(module.command)
    return app


def main() -> None:
    run_and_exit(_dispatch)


def _dispatch() -> None:
    name = "kubectl gpusleuth" if is_plugin() else None
    words = as_kubectl_reads(sys.argv[1:])
    # kubectl's own completion covers its plugins.
    app = build_app(offers_completion=not is_plugin(), first_word=words[0] if words else "")
    app(args=words, prog_name=name)
