"""Finds the driver's libnvidia-ml among the node's own files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

NAME = "libnvidia-ml.so.1"
# The GPU Operator's and GKE's come first: beside them, one under / is left over from before.
DRIVER_ROOTS = ("run/nvidia/driver", "home/kubernetes/bin/nvidia", "")
_TRIPLET = f"{os.uname().machine}-linux-gnu"
_FOLDERS = ("usr/lib64", f"usr/lib/{_TRIPLET}", "lib64", f"lib/{_TRIPLET}", "usr/lib", "lib")
_LINK_LIMIT = 40


def find_library(host_root: Path, driver_root: str = "") -> Path | None:
    places = [driver_root.lstrip("/")] if driver_root else DRIVER_ROOTS
    for root in (host_root / place for place in places):
        for name in _candidates(root):
            if (path := _resolve(root, name)) and os.path.isfile(path):
                return path
    return None


def _candidates(root: Path) -> Iterator[str]:
    yield from (f"{folder}/{NAME}" for folder in _FOLDERS)
    with suppress(OSError):
        cache = (root / "etc/ld.so.cache").read_bytes()
        names = re.findall(rb"\0(/[^\0]+/%b)(?=\0)" % re.escape(NAME.encode()), cache)
        yield from (os.fsdecode(name) for name in names if not re.search(rb"i386|lib32", name))
    if root == Path("/"):
        folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        yield from (f"{folder}/{NAME}" for folder in folders if folder.startswith("/"))


def _resolve(root: Path, name: str) -> Path | None:
    """Follows links as if `root` were /, since an absolute one would lead out of it."""
    done: list[str] = []
    pending, links = name.split("/"), 0
    while pending:
        part = pending.pop(0)
        if part == "..":
            done = done[:-1]
        elif part not in ("", "."):
            path = root.joinpath(*done, part)
            if not os.path.islink(path):
                done.append(part)
                continue
            if (links := links + 1) > _LINK_LIMIT:
                return None
            target = os.readlink(path)
            done, pending = [] if target.startswith("/") else done, target.split("/") + pending
    return root.joinpath(*done)
