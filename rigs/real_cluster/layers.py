"""Unpacks the images' layers natively, which would take a guest ten minutes.

`adopt-layers` hands them to containerd at boot. A node still pulls every image from the registry,
but, as always, fetches only the layers that it lacks: here the last one of gpusleuth's.
"""

import hashlib
import json
import os
import stat
import subprocess
from pathlib import Path
from typing import NamedTuple

from real_cluster.images import LAYOUTS


class Layer(NamedTuple):
    chain_id: str  # As the OCI image specification defines it; containerd's name for the layer.
    parent: str
    archive: Path


def layers_of(repository):
    parent = ""
    for layer in json.loads((LAYOUTS / repository / "manifest.json").read_text())["layers"]:
        digest = layer["digest"]  # Uncompressed, so also its diff id.
        chained = hashlib.sha256(f"{parent} {digest}".encode()).hexdigest()
        chain_id = f"sha256:{chained}" if parent else digest
        yield Layer(chain_id, parent, LAYOUTS / repository / digest.removeprefix("sha256:"))
        parent = chain_id


def lasting_layers():
    """Parents first. They do not change with gpusleuth's code, so the disk is seldom made again."""
    layers = [*list(layers_of("gpusleuth"))[:-1], *layers_of("released")]
    layers += [*layers_of("library/redis"), *layers_of("valkey/valkey")]
    return list({layer.chain_id: layer for layer in layers}.values())


def unpack(layers, folder):
    for number, layer in enumerate(layers):
        files = folder / str(number)
        files.mkdir(parents=True)
        subprocess.run(["tar", "--numeric-owner", "-xf", layer.archive, "-C", files], check=True)
        for mark in list(files.rglob(".wh.*")):
            mark.unlink()
            if mark.name == ".wh..wh..opq":
                os.setxattr(mark.parent, "trusted.overlay.opaque", b"y")
            else:
                os.mknod(mark.with_name(mark.name.removeprefix(".wh.")), stat.S_IFCHR)
    lines = (f"{number} {layer.chain_id} {layer.parent}\n" for number, layer in enumerate(layers))
    (folder / "list").write_text("".join(lines))
