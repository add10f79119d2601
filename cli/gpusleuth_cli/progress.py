"""Shows that long work is going on. Pipes and logs get nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpusleuth_core.text import printable


@contextmanager
def showing(
    activity: str, total: float | None = None, unit: str = ""
) -> Iterator[Callable[[float], None]]:
    """Yields a function that adds to the amount done. The line is erased at the end."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich import progress
    from rich.console import Console

    count = "{task.completed:,.0f}" + (" of {task.total:,.0f}" if total else "")
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn(f"{count} {unit}".rstrip(), markup=False),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(activity), total=total)
        yield lambda amount: bar.advance(task, amount)
