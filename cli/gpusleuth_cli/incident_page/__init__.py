"""Findings as one HTML page for a ticket, which needs no other file, no network and no script.

The template escapes every value, and the page's policy forbids scripts and requests as well.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import jinja2

from gpusleuth_cli import units
from gpusleuth_cli.incident_page.charts import Charts
from gpusleuth_cli.outputs import writing
from gpusleuth_cli.story import Story
from gpusleuth_core.findings import Finding
from gpusleuth_core.text import printable
from gpusleuth_core.timelines import PHASES

log = logging.getLogger(__name__)


def _finalize(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.1f}"  # A coordinate.
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value


def render(title: str, findings: Sequence[Finding], note: str = "") -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    stories = [Story(finding) for finding in findings]
    told = [(story, story.timeline and Charts(story, story.timeline)) for story in stories]
    page = templates.get_template("page.html")
    return page.render(title=title, told=told, note=note, units=units, phases=PHASES)


def write_page(path: Path, title: str, findings: Sequence[Finding], note: str = "") -> None:
    with writing(path) as file:
        file.write(render(title, findings, note).encode())
    log.info("Wrote %s.", path)
