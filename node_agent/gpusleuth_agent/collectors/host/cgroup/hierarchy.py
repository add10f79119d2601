"""Finds a process's cgroup among the node's files, whatever made it and however it is named."""

import glob
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpusleuth_agent.discovery import procfs

_DEEPEST_NAMESPACE = 6


class Place(NamedTuple):
    folders: tuple[Path, ...]  # The cgroup, then its ancestors.
    is_v2: bool


def _holds(folder: Path, pid: int) -> bool:
    with suppress(OSError):
        return b"%d" % pid in (folder / "cgroup.procs").read_bytes().split()
    return False


class Hierarchy:
    """One controller's tree."""

    def __init__(self, mounts: Path, controller: str) -> None:
        self._mounts, self._controller = mounts, controller.encode()
        self._is_v2_only = (mounts / "cgroup.controllers").exists()
        self._bases: dict[int, Path] = {}

    def find(self, pid: int, membership: bytes) -> Place | None:
        """`membership` is what /proc/PID/cgroup holds."""
        rows = [line.split(b":", 2) for line in membership.splitlines()]
        paths = {name: row[2] for row in rows if len(row) == 3 for name in row[1].split(b",")}
        is_v2 = self._is_v2_only or self._controller not in paths
        if (path := paths.get(b"" if is_v2 else self._controller)) is None:
            return None
        name = "" if self._is_v2_only else "unified" if is_v2 else self._controller.decode()
        root = self._mounts / name
        folder = self._search(root, path.decode(errors="surrogateescape"), pid)
        if folder is None:
            return None
        # A container that mounts its own tree has its own limits at the root, so keep that too.
        lineage = (folder, *folder.parents)
        return Place(lineage[: lineage.index(root) + 1], is_v2)

    def _search(self, root: Path, path: str, pid: int) -> Path | None:
        """The kernel spells the path from the agent's cgroup namespace, as in /../../pod/app.

        Nothing says where that namespace starts, so look for the folder that lists the process.
        What is found serves every later path that climbs as far.
        """
        parts = [part for part in path.split("/") if part]
        climbs, rest = parts.count(".."), [part for part in parts if part != ".."]
        known = self._bases.get(climbs, root)
        if _holds(folder := known.joinpath(*rest), pid):
            return folder
        for depth in range(_DEEPEST_NAMESPACE + 1) if procfs.stat(pid) else ():
            for name in glob.iglob("*/" * depth, root_dir=root) if depth else [""]:
                if _holds(folder := root.joinpath(name, *rest), pid):
                    self._bases[climbs] = root / name
                    return folder
        return None
