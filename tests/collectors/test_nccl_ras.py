"""NCCL's RAS service: when it is asked, whom the agent will ask, and what it makes of answers.

Every server here is started by the test, in a network namespace that the test made.
"""

import json
import os
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpusleuth_agent.collectors.comms.nccl import collector
from gpusleuth_agent.collectors.comms.nccl.builds import Build
from gpusleuth_agent.collectors.comms.nccl.ras import client, listeners, watch
from gpusleuth_core import ras
from gpusleuth_core.ras import NoAnswer, Problem, Status
from gpusleuth_core.signals import nccl as signals
from support.light_rank import run
from support.namespaces import network_namespace
from support.native import vendor_file
from support.observing import observe
from support.ras import (
    ITS_OPERATIONS,
    ITS_PROBLEMS,
    RECORDED_JSON,
    RECORDED_TEXT,
    TROUBLED_JOB,
    ask,
    ras_rank,
    start_real_ras,
)
from support.waiting import eventually
from virtual_gpu.libraries import NCCL_13, libcuda, libnccl

TEXT, JSON = repr(str(RECORDED_TEXT)), repr(str(RECORDED_JSON))


def in_order(status):
    return status._replace(problems=sorted(status.problems))


@pytest.fixture
def namespace():
    with network_namespace() as made:
        yield made


@pytest.fixture
def rank(namespace):
    with ras_rank(namespace) as started:
        yield started


class TestAnswers:
    def test_both_forms_tell_the_same_story(self):
        text, as_json = RECORDED_TEXT.read_bytes(), RECORDED_JSON.read_bytes()
        assert in_order(ras.from_text(text)) == Status(4, ITS_PROBLEMS)
        assert in_order(ras.from_json(as_json)) == Status(4, ITS_PROBLEMS, ITS_OPERATIONS)

    def test_the_first_releases_name_no_operation(self):
        text = RECORDED_TEXT.read_bytes().replace(b"different AllReduce", b"different collective")
        assert in_order(ras.from_text(text)).problems[0] == ITS_PROBLEMS[0]._replace(operation=None)

    def test_when_one_rank_is_ahead_the_many_behind_are_counted_though_unnamed(self):
        text = RECORDED_TEXT.read_bytes().replace(
            b"Rank 3 has not launched any operations", b"Rank 3 has launched up to operation 8"
        )
        assert in_order(ras.from_text(text)).problems[0] == Problem(
            "00000000000000a1", 16, "behind", 15, [5, 9], "all_reduce"
        )

    @pytest.mark.parametrize("change", [{"hash": "<b>"}, {"size": 10**400}, {"ranks": "all"}])
    def test_nothing_that_the_job_made_up_gets_through(self, change):
        answer = json.loads(RECORDED_JSON.read_text())
        answer["communicators"][0].update(change)
        with pytest.raises(NoAnswer, match="not understood"):
            ras.from_json(json.dumps(answer).encode())

    def test_an_answer_cut_short_is_not_taken_for_health(self):
        with pytest.raises(NoAnswer):
            ras.from_text(RECORDED_TEXT.read_bytes().partition(b"Errors\n==")[0])

    @given(st.floats(0, 1), st.integers(0, 300), st.binary(max_size=30))
    def test_damage_gives_a_status_or_a_refusal(self, place, removed, inserted):
        for read, file in ((ras.from_text, RECORDED_TEXT), (ras.from_json, RECORDED_JSON)):
            whole = file.read_bytes()
            at = int(place * len(whole))
            with suppress(NoAnswer):
                problems = read(whole[:at] + inserted + whole[at + removed :]).problems
                assert {p.problem for p in problems} <= {"behind", "failed", "left", "missing"}


class TestSchedule:
    @staticmethod
    def turns(schedule, start, end, spread=0.0):
        return [now for now in range(start, end) if schedule.take_turn(now, spread)]

    def test_a_silent_job_is_asked_less_and_less(self):
        turns = self.turns(watch.Schedule(0), 0, 2000)
        assert turns == [5, 10, 20, 40, 80, 160, 320, 640, 1240, 1840]

    def test_a_job_with_long_steps_is_left_alone_once_its_rhythm_is_known(self):
        schedule, turns = watch.Schedule(0), []
        for step in range(0, 200, 20):
            schedule.moved(step)
            turns += self.turns(schedule, step, step + 20)
        assert turns == [5, 10]
        assert self.turns(schedule, 200, 212) == [210]

    def test_one_long_checkpoint_does_not_slow_the_question_for_ever(self):
        schedule = watch.Schedule(0)
        for now in range(100, 400):
            schedule.moved(now)
        assert self.turns(schedule, 400, 406) == [404]

    def test_a_thousand_agents_do_not_all_ask_at_once(self):
        def node(first):
            return [SimpleNamespace(rank=first + i, world_size=8000) for i in range(8)]

        spreads = [watch.spread_for(node(first)) for first in range(0, 8000, 8)]
        asked = [bool(self.turns(watch.Schedule(0), 0, 60, spread)) for spread in spreads]
        assert asked[0] and asked[-1] and sum(asked) < 30


@pytest.mark.parametrize(
    ("setting", "port"),
    [
        (None, 28028),
        ("localhost:3000", 3000),
        ("[::1]:3001 ", 3001),
        ("localhost", None),
        ("localhost:0", None),
        ("localhost:65536", None),
        ("", None),
    ],
)
def test_only_a_port_is_taken_from_the_jobs_setting(setting, port):
    assert listeners.port_in(setting) == port


@pytest.mark.ebpf
@pytest.mark.untimed
class TestAsking:
    @pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.9", "0.0.0.0", "::1", "::"])
    def test_any_loopback_listener_of_the_job_is_found(self, rank, host):
        own_network = os.stat("/proc/thread-self/ns/net").st_ino
        run(rank, f"serve({TEXT}, {JSON}, {host!r})")
        assert in_order(ask(rank)) == Status(4, ITS_PROBLEMS, ITS_OPERATIONS)
        assert os.stat("/proc/thread-self/ns/net").st_ino == own_network

    @pytest.mark.parametrize("as_json", ["None", "'endless'"], ids=["unknown", "too large"])
    def test_text_is_the_fallback_for_json(self, rank, as_json):
        run(rank, f"serve({TEXT}, {as_json})")
        assert in_order(ask(rank)) == Status(4, ITS_PROBLEMS)

    @pytest.mark.parametrize(
        ("server", "failure"),
        [
            ("'endless'", "too large"),
            ("'slow'", "in time"),
            (f"{TEXT}, greeting='HTTP/1.1 400 Bad Request'", "is not RAS"),
        ],
        ids=["endless", "slow", "foreign"],
    )
    def test_a_server_that_misbehaves_is_left(self, rank, server, failure, monkeypatch):
        if server == "'slow'":
            monkeypatch.setattr(client, "DEADLINE_SECONDS", 0.5)
        run(rank, f"serve({server})")
        with pytest.raises(NoAnswer, match=failure):
            ask(rank)

    @pytest.mark.parametrize("version", [22602, 22809, None])
    def test_a_release_that_a_query_could_crash_is_not_asked(self, rank, version):
        run(rank, f"serve({TEXT})")
        with pytest.raises(NoAnswer, match="could crash"):
            ask(rank, version=version)
        assert run(rank, "heard") == []

    def test_the_collector_is_degraded_while_it_watches_such_a_release(self, rank, monkeypatch):
        monkeypatch.setattr(collector, "build_among", lambda _: Build(22809))
        monkeypatch.setattr(watch, "QUIET_SECONDS", 60.0)
        run(rank, f"load({str(libcuda())!r}, {str(libnccl())!r})")
        with observe(rank.pid, only=["nccl"]) as seen:
            eventually(lambda: seen.status("nccl").state == "degraded", "the warning")
            status = seen.status("nccl")
            assert "RAS" in status.reason and "2.29" in status.remedy
            rank.kill()
            eventually(lambda: seen.status("nccl").state == "working", "it to end with the job")

    def test_an_address_that_is_not_loopback_is_never_tried(self, namespace, rank):
        namespace.run("ip address add 192.0.2.1/32 dev lo")
        run(rank, f"serve({TEXT}, host='192.0.2.1')")
        assert ask(rank) is None
        assert run(rank, "heard") == []

    def test_another_jobs_listener_is_never_asked(self, namespace, rank):
        with ras_rank(namespace) as other:
            run(other, f"serve({TEXT})")
            assert ask(rank) is None
            run(rank, f"serve({TEXT})")
            with pytest.raises(ras.Refused, match="shares the port"):
                ask(rank)
            assert run(rank, "heard") == run(other, "heard") == []
            assert ask(rank, job=[rank, other]).communicators == 4

    def test_a_quiet_job_is_asked_on_its_own_port_and_a_moving_one_is_not(
        self, namespace, monkeypatch
    ):
        monkeypatch.setattr(watch, "QUIET_SECONDS", 2.0)
        with ras_rank(namespace, "NCCL_RAS_ADDR=localhost:3000") as rank:
            run(rank, f"load({str(libcuda())!r}, {str(libnccl())!r}), init_all('c')")
            run(rank, f"serve({TEXT}, {JSON}, port=3000)")
            with observe(rank.pid, only=["nccl"]) as seen:
                eventually(
                    lambda: run(rank, "all_reduce('c')") or len(seen.batches) > 6, "seven windows"
                )
                assert run(rank, "heard") == []
                eventually(lambda: seen.events(signals.RAS_STATUS), "an answer")
                assert seen.status("nccl").state == "working"

        assert seen.events(signals.RAS_STATUS)[0].details == {
            "communicators": "4",
            "problems": "4",
            "operations": str(ITS_OPERATIONS),
        }
        largest = seen.events(signals.RAS_PROBLEM)[0]
        assert (largest.subject, largest.details) == (
            "00000000000000a1",
            {
                "problem": "behind",
                "operation": "all_reduce",
                "size": "16",
                "count": "3",
                "ranks": "3,5,9",
            },
        )

    def test_nccls_own_server_answers_in_both_forms(self, rank):
        unfinished = [(1, 1, False, [(0, 0, 0)])]
        start_real_ras(rank, vendor_file(NCCL_13, "libnccl.so.2"), {}, unfinished)
        assert (ask(rank), ask(rank, as_json=False)) == (Status(0, [], 0), Status(0, []))

    @pytest.mark.long
    def test_nccls_own_server_still_gives_the_recorded_answers(self, rank):
        # From this library's debugging information.
        fields = {
            "peerInfo": 0x68A0,
            "peerInfoValid": 0x68C8,
            "commHash": 0x1206D0,
            "asyncResult": 0x1211FC,
            "abortFlag": 0x121200,
            "seqNumber": 0x122E78,
        }
        library = vendor_file("nvidia-nccl-cu12==2.29.7", "libnccl.so.2")
        start_real_ras(rank, library, fields, TROUBLED_JOB)
        eventually(lambda: in_order(ask(rank)).problems == ITS_PROBLEMS, "RAS to learn its peers")
        assert in_order(ask(rank, as_json=False)) == Status(4, ITS_PROBLEMS)
