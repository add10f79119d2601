import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpusleuth_agent.collectors.python.stuck_stacks.rhythm import Rhythm
from gpusleuth_agent.cpython.dumps import parse_dump
from gpusleuth_agent.cpython.spy import Spy
from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.catalog import collector_modules
from gpusleuth_core.signals.python import GC_COLLECTIONS, GIL_WAIT, STUCK_STACK
from support.children import child, descendants, job_python
from support.light_rank import light_rank
from support.observing import JOB, observe
from support.paths import ROOT
from support.sandbox import PRIVATE, pid_inside, sandbox
from support.waiting import eventually

SCRIPT = ROOT / "tests/jobs/stalling.py"
PYTHON_COLLECTORS = ("python_calls", "python_gc", "python_gil", "stuck_stacks")


@pytest.fixture(scope="module")
def watched():
    command = (*sandbox(SCRIPT), job_python(), PRIVATE / SCRIPT.name, "hunter2")
    with child(*command, env={"TOKEN": "hunter2", "GLOO_SOCKET_IFNAME": "lo"}) as job:
        assert job.hear() == "ready"
        with observe(job.pid, only=["gloo", *PYTHON_COLLECTORS]) as seen:
            yield job, pid_inside(job), seen


@pytest.mark.ebpf
@pytest.mark.untimed
@pytest.mark.pytorch
class TestARankInASandbox:
    def let_it_work(self, pid, seen):
        seen.batches.clear()
        eventually(lambda: len(seen.collectives(pid)) > 10, "progress")
        seen.batches.clear()

    def test_its_stack_says_where_it_is_stuck_and_holds_no_secret(self, watched):
        job, pid, seen = watched
        self.let_it_work(pid, seen)
        assert job.ask() == "stuck"
        [event] = eventually(lambda: seen.events(STUCK_STACK, pid), "a stack")
        job.tell()
        line = SCRIPT.read_text().splitlines().index('    print("stuck")') + 2
        stack = event.details["stack"].splitlines()
        assert stack[0] == f"get_stuck (stalling.py:{line})"
        assert [frame.split()[0] for frame in stack[1:]] == ["train", "<module>"]
        assert event.details["threads"].startswith("wait_in_the_background (")
        assert not any(b"prefetcher" in batch.SerializeToString() for batch in seen.batches)
        assert float(event.details["stalled_seconds"]) >= 3
        assert not any(b"hunter2" in batch.SerializeToString() for batch in seen.batches)

    def test_a_stopped_rank_is_read_and_stays_stopped(self, watched):
        _, pid, seen = watched
        self.let_it_work(pid, seen)
        os.kill(pid, signal.SIGSTOP)
        [event] = eventually(lambda: seen.events(STUCK_STACK, pid), "a stack")
        assert "train (stalling.py:" in event.details["stack"]
        assert "State:\tT (stopped)" in Path(f"/proc/{pid}/status").read_text()
        os.kill(pid, signal.SIGCONT)
        self.let_it_work(pid, seen)

    def test_the_other_python_collectors_see_it_too(self, watched):
        _, pid, seen = watched
        self.let_it_work(pid, seen)
        eventually(lambda: seen.total(GC_COLLECTIONS, pid, "1"), "its garbage collections")
        assert seen.series(GIL_WAIT, pid)
        assert {seen.status(name).state for name in PYTHON_COLLECTORS} == {"working"}


@pytest.mark.ebpf
def test_a_py_spy_that_overruns_its_deadline_is_ended_and_shows_in_health():
    endless = ("record", "--format=raw", "--output=/dev/stdout")
    with light_rank() as rank, ExitStack() as resources:
        before = set(descendants(os.getpid()))
        spy = Spy(endless, lambda output: output or None, 0.2, resources)
        process = Process(rank.pid, JOB, "", procfs.stat(rank.pid))
        for _ in range(2):
            assert spy.health().state == "working"
            spy.start(process)
            eventually(lambda: not list(spy.finished()) and not spy.errands, "the deadline")
        assert spy.health().state == "degraded"
        assert set(descendants(os.getpid())) <= before


def test_it_runs_after_every_collector_that_reports_progress():
    names = list(collector_modules())
    assert {"gloo", "nccl", "process_groups", "steps"} <= set(names[: names.index("stuck_stacks")])


class TestRhythm:
    def looks(self, progress, until):
        """When a rank that progresses at these times is looked at."""
        rhythm, looks = Rhythm(0), []
        for now in (half / 2 for half in range(1, 2 * until)):
            if now in progress:
                rhythm.saw_progress(now)
            elif rhythm.is_due(now):
                rhythm.looked(now)
                looks.append(now)
        return looks

    def test_a_hang_is_looked_at_soon_and_then_ever_less_often(self):
        looks = self.looks(range(11), until=1200)
        assert [at - 10 for at in looks] == [3, 6, 12, 24, 48, 96, 192, 384, 684, 984]

    def test_slow_steps_are_no_stall_once_their_rhythm_is_known(self):
        assert self.looks(range(0, 201, 20), until=250) == [3, 6, 12, 240]

    def test_one_checkpoint_does_not_delay_the_look_at_a_later_hang(self):
        assert 83 in self.looks({*range(11), *range(70, 81)}, until=90)


class TestDumps:
    def dump(self, *threads):
        def frame(name):
            return {"name": name, "filename": "/a/b.py", "short_filename": None, "line": 1}

        listed = [{"frames": [*map(frame, names)]} for names in threads]
        return parse_dump(json.dumps(listed).encode())

    def test_deep_stacks_keep_both_ends_and_many_threads_stay_small(self):
        dump = self.dump(*[["x" * 5000] * 9] * 100, [f"f{depth}" for depth in range(1000)])
        lines = dump.stack.splitlines()
        assert (lines[0], lines[24], lines[-1]) == (
            "f0 (/a/b.py:1)",
            "... 968 more calls",
            "f999 (/a/b.py:1)",
        )
        assert len(dump.stack) + len(dump.threads) < 3000

    def test_a_name_cannot_add_lines_or_control_a_terminal(self):
        assert self.dump(["a\nb\x1b[2J"]).stack == "a?b?[2J (/a/b.py:1)"

    @pytest.mark.parametrize("output", [b"", b"[]", b'[{"frames": 1}]', b'[{"thread_name": "\xff'])
    def test_useless_output_is_no_stack(self, output):
        assert parse_dump(output) is None
