"""The NCCL collector on two real ranks. They share one GPU by claiming to be on different hosts."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path

import pytest

from gpusleuth_agent.collectors.comms.nccl.builds import build_in
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_core.signals import cuda as cuda_signals
from support.cuda_standins import cuda_rank, on_each
from support.light_rank import run
from support.namespaces import network_namespace
from support.observing import observe
from support.ras import ask
from support.waiting import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(40)]

REDUCE = "call('ncclAllReduce', 'buffer', 'buffer', 1024, 7, 0, {!r}, 0)"
WAIT = "call('cudaStreamSynchronize', 0)"
SPLIT = "call('ncclCommSplit', 'world', 0, 1 - RANK, '&reversed', 0)"


def installed(name):
    in_wheels = (file for folder in sys.path for file in Path(folder).glob(f"nvidia/*/lib/{name}"))
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    others = (file for folder in folders for file in Path(folder).glob(name))
    return next(chain(in_wheels, others), None) or pytest.skip(f"there is no {name}")


@contextmanager
def two_ranks(namespace=None):
    """RAS is on only in a network namespace of the test's own."""
    libraries = (installed("libcudart.so.1?"), installed("libnccl.so.2"))
    prefix = (
        *(namespace.prefix if namespace else ()),
        "env",
        f"NCCL_RAS_ENABLE={bool(namespace):d}",
    )
    prefix += ("NCCL_SOCKET_IFNAME=lo", "NCCL_NET=Socket", "NCCL_DEBUG_FILE=/dev/stderr")
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(cuda_rank(*libraries, prefix=(*prefix, f"NCCL_HOSTID=host-{n}")))
            for n in range(2)
        ]
        on_each(ranks, "call('cudaMalloc', '&buffer', 1 << 20)")
        yield ranks


def make_world(ranks):
    text = run(ranks[0], "new_id()")
    on_each(ranks, f"call('ncclCommInitRank', '&world', 2, unique_id({text!r}), RANK)")


def installed_build():
    with closing(ElfFile(str(installed("libnccl.so.2")))) as file:
        return build_in(file)


def test_version_rank_and_size_are_where_the_librarys_code_says():
    build = installed_build()
    with two_ranks() as ranks:
        make_world(ranks)
        on_each(ranks, SPLIT)
        on_each(ranks, "call('ncclGetVersion', '&version') or kept['version'].value", build.version)
        for name, places in (("world", [[0, 2], [1, 2]]), ("reversed", [[1, 2], [0, 2]])):
            read = f"(c_int * 2).from_address(kept[{name!r}].value + {build.rank_offset})[:]"
            assert on_each(ranks, read, wanted=None) == places


@pytest.mark.not_virtual("it has no RAS")
def test_ras_names_the_rank_that_is_behind():
    tools = all(map(shutil.which, ("unshare", "nsenter")))
    if not tools or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("this machine cannot make a network namespace")
    if installed_build().version < 22400:
        pytest.skip("this NCCL has no RAS")
    with network_namespace() as namespace, two_ranks(namespace) as ranks:
        make_world(ranks)
        on_each(ranks, f"{REDUCE.format('world')} or {WAIT}")
        run(ranks[0], REDUCE.format("world"))
        # `ask` claims a safe version. With no member missing, every release can be asked.
        for as_json in (True, False):
            [problem] = eventually(
                lambda form=as_json: ask(ranks[0], ranks, as_json=form).problems, "a problem", 10
            )
            assert (problem.problem, problem.size, problem.ranks) == ("behind", 2, [1])
        run(ranks[1], REDUCE.format("world"))
        on_each(ranks, WAIT)


@pytest.mark.ebpf
def test_collectives_match_across_ranks_and_a_late_peer_shows_as_a_wait():
    with (
        two_ranks() as ranks,
        observe(
            *(rank.pid for rank in ranks), only=["cuda", "nccl"], disabled=frozenset({"nccl.ras"})
        ) as seen,
    ):
        early, late = ranks
        for rank in ranks:
            seen.wait_attached(rank.pid, "nccl.calls", "nccl.communicators", "cuda.waits")
        seen.wait_windows()  # For where the library keeps a communicator's rank.
        make_world(ranks)
        on_each(ranks, SPLIT)
        on_each(
            ranks, f"{REDUCE.format('world')} or {WAIT} or {REDUCE.format('reversed')} or {WAIT}"
        )
        exchange = "call('{}', 'buffer', 8, 7, 1 - RANK, 'world', 0)".format
        both = f"{exchange('ncclSend')} or {exchange('ncclRecv')}"
        on_each(ranks, f"call('ncclGroupStart') or {both} or call('ncclGroupEnd') or {WAIT}")

        early.tell(f"{REDUCE.format('world')} or {WAIT}")
        seen.wait_windows(4)
        assert seen.readings(cuda_signals.SYNC_WAIT, early.pid)[-1].value > 0.4
        assert run(late, f"{REDUCE.format('world')} or {WAIT}") == 0 and early.hear() == "0"
        seen.wait_windows()

    for number, rank in enumerate(ranks):
        assert [
            (c.operation, c.sequence, c.rank, c.size, c.bytes, c.group, c.error)
            for c in seen.collectives(rank.pid)
        ] == [
            ("all_reduce", 1, number, 2, 4096, 0, 0),
            ("all_reduce", 1, 1 - number, 2, 4096, 0, 0),
            ("send", 1, number, 2, 32, 1, 0),
            ("recv", 1, number, 2, 32, 1, 0),
            ("all_reduce", 2, number, 2, 4096, 0, 0),
        ]
    names = [[c.communicator for c in seen.collectives(rank.pid)] for rank in ranks]
    assert names[0] == names[1] and len(set(names[0])) == 2
    assert all(c.communicator_is_global and c.sequence_is_absolute for c in seen.collectives())
