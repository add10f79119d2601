"""Installs a CUDA wheel of PyTorch without NVIDIA's gigabytes, on first use."""

import os
import re
import subprocess
import sys
from importlib.metadata import distributions

from packaging.requirements import Requirement

from support.paths import CACHE, one_at_a_time

DEFAULT_RELEASE = "2.14.1"
_FOR_THE_GPU = re.compile(r"nvidia-|cuda-|(pytorch-)?triton")


def _install(folder, *arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    quiet = ("--no-compile", "--no-warn-conflicts", "--root-user-action=ignore")
    subprocess.run([*pip, *quiet, "--target", folder, *arguments], check=True)


def requirements(folder):
    [torch] = distributions(name="torch", path=[str(folder)])
    listed = map(Requirement, torch.requires)
    return [r for r in listed if not r.marker or r.marker.evaluate({"extra": ""})]


def cuda_wheel(release=DEFAULT_RELEASE):
    """The folder to put on PYTHONPATH."""
    folder = CACHE / f"torch-cuda-{release}"
    with one_at_a_time(folder):
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}.{os.getpid()}")
            _install(partial, "--no-deps", f"torch==={release}")  # === refuses a "+cpu" build.
            wanted = [r for r in requirements(partial) if not _FOR_THE_GPU.match(r.name)]
            _install(partial, *(f"{r.name}{r.specifier}" for r in wanted))
            partial.rename(folder)
    return folder


if __name__ == "__main__":  # Says whether it is installed.
    sys.exit(not (CACHE / f"torch-cuda-{DEFAULT_RELEASE}").exists())
