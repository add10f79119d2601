"""Tables and objects, as kubectl prints them."""

import json
from collections.abc import Iterable, Sequence

from gpusleuth_cli.options import Style
from gpusleuth_core.text import printable


def table_lines(
    headings: Sequence[str], rows: Iterable[Sequence[object]], gap: int = 3
) -> list[str]:
    """A row is never wrapped or cut, and no cell is blank, so that grep and awk work."""
    lines = [[heading.upper() for heading in headings]]
    lines += [["<none>" if c in (None, "") else printable(str(c)) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [(" " * gap).join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n".join(table_lines(headings, rows)))


def print_object(value: object, style: Style) -> None:
    text = json.dumps(value, indent=2)
    if style is Style.YAML:
        import yaml

        # Through JSON, so that both styles hold the same plain values.
        text = yaml.safe_dump(json.loads(text), sort_keys=False, width=1 << 20).rstrip("\n")
    print(text)
