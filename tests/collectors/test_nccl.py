"""Known collectives among processes on virtual GPUs, reported through real uprobes."""

import json
import math
import threading
import time
from contextlib import contextmanager

import pytest

from gpusleuth_agent.collectors.comms.nccl import collector
from gpusleuth_agent.uprobes import service
from gpusleuth_core.signals import cuda as cuda_signals
from gpusleuth_core.signals import nccl as signals
from support.cuda_standins import nccl_ranks, on_each
from support.light_rank import run
from support.observing import observe
from support.waiting import eventually

pytestmark = pytest.mark.ebpf


@contextmanager
def watching(ranks, only=("nccl",)):
    with observe(*(rank.pid for rank in ranks), only=only) as seen:
        for rank in ranks:
            seen.wait_attached(rank.pid, "nccl.calls", "nccl.communicators")
        seen.wait_windows(1)
        yield seen


def make_world(ranks, name="world"):
    text = run(ranks[0], "new_id()")
    on_each(ranks, f"call('ncclCommInitRank', '&{name}', {len(ranks)}, unique_id({text!r}), RANK)")
    return text


def field(collectives, *names):
    return [tuple(getattr(c, name) for name in names) for c in collectives]


@pytest.mark.untimed
def test_every_operation_is_reported_alike_on_every_member():
    calls = {
        "all_reduce": "'ncclAllReduce{}', 0, 0, 1 << 33, 7, 0",
        "all_gather": "'ncclAllGather{}', 0, 0, 10, 9",
        "reduce_scatter": "'ncclReduceScatter{}', 0, 0, 11, 8, 0",
        "broadcast": "'ncclBroadcast{}', 0, 0, 12, 0, 1",
        "reduce": "'ncclReduce{}', 0, 0, 13, 2, 0, 1",
        "all_to_all": "'ncclAlltoAll{}', 0, 0, 14, 6",
        "gather": "'ncclGather{}', 0, 0, 15, 4, 0",
        "scatter": "'ncclScatter{}', 0, 0, 16, 10, 0",
    }
    sizes = [4 << 33, 20, 88, 12, 52, 28, 120, 16]
    with nccl_ranks(2) as ranks, watching(ranks) as seen:
        text = make_world(ranks)
        spans = [
            on_each(ranks, f"timed({arguments.format(variant)}, 'world', 0, 0)", wanted=None)
            for variant in ("", "Config")
            for arguments in calls.values()
        ]
        on_each(ranks, "call('ncclBcast', 0, 5, 7, 0, 'world', 0)")
        seen.wait_windows()
        assert seen.status("nccl").lost_events == 0

    for number, rank in enumerate(ranks):
        collectives = seen.collectives(rank.pid)
        assert field(collectives, "operation", "bytes") == [
            *2 * list(zip(calls, sizes, strict=True)),
            ("broadcast", 20),
        ]
        assert [c.sequence for c in collectives] == list(range(1, 18))
        same = ("backend", "rank", "size", "communicator_is_global", "sequence_is_absolute")
        assert set(field(collectives, *same, "group", "error")) == {
            ("nccl", number, 2, True, True, 0, 0)
        }
        for collective, span in zip(collectives, spans, strict=False):
            start, end = span[number]
            assert (
                start < collective.arrival_ns <= collective.arrival_ns + collective.waited_ns < end
            )
            assert not collective.HasField("peer")
        assert seen.total(signals.CALLS, rank.pid) == 17
        assert (seen.ranks(rank.pid)[-1].rank, seen.ranks(rank.pid)[-1].world_size) == (number, 2)
    [name] = {collective.communicator for collective in seen.collectives()}
    assert name not in text


@pytest.mark.untimed
def test_every_constructor_gives_its_members_one_name_and_their_places():
    with nccl_ranks(3) as ranks, watching(ranks) as seen:
        make_world(ranks)
        a, b, c = (f"unique_id({run(ranks[0], 'new_id()')!r})" for _ in range(3))
        everyone = [(0, 3), (1, 3), (2, 3)]
        # Each way to make a communicator, and every process's place in it.
        ways = [
            (f"'ncclCommInitRankConfig', '&c', 3, {a}, 2 - RANK, 0", everyone[::-1]),
            (f"'ncclCommInitRankConfig', '&c', 3, {b}, RANK, non_blocking()", everyone),
            (f"'ncclCommInitRankScalable', '&c', 3, RANK, 1, byref({c}), 0", everyone),
            ("'ncclCommSplit', 'world', 5, 9 - RANK, '&c', 0", everyone[::-1]),
            ("'ncclCommSplit', 'world', (5, -1, 5)[RANK], 0, '&c', 0", [(0, 2), None, (1, 2)]),
            ("'ncclCommSplit', 'world', 5, 0, '&c', non_blocking()", everyone),
            ("'ncclCommSplit', 'c', 5, 0, '&c', 0", everyone),
        ]
        for arguments, places in ways:
            on_each(ranks, f"call({arguments}) % 7")
            members = [rank for rank, place in zip(ranks, places, strict=True) if place]
            on_each(members, "wait_ready('c') or all_reduce('c')")
        shrink = "call('ncclCommShrink', 'world', ints(0), 1, '&c', 0, 0) or all_reduce('c')"
        on_each(ranks[1:], shrink)
        on_each(ranks, "call('ncclCommSplit', 'world', RANK // 2, 0, '&c', 0) or all_reduce('c')")
        seen.wait_windows()

    found = {}
    for number, rank in enumerate(ranks):
        for collective in seen.collectives(rank.pid):
            assert collective.communicator_is_global
            assert (collective.sequence, collective.sequence_is_absolute) == (1, True)
            places = found.setdefault(collective.communicator, [None] * 3)
            places[number] = (collective.rank, collective.size)
    expected = [places for _, places in ways]
    expected += [[None, (0, 2), (1, 2)], [(0, 2), (1, 2), None], [None, None, (0, 1)]]
    assert sorted(found.values(), key=repr) == sorted(expected, key=repr)


@pytest.mark.untimed
def test_a_grown_communicator_has_places_but_no_common_name():
    with nccl_ranks(2) as ranks, watching(ranks) as seen:
        make_world(ranks[:1])
        text = run(ranks[0], "new_id('world')")
        old, new = "'world', 2, 0, -1", f"0, 2, byref(unique_id({text!r})), 1"
        on_each(ranks, f"call('ncclCommGrow', *(({new}) if RANK else ({old})), '&c', 0)")
        on_each(ranks, "all_reduce('c')")
        seen.wait_windows()
    wanted = ("rank", "size", "communicator_is_global", "sequence_is_absolute")
    assert sorted(field(seen.collectives(), *wanted)) == [(0, 2, False, True), (1, 2, False, True)]


@pytest.mark.untimed
def test_one_process_can_hold_every_rank_and_reuse_an_address():
    with nccl_ranks(1) as [rank], watching([rank]) as seen:
        both = "call('ncclGroupStart'), all_reduce('a'), all_reduce('b'), call('ncclGroupEnd')"
        first = run(rank, f"init_all('a', 'b'), {both}, kept['a'].value")
        run(rank, "call('ncclCommDestroy', 'a'), call('ncclCommAbort', 'b')")
        assert run(rank, f"init_all('a', 'b'), {both}, kept['a'].value") == first
        seen.wait_windows()

    collectives = seen.collectives()
    assert field(collectives, "rank", "size", "sequence") == 2 * [(0, 2, 1), (1, 2, 1)]
    one, same, other, other_again = (collective.communicator for collective in collectives)
    assert one == same != other == other_again
    assert [event.subject for event in seen.events(signals.ABORT, rank.pid)] == [one]
    assert not seen.ranks()[-1].HasField("rank")


@pytest.mark.untimed
def test_groups_sends_and_errors():
    def exchange(symbol, peer):
        return f"call('{symbol}', 0, 3, 9, {peer}, 'world', 0)"

    start, end = "call('ncclGroupStart')", "call('ncclGroupEnd')"
    send, receive = exchange("ncclSend", "1 - RANK"), exchange("ncclRecv", "1 - RANK")
    with nccl_ranks(2) as ranks, watching(ranks) as seen:
        make_world(ranks)
        on_each(ranks, f"sum([{start}, {send}, {start}, {receive}, {end}, {send}, {end}])")
        on_each(ranks, f"sum([{start}, all_reduce('world'), {end}, {receive}])")
        sends = f"{exchange('ncclSend', 9)}, {exchange('ncclSend', 1)}"
        assert run(ranks[0], f"{start}, {sends}, {end}") == [0, 4, 0, 0]
        assert run(ranks[0], f"all_reduce('world', datatype=99), {end}") == [4, 5]
        seen.wait_windows()

    collectives = seen.collectives(ranks[0].pid)
    assert field(collectives, "operation", "peer", "sequence", "group", "error", "bytes") == [
        ("send", 1, 1, 1, 0, 6),
        ("recv", 1, 1, 1, 0, 6),
        ("send", 1, 2, 1, 0, 6),
        ("all_reduce", 0, 1, 2, 0, 4),
        ("recv", 1, 2, 0, 0, 6),
        ("send", 9, 1, 3, 4, 6),
        ("send", 1, 3, 3, 0, 6),
        ("all_reduce", 0, 2, 0, 4, 0),
    ]
    assert not collectives[-1].HasField("bytes")
    assert [(e.subject, e.details["name"]) for e in seen.events(signals.ERROR, ranks[0].pid)] == [
        ("ncclSend", "ncclInvalidArgument"),
        ("ncclAllReduce", "ncclInvalidArgument"),
        ("ncclGroupEnd", "ncclInvalidUsage"),
    ]


@pytest.mark.untimed
def test_an_error_that_only_polling_tells_of_is_reported():
    poll = "call('ncclCommGetAsyncError', 'world', '&answer')"
    with nccl_ranks(1) as [rank], watching([rank]) as seen:
        seen.wait_attached(rank.pid, "nccl.async_errors")
        make_world([rank])
        for state in (0, 7, 6, 6):  # Success, in progress, and then a remote error.
            # The virtual NCCL keeps its state in a communicator's second word.
            run(rank, f"setattr(c_int.from_address(kept['world'].value + 4), 'value', {state})")
            assert run(rank, f"{poll}, kept['answer'].value or 0") == [0, state]
        seen.wait_windows()
    errors = seen.events(signals.ERROR, rank.pid)
    assert {(e.subject, e.details["name"]) for e in errors} == {
        ("ncclCommGetAsyncError", "ncclRemoteError")
    }
    assert sum(int(error.details["count"]) for error in errors) == 2


def test_a_rank_that_waits_for_a_late_peer_shows_on_the_host_and_then_on_the_device():
    def latest(signal):
        return sum(reading.value for reading in seen.readings(signal, early.pid)[-1:])

    with nccl_ranks(2) as ranks, watching(ranks, ["nccl", "cuda"]) as seen:
        early, late = ranks
        seen.wait_attached(early.pid, "cuda.waits")
        make_world(ranks)
        seen.wait_windows()
        before = seen.total(signals.HOST_WAIT, early.pid)
        # The first collective connects to the peers.
        early.tell("timed('ncclAllReduce', 0, 0, 1, 7, 0, 'world', 0)")
        [stuck] = eventually(lambda: seen.collectives(early.pid), "the call that has not returned")
        assert not stuck.HasField("waited_ns")
        eventually(lambda: latest(signals.HOST_WAIT) > 0.4, "a whole window of waiting")
        run(late, "all_reduce('world')")
        start, end = json.loads(early.hear())
        # Later ones return at once, and leave the waiting to the device.
        assert run(early, "all_reduce('world')") == 0
        early.tell("call('cuStreamSynchronize', 0)")
        seen.wait_windows()
        eventually(lambda: latest(cuda_signals.SYNC_WAIT) > 0.4, "a whole window of waiting")
        waited = seen.total(signals.HOST_WAIT, early.pid) - before
        assert waited == pytest.approx((end - start) / 1e9, abs=0.03)
        assert [[c.sequence for c in seen.collectives(r.pid)] for r in ranks] == [[1, 2], [1]]


@pytest.mark.parametrize(
    ("flags", "places"),
    [((), [(0, 2), (1, 2)]), (("-DWITHOUT_ACCESSORS",), [None, None])],
    ids=["the library says where ranks are kept", "it does not"],
)
@pytest.mark.untimed
def test_a_communicator_older_than_the_probes_claims_only_what_is_known(flags, places):
    with nccl_ranks(2, *flags) as ranks:
        make_world(ranks)
        on_each(ranks, "all_reduce('world')")
        with watching(ranks) as seen:
            seen.wait_windows(1)
            on_each(ranks, "all_reduce('world') or all_reduce('world')")
            on_each(ranks, "call('ncclCommSplit', 'world', 0, 0, '&c', 0) or all_reduce('c')")
            seen.wait_windows()

    for rank, place in zip(ranks, places, strict=True):
        collectives = seen.collectives(rank.pid)
        assert field(collectives, "sequence", "sequence_is_absolute", "communicator_is_global") == [
            (1, False, False),
            (2, False, False),
            (1, True, False),
        ]
        assert {(c.rank, c.size) if c.HasField("rank") else None for c in collectives} == {place}


def test_sequences_stop_being_absolute_once_the_budget_has_detached_the_probes():
    with nccl_ranks(1) as [rank], watching([rank]) as seen:
        make_world([rank])
        uprobes, process = seen.agent.node.uprobes, seen.process(rank.pid)
        [calls] = [group for group in uprobes.groups if group.name == "nccl.calls"]
        first = uprobes.generation(calls, process)

        def flood():
            run(rank, "sum(all_reduce('world') for _ in range(20))")
            return uprobes.generation(calls, process) != first

        eventually(flood, "the budget to run out", every=0.01)
        eventually(
            lambda: (
                run(rank, "all_reduce('world')") or not seen.collectives()[-1].sequence_is_absolute
            ),
            "a call after the probes are back",
        )

    collectives = seen.collectives()
    flags = [collective.sequence_is_absolute for collective in collectives]
    assert flags[0] and flags == sorted(flags, reverse=True)
    assert [collective.sequence for collective in collectives] == list(range(1, len(flags) + 1))
    assert len(set(field(collectives, "communicator", "communicator_is_global"))) == 1
    assert any(reading.estimated for reading in seen.readings(signals.CALLS, rank.pid))


@pytest.mark.untimed
def test_arrivals_are_still_reported_where_return_probes_are_unsafe(monkeypatch):
    real = service.run_trial
    monkeypatch.setattr(
        service, "run_trial", lambda kernel: real(kernel)._replace(return_probes_safe=False)
    )
    with nccl_ranks(1) as [rank], watching([rank]) as seen:
        make_world([rank])
        run(rank, "all_reduce('world'), all_reduce('world')")
        seen.wait_windows()
        assert seen.status("nccl").state == "degraded"
    assert field(seen.collectives(), "sequence", "size") == [(1, 1), (2, 1)]
    assert not any(collective.HasField("waited_ns") for collective in seen.collectives())
    assert not seen.readings(signals.HOST_WAIT, rank.pid)


def test_events_lost_while_the_agent_is_held_up_are_counted_and_end_absolute_numbering(monkeypatch):
    monkeypatch.setattr(collector, "CALLS_BUDGET", 100.0)
    running, collect = threading.Lock(), collector.NcclCollector.collect

    def collect_when_allowed(self, window):
        with running:
            collect(self, window)

    monkeypatch.setattr(collector.NcclCollector, "collect", collect_when_allowed)
    with nccl_ranks(1) as [rank], watching([rank]) as seen:
        make_world([rank])
        with running:
            start = time.monotonic()
            assert run(rank, "sum(all_reduce('world') for _ in range(15000))") == 0
            renewals = math.ceil((time.monotonic() - start) / 0.5)
        seen.wait_windows()
        run(rank, "all_reduce('world')")
        seen.wait_windows()
        lost = seen.status("nccl").lost_events

    *before, after = seen.collectives()
    # A call makes two events. Each renewal of the job's ration ends a gap and starts another, and
    # a call at either edge may have lost only one.
    missing = 15000 - len(before)
    assert missing > 0 and -renewals <= lost - 2 * missing <= 1 + renewals
    exact = [collective.sequence for collective in before if collective.sequence_is_absolute]
    assert exact == list(range(exact[0], exact[0] + len(exact))) and len(exact) > 1000
    assert all(collective.sequence_is_absolute for collective in before[: len(exact)])
    assert (after.sequence_is_absolute, after.communicator_is_global) == (False, True)
