"""Reads findings from what `--out`, `-o json|yaml` or `kubectl get -o json|yaml` wrote."""

import codecs
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gpusleuth_core.errors import BadInput
from gpusleuth_core.findings import Finding

log = logging.getLogger(__name__)

_LIMIT = 512 << 20
_YAML_LIMIT = 32 << 20


def read_findings(path: Path) -> list[Finding]:
    """The last state of each. An empty file has none, as after a healthy run."""
    label = "Standard input" if str(path) == "-" else str(path)
    latest = {}
    try:
        documents = list(_documents(_text(path, label), label))
    except (ValueError, yaml.YAMLError, RecursionError):
        raise BadInput(f"{label} is neither JSON nor YAML; make one with --out.") from None
    for item in (item for document in documents for item in _items(document)):
        try:
            finding = Finding.of(item)
        except msgspec.ValidationError as error:
            raise BadInput(f"{label} holds a GPUAnomaly that cannot be read ({error}).") from None
        latest[finding.job.namespace, finding.name] = finding
    if not latest and not all(map(_is_empty_list, documents)):
        raise BadInput(f"{label} holds no GPUAnomaly; make one with --out or -o json.")
    return list(latest.values())


def _text(path: Path, label: str) -> str:
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:
            is_huge = path.is_file() and path.stat().st_size > _LIMIT
            data = b"" if is_huge else file.read(_LIMIT + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {label}: {error.strerror}.") from None
    if is_huge or len(data) > _LIMIT:
        raise BadInput(f"{label} is over the limit of {_LIMIT >> 20} MiB.")
    if data.startswith((b"\x1f\x8b", b"gpusleuth recording")):
        raise BadInput(f"{label} is compressed or a recording; `replay` reads recordings.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # From PowerShell.
    return data.decode("utf-16" if is_wide else "utf-8-sig").strip()


def _documents(text: str, label: str) -> Iterator[Any]:
    if not text.startswith(("{", "[")):
        if len(text) > _YAML_LIMIT:
            raise BadInput(f"{label} is over YAML's limit of {_YAML_LIMIT >> 20} MiB; use JSON.")
        yield from filter(None, yaml.load_all(text, _TimesAsText))
        return
    decoder, place = json.JSONDecoder(), 0
    while place < len(text):
        try:
            document, place = decoder.raw_decode(text, place)
        except ValueError:
            if not place or "\n" in text[place:]:
                raise
            log.warning("The last line of %s is cut short, and is left out.", label)
            return
        yield document
        while text[place : place + 1].isspace():
            place += 1


class _TimesAsText(yaml.SafeLoader):
    """A time that was written without quotes is still the resource's string."""


_TimesAsText.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _listed(document: Any) -> Any:
    if isinstance(document, dict):
        return document.get("findings", document.get("items", [document]))
    return document


def _items(document: Any) -> list[Any]:
    listed = _listed(document)
    items = listed if isinstance(listed, list) else []
    return [item for item in items if isinstance(item, dict) and item.get("kind") == "GPUAnomaly"]


def _is_empty_list(document: Any) -> bool:
    return bool(_listed(document) == [])
