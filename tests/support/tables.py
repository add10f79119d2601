import re


def rows_by_column(printed):
    """The rows of a table that kubectl printed."""
    header, *lines = printed.splitlines() or [""]
    starts = [word.start() for word in re.finditer(r"\S+", header)]
    columns = dict(zip(header.split(), map(slice, starts, [*starts[1:], None]), strict=False))
    return [{name: line[span].strip() for name, span in columns.items()} for line in lines]
