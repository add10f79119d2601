"""A probe in the wrong place would corrupt a job, and a job's files cannot be trusted."""

import os
import re
import struct
import subprocess
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpusleuth_agent.bpf import kernel
from gpusleuth_agent.uprobes.disassembler import exit_offsets, start_offsets
from gpusleuth_agent.uprobes.elf import BadElf, ElfFile
from gpusleuth_agent.uprobes.groups import At, Probe
from gpusleuth_agent.uprobes.sites import find_sites
from support.children import python_child
from support.native import compile_c
from support.observing import observe
from support.patches import patched_pages
from support.waiting import eventually

SOURCE = """
int getpid(void);
static __attribute__((noinline, used)) int hidden(int n) { return n * 0xc3c3; }
int shown(int n) { return n > 3 ? getpid() + 1 : hidden(n) + 0xc3; }
int shown_too(int n) { return n; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = tmp_path_factory.mktemp("library") / "library.c"
    source.write_text(SOURCE)
    return compile_c("library.so", [source], "-shared")


def test_symbols_are_where_nm_says(library):
    listed = re.findall(r"(\w+) [tT] (\w+)", subprocess.check_output(["nm", library], text=True))
    address = {name: int(number, 16) for number, name in listed}
    with closing(ElfFile(str(library))) as file:
        found = file.find(["shown", "hidden", "shown*", "getpid", "absent"])
    assert {pattern: {s.address for s in symbols} for pattern, symbols in found.items()} == {
        "shown": {address["shown"]},
        "hidden": {address["hidden"]},
        "shown*": {address["shown"], address["shown_too"]},
        "getpid": set(),
        "absent": set(),
    }


def test_exits_are_whole_instructions():
    mov_c3, ret, pop, jump_away = b"\xb8\xc3\0\0\0", b"\xc3", b"\x5d", b"\xe9\0\1\0\0"
    assert exit_offsets(mov_c3 + ret + pop + jump_away, "EM_X86_64") == [5, 7]
    assert exit_offsets(ret + mov_c3[:3], "EM_X86_64") == []


@given(damage=st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=8)), max_size=12))
def test_a_damaged_file_is_refused_or_read(library, damage):
    data = bytearray(library.read_bytes())
    for place, noise in damage:
        at = int(place * 4096) - 2048  # The headers lie at both ends.
        data[at : at + len(noise) or None] = noise
    with open(os.memfd_create("damaged"), "wb", buffering=0) as damaged, suppress(BadElf):
        damaged.write(data)
        with closing(ElfFile(f"/proc/self/fd/{damaged.fileno()}")) as file:
            sites = find_sites(file, [Probe("p", "shown*", at) for at in At])
        assert all(site.offset >= 0 for site in sites)


def test_a_fifo_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "libcuda.so")
    with pytest.raises(BadElf):
        ElfFile(str(tmp_path / "libcuda.so"))


@pytest.mark.ebpf
@pytest.mark.untimed
def test_the_links_of_older_kernels_count_the_same_and_leave_nothing(monkeypatch):
    monkeypatch.setattr(kernel, "kernel_version", lambda: (5, 15))
    source = """
        import time, torch
        weights = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=0)
        print("ready")
        input()
        for _ in range(21):
            time.sleep(0.01)
            weights.sum().backward()
            optimizer.step()
        print("done")
        input()
    """
    with python_child(source) as job:
        job.hear()
        with observe(job.pid, only=["steps"], disabled={"steps.inference"}) as seen:
            seen.wait_attached(job.pid, "steps")
            job.ask()
            seen.wait_windows()
            assert patched_pages(job.pid)
        eventually(lambda: not patched_pages(job.pid), "the probes to go")
    assert len(seen.steps()) == 20


class TestAFileMadeToExhaustTheAgent:
    def assembled(self, tmp_path, functions, body):
        lines = (
            f".globl {f}\n.type {f},%function\n{f}: {body}\n.size {f},.-{f}\n" for f in functions
        )
        (source := tmp_path / "library.s").write_text(".text\n" + "".join(lines))
        return closing(ElfFile(str(compile_c("library.so", [source], "-shared", "-nostdlib"))))

    @pytest.mark.parametrize(
        ("count", "body", "reason"),
        [(1, ".rept 2000; ret; .endr", "too many places"), (20, ".zero 250000", "too much code")],
    )
    def test_is_refused(self, tmp_path, count, body, reason):
        names = [f"shown{number}" for number in range(count)]
        with self.assembled(tmp_path, names, body) as file, pytest.raises(BadElf, match=reason):
            find_sites(file, [Probe("p", "shown*", At.EXITS)])

    def test_is_read_no_further_than_its_data_goes(self, library, tmp_path, monkeypatch):
        data = bytearray(library.read_bytes())
        [table], [count] = struct.unpack_from("Q", data, 40), struct.unpack_from("H", data, 60)
        for section in range(count):
            struct.pack_into("Q", data, table + 64 * section + 32, 1 << 39)
        (huge := tmp_path / "huge.so").write_bytes(data)
        os.truncate(huge, 1 << 40)
        sizes, pread = [], os.pread
        monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
        with closing(ElfFile(str(huge))) as file:
            assert file.find(["shown", "absent"])["shown"]
        assert sum(sizes) < 20 << 20


@pytest.mark.parametrize(
    ("code", "offset"),
    [
        ("488b3f 4883c710 e900100000", 7),
        ("f30f1efa 55 5d c3", 4),
        ("488b3f 4885ff 75f8 c3", 0),
        ("488b3f e800100000 55 5d c3", 0),
        ("488b3f c3", 0),
        ("488b3f 55 b8", 0),
    ],
    ids=["tail call", "marked", "loop", "call first", "nothing cheap", "cut short"],
)
def test_a_start_is_the_first_cheap_instruction_that_each_call_passes_once(code, offset):
    assert start_offsets(bytes.fromhex(code), "EM_X86_64") == [offset]
