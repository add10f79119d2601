"""The life of a finding from kernel windows, and what must not open one."""

import pytest

from gpusleuth_cli.local.session import LocalSession
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import Arrival, KernelWindow
from gpusleuth_core.findings import Cause, Phase
from gpusleuth_core.recordings import read_recording
from gpusleuth_core.signals import cuda, gpu
from support.feeding import feed
from support.kernel_steps import GpuJobWithKernels, JobWithKernels, kernel_window
from support.simulated_gpu_job import COMPUTING
from support.simulated_job import JOB, SimulatedJob

SYNC = {"sync": 30_000}


def started(seconds=4, faults=None):
    job, diagnoser = JobWithKernels(), Diagnoser(JOB)
    job.faults = faults or {}
    assert job.feed(diagnoser, seconds) == []
    return job, diagnoser


def story(findings):
    assert len({finding.name for finding in findings}) == 1
    told = [(finding.status.phase, finding.status.cause) for finding in findings]
    return list(dict.fromkeys(told))


@pytest.mark.parametrize(
    ("fault", "cause", "blamed"),
    [
        ("sync", Cause.KERNEL_BLOCKED, "cudaStreamSynchronize"),
        ("helper", Cause.KERNEL_BLOCKED, "permute"),
        ("rival", Cause.KERNEL_SLOWED, "background_gemm"),
    ],
)
def test_a_fault_is_one_finding_through_a_restore(fault, cause, blamed):
    job, diagnoser = started()
    job.faults[1] = {fault: 30_000}
    assert job.feed(diagnoser, 2) == []
    assert diagnoser.kernel_requests() == {"node-1": [1001]}
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    [opened] = job.feed(diagnoser, 10)
    status = opened.status
    assert (status.cause, status.culprit.rank, status.culprit.node) == (cause, 1, "node-1")
    assert status.impact.slowdown_percent == pytest.approx(30, abs=1)
    assert blamed in status.summary and "layer_09" in status.summary
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    assert diagnoser.findings == [opened]
    job.faults = {}
    assert job.feed(diagnoser, 2) == []
    [resolved] = job.feed(diagnoser, 4)
    assert (resolved.name, resolved.status.phase) == (opened.name, Phase.RESOLVED)
    assert (diagnoser.findings, diagnoser.kernel_requests()) == ([], {})


def test_a_fault_of_every_rank_is_one_finding_that_blames_none():
    job, diagnoser = started()
    job.faults = {0: SYNC, 1: SYNC}
    findings = job.feed(diagnoser, 8)
    assert story(findings) == [(Phase.ACTIVE, Cause.KERNEL_BLOCKED)]
    assert (findings[-1].status.culprit.rank, findings[-1].status.culprit.node) == (None, None)
    assert story([*findings, *diagnoser.finish(job.now)])[-1][0] is Phase.RESOLVED


def test_a_finding_resolves_when_windows_stop():
    job, diagnoser = started()
    job.faults[1] = SYNC
    job.feed(diagnoser, 4)
    assert diagnoser.tick(job.now + 20) == []
    [resolved] = diagnoser.tick(job.now + 61)
    assert "No more kernel windows" in resolved.status.summary


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"loader": 50_000}),
        ({}, {"clock": 0.6}),
        ({}, {"sync": 0}),
        ({}, {"sync": 0, "clock": 0.6}),
        ({}, {"helper": 2000}),
        ({}, {"work": "evaluation", "sync": 30_000}),
        ({"sync": 100}, {"sync": 50_000}),
        ({"rival": 100}, {"rival": 50_000}),
    ],
    ids=str,
)
def test_no_kernel_is_blamed_for(before, after):
    job, diagnoser = started(faults={0: before})
    job.faults = {0: after}
    assert job.feed(diagnoser, 8) == []


def test_one_bad_window_at_a_time_is_no_finding():
    job, diagnoser = started()
    for faults in [{1: SYNC}, {}] * 3:
        job.faults = faults
        assert job.feed(diagnoser, 2) == []


def test_an_evaluation_does_not_replace_the_baseline_of_training():
    job, diagnoser = started()
    job.faults[1] = {"work": "evaluation"}
    job.feed(diagnoser, 4)
    job.faults[1] = SYNC
    assert story(job.feed(diagnoser, 4)) == [(Phase.ACTIVE, Cause.KERNEL_BLOCKED)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda window: setattr(window, "lost", 1),
        lambda window: setattr(window, "intact_until", 10),
        lambda window: window.lane.pop(),
        lambda window: window.names.pop(),
        lambda window: window.shapes.pop(),
        lambda window: window.CopyFrom(KernelWindow(start_ns=1)),
    ],
)
def test_a_damaged_window_is_not_judged(damage):
    job, diagnoser = started()
    job.faults[1] = SYNC
    for batch, at in job.arrivals(4):
        if batch.ranks[0].HasField("kernels"):
            damage(batch.ranks[0].kernels)
        assert feed(diagnoser, batch, at) == []


def test_a_recording_replays_to_the_findings_that_were_made_live(tmp_path):
    job, recording, changes = JobWithKernels(), tmp_path / "job.rec", ([], [])
    with LocalSession(record=recording, on_change=lambda new, _: changes[0].append(new)) as live:
        for job.faults in ({}, {1: SYNC}, {}):
            for batch, at in job.arrivals(4):
                live.receive(Arrival(at=at, batch=batch))
            assert live.kernel_pids() == ([1001] if job.faults else [])
    with LocalSession(on_change=lambda new, _: changes[1].append(new)) as replay:
        for arrival in read_recording(recording):
            replay.receive(arrival)
    assert len(changes[0]) == 2 and changes[0] == changes[1]


def test_a_snapshot_holds_one_window_for_ranks_that_do_the_same_work():
    sizes = []
    for ranks in (2, 16):
        job, diagnoser = JobWithKernels(ranks=ranks), Diagnoser(JOB)
        job.feed(diagnoser, 2)
        sizes.append(len(diagnoser.snapshot()))
    assert (sizes[1] - sizes[0]) / 14 < kernel_window().ByteSize() / 5


class TestBesideASlowdown:
    @pytest.fixture
    def slowed(self):
        job, diagnoser = started(seconds=16)
        job.sends_windows, job.ranks[1].sleep = False, 0.1
        findings = job.feed(diagnoser, 8)
        assert story(findings) == [(Phase.ACTIVE, Cause.UNKNOWN)]
        assert diagnoser.kernel_requests() == {"node-1": [1001]}
        job.sends_windows = True
        return job, diagnoser, findings

    def test_windows_give_its_finding_a_cause(self, slowed):
        job, diagnoser, findings = slowed
        job.faults[1] = {"sync": 100_000}
        findings += job.feed(diagnoser, 16)
        assert diagnoser.findings == findings[-1:]
        job.faults, job.ranks[1].sleep = {}, 0
        assert story(findings + job.feed(diagnoser, 10)) == [
            (Phase.ACTIVE, Cause.UNKNOWN),
            (Phase.ACTIVE, Cause.KERNEL_BLOCKED),
            (Phase.RESOLVED, Cause.KERNEL_BLOCKED),
        ]

    def test_it_is_unexplained_again_if_it_outlasts_the_kernels_fault(self, slowed):
        job, diagnoser, findings = slowed
        job.faults[1] = {"sync": 100_000}
        findings += job.feed(diagnoser, 6)
        job.faults = {}
        findings += job.feed(diagnoser, 34)
        assert story(findings) == [
            (Phase.ACTIVE, Cause.UNKNOWN),
            (Phase.ACTIVE, Cause.KERNEL_BLOCKED),
        ]
        assert [each.status.cause for each in (findings[-1], *diagnoser.findings)] == [
            "Unknown"
        ] * 2

    def test_an_innocent_window_ends_the_request(self, slowed):
        job, diagnoser, _ = slowed
        job.feed(diagnoser, 4)
        assert diagnoser.kernel_requests() == {}

    def test_a_later_one_is_the_same_incident_until_it_has_another_cause(self):
        job, diagnoser = started(seconds=16)
        job.faults[1] = SYNC
        findings = job.feed(diagnoser, 4)
        job.ranks[1].sleep = 0.1
        assert story(findings + job.feed(diagnoser, 10)) == [(Phase.ACTIVE, Cause.KERNEL_BLOCKED)]
        job.ranks[1].sleep, job.ranks[1].neighbour = 0, 0.5
        job.feed(diagnoser, 12)
        causes = {finding.status.cause for finding in diagnoser.findings}
        assert causes == {Cause.KERNEL_BLOCKED, Cause.CPU_INTERFERENCE}


def test_a_finding_gains_the_operator_and_line_from_a_window_that_has_them():
    job, diagnoser = started()
    job.faults[1] = SYNC
    [without] = job.feed(diagnoser, 4)
    told = []
    for batch, at in job.arrivals(6):
        if (window := batch.ranks[0].kernels).shape:
            window.origins.add(operator="aten::item", line="log (train.py:7)\x1b[2J")
            window.origin.extend([1] * len(window.shape))
        told += feed(diagnoser, batch, at)
    assert [each.name for each in told] == [without.name]
    assert "from aten::item in log (train.py:7)" in told[0].status.summary
    assert "\x1b" not in told[0].status.summary


@pytest.mark.parametrize(("gpm", "words"), [(True, "(measured by GPM)"), (False, "only estimated")])
def test_a_finding_says_what_was_measured_of_the_gpu(gpm, words):
    job, diagnoser = GpuJobWithKernels(ranks=1, tensor=1, gpm=gpm), Diagnoser(JOB)
    job.feed(diagnoser, 6)
    job.faults[0], job.gpus[0].computing = SYNC, COMPUTING | {gpu.SM_ACTIVITY: 0.5}
    [status] = [finding.status for finding in job.feed(diagnoser, 4)]
    assert words in " ".join(status.chain)
    activity = [
        (e.baseline, e.observed) for e in status.evidence if e.signal == gpu.SM_ACTIVITY.name
    ]
    assert activity == [pytest.approx((0.83, 0.47), abs=0.03)] * gpm


class TestASlowGpu:
    def slowed(self, *, has_opted_in=True):
        job, diagnoser = GpuJobWithKernels(ranks=4), Diagnoser(JOB)
        job.sends_windows = has_opted_in
        assert job.feed(diagnoser, 20) == []
        job.sends_windows, job.gpus[1].slowness = False, 1.3
        return job, diagnoser, job.feed(diagnoser, 6)

    @pytest.mark.parametrize(
        ("fault", "words"),
        [
            ({"clock": 1 / 1.3}, "all kernels are slower, by 30%"),
            ({"slow_layer": 30_000}, "only some kernels are slower"),
            ({"loader": 30_000}, "no kernel is slower"),
            ({"work": "evaluation"}, "cannot be compared"),
        ],
        ids=str,
    )
    def test_is_compared_with_one_peer_once(self, fault, words):
        job, diagnoser, findings = self.slowed()
        assert diagnoser.kernel_requests() == {"node-0": [1000], "node-1": [1001]}
        job.sends_windows, job.faults[1] = True, fault
        findings += job.feed(diagnoser, 4)
        assert story(findings) == [(Phase.ACTIVE, Cause.GPU_SLOW)]
        sentence = findings[-1].status.chain[-1]
        assert words in sentence and "rank 0" in sentence.lower()
        assert ("layer_03" in sentence) == ("slow_layer" in fault)
        assert diagnoser.kernel_requests() == {}
        restored = Diagnoser.restore(JOB, diagnoser.snapshot())
        assert restored.findings[0].status.chain.count(sentence) == 1

    def test_of_a_job_that_has_not_opted_in_asks_for_nothing(self):
        _, diagnoser, findings = self.slowed(has_opted_in=False)
        assert story(findings) == [(Phase.ACTIVE, Cause.GPU_SLOW)]
        assert diagnoser.kernel_requests() == {}


class TestWithProbesAlone:
    """Amounts are per half second, in which there are five steps when healthy and half as many."""

    @pytest.mark.parametrize(
        ("signals", "is_blocked"),
        [
            ({cuda.SYNCS: 25, cuda.SYNC_WAIT: 0.35}, True),
            ({cuda.SYNCS: 25, cuda.SYNC_WAIT: 0.1, cuda.COPY_WAIT: 0.25}, True),
            ({cuda.SYNCS: 2.5, cuda.SYNC_WAIT: 0.35}, False),
            ({cuda.SYNCS: 25, cuda.SYNC_WAIT: 0.1}, False),
            (
                {
                    cuda.SYNCS: 25,
                    cuda.SYNC_WAIT: 0.35,
                    (gpu.IN_USE, "GPU-1"): 1,
                    (gpu.NEIGHBOUR_UTILIZATION, "GPU-1"): 0.5,
                },
                False,
            ),
        ],
        ids=["new syncs", "new .item()", "longer waits", "free syncs", "a neighbour"],
    )
    def test_new_synchronisations_must_account_for_the_time(self, signals, is_blocked):
        job, diagnoser = SimulatedJob(ranks=1), Diagnoser(JOB)
        job.ranks[0].signals = {cuda.SYNCS: 5, cuda.SYNC_WAIT: 0.2, cuda.COPY_WAIT: 0}
        job.feed(diagnoser, 15)
        job.ranks[0].sleep, job.ranks[0].signals = 0.1, signals
        causes = {finding.status.cause for finding in job.feed(diagnoser, 12)}
        assert causes and (Cause.KERNEL_BLOCKED in causes) == is_blocked

    def test_the_rank_that_has_them_is_named(self):
        job, diagnoser = SimulatedJob(), Diagnoser(JOB)
        for rank in job.ranks:
            rank.signals = {cuda.SYNCS: 5, cuda.SYNC_WAIT: 0.2}
        job.feed(diagnoser, 15)
        for rank in job.ranks:
            rank.signals = {cuda.SYNCS: 25 if rank.number == 2 else 2.5, cuda.SYNC_WAIT: 0.35}
            rank.sleep = 0.1  # Under NCCL, the peers wait for their own devices.
        [status] = [finding.status for finding in job.feed(diagnoser, 6)]
        assert (status.cause, status.culprit.rank) == (Cause.KERNEL_BLOCKED, 2)
