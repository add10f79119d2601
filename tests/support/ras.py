"""Ranks that serve NCCL's RAS protocol, always inside a network namespace that the test made."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from gpusleuth_agent.collectors.comms.nccl.ras import client, listeners
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_core.ras import Problem
from support.light_rank import light_rank, run
from support.paths import ROOT

# What NCCL 2.29.7 answered about TROUBLED_JOB.
RECORDED_TEXT = ROOT / "tests" / "collectors" / "ras_answers" / "troubled.txt"
RECORDED_JSON = RECORDED_TEXT.with_suffix(".json")

TROUBLED_JOB = [
    (0xA1, 16, False, [(rank, {3: 0, 5: 6, 9: 6}.get(rank, 7), 0) for rank in range(16)]),
    (0xB2, 4, True, [(0, 2, 0), (1, 2, 6), (3, 2, 0)]),
    (0xC3, 3, False, [(0, 9, 0), (2, 9, 0)]),
    (0xD4, 2, False, [(0, 9, 0), (1, 9, 0)]),
]
ITS_PROBLEMS = [
    Problem("00000000000000a1", 16, "behind", 3, [3, 5, 9], "all_reduce"),
    Problem("00000000000000b2", 4, "failed", 1, [1]),
    Problem("00000000000000b2", 4, "missing", 1, [2]),
    Problem("00000000000000c3", 3, "left", 1, [1]),
]
ITS_OPERATIONS = sum(3 + count for *_, members in TROUBLED_JOB for _, count, _ in members)


@contextmanager
def ras_rank(namespace, *settings):
    """A `light_rank` with cuda_calls.py and ras_servers.py of tests/jobs at hand."""
    jobs = ROOT / "tests" / "jobs"
    source = (jobs / "cuda_calls.py").read_text() + (jobs / "ras_servers.py").read_text()
    with light_rank(source, (*namespace.prefix, "env", *settings)) as rank:
        yield rank


def start_real_ras(rank, library, fields, communicators):
    names = {
        "ncclGetVersion": "ncclGetVersion",
        "register": "_Z15ncclRasCommInitP8ncclCommP11rasRankInit",
        "add_ranks": "_Z15ncclRasAddRanksP11rasRankIniti",
    }
    with closing(ElfFile(str(library))) as file:
        found = file.find(list(names.values()))
    symbols = {key: found[name][0].address for key, name in names.items()}
    run(rank, f"start_real_ras({str(library)!r}, {symbols}, {fields}, {communicators})")


def ask(rank, job=None, port=listeners.DEFAULT_PORT, as_json=True, version=22907):
    assert not os.path.samefile(f"/proc/{rank.pid}/ns/net", "/proc/self/ns/net")
    pids = [member.pid for member in job or [rank]]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(client.query, rank.pid, port, pids, [version], as_json).result()
