import json
import os
import sys
from contextlib import ExitStack, contextmanager

import pytest

from gpusleuth_agent.collectors.python.python_calls import shares_by_function
from gpusleuth_core.batches import SECOND_NS, TICK_NS
from gpusleuth_core.signals import python as signals
from support.children import child
from support.light_rank import compute_library
from support.native import compile_c
from support.observing import observe
from support.paths import ROOT
from support.sandbox import PRIVATE, pid_inside, sandbox
from support.waiting import eventually

SCRIPT = ROOT / "tests/jobs/python_habits.py"
TICK = TICK_NS / SECOND_NS
# Debian's interpreter is one stripped executable. Name any others in GPUSLEUTH_TEST_INTERPRETERS.
INTERPRETERS = [
    sys.executable,
    "/usr/bin/python3",
    *filter(None, os.environ.get("GPUSLEUTH_TEST_INTERPRETERS", "").split(":")),
]


class Job:
    def __init__(self, process, pid, seen):
        self.process, self.pid, self.seen = process, pid, seen

    def run(self, command):
        """What the job measured. Afterwards `seen` holds only the windows that this took."""
        self.seen.batches.clear()
        answer = json.loads(self.process.ask(command))
        self.seen.wait_windows()
        return answer

    def total(self, signal, subject=None):
        return self.seen.total(signal, self.pid, subject)

    def seconds_in(self, signal, spans):
        """The sum of a series within a tick of the spans, and elsewhere."""
        sums = {True: 0, False: 0}
        for series in self.seen.series(signal, self.pid):
            for index, share in enumerate(series.values):
                at = series.start_ns + index * TICK_NS
                inside = any(start - 2 * TICK_NS < at < end + TICK_NS for start, end in spans)
                sums[inside] += share * TICK
        return sums[True], sums[False]


@contextmanager
def contained(interpreter):
    """In a sandbox, from a script that exists only there."""
    command = (interpreter, PRIVATE / SCRIPT.name, compute_library())
    with child(*sandbox(SCRIPT), *command) as process:
        assert process.hear() == "ready"
        yield process, pid_inside(process)


@pytest.fixture(scope="module", params=INTERPRETERS)
def job(request):
    with ExitStack() as stack:
        process, pid = stack.enter_context(contained(request.param))
        if request.param == sys.executable:  # Servers do, and it changes what the agent looks for.
            process.ask("freeze")
        process.ask("grow")
        seen = stack.enter_context(observe(process.pid, only=["python_gc", "python_gil"]))
        seen.process(pid).saw_work()
        for signal in (signals.GC_PAUSED, signals.GIL_WAIT):
            eventually(lambda s=signal: seen.series(s, pid), signal.name, timeout=20)
        job = Job(process, pid, seen)
        job.run("settle")
        yield job


@pytest.mark.ebpf
class TestGarbageCollection:
    def counts(self, job):
        return [job.total(signals.GC_COLLECTIONS, generation) for generation in "012"]

    def longest(self, job):
        return max(r.value for r in job.seen.readings(signals.GC_LONGEST_PAUSE, job.pid))

    def test_full_collections_are_counted_timed_and_placed(self, job):
        truth = job.run("collect_fully")
        assert self.counts(job) == truth["counts"] == [0, 0, 3]
        total = pytest.approx(truth["total"], rel=0.25, abs=3 * TICK)
        assert job.total(signals.GC_PAUSE_TIME) == total
        spans = [pause["span"] for pause in truth["longest"]]
        assert job.seconds_in(signals.GC_PAUSED, spans) == (total, 0)

    def test_thousands_of_young_collections_do_not_hide_a_long_one(self, job):
        truth = job.run("collect_amid_young")
        assert self.counts(job) == truth["counts"] == [7999, 0, 1]
        assert self.longest(job) == pytest.approx(
            truth["longest"][0]["cpu"], rel=0.25, abs=2 * TICK
        )
        assert job.total(signals.GC_PAUSE_TIME) == pytest.approx(truth["total"], rel=0.35)


@pytest.mark.ebpf
class TestGil:
    def test_the_main_thread_waits_while_another_holds_the_lock(self, job):
        spans = job.run("wait_for_the_gil")
        held = sum(end - start for start, end in spans) / SECOND_NS
        inside, _ = job.seconds_in(signals.GIL_WAIT, spans)
        assert inside == pytest.approx(held, rel=0.25)
        assert job.total(signals.GIL_WAIT_TIME, signals.MAIN_THREAD) == pytest.approx(
            held, rel=0.25
        )

    def test_sleeping_and_other_locks_are_not_waits_for_the_gil(self, job):
        job.run("wait_for_other_things")
        assert job.seen.readings(signals.GIL_WAIT_TIME, job.pid)
        assert job.total(signals.GIL_WAIT_TIME) < 0.05
        assert {job.seen.status(name).state for name in ("python_gc", "python_gil")} == {"working"}


@pytest.mark.ebpf
def test_an_interpreter_that_offers_no_way_in_is_degraded_and_not_zero(tmp_path):
    source = tmp_path / "other.c"
    source.write_text("#include <unistd.h>\nint main(void) { return pause(); }\n")
    program = compile_c("python3.99", [source])
    with (
        child(program, env={"LD_PRELOAD": str(compute_library())}) as process,
        observe(process.pid, only=["python_gc", "python_gil"]) as seen,
    ):
        seen.as_rank(process.pid)
        for name in ("python_gc", "python_gil"):
            eventually(lambda n=name: seen.status(n).state == "degraded", name)
            assert seen.status(name).reason and seen.status(name).remedy
        assert not any(rank.measurements.ByteSize() for rank in seen.ranks())


class TestCallTime:
    @pytest.mark.ebpf
    @pytest.mark.parametrize(
        "interpreter",
        [
            sys.executable,
            pytest.param("/usr/bin/python3", marks=pytest.mark.long),
            *INTERPRETERS[2:],
        ],
    )
    def test_time_is_shared_out_among_the_main_threads_functions(self, interpreter):
        with contained(interpreter) as (process, pid):
            process.ask("alternate")
            with observe(process.pid, only=["python_calls"]) as seen:
                seen.process(pid).saw_work()
                readings = eventually(
                    lambda: seen.readings(signals.CALL_TIME, pid), "a profile", 20
                )
                assert seen.status("python_calls").agent_cpu_seconds > 0
        shares = {reading.subject.split()[0]: reading.value for reading in readings}
        assert shares["mostly_here"] == pytest.approx(0.75, abs=0.2)
        assert shares["sometimes_here"] == pytest.approx(0.25, abs=0.2)

    @pytest.mark.parametrize("output", [b"", b"\xff\0", b"thread (1): MainThread;f (a.py:1) 3\n"])
    def test_a_profile_with_too_few_samples_is_missing(self, output):
        assert shares_by_function(output) is None
