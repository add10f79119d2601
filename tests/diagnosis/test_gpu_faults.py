import pytest

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.findings import Cause, Phase, Symptom
from gpusleuth_core.signals import gpu, kernel_log
from support.feeding import feed
from support.simulated_job import JOB

PCI = "0000:9b:00"


@pytest.fixture
def on_gpu(learned):
    job, diagnoser = learned(seconds=12)
    rank = job.ranks[1]
    rank.signals = {(gpu.IN_USE, "GPU-1"): 1}
    rank.event(gpu.IDENTITY, "GPU-1", shared=True, pci=PCI)
    job.feed(diagnoser, 1)
    return job, diagnoser, rank


def test_reports_of_one_fault_from_two_sources_are_one_finding(on_gpu):
    job, diagnoser, rank = on_gpu
    findings = []
    for _ in range(3):
        rank.event(kernel_log.XID, PCI, shared=True, xid=119, hardware=True)
        rank.event(gpu.XID, "GPU-1", shared=True, xid=119, hardware=True)
        findings += job.feed(diagnoser, 5)
    [finding] = findings
    status = finding.status
    assert (status.symptom, status.cause) == (Symptom.HARDWARE_FAULT, Cause.GPU_FAULT)
    assert (status.culprit.rank, status.culprit.node, status.culprit.gpu) == (1, "node-0", "GPU-1")

    rank.event(gpu.LOST, "GPU-1", shared=True)
    [graver] = job.feed(diagnoser, 1)
    assert graver.name == finding.name and "fell off" in graver.status.summary
    [resolved] = diagnoser.finish(job.now)
    assert (resolved.name, resolved.status.phase) == (finding.name, Phase.RESOLVED)


@pytest.mark.parametrize(("pci", "xid"), [(PCI, 13), (PCI, 31), ("0000:1a:00", 79)])
def test_an_applications_xid_or_another_gpus_is_no_fault_of_this_jobs_hardware(on_gpu, pci, xid):
    job, diagnoser, rank = on_gpu
    rank.event(kernel_log.XID, pci, shared=True, xid=xid)
    assert job.feed(diagnoser, 5) == []


@pytest.mark.parametrize(("nvml", "findings"), [("working", 0), ("absent", 1)])
def test_a_job_with_no_known_gpu_is_told_only_where_nvml_cannot_say(learned, nvml, findings):
    job, diagnoser = learned(seconds=12)
    job.ranks[0].event(kernel_log.XID, PCI, shared=True, xid=79)
    batch, at = next(job.arrivals(1))
    batch.collectors.add(name="nvml", state=nvml)
    assert len(feed(diagnoser, batch, at)) == findings


def with_reading(job, diagnoser, signal, value):
    findings = []
    for batch, at in job.arrivals(1):
        if batch.node == "node-0":
            batch.shared.readings.add(signal=signal.name, subject="GPU-1", value=value)
        findings += feed(diagnoser, batch, at)
    return findings


@pytest.mark.parametrize("xid", [94, 119])
def test_a_gpu_that_needs_a_reset_is_not_said_to_have_left_the_bus(on_gpu, xid):
    job, diagnoser, rank = on_gpu
    rank.event(gpu.LOST, "GPU-1", shared=True, error="GPU requires reset", needs_reset=True)
    [first] = job.feed(diagnoser, 1)
    diagnoser = Diagnoser.restore(JOB, diagnoser.snapshot())
    rank.event(kernel_log.XID, PCI, shared=True, xid=xid)
    [explained] = job.feed(diagnoser, 1)
    assert explained.name == first.name and f"Xid {xid}" in explained.status.summary
    for status in (first.status, explained.status):
        assert "fell off" not in status.summary and "Drain the node and reset" in status.action


def test_the_drivers_call_for_a_reboot_is_passed_on(on_gpu):
    job, diagnoser, rank = on_gpu
    rank.event(kernel_log.XID, PCI, shared=True, xid=154, needs_reboot=True)
    [finding] = job.feed(diagnoser, 1)
    assert "reboot the node" in finding.status.action


@pytest.mark.parametrize(
    ("signal", "severity"), [(gpu.REMAP_FAILED, "Critical"), (gpu.ECC_UNCORRECTED, "Warning")]
)
def test_bad_memory_is_a_fault_even_with_no_xid(on_gpu, signal, severity):
    job, diagnoser, _ = on_gpu
    assert with_reading(job, diagnoser, signal, 0) == []
    assert with_reading(job, diagnoser, gpu.ECC_UNCORRECTED_TOTAL, 3) == []
    [finding] = with_reading(job, diagnoser, signal, 1)
    status = finding.status
    assert (status.cause, status.severity) == (Cause.GPU_FAULT, severity)
    assert (status.culprit.rank, status.culprit.gpu) == (1, "GPU-1")
    assert [evidence.signal for evidence in status.evidence] == [signal.name]


class TestACallThatHangs:
    def hang(self, on_gpu, reports, subject="GPU-1", call="nvmlDeviceGetClockInfo"):
        job, diagnoser, rank = on_gpu
        findings = []
        for _ in range(reports):
            rank.event(gpu.UNRESPONSIVE, subject, shared=True, call=call)
            findings += job.feed(diagnoser, gpu.REFRESH_SECONDS - 1)
        return findings

    @pytest.mark.parametrize(("subject", "culprit"), [("GPU-1", "GPU-1"), ("", None)])
    def test_is_a_fault_once_it_lasts(self, on_gpu, subject, culprit):
        assert self.hang(on_gpu, 3, subject) == []
        [finding] = self.hang(on_gpu, 2, subject)
        status = finding.status
        assert (status.symptom, status.cause) == (Symptom.HARDWARE_FAULT, Cause.GPU_FAULT)
        assert (status.culprit.node, status.culprit.gpu) == ("node-0", culprit)

    def test_slow_calls_that_return_do_not_add_up(self, on_gpu):
        job, diagnoser, _ = on_gpu
        for _ in range(2):
            assert self.hang(on_gpu, 2) + with_reading(job, diagnoser, gpu.ANSWERING, 1) == []

    def test_the_agents_own_silent_helper_is_not_the_gpus_fault(self, on_gpu):
        assert self.hang(on_gpu, 4, call="its helper process") == []


@pytest.mark.parametrize(
    ("signal", "subject", "details", "findings"),
    [
        (kernel_log.XID, PCI, {"xid": 94, "gpu_instance": 5}, 0),
        (kernel_log.XID, PCI, {"xid": 94, "gpu_instance": 5, "pid": 77}, 1),
        (gpu.XID, "GPU-1", {"xid": 94}, 1),
        (kernel_log.XID, PCI, {"xid": 95, "gpu_instance": 5}, 1),
    ],
    ids=["another's", "its process", "its instance", "not contained"],
)
def test_under_mig_a_contained_error_alarms_only_the_job_that_it_hit(
    on_gpu, signal, subject, details, findings
):
    job, diagnoser, rank = on_gpu
    rank.event(gpu.IDENTITY, "GPU-1", shared=True, pci=PCI, mig=True)
    rank.event(signal, subject, shared=True, **details)
    assert len(with_reading(job, diagnoser, gpu.ECC_UNCORRECTED, 1)) == findings


@pytest.mark.parametrize(
    ("signal", "details", "action"),
    [
        (kernel_log.PCIE_ERROR, {"signature": "aer_fatal_report"}, "Drain and reboot"),
        (kernel_log.DRIVER_ERROR, {"signature": "reset_required"}, "reset the GPU"),
        (kernel_log.XID, {"xid": 45, "caused_by": 149}, "Drain"),
        (kernel_log.XID, {"xid": 145, "fatal": False, "contained": True}, "Restart the program"),
    ],
)
def test_faults_that_the_xids_number_does_not_tell(on_gpu, signal, details, action):
    job, diagnoser, rank = on_gpu
    rank.event(signal, "0000:1a:00", shared=True, **details)
    rank.event(signal, PCI, shared=True, **details)
    [status] = [finding.status for finding in job.feed(diagnoser, 1)]
    assert (status.cause, status.culprit.gpu) == (Cause.GPU_FAULT, "GPU-1")
    assert action in status.action


def test_the_log_and_not_nvml_says_how_grave_an_nvlink_error_is(on_gpu):
    job, diagnoser, rank = on_gpu
    rank.event(gpu.XID, "GPU-1", shared=True, xid=145, hardware=True)
    rank.event(kernel_log.XID, PCI, shared=True, xid=145, fatal=False)
    findings = []
    for batch, at in job.arrivals(1):
        batch.collectors.add(name="kernel_log", state="working")
        findings += feed(diagnoser, batch, at)
    assert [finding.status.severity for finding in findings] == ["Info"]


@pytest.mark.parametrize(("spans_nodes", "expected"), [(True, [Cause.NETWORK_FAULT]), (False, [])])
def test_a_dead_nic_concerns_a_job_that_spans_nodes(on_gpu, spans_nodes, expected):
    job, diagnoser, rank = on_gpu
    rank.event(kernel_log.NIC_ERROR, "0000:5e:00", shared=True, signature="nic_dead", device="NIC")
    batch, at = next(job.arrivals(1))
    for each in batch.ranks:
        each.world_size = len(batch.ranks) * (1 + spans_nodes)
    assert [finding.status.cause for finding in feed(diagnoser, batch, at)] == expected
