"""What is read from PyTorch's memory, against its own dump, with its CUDA wheel on virtual GPUs."""

import json
import random
import subprocess
import time
from contextlib import contextmanager

import pytest

from gpusleuth_agent.collectors.comms.nccl import collector as nccl_collector
from gpusleuth_agent.collectors.torch.process_groups import (
    allowance,
    labels,
    layouts,
    reader,
    recorder,
)
from gpusleuth_agent.collectors.torch.process_groups.containers import Memory
from gpusleuth_core.batches import SECOND_NS
from gpusleuth_core.signals import nccl as nccl_signals
from gpusleuth_core.validation import is_possible_group
from support.group_jobs import SCRIPT, GroupJob, members_of, read_group, wait_for_counts
from support.observing import observe
from support.waiting import eventually
from virtual_gpu.machine import Machine
from virtual_gpu.wheel import DEFAULT_RELEASE

pytestmark = [pytest.mark.ebpf, pytest.mark.untimed, pytest.mark.timeout(40, func_only=True)]

RELEASES = "2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0"
RING = 2000


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(release, marks=[] if release == DEFAULT_RELEASE else [pytest.mark.long])
        for release in RELEASES.split()
    ],
)
def release(request):
    return request.param


def minor(release):
    return int(release.split(".")[1])


@contextmanager
def group_job(release, ranks, **variables):
    if minor(release) < 11:
        variables.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", RING)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Machine(1, ranks, release=release) as machine:
        job = GroupJob(machine.start_ranks(SCRIPT, env=variables, **pipes))
        job.gpus, job.is_hooked = machine.gpus, minor(release) >= 15
        job.run("reduce('world'), settle()")
        yield job


@pytest.fixture(scope="module")
def job(release):
    """Each test has groups of its own, and leaves them idle."""
    with group_job(release, 3, TORCH_NCCL_ENABLE_TIMING=1) as job:
        job.new_group("alone", 2)
        yield job


@pytest.fixture
def sends_are_read(release):
    if minor(release) == 15:
        pytest.skip("a rank that sends is not read")


def oldest(group):
    return [(each.operation, each.sequence, each.shape) for each in group.unfinished]


def test_counts_members_and_durations_are_those_of_the_dump(job):
    job.new_group("ends", 0, 2)
    read = job.reader(2)
    wait_for_counts(read, "ends", 1, 1)
    job.run("reduce('ends', 30), settle()", 0, 2)
    eventually(lambda: all(e["retired"] for e in job.entries(2, "ends")), "the watchdog")
    time.sleep(0.05)  # It asks for an entry's duration just after retiring it.
    group, entries = read_group(read, "ends"), job.entries(2, "ends")

    assert group.name == entries[0]["process_group"][0]
    assert members_of(group) == json.loads(job.run("dump()", 2)["pg_config"][group.name]["ranks"])
    assert members_of(group) == [0, 2]
    assert group.enqueued == group.completed == entries[-1]["collective_seq_id"] == 31
    assert group.HasField("started") != job.is_hooked
    assert group.device_seconds > 0
    assert group.device_seconds == pytest.approx(
        sum(entry["duration_ms"] for entry in entries[1:]) / 1000, rel=1e-3
    )
    assert not group.unfinished and not group.has_peer_to_peer
    assert read_group(job.reader(1), "ends") is None


def test_the_oldest_unfinished_collectives_look_alike_on_every_member(job, release):
    calls = [
        "'all_gather_into_tensor', 'held', tensor(12, 'bfloat16'), tensor(4, 'bfloat16')",
        "'all_gather', 'held', [tensor(n + 1) for n in range(3)], tensor(RANK + 1)",
        "'reduce_scatter', 'held', tensor((2, 5)), [tensor((2, 5))] * 3",
        "'all_to_all_single', 'held', tensor(3 * RANK + 3), tensor(6), [RANK + 1] * 3, [1, 2, 3]",
        "'broadcast', 'held', tensor(7, 'int64'), 1",
    ]
    everything = ", ".join(f"call({arguments})" for arguments in calls)
    uneven_gather = "all_gather" if minor(release) >= 8 else "coalesced"  # Its title says no more.
    job.new_group("held", 0, 1, 2)
    job.run(everything, 1, 2)
    for number in (1, 2):
        group = wait_for_counts(job.reader(number), "held", 6, 1)
        assert oldest(group) == [
            ("all_gather", 2, "12 BFloat16"),
            (uneven_gather, 3, "6 Float" if job.is_hooked else ""),
            ("reduce_scatter", 4, "30 Float"),
            ("all_to_all", 5, ""),
        ]
        last_ids = {e["collective_seq_id"]: e["record_id"] for e in job.entries(number, "held")}
        assert [each.order for each in group.unfinished] == [last_ids[n] for n in range(2, 6)]
    read = job.reader(2)
    if not job.is_hooked:
        eventually(lambda: read_group(read, "held").started == 2, "the first to start")
        marks = [each.started for each in read_group(read, "held").unfinished]
        assert marks == [True, False, False, False]
    assert not wait_for_counts(job.reader(0), "held", 1, 1).unfinished
    job.run(everything, 0)
    assert not wait_for_counts(read, "held", 6, 6).unfinished


@pytest.mark.usefixtures("sends_are_read")
def test_sends_and_receives_count_and_name_global_peers(job):
    pair = "call('isend', 'pair', tensor(), 2) if RANK == 1 else call('irecv', 'pair', tensor(), 1)"
    ring = "batch('ring', [(RANK + 1) % 3], [(RANK - 1) % 3])"
    each = 2 if job.is_hooked else 1  # The hook counts a batch's parts.
    job.new_group("pair", 1, 2)
    job.new_group("ring", 0, 1, 2)
    job.run(pair, 1, 2)
    job.run(f"{ring}, settle()")
    read = job.reader(2)
    assert wait_for_counts(read, "pair", 2, 2).has_peer_to_peer
    wait_for_counts(read, "ring", 1 + each, 1 + each)

    job.run(f"{pair}, {ring}", 2)
    [receive] = wait_for_counts(read, "pair", 3, 2).unfinished
    assert (receive.operation, receive.peer, receive.shape) == ("recv", 1, "")
    batch = wait_for_counts(read, "ring", 1 + 2 * each, 1 + each).unfinished
    assert receive.order < batch[0].order
    if job.is_hooked:
        assert [(part.operation, part.peer) for part in batch] == [("send", 0), ("recv", 1)]
    else:
        assert [(b.operation, b.destinations, b.sources) for b in batch] == [("batch", [0], [1])]
    job.run(pair, 1)
    job.run(ring, 0, 1)
    wait_for_counts(read, "pair", 3, 3)
    wait_for_counts(read, "ring", 1 + 2 * each, 1 + 2 * each)


def test_a_ring_that_has_wrapped_past_the_oldest_gives_counts_but_no_operations(job):
    job.new_group("wrapped", 1, 2)
    early = job.reader(2)
    job.run("reduce('wrapped')", 2)
    assert oldest(wait_for_counts(early, "wrapped", 2, 1)) == [("all_reduce", 2, "1 Float")]
    job.run(f"reduce('alone', {RING}), reduce('wrapped')", 2)
    readers = early, job.reader(2)
    assert [oldest(wait_for_counts(read, "wrapped", 3, 1)) for read in readers] == [[], []]
    job.run("reduce('wrapped')", 1)
    for read in readers:
        assert oldest(wait_for_counts(read, "wrapped", 3, 2)) == [("all_reduce", 3, "1 Float")]
    job.run("reduce('wrapped'), settle()", 1)


def test_a_receive_that_the_ring_has_lost_is_not_forgotten_while_others_pass_it(job):
    def exchange(sender):
        return f"call('isend', 'passed', tensor(), 2) if RANK != 2 else {receive(sender)}"

    def receive(sender):
        return f"call('irecv', 'passed', tensor(), {sender})"

    if job.is_hooked:
        pytest.skip("a group's transfers share one stream, and cannot pass each other")
    job.new_group("passed", 0, 1, 2)
    for sender in (0, 1):
        job.run(f"{exchange(sender)}, settle()", sender, 2)
    read = job.reader(2)
    job.run(receive(0), 2)
    wait_for_counts(read, "passed", 4, 3)
    job.run(f"reduce('alone', {RING})", 2)
    job.run(exchange(1), 1, 2)
    job.run(receive(1), 2)
    assert not wait_for_counts(read, "passed", 6, 4).unfinished
    job.run(exchange(0), 0)
    assert [each.peer for each in wait_for_counts(read, "passed", 6, 5).unfinished] == [1]
    job.run(exchange(1), 1)


@pytest.mark.usefixtures("sends_are_read")
def test_sends_that_a_graph_captured_are_not_waiting(job):
    job.new_group("captured", 1, 2)
    job.run("call('isend' if RANK == 1 else 'irecv', 'captured', tensor(), 3 - RANK)", 1, 2)
    job.run("settle(), capture_sends('captured', 2)", 1)
    count = 2 if job.is_hooked else 4  # The hook neither counts nor records them.
    assert not wait_for_counts(job.reader(1), "captured", count, count).unfinished


def test_a_destroyed_group_is_gone(job):
    job.new_group("brief", 1, 2)
    read = job.reader(2)
    wait_for_counts(read, "brief", 1, 1)
    job.run("dist.destroy_process_group(groups.pop('brief'))", 1, 2)
    eventually(lambda: read_group(read, "brief") is None, "it to go", timeout=5)


def test_counts_and_order_go_on_after_the_recorder_is_reset(job):
    job.new_group("reset", 1, 2)
    read = job.reader(2)
    job.run("reduce('reset')", 2)
    [before] = wait_for_counts(read, "reset", 2, 1).unfinished
    job.run("reduce('reset'), settle()", 1)
    wait_for_counts(read, "reset", 2, 2)
    if not job.run("reset_recorder()", 2):
        pytest.skip("this release cannot reset it")
    job.run("reduce('reset')", 2)
    [after] = wait_for_counts(read, "reset", 3, 2).unfinished
    assert after.sequence == 3 and after.order > before.order
    job.run("reduce('reset'), settle()", 1)


def test_a_rank_that_hung_before_the_agent_came_is_found_and_its_fork_is_not(job):
    job.new_group("late", 1, 2)
    job.run("reduce('late')", 2)
    job.run("fork()", 2)
    pid = job.ranks[2].pid
    with observe(pid, only=["process_groups"]) as seen:

        def waits():
            return [g for rank in seen.ranks() for g in rank.groups if g.unfinished]

        [group, *_] = eventually(waits, "the unfinished call")
        assert seen.status("process_groups").state == "working"
    assert (group.description, oldest(group)) == ("late", [("all_reduce", 2, "1 Float")])
    assert {rank.pid for rank in seen.ranks()} == {pid}
    job.run("reduce('late'), settle()", 1)


def test_an_unknown_layout_is_not_read(job, monkeypatch):
    job.run("reduce('alone')", 2)
    fitting = [
        layout for layout in layouts.LAYOUTS if reads_with(job, [layout], monkeypatch).groups
    ]
    assert len(fitting) == 1
    others = [layout for layout in layouts.LAYOUTS if layout not in fitting]
    assert reads_with(job, others, monkeypatch) == ([], reader.UNKNOWN_LAYOUT)


def reads_with(job, known, monkeypatch):
    monkeypatch.setattr(recorder, "LAYOUTS", known)
    read = job.reader(2)
    return [read.read(True) for _ in range(5)][-1]


@pytest.mark.usefixtures("sends_are_read")
def test_garbled_memory_gives_groups_that_pass_vetting_or_none(job):
    dice, garbling = random.Random(0), 0.0

    class Garbled(Memory):
        def gather(self, ranges):
            data = super().gather(ranges)
            while len(data) >= 8 and dice.random() < garbling:
                at = dice.randrange(min(len(data), 4096) // 8) * 8
                word = dice.choice([0, 1, 2**31, 2**47, 2**63, 2**64 - 1, dice.getrandbits(64)])
                data[at : at + 8] = word.to_bytes(8, "little")
            return data

    job.new_group("garbled", 1, 2)
    job.run("reduce('garbled', 2), batch('garbled', [1], [1])", 2)
    found = 0
    for _ in range(150):
        read, garbling = job.reader(2, Garbled), dice.choice([0.03, 0.3, 0.7])
        for _ in range(4):
            groups = read.read(True).groups
            assert all(map(is_possible_group, groups))
            found += bool(groups)
    assert 100 < found < 600
    job.run("reduce('garbled', 2), batch('garbled', [2], [2]), settle()", 1)


def test_a_pod_that_has_spent_its_allowance_is_not_read_until_it_has_earned_more(job):
    pod = allowance.Allowance()
    read = job.reader(2, lambda pid: allowance.MeteredMemory(pid, pod))
    pod.spend(1.9)
    assert read.read(True).groups
    eventually(lambda: not read.read(True).groups, "reading to cost the rest", 20, every=0)
    assert pod.is_spent
    pod.earn(10)
    assert read.read(True).groups


def test_nccls_probes_rest_while_groups_are_busy_and_then_claim_no_numbers(job, monkeypatch):
    monkeypatch.setattr(nccl_collector, "REST_NS", SECOND_NS)
    pid = job.ranks[2].pid
    with observe(pid, only=["nccl", "process_groups"], disabled=frozenset({"nccl.ras"})) as seen:
        seen.wait_attached(pid, "nccl.calls", "nccl.communicators", "nccl.errors")
        eventually(lambda: any(rank.groups for rank in seen.ranks(pid)), "its groups")
        job.new_group("busy", 2)
        job.run("reduce_steadily('busy', 200, 2.5)", 2)
        busy = seen.ranks(pid)[-2:]
        seen.wait_attached(pid, "nccl.calls")
        job.run("reduce('busy'), settle()", 2)
        seen.wait_windows()
    signals = {reading.signal for rank in busy for reading in rank.measurements.readings}
    assert nccl_signals.CALLS.name not in signals
    assert all(rank.groups and not rank.collectives for rank in busy)
    *before, after = seen.collectives(pid)
    assert before[0].sequence_is_absolute and not after.sequence_is_absolute


@pytest.mark.long
@pytest.mark.parametrize("rate", [2000, 4000], ids=["the ring holds a window", "it does not"])
def test_device_time_holds_at_thousands_of_collectives_a_second(job, rate):
    name, total = f"fast{rate}", 1 + 2000 + 3 * rate
    job.new_group(name, 2)
    with observe(job.ranks[2].pid, only=["process_groups"]) as seen:

        def fast():
            return [g for rank in seen.ranks() for g in rank.groups if g.description == name]

        eventually(lambda: fast() and fast()[-1].HasField("device_seconds"), "its first window")
        seen.batches.clear()
        work = f"reduce_steadily({name!r}, 2000, 1) + reduce_steadily({name!r}, {rate}, 3)"
        assert job.run(work, 2) < 4.4
        eventually(lambda: fast()[-1].completed == total, "all of them")
    assert all(group.HasField("device_seconds") for group in fast())
    durations = [entry["duration_ms"] / 1000 for entry in job.entries(2, name)]
    assert sum(group.device_seconds for group in fast()) > sum(durations)
    # The dump still holds the last windows' entries.
    start = next(n for n, group in enumerate(fast()) if group.completed >= total - len(durations))
    expected = sum(durations[fast()[start].completed - total :])
    assert fast()[start].completed < total
    assert sum(g.device_seconds for g in fast()[start + 1 :]) == pytest.approx(expected, rel=0.01)


def test_a_name_that_was_read_while_its_entry_moved_is_not_kept(job, monkeypatch):
    job.new_group("moved", 2)
    read, label, torn = job.reader(2), recorder.Recorder.label, [recorder.Label(b"", b"")] * 2
    # The first is only checked, when the recorder is recognised.
    monkeypatch.setattr(recorder.Recorder, "label", lambda *at: torn.pop() if torn else label(*at))
    eventually(lambda: read_group(read, "moved") and not torn, "its groups")
    assert all(members_of(group) for group in read.read(follows_last=True).groups)


def test_a_window_that_missed_entries_has_no_device_time(job):
    job.new_group("flood", 2)
    read = job.reader(2)
    assert wait_for_counts(read, "flood", 1, 1).HasField("device_seconds")
    job.run(f"reduce('flood', {RING + 10}), settle()", 2)
    group = read_group(read, "flood")
    assert (group.enqueued, group.HasField("device_seconds")) == (RING + 11, False)


@pytest.mark.long
def test_without_timing_there_are_no_marks_and_an_unused_default_group_is_still_named(release):
    with group_job(release, 1) as job:
        job.new_group("other", 0)
        job.run(f"reduce('other', {RING}), settle()")
        read = job.reader(0)
        other = wait_for_counts(read, "other", RING + 1, RING + 1)
        assert not (other.HasField("started") or other.HasField("device_seconds"))
        assert members_of(wait_for_counts(read, "default_pg", 1, 1)) == [0]


@pytest.mark.long
def test_a_recorder_that_is_off_is_said_to_be(release):
    with (
        group_job(release, 1, TORCH_NCCL_TRACE_BUFFER_SIZE=0) as job,
        observe(pid := job.ranks[0].pid, only=["process_groups"]) as seen,
    ):
        seen.as_rank(pid)
        eventually(lambda: seen.status("process_groups").state == "degraded", "its complaint", 10)
        assert seen.status("process_groups").reason == reader.SWITCHED_OFF.reason
        blind = {each.name: each.reason for each in seen.batches[-1].blind}
        assert blind["process_groups"] == reader.SWITCHED_OFF.reason
    assert not any(rank.groups for rank in seen.ranks())


@pytest.mark.long
def test_blocking_waits_never_look_like_a_hang(release):
    with group_job(release, 1, TORCH_NCCL_BLOCKING_WAIT=1) as job:
        job.run("[dist.all_reduce(tensor()) for _ in range(3)], settle()")
        time.sleep(1.5)
        groups, health = job.reader(0).read(True)
    assert (groups, health) == ([], reader.UNWATCHED) or groups[0].completed == 4


@pytest.mark.long
def test_a_release_that_marks_batches_as_finished_at_once_is_not_believed():
    with group_job("2.15.0", 2) as job:
        job.run("batch('world', [1])", 0)
        assert job.entries(0, "default_pg")[-1]["retired"]
        assert job.reader(0).read(True) == ([], reader.UNTRACKED_BATCHES)


def test_a_groups_own_text_is_short_and_plain_and_its_members_are_runs():
    def identity(name, members=()):
        return labels.identity(recorder.Label(name, b"my\x1b[2J secret " + b"x" * 99), members)

    assert identity(b"12").description == "my__2J_secret_" + "x" * 18
    names = {identity(name).name for name in (b"a" * 40, b"a" * 41, b"a b", b"a\nb")}
    assert len(names) == 4 and all(name.isalnum() and len(name) == 12 for name in names)
    assert len(identity(b"1", [*range(3, 100_000, 8)]).members) == 1
    assert members_of(identity(b"1", [9, 0, 1, 2, 4, 20, 30])) == [0, 1, 2, 4, 9, 20, 30]
    assert not identity(b"1", [n * n for n in range(600)]).members
