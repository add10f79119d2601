"""The package works away from the checkout, with its BPF objects inside."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.paths import ROOT

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed]


def check(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they now are, with nothing that a build has left."""
    folder = tmp_path_factory.mktemp("repository")
    for name in check("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Test")):
        check("git", *command, cwd=folder)
    return folder


def assert_works(requirement, folder, *, with_dependencies=False):
    check(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    only = () if with_dependencies else ("--no-deps",)
    check(sys.executable, "-m", "pip", "--python", python, "install", "-q", *only, requirement)
    [packages] = (folder / "venv").glob("lib/*/site-packages")
    if not with_dependencies:  # This adds their folder, but not the checkout that it points to.
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = "import gpusleuth_agent; print(gpusleuth_agent.__file__)"
    assert Path(check(python, "-c", where, cwd=folder)).is_relative_to(packages)

    command = python.with_name("gpusleuth")
    report = json.loads(check(command, "doctor", "-o", "json", cwd=folder))
    states = {collector["name"]: collector["state"] for collector in report["collectors"]}
    assert states["steps"] == states["scheduler"] == "working"
    assert [c for c in report["collectors"] if "failed to start" in c["reason"]] == []
    recording = packages / "gpusleuth_cli" / "demo" / "demo.rec"
    [finding] = json.loads(check(command, "replay", recording, "-o", "json", cwd=folder))[
        "findings"
    ]
    assert finding["status"]["cause"] == "CPUInterference"


@pytest.mark.parametrize(
    "fetches_dependencies", [False, pytest.param(True, marks=pytest.mark.long)]
)
def test_a_wheel(repository, tmp_path, fetches_dependencies):
    check(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    sources = [name.removesuffix(".bpf.c") for name in names if name.endswith(".bpf.c")]
    objects = {f"{source}.{cpu}.bpf.o" for source in sources for cpu in ("x86_64", "aarch64")}
    assert objects and objects <= set(names)
    assert_works(wheel, tmp_path, with_dependencies=fetches_dependencies)


def test_pip_from_a_git_url(repository, tmp_path):
    assert_works(f"git+{repository.as_uri()}", tmp_path)
