"""A copy of real adapters' sysfs files, whose counters the tests move."""

import os
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from gpusleuth_agent.collectors.comms.rdma import RdmaCollector
from gpusleuth_agent.discovery.pod_sysfs import open_sysfs
from gpusleuth_agent.runtime.node import Settings
from gpusleuth_agent.runtime.sampler import Sampler
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals import rdma
from support.light_rank import light_rank
from support.namespaces import connect, network_namespace
from support.observing import observe
from support.paths import shared_data
from support.waiting import eventually

PORT = "mlx5_0:1"


class Adapters:
    def __init__(self, root):
        self.devices = root / "sys/class/infiniband"
        shutil.copytree(shared_data("infiniband"), self.devices, copy_function=shutil.copyfile)
        for folder, _, _ in os.walk(self.devices):
            os.chmod(folder, 0o755)

    def file(self, name, device="mlx5_0"):
        return self.devices / device / "ports/1" / name

    def set(self, name, value, device="mlx5_0"):
        self.file(name, device).write_text(f"{value}\n")

    def add(self, name, amount, device="mlx5_0"):
        self.set(name, int(self.file(name, device).read_text()) + amount, device)


@pytest.fixture
def adapters(tmp_path):
    return Adapters(tmp_path)


@pytest.fixture
def collector(adapters, tmp_path):
    with ExitStack() as resources:
        node = SimpleNamespace(settings=Settings("node", host_root=tmp_path), sampler=Sampler())
        yield RdmaCollector(node, resources)


def sample(collector, windows=4):
    """The sums of the readings by signal and port, and the events. Four windows read every file."""
    window, sums = Window(0, 0, []), {}
    for _ in range(windows):
        collector.sample(window)
    for reading in window.node.measurements.readings:
        key = (reading.signal, reading.subject)
        sums[key] = sums.get(key, 0) + reading.value
    return sums, [(e.subject, e.details["state"]) for e in window.node.measurements.events]


def test_old_totals_are_not_news_and_each_port_has_its_state_and_speed(collector):
    sums, events = sample(collector, 5)
    assert not events
    assert {key: value / 2 for key, value in sums.items() if value} == {
        (rdma.PORT_ACTIVE.name, "mlx5_0:1"): 1,
        (rdma.PORT_ACTIVE.name, "mlx5_1:1"): 1,
        (rdma.PORT_ACTIVE.name, "mlx5_bond_0:1"): 1,
        (rdma.PORT_SPEED.name, "mlx5_0:1"): 50e9,
        (rdma.PORT_SPEED.name, "mlx5_1:1"): 50e9,
        (rdma.PORT_SPEED.name, "mlx5_bond_0:1"): 25e9,
    }
    assert (rdma.CNP_SENT.name, PORT) not in sums, "these adapters have no such file"


@pytest.mark.parametrize(
    ("file", "signal", "expected"),
    [
        ("counters/port_xmit_data", rdma.SENT, 28),
        ("counters/port_rcv_data", rdma.RECEIVED, 28),
        ("counters/port_xmit_wait", rdma.SEND_WAIT, 7),
        ("hw_counters/np_cnp_sent", rdma.CNP_SENT, 7),
        ("hw_counters/rp_cnp_handled", rdma.CNP_HANDLED, 7),
        ("counters/link_downed", rdma.LINK_DOWNED, 7),
        ("counters/link_error_recovery", rdma.LINK_RECOVERIES, 7),
        ("counters/symbol_error", rdma.SYMBOL_ERRORS, 7),
        ("counters/port_rcv_errors", rdma.RECEIVE_ERRORS, 7),
        ("counters/port_xmit_discards", rdma.DISCARDS, 7),
        ("hw_counters/local_ack_timeout_err", rdma.ACK_TIMEOUTS, 7),
        ("hw_counters/rnr_nak_retry_err", rdma.RNR_RETRIES, 7),
        ("hw_counters/packet_seq_err", rdma.SEQUENCE_ERRORS, 7),
    ],
)
def test_each_counter_moves_its_own_signal_and_port(adapters, collector, file, signal, expected):
    if not adapters.file(file).exists():
        adapters.set(file, 1000)
    sample(collector)
    adapters.add(file, 7)
    sums, _ = sample(collector)
    levels = (rdma.PORT_ACTIVE.name, rdma.PORT_SPEED.name)
    moved = {key: value for key, value in sums.items() if value and key[0] not in levels}
    assert moved == {(signal.name, PORT): expected}


def test_saturated_counters_are_missing_and_named_until_they_are_reset(adapters, collector):
    sums, _ = sample(collector, 8)
    assert sums[rdma.LINK_DOWNED.name, PORT] == 0
    assert (rdma.LINK_DOWNED.name, "mlx5_1:1") not in sums
    assert (rdma.OVERRUNS.name, PORT) not in sums
    assert "mlx5_1:1 link_downed" in collector.health().reason

    adapters.set("counters/link_downed", 0, "mlx5_1")
    for device in adapters.devices.iterdir():
        adapters.set("counters/excessive_buffer_overrun_errors", 0, device.name)
    assert (rdma.LINK_DOWNED.name, "mlx5_1:1") not in sample(collector)[0]
    assert collector.health().state == "working"
    adapters.add("counters/excessive_buffer_overrun_errors", 15)
    assert sample(collector)[0][rdma.OVERRUNS.name, PORT] == 15


@pytest.mark.parametrize("text", ["N/A (no PMA)", "", "12"], ids=["no PMA", "empty", "reset"])
def test_an_unreadable_or_reset_counter_is_missing_for_that_window(adapters, collector, text):
    sample(collector)
    adapters.set("counters/port_xmit_data", text)
    sums, _ = sample(collector, 1)
    assert (rdma.SENT.name, PORT) not in sums
    assert sums[rdma.RECEIVED.name, PORT] == 0


def test_a_port_that_goes_down_and_comes_back_slower(adapters, collector):
    sample(collector, 1)
    adapters.set("state", "1: DOWN")
    adapters.add("counters/link_downed", 1)
    sums, events = sample(collector, 1)
    assert (events, sums[rdma.PORT_ACTIVE.name, PORT]) == ([(PORT, "down")], 0)
    adapters.set("state", "4: ACTIVE")
    adapters.set("rate", "2.5 Gb/sec (1X SDR)")
    sums, events = sample(collector, 1)
    assert (events, sums[rdma.PORT_SPEED.name, PORT]) == ([(PORT, "up")], 2.5e9 / 8)
    assert not sample(collector)[1]


def test_a_flap_between_two_reads_is_not_missed_even_after_an_outage(adapters, collector):
    for state in ("4: ACTIVE", "1: DOWN", "4: ACTIVE"):
        adapters.set("state", state)
        sample(collector, 1)
    adapters.add("counters/link_downed", 1)
    assert sample(collector)[1] == [(PORT, "down"), (PORT, "up")]


def test_a_port_that_vanishes_is_down_and_one_that_was_never_up_is_left_out(adapters, collector):
    adapters.set("state", "1: DOWN", "mlx5_1")
    sample(collector)
    adapters.set("state", "")  # On sysfs, an open file stops answering.
    shutil.rmtree(adapters.devices / "mlx5_0")
    sums, events = sample(collector)
    assert events == [(PORT, "down")]
    assert not any(port == "mlx5_1:1" for _, port in sums)


def test_a_virtual_function_that_goes_to_a_pod_is_not_down(adapters, collector):
    (adapters.devices / "mlx5_0/device/physfn").mkdir(parents=True)
    collector.rest()
    sample(collector)
    assert any(port == PORT for _, port in sample(collector)[0])
    adapters.set("state", "")
    shutil.rmtree(adapters.devices / "mlx5_0")
    sums, events = sample(collector)
    assert events == [] and not any(port == PORT for _, port in sums)


def test_a_driver_that_starts_after_the_agent_and_a_read_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr("gpusleuth_agent.runtime.sampling._STUCK_SECONDS", 2)
    with light_rank() as rank, observe(rank.pid, only=["rdma"], host_root=tmp_path) as seen:
        assert seen.status("rdma").state == "absent"
        adapters = Adapters(tmp_path)
        (counter := adapters.file("counters/port_xmit_wait")).unlink()
        os.mkfifo(counter)
        seen.process(rank.pid).saw_work()
        windows = len(seen.batches)
        eventually(lambda: "not returned" in seen.status("rdma").reason, "the status")
        assert len(seen.batches) > windows + 2, "the agent's loop goes on"
        assert not seen.batches[-1].shared.readings

        counter.write_text("")
        eventually(lambda: seen.readings(rdma.RECEIVED), "the first amounts")
        adapters.add("counters/port_rcv_data", 5, "mlx5_1")
        eventually(lambda: seen.total(rdma.RECEIVED, subject="mlx5_1:1") == 20, "reads to go on")


EFA = {
    "tx_bytes": rdma.SENT,
    "rx_bytes": rdma.RECEIVED,
    "rx_drops": rdma.RECEIVE_DROPS,
    "retrans_pkts": rdma.RETRANSMITS,
    "retrans_timeout_events": rdma.ACK_TIMEOUTS,
    "unresponsive_remote_events": rdma.PEERS_UNRESPONSIVE,
    "impaired_remote_conn_events": rdma.PEERS_IMPAIRED,
}


def make_port(sysfs, device, counters):
    port = sysfs / "class/infiniband" / device / "ports/1"
    (port / "hw_counters").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    for name in counters:
        (port / "hw_counters" / name).write_text("1000\n")
    return port / "hw_counters"


def collector_on(root, stack):
    return RdmaCollector(
        SimpleNamespace(settings=Settings("node", host_root=root), sampler=Sampler()), stack
    )


def test_efas_counters_are_read(tmp_path, stack):
    counters = make_port(tmp_path / "sys", "rdmap0s31", [*EFA, "send_wrs"])
    sample(collector := collector_on(tmp_path, stack))
    for amount, name in enumerate(EFA, 1):
        (counters / name).write_text(f"{1000 + amount}\n")
    sums, _ = sample(collector)
    assert [sums[signal.name, "rdmap0s31:1"] for signal in EFA.values()] == [1, 2, 3, 4, 5, 6, 7]
    assert collector.health().state == "working"


@pytest.mark.parametrize("file", ["unheard_of", "np_cnp_sent"])
def test_a_port_with_no_readable_counter_is_not_called_working(tmp_path, stack, file):
    (make_port(tmp_path / "sys", "odd_0", []) / file).write_text("N/A (no PMA)\n")
    sample(collector := collector_on(tmp_path, stack))
    assert collector.health()[:2] == ("absent", "No counter of odd_0:1 can be read")


@pytest.mark.ebpf
@pytest.mark.untimed
def test_a_pods_sysfs_has_the_devices_of_its_namespace(stack):
    with network_namespace() as pod, network_namespace() as node:
        connect((pod, "inside", "10.0.0.1/24"), (node, "outside", "10.0.0.2/24"))
        stack.callback(os.close, sysfs := open_sysfs(str(pod.path)))
        names = os.listdir(f"/proc/self/fd/{sysfs}/class/net")
    assert ("inside" in names, "outside" in names) == (True, False)


def test_a_device_in_a_pods_namespace_is_read_beside_the_nodes_own(tmp_path, stack, monkeypatch):
    for sysfs in ("sys", "pod"):
        make_port(tmp_path / sysfs, "shared_0", ["np_cnp_sent"])
    counters = make_port(tmp_path / "pod", "moved_0", ["np_cnp_sent"])
    path = "gpusleuth_agent.collectors.comms.rdma.open_sysfs"
    monkeypatch.setattr(path, lambda _: os.open(tmp_path / "pod", os.O_RDONLY))
    rank = stack.enter_context(light_rank())
    seen = stack.enter_context(observe(rank.pid, only=["rdma"], host_root=tmp_path))
    seen.process(rank.pid).saw_work()
    eventually(lambda: seen.readings(rdma.CNP_SENT, subject="moved_0:1"), "its first amounts")
    (counters / "np_cnp_sent").write_text("1009\n")
    eventually(lambda: seen.total(rdma.CNP_SENT, subject="moved_0:1") == 9, "the increase")
    ports = [reading.subject for reading in seen.readings(rdma.CNP_SENT)]
    assert abs(ports.count("shared_0:1") - ports.count("moved_0:1")) <= 1, "none is read twice"
