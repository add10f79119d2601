"""Builds what a wheel needs and git does not hold: BPF objects, the CUPTI library, gRPC code.

Hatch runs this for every wheel and editable install. `python hatch_build.py` does the same in a
checkout, after a change to a C source, a header or the .proto.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
AGENT = ROOT / "node_agent" / "gpusleuth_agent"
PROTO = ROOT / "core" / "gpusleuth_core" / "features.proto"
KERNELS = AGENT / "collectors" / "gpu" / "kernels"
# BPF is portable but the registers it reads are not, so each wheel carries both.
MACHINES = ("x86_64", "aarch64")


def _is_current(output: Path, inputs: list[Path]) -> bool:
    return output.exists() and all(output.stat().st_mtime > i.stat().st_mtime for i in inputs)


def compile_bpf(source: Path, machine: str) -> None:
    output = source.with_name(source.name.replace(".bpf.c", f".{machine}.bpf.o"))
    if _is_current(output, [source, *AGENT.rglob("*.h")]):
        return
    partial = output.with_suffix(f".{os.getpid()}.bpf.o")
    flags = ["-target", "bpfel-freestanding", "-mcpu=v3", "-O2", "-g", "-fno-sanitize=all"]
    flags += ["-Wall", "-Werror", f"-DMACHINE_{machine}"]
    flags += [f"-I{AGENT / 'bpf'}", f"-ffile-prefix-map={ROOT}=."]
    command = [sys.executable, "-m", "ziglang", "cc", *flags, "-c", source, "-o", partial]
    subprocess.run(command, check=True, cwd=ROOT)
    partial.replace(output)


def compile_cupti_library(machine: str) -> None:
    output = KERNELS / f"libgpusleuth_kernels.{machine}.so"
    if _is_current(output, list(KERNELS.glob("library/*"))):
        return
    partial = output.with_name(f"partial.{os.getpid()}.so")
    # It is loaded into the job's image, whose C library may be as old as any that CUDA runs on.
    flags = ["-target", f"{machine}-linux-gnu.2.17", "-O2", "-s", "-fno-sanitize=all"]
    flags += ["-Wall", "-Werror", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete"]
    sources = sorted(KERNELS.glob("library/*.c"))
    command = [sys.executable, "-m", "ziglang", "cc", *flags, *sources, "-o", partial]
    subprocess.run(command, check=True, cwd=ROOT)
    partial.replace(output)


def compile_proto() -> None:
    if _is_current(PROTO.with_name("features_pb2.py"), [PROTO]):
        return
    outputs = [f"--{kind}_out=." for kind in ("python", "pyi")]
    source = PROTO.relative_to(ROOT / "core")
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, source]
    subprocess.run(command, check=True, cwd=ROOT / "core")


def build(sources: list[Path]) -> None:
    compile_proto()
    for source in sources or [*sorted(AGENT.rglob("*.bpf.c")), KERNELS]:
        for machine in MACHINES:
            if source.is_relative_to(KERNELS):
                compile_cupti_library(machine)
            else:
                compile_bpf(source, machine)


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "wheel":
            build([])
            build_data["artifacts"].append("libgpusleuth_kernels.*.so")


if __name__ == "__main__":
    build([Path(name).resolve() for name in sys.argv[1:]])
