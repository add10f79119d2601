"""The probes on NVIDIA's own libraries. With no device most calls fail, but each is seen."""

import asyncio
import re
from contextlib import closing, contextmanager

import pytest

from gpusleuth_agent.collectors.comms.nccl import functions as nccl
from gpusleuth_agent.collectors.comms.nccl.builds import Build, build_in
from gpusleuth_agent.collectors.gpu.cuda import errors
from gpusleuth_agent.collectors.gpu.cuda import functions as cuda
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_core.ras import IN_PROGRESS
from gpusleuth_core.signals import cuda as cuda_signals
from gpusleuth_core.signals import nccl as nccl_signals
from support.cuda_standins import cuda_rank, hands_out_exported
from support.light_rank import run
from support.namespaces import network_namespace
from support.native import vendor_file
from support.observing import observe
from support.paths import CACHE
from virtual_gpu.libraries import CUDA_12, CUDA_13, NCCL_13

RUNTIME = [function for function in cuda.FUNCTIONS if function.is_runtime]
DRIVER = [function for function in cuda.FUNCTIONS if not function.is_runtime]
# Groups, and the signals that count their calls.
COUNTED = {
    ("launches",): [cuda_signals.LAUNCHES],
    ("graphs",): [cuda_signals.GRAPH_LAUNCHES],
    ("waits",): [cuda_signals.SYNCS],
    ("copies",): [cuda_signals.COPIES],
    ("polls",): [cuda_signals.POLLS],
    ("memory", "pools"): [cuda_signals.ALLOCATIONS, cuda_signals.FREES],
}


def real_driver(version):
    """The user-space driver that NVIDIA ships for forward compatibility."""
    from rattler import Gateway, VirtualPackage, install, solve

    async def fetch():
        gateway = Gateway(cache_dir=CACHE / "conda" / "index")
        wanted, system = [f"cuda-compat =={version}"], VirtualPackage.detect()
        records = await solve(["conda-forge"], wanted, gateway=gateway, virtual_packages=system)
        await install(records, prefix, cache_dir=CACHE / "conda" / "packages", show_progress=False)

    prefix = CACHE / f"cuda-compat-{version}"
    if not any(prefix.rglob("libcuda.so.1")):
        asyncio.run(fetch())
    return next(prefix.rglob("libcuda.so.1"))


@contextmanager
def probed(library, collector, groups):
    """Yields a rank with no device and no network, its observation, and the symbols probed."""
    with (
        network_namespace() as network,
        cuda_rank(library, prefix=(*network.prefix, "env", "CUDA_VISIBLE_DEVICES=")) as rank,
        observe(rank.pid, only=[collector]) as seen,
    ):
        seen.wait_attached(rank.pid, *groups)
        uprobes, process = seen.agent.node.uprobes, seen.process(rank.pid)
        yield rank, seen, {p.symbol for g in uprobes.groups for p in uprobes.found(g, process)}
        assert seen.status(collector).state == "working"


def check_cuda_library(library, functions, absent=()):
    functions = [function for function in functions if function.symbol not in absent]
    with probed(library, "cuda", [f"cuda.{part.name}" for part in cuda.PARTS]) as (
        rank,
        seen,
        found,
    ):
        assert found == {function.symbol for function in functions}
        lookups = [function for function in functions if function.tally is cuda.Tally.LOOKUP]
        for function in set(functions) - set(lookups):
            run(rank, f"call({function.symbol!r}, *[zeros() for _ in range(11)])")
        seen.wait_windows()
        for code, function in enumerate(lookups, 700):
            run(rank, f"call({function.symbol!r}, {code}, zeros())")
        seen.wait_windows()
        assert len(seen.events(cuda_signals.ERROR_LOOKED_UP, rank.pid)) == len(lookups)

    for parts, counted in COUNTED.items():
        made = sum(f in functions for p in cuda.PARTS if p.name in parts for f in p.functions)
        assert sum(seen.total(signal, rank.pid) for signal in counted) == made, parts
    assert seen.events(cuda_signals.ERROR, rank.pid)


@pytest.mark.ebpf
@pytest.mark.untimed
@pytest.mark.parametrize("wheel", [CUDA_12, CUDA_13])
def test_every_runtime_probe_fires_on_the_real_runtime(wheel):
    check_cuda_library(vendor_file(wheel, "libcudart.so.1?"), RUNTIME)


@pytest.mark.ebpf
@pytest.mark.untimed
@pytest.mark.long
@pytest.mark.parametrize(
    ("version", "absent"), [("12.9.1", ["cuCtxSynchronize_v2"]), ("13.2.0", [])]
)
def test_every_driver_probe_fires_on_the_real_driver(version, absent):
    check_cuda_library(real_driver(version), DRIVER, absent)


@pytest.mark.long
@pytest.mark.parametrize("version", ["12.9.1", "13.2.0"])
def test_the_real_driver_hands_runtimes_the_functions_that_are_probed(version):
    with cuda_rank(real_driver(version)) as rank:
        for function in DRIVER:
            if function.symbol != "cuCtxSynchronize_v2" or version > "13":
                assert hands_out_exported(rank, function.symbol), function.symbol


def test_every_driver_function_is_in_the_header():
    words = set(re.findall(r"\w+", vendor_file(CUDA_13, "cuda.h").read_text()))
    assert {re.sub(r"_pt(sz|ds)$", "", function.symbol) for function in DRIVER} <= words


def enumeration(wheel, header):
    text = vendor_file(wheel, header).read_text()
    return {name: int(value) for name, value in re.findall(r"(\w+) *= *(\d+)\b", text)}


def test_codes_and_sizes_agree_with_the_headers():
    runtime, header = enumeration(CUDA_13, "driver_types.h"), enumeration(NCCL_13, "nccl.h")
    assert {runtime[name]: name for name in errors.NAMES.values()} == errors.NAMES
    assert {header[name]: name for name in nccl.ERROR_NAMES.values()} == nccl.ERROR_NAMES
    assert header["ncclInProgress"] == IN_PROGRESS
    types = (re.fullmatch(r"nccl(?:Int|Uint|Float|Bfloat)(\d+)(e\dm\d)?", name) for name in header)
    assert {header[t[0]]: int(t[1]) // 8 for t in types if t} == dict(enumerate(nccl.ELEMENT_BYTES))
    assert header["ncclNumTypes"] == len(nccl.ELEMENT_BYTES)


# What came after NCCL 2.29, and after 2.21.
NEWEST = r"nccl(?!Comm)\w+Config"
NEWER = rf"{NEWEST}|ncclAlltoAll|ncclGather|ncclScatter|\w+(SimulateEnd|Scalable|Shrink|Grow)"


@pytest.mark.ebpf
@pytest.mark.untimed
@pytest.mark.parametrize(
    ("wheel", "absent", "rank_offset"),
    [
        # The offsets of the two older ones are from their debugging information.
        (NCCL_13, "", 0x120F28),
        pytest.param("nvidia-nccl-cu12==2.29.7", NEWEST, 0x1206D8, marks=pytest.mark.long),
        pytest.param("nvidia-nccl-cu12==2.21.5", NEWER, 0x34E0, marks=pytest.mark.long),
    ],
    ids=["CUDA 13", "CUDA 12", "CUDA 12, old"],
)
def test_every_nccl_probe_fires_on_the_real_library(wheel, absent, rank_offset):
    library = vendor_file(wheel, "libnccl.so.2")
    major, minor, patch = map(int, wheel.partition("==")[2].split("."))
    with closing(ElfFile(str(library))) as file:
        assert build_in(file) == Build(major * 10000 + minor * 100 + patch, rank_offset)
    functions = [f for f in nccl.FUNCTIONS if not re.fullmatch(absent, f.symbol)]
    collectives = [function for function in functions if function.operation]
    constructors = [
        f.symbol for f in functions if nccl.Kind.INIT_RANK <= f.kind < nccl.Kind.DESTROY
    ]

    groups = ["nccl.calls", "nccl.communicators", "nccl.errors", "nccl.async_errors"]
    with probed(library, "nccl", groups) as (rank, seen, found):
        assert found == {function.symbol for function in functions}
        for symbol in constructors:
            run(rank, f"call({symbol!r}, zeros(), *[0] * 21)")
        seen.wait_windows()
        refused = {event.subject for event in seen.events(nccl_signals.ERROR, rank.pid)}
        for function in collectives:
            run(rank, f"call({function.symbol!r}, *{[0] * function.count_at}, 3, 7, *[0] * 6)")
        run(
            rank,
            "call('ncclGroupStart'), call('ncclBcast', 0, 3, 7, 0, 0, 0), call('ncclGroupEnd')",
        )
        run(rank, "call('ncclCommAbort', 0)")
        seen.wait_windows()
        run(rank, "call('ncclCommGetAsyncError', 0, zeros()), call('ncclGetErrorString', 6)")
        seen.wait_windows()

    assert refused == set(constructors)
    assert [(c.operation, c.bytes, c.error, c.group) for c in seen.collectives()] == [
        *((function.operation, 12, 4, 0) for function in collectives),
        ("broadcast", 12, 4, 1),
    ]
    assert len(seen.events(nccl_signals.ABORT, rank.pid)) == 1
    assert seen.events(nccl_signals.ERROR, rank.pid, "ncclCommGetAsyncError")
    assert seen.events(nccl_signals.ERROR_LOOKED_UP, rank.pid)[-1].details["code"] == "6"
