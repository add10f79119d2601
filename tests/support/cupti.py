"""Builds the stand-in for libcupti, writes its scripts, and starts jobs that load it."""

import json
import re
from contextlib import contextmanager
from functools import cache, partial
from itertools import count

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from support.children import child, job_python
from support.kernel_windows import INJECTED
from support.native import compile_c, vendor_file
from support.paths import ROOT
from support.waiting import eventually
from virtual_gpu.libraries import CUPTI_13, cuda_flags

CUPTI_12 = "nvidia-cuda-cupti-cu12==12.4.127"
SOURCES = ROOT / "rigs" / "standins" / "cupti"
COPY, MEMSET, RUNTIME, KERNEL = 1, 2, 5, 10
_KINDS = {"kernel": KERNEL, "memcpy": COPY, "memset": MEMSET, "runtime": RUNTIME, "driver": 4}
_WORDS = {"HtoD": 1, "DtoH": 2, "DtoD": 8, "Pageable": 1, "Pinned": 2, "Device": 3}
_SERIALS = count(1)
_JOB = """
import ctypes, json, os, sys
ctypes.CDLL("libstdc++.so.6")
driver, *others = map(ctypes.CDLL, sys.argv[1:])
cupti, profiler = [*others, None, None][:2]
variable = lambda name: ctypes.c_int.in_dll(cupti, f"standin_{name}")
def play(path):
    (ctypes.c_char * 4096).in_dll(cupti, "standin_script").value = path.encode()
print(driver.cuInit(0))
for line in sys.stdin:
    print(json.dumps(eval(line)))
"""


@cache
def flags(release):
    return [*cuda_flags(), f"-isystem{vendor_file(release, 'cupti.h').parent}"]


def library(name, source, *more, release=CUPTI_13):
    options = *flags(release), "-shared", f"-Wl,-soname,{name}", *more
    return compile_c(name, [SOURCES / source], *options)


@cache
def libraries(release=CUPTI_13, linking="now"):
    """The driver, CUPTI, and a profiler that is linked to it."""
    build = partial(library, release=release)
    cupti = build("libcupti.so.13", "cupti.c")
    profiler = build("libprofiler.so", "profiler.c", cupti, f"-Wl,-z,relro,-z,{linking}")
    return build("libcuda.so.1", "driver.c"), cupti, profiler


class Job:
    def __init__(self, process, pid):
        self.process, self.pid, self.mailbox = process, pid, mailbox.find(pid)

    def __call__(self, expression):
        return json.loads(self.process.ask(expression))

    def play(self, script):
        self(f"play({str(script)!r})")

    def request(self, seconds=0.0, with_origins=False):
        self._serial = next(_SERIALS)
        assert mailbox.request(self.mailbox, self._serial, seconds, with_origins) is None

    def answer(self):
        return eventually(lambda: mailbox.answer(self.mailbox, self._serial), "an answer", 20, 0.02)

    def window(self, script=None):
        if script:
            self.play(script)
        self.request()
        return self.answer()

    def open_window(self, seconds=10, with_origins=False):
        self.request(seconds, with_origins)
        eventually(lambda: self("cupti.standin_enabled()") >> KERNEL & 1, "a window to open")


@contextmanager
def injected_job(loaded=None, prefix=(), find_pid=lambda process: process.pid, python=None):
    command = *prefix, python or job_python(), "-c", _JOB, *(loaded or libraries())
    with child(*command, env=INJECTED) as process:
        assert process.hear() == "0"
        yield Job(process, find_pid(process))


def line(kind, name, start, duration, lane, correlation, *numbers):
    """Times are microseconds. The numbers are a kernel's launch, or a copy's size and kinds."""
    times = round(1000 * start), round(1000 * (start + duration))
    return " ".join(map(str, (kind, *times, lane, correlation, *(*numbers, *[0] * 8)[:8], name)))


def write_script(path, lines):
    path.write_text("".join(f"{each}\n" for each in lines))
    return path


def trace_lines(document):
    """A profiler trace's device work and calls, which is all that CUPTI knows of it."""
    events = [
        (kind, event)
        for event in document["traceEvents"]
        if (kind := _KINDS.get(event.get("cat", "").lower().rpartition("_")[2]))
        and event["ph"] == "X"
    ]
    origin, threads = min(event["ts"] for _, event in events), {}
    for kind, event in sorted(events, key=lambda pair: pair[1]["ts"]):
        args, name = event["args"], event["name"]
        lane, numbers = args.get("stream"), [args.get("bytes", 0)]
        if kind == KERNEL:
            registers, shared = args["registers per thread"], args["shared memory"]
            numbers = [*args["grid"], *args["block"], registers, shared]
        elif kind == COPY:
            numbers += [_WORDS[word] for word in re.findall(r"\w+", name)[1:]]
        elif kind != MEMSET:
            lane, name = threads.setdefault(event["tid"], 1 + len(threads)), f"{name}_v7000"
        start = event["ts"] - origin
        yield line(kind, name, start, event["dur"], lane, args["correlation"], *numbers)
