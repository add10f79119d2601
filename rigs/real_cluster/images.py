"""Builds the images with buildah, from a base that is bootstrapped from Debian's packages."""

import os
import shutil
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.paths import CACHE, ROOT
from support.released import released_source
from support.servers import program

BUILT = CACHE / "real-cluster"
LAYOUTS = BUILT / "layouts"
_BASE = "localhost/debian:bookworm"
_HERE = Path(__file__).parent


def buildah(*arguments):
    storage = ["--root", BUILT / "storage", "--runroot", BUILT / "run"]
    command = ["buildah", *storage, "--storage-driver", "overlay", *arguments]
    (BUILT / "tmp").mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, "TMPDIR": str(BUILT / "tmp"), "BUILDAH_ISOLATION": "chroot"}
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    with (BUILT / "buildah.log").open("a") as log:
        log.write(result.stdout)
    assert result.returncode == 0, f"buildah {arguments[0]} failed:\n{result.stdout[-3000:]}"
    return result.stdout.strip()


@contextmanager
def container(image):
    name = buildah("from", "--pull-never", image).splitlines()[-1]
    try:
        yield name
    finally:
        buildah("rm", name)


def _bootstrap_base():
    if _BASE in buildah("images", "--format", "{{.Name}}:{{.Tag}}"):
        return
    archive = BUILT / "debian.tar"
    if not archive.exists():
        rules = [f"path-exclude=/usr/share/{folder}/*" for folder in ("doc", "locale", "man")]
        rules.append("path-include=/usr/share/doc/*/copyright")
        options = ["--quiet", "--variant=minbase", *(f"--dpkgopt={rule}" for rule in rules)]
        subprocess.run(["mmdebstrap", *options, "bookworm", BUILT / "partial.tar"], check=True)
        (BUILT / "partial.tar").replace(archive)
    with container("scratch") as name:
        buildah("add", name, archive, "/")
        buildah("commit", name, _BASE)
    archive.unlink()


def _build(name, file, target=None):
    """Returns the image's id."""
    _bootstrap_base()
    options = ["--layers", "--pull-never", "--network", "host", "--build-arg", f"BASE={_BASE}"]
    options += ["--tag", name, "--file", file, "--iidfile", BUILT / "image-id"]
    if target:
        options += ["--target", target]
    if bundle := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        options += ["--secret", f"id=certificates,src={bundle}"]
    if index := os.environ.get("PIP_INDEX_URL"):
        options += ["--build-arg", f"PIP_INDEX_URL={index}"]
    buildah("build", *options, file.parent)
    return (BUILT / "image-id").read_text().removeprefix("sha256:")


def _publish(repository, image):
    """Where the registry finds it. Uncompressed, because a guest inflates slowly."""
    stamp = LAYOUTS / repository / "image-id"
    if stamp.exists() and stamp.read_text() == image:
        return
    shutil.rmtree(stamp.parent, ignore_errors=True)
    stamp.parent.mkdir(parents=True)
    options = ["--quiet", "--format", "oci", "--disable-compression"]
    buildah("push", *options, image, f"dir:{stamp.parent}")
    stamp.write_text(image)


def node_image():
    return _build("node", _HERE / "Containerfile", "node")


def publish_helpers():
    _publish("library/busybox", _build("busybox", _HERE / "Containerfile", "busybox"))
    _publish("library/redis", _build("redis", _HERE / "Containerfile", "redis"))
    _publish("valkey/valkey", _valkey_image())


def _valkey_image():
    """Debian 12 has no Valkey, so conda-forge's build stands in for its official image."""
    server, name = program("valkey-server"), "localhost/valkey:latest"
    if name not in buildah("images", "--format", "{{.Name}}:{{.Tag}}"):
        with container(_BASE) as working:
            buildah("copy", working, server, "/usr/local/bin/")
            buildah("copy", working, server.parents[1] / "lib/*.so*", "/usr/local/lib/")
            buildah("commit", working, name)
    return buildah("images", "--quiet", "--no-trunc", name).removeprefix("sha256:")


def publish_gpusleuth():
    # The job's image is the Dockerfile's first stage, so a node pulls those layers once.
    _publish("python", _build("python", ROOT / "Dockerfile", "python"))
    _publish("gpusleuth", _build("gpusleuth", ROOT / "Dockerfile"))
    _publish("released", _build("released", released_source() / "Dockerfile"))
