"""Reads the traffic, congestion, fault counters and state of InfiniBand, RoCE and EFA ports.

Each read is a query to the adapter's firmware, so all run on a thread, and the fault counters are
read only every fourth window. The counters are the port's: they cannot tell jobs apart. A device
that was moved into a pod's network namespace is read there, and told only to that pod's job.
"""

import itertools
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from gpusleuth_agent.discovery.network_namespaces import RankNamespaces, namespace_file
from gpusleuth_agent.discovery.pod_sysfs import open_sysfs
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.health import Health, State
from gpusleuth_agent.runtime.kept_files import KeptFiles
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.sampling import Increases, SamplingCollector
from gpusleuth_agent.runtime.window import Sink, Window
from gpusleuth_core.signals import Signal
from gpusleuth_core.signals import rdma as signals

_WINDOWS_PER_FAULT_READ = 4
_WINDOWS_PER_LISTING = 20
_ACTIVE = (4, 5)  # ACTIVE and ACTIVE_DEFER.


class _Counter(NamedTuple):
    signal: Signal
    file: str
    bits: int = 0  # Where it may be narrow, and then sticks at its largest value.
    scale: int = 1


_TRAFFIC = (
    _Counter(signals.SENT, "counters/port_xmit_data", 32, scale=4),
    _Counter(signals.RECEIVED, "counters/port_rcv_data", 32, scale=4),
    _Counter(signals.SEND_WAIT, "counters/port_xmit_wait", 32),
    _Counter(signals.CNP_HANDLED, "hw_counters/rp_cnp_handled"),
)
_FAULTS = (
    _Counter(signals.CNP_SENT, "hw_counters/np_cnp_sent"),  # No fault, but nothing needs it soon.
    _Counter(signals.LINK_DOWNED, "counters/link_downed", 8),
    _Counter(signals.LINK_RECOVERIES, "counters/link_error_recovery", 8),
    _Counter(signals.SYMBOL_ERRORS, "counters/symbol_error", 16),
    _Counter(signals.RECEIVE_ERRORS, "counters/port_rcv_errors", 16),
    _Counter(signals.DISCARDS, "counters/port_xmit_discards", 16),
    _Counter(signals.OVERRUNS, "counters/excessive_buffer_overrun_errors", 4),
    _Counter(signals.ACK_TIMEOUTS, "hw_counters/local_ack_timeout_err"),
    _Counter(signals.RNR_RETRIES, "hw_counters/rnr_nak_retry_err"),
    _Counter(signals.SEQUENCE_ERRORS, "hw_counters/packet_seq_err"),
)
_EFA_TRAFFIC = (
    _Counter(signals.SENT, "hw_counters/tx_bytes"),
    _Counter(signals.RECEIVED, "hw_counters/rx_bytes"),
)
_EFA_FAULTS = (
    _Counter(signals.ACK_TIMEOUTS, "hw_counters/retrans_timeout_events"),
    _Counter(signals.RECEIVE_DROPS, "hw_counters/rx_drops"),
    _Counter(signals.RETRANSMITS, "hw_counters/retrans_pkts"),
    _Counter(signals.PEERS_UNRESPONSIVE, "hw_counters/unresponsive_remote_events"),
    _Counter(signals.PEERS_IMPAIRED, "hw_counters/impaired_remote_conn_events"),
)
_LEADING_NUMBER = re.compile(rb"\d+(\.\d+)?")


class _Port:
    def __init__(self, folder: Path) -> None:
        self.name = f"{folder.parent.parent.name}:{folder.name}"
        self.stuck: frozenset[str] = frozenset()
        self._folder = str(folder)
        # Other drivers have a tx_bytes too, but only EFA has this.
        is_efa = os.path.exists(folder / "hw_counters/send_wrs")
        self._traffic: tuple[_Counter, ...] = _EFA_TRAFFIC if is_efa else _TRAFFIC
        self._faults: tuple[_Counter, ...] = _EFA_FAULTS if is_efa else _FAULTS
        self._is_virtual = os.path.exists(folder.parent.parent / "device/physfn")
        self.files = KeptFiles()
        self._increases = Increases()
        self._is_active: bool | None = None
        self._has_been_active = self._seen_down = False
        has_files = any(os.path.exists(folder / each.file) for each in self._traffic + self._faults)
        self.is_read: bool | None = None if has_files else False  # None until that is known.

    def _read(self, file: str) -> bytes:
        return self.files.read(f"{self._folder}/{file}")

    def _number(self, file: str) -> float | None:
        """What "4: ACTIVE" or "2.5 Gb/sec" starts with."""
        found = _LEADING_NUMBER.match(self._read(file))
        return float(found[0]) if found else None

    def sample(self, sink: Sink, *, faults: bool) -> None:
        if not (faults or self._has_been_active):
            return
        state = self._number("state")
        is_gone = state is None and not os.path.exists(self._folder)
        if is_gone and self._is_virtual:  # A spare virtual function goes whenever a pod gets it.
            self._is_active, self._has_been_active, self._increases = None, False, Increases()
        # Any other port that is gone, as after a firmware crash, is down.
        elif state is not None or is_gone:
            faults |= self._note_state(sink, state in _ACTIVE)
        if not self._has_been_active:  # An unplugged port is no news.
            return
        counters = self._traffic + self._faults if faults else self._traffic
        read = [self._count(sink, counter) for counter in counters]
        if faults:
            self.is_read = any(read) if self._is_active else None
            self._seen_down = not self._is_active
            sink.reading(signals.PORT_ACTIVE, bool(self._is_active), self.name)
            if self._is_active and (gigabits := self._number("rate")):
                sink.reading(signals.PORT_SPEED, gigabits * 1e9 / 8, self.name)

    def _note_state(self, sink: Sink, is_active: bool) -> bool:
        changed = self._is_active not in (None, is_active)
        if changed:
            self._announce(sink, "up" if is_active else "down")
        self._is_active = is_active
        self._has_been_active |= is_active
        self._seen_down |= not is_active
        return changed

    def _announce(self, sink: Sink, state: str) -> None:
        sink.event(signals.PORT_CHANGE, time.monotonic_ns(), self.name, state=state)

    def _count(self, sink: Sink, counter: _Counter) -> bool:
        """Says whether there is such a counter."""
        text = self._read(counter.file).strip()
        value = int(text) if text.isdigit() else None  # It may say "N/A (no PMA)".
        increase = self._increases.since_last(counter.file, value)
        if counter.bits and value == (1 << counter.bits) - 1:
            self.stuck |= {counter.file}
            increase = increase or None
        elif value is not None and counter.file in self.stuck:
            self.stuck -= {counter.file}
        if increase is None:
            return value is not None
        sink.reading(counter.signal, increase * counter.scale, self.name)
        if increase and counter.signal is signals.LINK_DOWNED and not self._seen_down:
            self._announce(sink, "down")  # It came back between two looks at the state.
            self._announce(sink, "up")
        return True


class _Pod:
    """The ports that only one network namespace has."""

    def __init__(self, rank: Process, host_devices: Path) -> None:
        self.ports: list[_Port] = []
        self._sysfs: int | None = None
        with suppress(OSError):  # The job is then called blind, if it uses RDMA.
            self._sysfs = open_sysfs(namespace_file(rank))
            devices = Path(f"/proc/self/fd/{self._sysfs}/class/infiniband")
            paths = sorted(devices.glob("*/ports/*")) if rank.is_running() else []
            self.ports = [_Port(p) for p in paths if not (host_devices / p.parts[-3]).exists()]
        if not self.ports:
            self.close()

    def close(self) -> None:
        for port in self.ports:
            port.files.close()
        if self._sysfs is not None:
            os.close(self._sysfs)
        self._sysfs = None


class RdmaCollector(SamplingCollector):
    def __init__(self, node: Node, resources: ExitStack) -> None:
        self._devices = node.settings.host_root / "sys/class/infiniband"
        self._ports: dict[Path, _Port] = {}
        self._namespaces = RankNamespaces()
        self._pods: dict[int, _Pod] = {}
        self.rest()
        super().__init__(node, resources)

    def rest(self) -> None:
        self._samples = itertools.count()
        for port in self._ports.values():
            port.files.close()
        self._ports = {}
        self._follow_pods([])
        self._list_ports()

    def _list_ports(self) -> None:
        # Again and again, because on Kubernetes the driver may well start after the agent.
        new = [path for path in self._devices.glob("*/ports/*") if path not in self._ports]
        self._ports = self._ports | {path: _Port(path) for path in sorted(new)}
        for port in self._ports.values():
            port.files.close()

    def _follow_pods(self, ranks: list[Process]) -> dict[int, list[Process]]:
        # With no driver, there is no such folder in any namespace.
        namespaces, known = self._namespaces.of(ranks if self._devices.exists() else []), self._pods
        self._pods = {
            inode: known.get(inode) or _Pod(members[0], self._devices)
            for inode, members in namespaces.items()
        }
        for inode in known.keys() - namespaces.keys():
            known[inode].close()
        # A port that has moved there is not down.
        moved = {port.name for pod in self._pods.values() for port in pod.ports}
        for path in [path for path, port in self._ports.items() if port.name in moved]:
            self._ports[path].files.close()
            self._ports = {other: port for other, port in self._ports.items() if other != path}
        return namespaces

    def sample(self, window: Window) -> None:
        number = next(self._samples)
        faults = number % _WINDOWS_PER_FAULT_READ == 0
        if number % _WINDOWS_PER_LISTING == 0:
            self._list_ports()
        for inode, ranks in self._follow_pods(window.ranks).items():
            for port in self._pods[inode].ports:
                port.sample(window.job(ranks[0].job), faults=faults)
        for port in self._ports.values():
            port.sample(window.node, faults=faults)

    def health(self) -> Health:
        if (health := super().health()).state != State.WORKING:
            return health
        ports = [*self._ports.values(), *(p for pod in self._pods.values() for p in pod.ports)]
        if not ports:
            remedy = "if it has such adapters, load their driver (such as mlx5_ib or efa)"
            return Health(State.ABSENT, "The node has no InfiniBand, RoCE or EFA port", remedy)
        if unread := [port.name for port in ports if port.is_read is False]:
            state = State.DEGRADED if any(port.is_read for port in ports) else State.ABSENT
            reason = f"No counter of {', '.join(unread[:4])} can be read"
            return Health(state, reason, "update its driver, or report the adapter's model")
        stuck = [
            f"{port.name} {os.path.basename(file)}" for port in ports for file in sorted(port.stuck)
        ]
        if stuck:
            listed = ", ".join(stuck[:4]) + (f" and {len(stuck) - 4} more" if stuck[4:] else "")
            reason = f"Some counters are stuck at their maximum ({listed})"
            return Health(State.DEGRADED, reason, "reset them with `perfquery --Reset_only`")
        return health


COLLECTOR = RdmaCollector
