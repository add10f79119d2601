"""Tries probes on a throwaway child before any job gets them.

From Linux 6.11 until a later fix, a return probe killed any process under a container's seccomp
filter. Distributions backport both the bug and the fix, so only trying can tell. The trial also
times a hit, which varies several-fold between processors and hypervisors.
"""

import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from gpusleuth_agent.bpf.kernel import Kernel
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.runtime.health import Unavailable
from gpusleuth_agent.uprobes import links, trial_child
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_agent.uprobes.gates import Gate
from gpusleuth_agent.uprobes.groups import At, Probe
from gpusleuth_agent.uprobes.sites import find_sites


class Trial(NamedTuple):
    hit_seconds: float  # For an instruction that the kernel must single-step: the dearest kind.
    return_probes_safe: bool


def _time_a_call(child: "subprocess.Popen[bytes]") -> float | None:
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(b"\n")
    answer = child.stdout.readline()
    return float(answer) if answer else None


def _time_with_probe(kernel: Kernel, child: "subprocess.Popen[bytes]", at: At) -> float | None:
    libraries = procfs.mapped_files(child.pid)
    with ExitStack() as undo:
        for library in (f for f in libraries if f.name.startswith(("libc.", "libc-", "ld-musl"))):
            file = undo.enter_context(closing(ElfFile(library.handle)))
            sites = find_sites(file, [Probe("on_trial", "getppid", at)])
            for detach in links.attach(
                kernel.shared,
                sites,
                path=file.path,
                pid=child.pid,
                group=0,
                multi=kernel.multi_uprobes,
            ):
                undo.callback(detach)
        gate = Gate(kernel, child.pid, 0)
        undo.callback(gate.remove)
        gate.open(1)
        seconds = _time_a_call(child)
        return seconds if gate.counts().hits else None


def run_trial(kernel: Kernel) -> Trial:
    command = [sys.executable, "-I", "-S", trial_child.__file__]
    remedy = "use a kernel built with CONFIG_UPROBE_EVENTS=y, and run as root"
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    try:
        with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=quiet) as child:
            plain = _time_a_call(child)
            probed = _time_with_probe(kernel, child, At.ENTRY)
            if plain is None or probed is None:
                raise Unavailable("A trial uprobe did not fire", remedy)
            safe = _time_with_probe(kernel, child, At.RETURN) is not None
    except OSError as error:
        raise Unavailable(
            f"A trial uprobe could not be attached ({error.strerror})", remedy
        ) from error
    return Trial(max(probed - plain, 1e-7), safe)
