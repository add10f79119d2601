"""A window outlasts the way into columns, and no Batch can break diagnosis."""

import random
import re
from statistics import fmean

import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core import signals
from gpusleuth_core.batches import Batch, FeatureBatch, Step
from gpusleuth_core.columns import floats, rows, states
from gpusleuth_core.columns.conversion import expand
from gpusleuth_core.columns.packing import pack, unpack
from gpusleuth_core.columns.readings import codes
from gpusleuth_core.columns.summariser import Summariser, Summarisers
from gpusleuth_core.columns.unsent import UNSENT
from gpusleuth_core.findings import Finding
from gpusleuth_core.plugins import modules_in
from gpusleuth_core.recordings import read_recording
from gpusleuth_core.signals import host, scheduler
from support.feeding import numbers_of
from support.paths import ROOT
from support.simulated_gpu_job import SimulatedGpuJob
from support.simulated_job import JOB, SimulatedJob


def first_window(job):
    return next(job.arrivals(1))[0]


def test_no_two_signals_have_the_same_code():
    assert len(set(codes().values())) == len(signals.all_signals())


def test_a_signal_is_sent_if_and_only_if_the_controller_reads_it():
    folders = ROOT / "controller", ROOT / "core/gpusleuth_core/columns"
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    words = set(re.findall(r"\.([A-Z_]+)\b", source))
    unread = {
        signal.name
        for module in modules_in(signals.__name__)
        for name, signal in vars(module).items()
        if isinstance(signal, signals.Signal) and name not in words and not signal.blocks_rank
        if signal.form not in (signals.Form.EVENT, signals.Form.STEP)
    }
    assert unread == UNSENT


@pytest.mark.parametrize(
    "name", ["golden/v1/job", "recordings/gpu/tensor", "recordings/lab/sharded"]
)
def test_a_real_recording_keeps_its_numbers_events_and_groups(name):
    agents, compared = Summarisers(), 0
    for arrival in list(read_recording(ROOT / "tests" / f"{name}.rec"))[:-1:3]:
        batch = agents.summarise(window := arrival.batch)
        again = expand(Batch.FromString(batch.SerializeToString()))
        assert (batch.skipped, again.shared.events) == (0, window.shared.events)
        for rank, was in zip(again.ranks, window.ranks, strict=True):
            assert numbers_of(rank) == pytest.approx(numbers_of(was), rel=1e-3, abs=1e-9)
            assert (rank.pid, rank.pod, rank.groups) == (was.pid, was.pod, was.groups)
            assert rank.measurements.events == was.measurements.events
            compared += len(numbers_of(was))
    assert compared > 500


@pytest.mark.parametrize("value", [0, 1, 16, 1980, 8192, -3])
def test_a_small_whole_number_stays_exact(value):
    assert floats.decode(floats.encode([value])).tolist() == [value]


def test_a_series_keeps_its_shape_only_where_it_could_be_a_cause():
    job, spike = SimulatedJob(ranks=1), [0.0] * 40 + [1.0] * 10
    job.ranks[0].signals = {host.IO_WAIT: spike, host.THROTTLED: [each / 20 for each in spike]}
    [rank] = expand(Summariser().summarise(first_window(job))).ranks
    series = {each.signal: each.values for each in rank.measurements.series}
    assert series[host.IO_WAIT.name] == pytest.approx(spike, 1e-3)
    assert series[host.THROTTLED.name] == pytest.approx([0.01] * 50, 1e-3)


def test_a_neighbour_is_named_once_it_takes_a_share_that_matters():
    job = SimulatedJob(ranks=1)
    takers = {"pid 1 (cron)": 0.001, "pid 2 (miner)": 0.1, scheduler.OWN_HELPERS: 0.001}
    job.ranks[0].signals = {(scheduler.CPU_TAKEN, name): each for name, each in takers.items()}
    [rank] = expand(Summariser().summarise(first_window(job))).ranks
    sent = {r.subject for r in rank.measurements.readings if r.signal == scheduler.CPU_TAKEN.name}
    assert sent == {"pid 2 (miner)", scheduler.OWN_HELPERS}


def test_of_many_calls_those_are_sent_that_can_explain_a_hang():
    job, agent = SimulatedJob(ranks=1), Summariser()

    def sent():
        [rank] = expand(agent.summarise(next(job.arrivals(0.5))[0])).ranks
        return [call.sequence for call in rank.collectives]

    for number in range(1, 100):
        job.ranks[0].call(
            "all_reduce", number, bytes=8 + number % 2, waited_ns=1, error=int(number == 7)
        )
    job.ranks[0].call("all_reduce", 100, bytes=8)
    assert sent() == [7, 98, 99, 100]
    for number in range(100, 110):
        job.ranks[0].call("all_reduce", number, bytes=8, waited_ns=1)
    assert sent() == [100, 109]


def test_a_row_adds_up_to_the_steps_that_train():
    window = first_window(SimulatedJob(ranks=2))
    trained = [step.duration_ns / 1e9 for step in window.ranks[0].steps]
    window.ranks[0].steps.add(kind=Step.INFERENCE, start_ns=window.end_ns - 9, duration_ns=9)
    batch = Summariser().summarise(window)
    row = rows.decode(batch.rows, 0)
    assert states.decode(batch.states).kinds == ((Step.TRAINING, 0b11),)
    assert (row.steps, row.period / row.steps) == pytest.approx(
        (len(trained), fmean(trained)), 1e-3
    )
    assert row.own + row.wait == pytest.approx(row.period, 2e-3)


def test_more_steps_than_can_be_counted_cost_only_the_oldest():
    window = first_window(SimulatedJob(ranks=2))
    window.ranks[0].steps.extend([window.ranks[0].steps[0]] * 2049)
    batch = Summariser().summarise(window)
    counts = [len(rank.steps) for rank in expand(batch).ranks]
    assert (counts, batch.skipped) == ([2048, 4], len(window.ranks[0].steps) - 2048)


def test_a_window_with_no_rank_is_a_batch_too():
    batch = Summariser().summarise(FeatureBatch(node="n", start_ns=1, end_ns=2, idle_pids=[7]))
    assert Diagnoser(JOB).feed(batch, 1.0) == []
    assert not expand(batch).ranks


def test_a_node_of_four_real_ranks_sends_a_tenth_of_what_it_measured():
    windows = [a.batch for a in read_recording(ROOT / "tests/recordings/gpu/tensor.rec")][:200]
    sent = map(Summarisers().summarise, windows)
    assert 10 * sum(each.ByteSize() for each in sent) < sum(each.ByteSize() for each in windows)


def test_a_part_that_would_fill_the_memory_is_not_unpacked():
    with pytest.raises(ValueError, match="unpacks to more than"):
        unpack(pack(bytes(64 << 20)))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 100))]
)
def test_damaged_batches_are_refused_or_give_valid_findings_and_the_job_goes_on(seed):
    job, diagnoser, dice = SimulatedGpuJob(per_node=2), Diagnoser(JOB), random.Random(seed)
    findings = job.feed(diagnoser, 12)
    for window, at in job.arrivals(10):
        batch = job.agents.summarise(window)
        name = dice.choice(["roster", "states", "rows", "steps", "readings", "subjects", "rest"])
        is_packed = name not in ("states", "rows") and dice.random() < 0.8
        data = bytearray(unpack(getattr(batch, name)) if is_packed else getattr(batch, name))
        place = dice.randrange(len(data))
        data[place : place + dice.randrange(3)] = dice.randbytes(2)
        setattr(batch, name, pack(data) if is_packed else bytes(data))
        try:
            findings += diagnoser.feed(batch, at)
        except ValueError as error:
            assert name in ("roster", "states", "rows") and "batch" in str(error)
    findings += job.feed(diagnoser, 40)
    assert [Finding.of(each.resource()).status for each in findings] == [f.status for f in findings]
    job.gpus[2].slowness = 1.5
    assert job.feed(diagnoser, 6)[-1].status.culprit.rank == 2
