"""Makes the guests' two disks. Both are shared by all guests, whose writes go to a snapshot."""

import importlib.util
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from real_cluster.images import BUILT, buildah, container, node_image
from real_cluster.layers import lasting_layers, unpack
from real_cluster.programs import NODE_PACKAGES, node_program

KERNEL, INITRAMFS = BUILT / "vmlinuz", BUILT / "initramfs"
ROOT_DISK, HOST_DISK = BUILT / "root.ext4", BUILT / "host.ext4"
# PyTorch and what it imports.
_MODULES = "torch torchgen functorch filelock fsspec jinja2 markupsafe mpmath networkx sympy"
_MODULES += " typing_extensions"


def _holds(disk, contents):
    stamp = disk.with_suffix(".contents")
    return disk.exists() and stamp.exists() and stamp.read_text() == contents


def _make(disk, folder, size, contents):
    disk.with_suffix(".contents").unlink(missing_ok=True)
    disk.unlink(missing_ok=True)
    # Zeroing the inode tables and keeping a journal would be the guest's work.
    options = ["-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum", "-E", "lazy_itable_init=0"]
    subprocess.run(["mke2fs", *options, "-d", folder, disk, size], check=True)
    disk.with_suffix(".contents").write_text(contents)


def make_root_disk():
    """After the images are published."""
    image, layers = node_image(), lasting_layers()
    contents = repr([image, *(layer.chain_id for layer in layers)])
    if _holds(ROOT_DISK, contents):
        return
    root = BUILT / "root"
    shutil.rmtree(root, ignore_errors=True)
    # A copy, because no layer's whiteouts can be made in the container's overlay.
    with container(image) as name:
        subprocess.run(["cp", "--archive", buildah("mount", name), root], check=True)
    for file in (KERNEL, INITRAMFS):
        shutil.copy(root / "boot" / file.name, file)
    unpack(layers, root / "var/lib/layers")
    _make(ROOT_DISK, root, "12G", contents)
    shutil.rmtree(root)


def make_host_disk():
    """/opt/host: the kubelet, kube-proxy, and this environment's PyTorch for the job's pods."""
    assert sys.version_info[:2] == (3, 11), "the pods have Debian 12's Python: use 3.11 for .venv"
    contents = repr((NODE_PACKAGES, version("torch"), _MODULES))
    if _holds(HOST_DISK, contents):
        return
    folder = BUILT / "host"
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("bin", "python"):
        (folder / name).mkdir(parents=True)
    for name in ("kubelet", "kube-proxy"):
        shutil.copy(node_program(name), folder / "bin")
    for name in _MODULES.split():
        origin = Path(importlib.util.find_spec(name).origin)
        source = origin.parent if origin.name == "__init__.py" else origin
        subprocess.run(["cp", "--archive", "--link", source, folder / "python"], check=True)
    _make(HOST_DISK, folder, "8G", contents)
    shutil.rmtree(folder)
