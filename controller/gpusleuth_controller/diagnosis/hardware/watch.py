"""Reports faults of the GPUs that a job uses: one finding for each GPU, slowdown or not.

An application's Xid is left to the finding about its rank's exit, and another GPU's to the jobs
that use that GPU. An error that was contained in a MIG instance is left to the job that it hit.
NVML's own signs of a fault count too, since the kernel's log may be out of reach. A NIC's
fault is a finding for the jobs that span nodes, since any of them may use it. A job that
stands for a node is sent only the faults that no other job takes.
"""

import math
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis.hardware.xid_findings import kernel_findings
from gpusleuth_controller.diagnosis.history.ranks import Node, RankHistory
from gpusleuth_core.batches import Event, FeatureBatch, JobId
from gpusleuth_core.findings import (
    Culprit,
    Ending,
    Finding,
    Impact,
    Outcome,
    Severity,
    resource_name,
    timestamp,
)
from gpusleuth_core.kernel_events import Device, KernelEvent, Kind
from gpusleuth_core.signals import gpu, kernel_log
from gpusleuth_core.xids import NVLINK_5, Verdict

_QUIET_SECONDS = 600.0
# After the agent's own deadline. The driver can be busy for seconds while a large process ends.
_STUCK_SECONDS = 25.0
_REPEAT_SECONDS = 1.5 * gpu.REFRESH_SECONDS
_REFRESH_SECONDS = 10.0
_IDLE = Ending(Outcome.COVERAGE_LOST, "An idle device that logs nothing more may still be broken.")
_COUNTERS = {
    gpu.REMAP_FAILED.name: Kind.REMAP_FAILED,
    gpu.ECC_UNCORRECTED.name: Kind.ECC_UNCORRECTED,
}
_KINDS = {
    gpu.XID.name: Kind.XID,
    kernel_log.XID.name: Kind.XID,
    kernel_log.SXID.name: Kind.SXID,
    kernel_log.FALLEN_OFF_BUS.name: Kind.FALLEN_OFF_BUS,
    kernel_log.DRIVER_ERROR.name: Kind.DRIVER_ERROR,
    kernel_log.PCIE_ERROR.name: Kind.PCIE_ERROR,
    kernel_log.NIC_ERROR.name: Kind.NIC_ERROR,
    gpu.LOST.name: Kind.FALLEN_OFF_BUS,
}


class _Fault(msgspec.Struct):
    finding: Finding
    seen_at: float
    events: list[KernelEvent] = []  # Those that changed what the finding says.


def _story(finding: Finding) -> tuple[str, str]:
    return finding.status.summary, finding.status.action


def _flag(event: Event, name: str) -> bool | None:
    return {"true": True, "false": False}.get(event.details.get(name, "").lower())


def _number(event: Event, name: str) -> int | None:
    text = event.details.get(name, "")
    return int(text) if text.isdecimal() else None


class HardwareWatch(msgspec.Struct):
    job: JobId
    uuids: dict[str, dict[str, str]] = {}  # Of the job's GPUs, by node and PCI address.
    nodes_with_nvml: set[str] = set()  # Elsewhere any GPU may be one of the job's.
    faults: dict[str, _Fault] = {}
    partitioned: set[str] = set()  # The UUIDs of GPUs under MIG.
    # By node and UUID, when a hung call was first and last reported. "" is the whole driver.
    stuck: dict[str, dict[str, tuple[float, float]]] = {}
    nodes_with_log: set[str] = set()  # There the log says how grave an NVLink's Xid is.

    def look(self, node: Node, now: float) -> list[Finding]:
        changed = []
        for event in self._events(node, now):
            if (
                event.is_aftermath
                and event.signature
                and not event.pci
                and self._is_sick(node.name)
            ):
                continue
            key = f"{node.name}/{event.pci or event.gpu or event.device}"
            if known := self.faults.get(key):
                known.seen_at = now
                if any(event.sort == earlier.sort for earlier in known.events):
                    continue
            events = [*known.events, event] if known else [event]
            finding = self._finding(events, key, known, node.ranks, now)
            if not known or _story(finding) != _story(known.finding):
                self.faults[key] = _Fault(finding, now, events)
                changed.append(finding)
        return changed

    def count_loss(self, key: str, seconds: float, gpus: int) -> Finding | None:
        """That fault has stopped the job for so long."""
        fault, lost = self.faults[key], round(seconds * gpus)
        counted = fault.finding.status.impact.gpu_seconds_lost
        if not lost or (counted and lost - counted < _REFRESH_SECONDS * gpus):
            return None
        status = replace(fault.finding.status, impact=Impact(gpu_seconds_lost=lost))
        fault.finding = replace(fault.finding, status=status)
        return fault.finding

    def resolve_quiet(self, now: float) -> list[Finding]:
        quiet = [key for key, fault in self.faults.items() if now - fault.seen_at > _QUIET_SECONDS]
        remark = "It has not recurred for ten minutes, which does not mean that it was repaired."
        ending = _IDLE if self.job.is_node else Ending(Outcome.RECOVERED, remark)
        return [self.faults.pop(key).finding.resolved(now, ending) for key in quiet]

    def close(self, now: float, outcome: Outcome) -> list[Finding]:
        faults, self.faults = self.faults.values(), {}
        remark = "The job has ended, which does not mean that it was repaired."
        ending = _IDLE if self.job.is_node else Ending(outcome, remark)
        return [fault.finding.resolved(max(now, fault.seen_at), ending) for fault in faults]

    def _events(self, node: Node, now: float) -> Iterator[KernelEvent]:
        batch = node.latest.rest
        working = {status.name for status in batch.collectors if status.state == "working"}
        if "nvml" in working:
            self.nodes_with_nvml.add(node.name)
        if "kernel_log" in working:
            self.nodes_with_log.add(node.name)
        for event in batch.shared.events:
            if event.signal == gpu.IDENTITY.name and "pci" in event.details:
                self.uuids.setdefault(node.name, {})[event.details["pci"]] = event.subject
                if _flag(event, "mig"):
                    self.partitioned.add(event.subject)
        for event in batch.shared.events:
            fault = self._read(event, node, now) if event.signal in _KINDS else None
            if fault and fault.hardware:
                yield fault
        for kind, uuid in (*self._counted(batch), *self._hung(node, now)):
            pci = self._pci(node.name, uuid)
            yield KernelEvent(kind, pci=pci, gpu=uuid or None, host=node.name, unix_time=now)

    def _pci(self, node: str, uuid: str) -> str | None:
        return next((pci for pci, its in self.uuids.get(node, {}).items() if its == uuid), None)

    def _is_sick(self, node: str) -> bool:
        statuses = (fault.finding.status for fault in self.faults.values())
        return any(s.culprit.node == node and s.severity is Severity.CRITICAL for s in statuses)

    def _read(self, event: Event, home: Node, now: float) -> KernelEvent | None:
        node, members = home.name, home.roster.members
        kind, uuids, details = _KINDS[event.signal], self.uuids.get(node, {}), dict(event.details)
        pci = event.subject or None
        uuid = uuids.get(event.subject)
        if event.signal in (gpu.XID.name, gpu.LOST.name):
            uuid, pci = event.subject, self._pci(node, event.subject)
        device = next((each for each in Device if each == details.get("device")), None)
        if device is Device.NIC:
            is_ours = self.job.is_node or any(m.world_size > len(members) for m in members)
        elif (uuids or node in self.nodes_with_nvml) and not self.job.is_node:
            is_ours = bool(uuids if kind is Kind.SXID or device is Device.SWITCH else uuid)
        else:
            is_ours = kind is not Kind.PCIE_ERROR or device is not None
        if not is_ours:
            return None
        if (
            event.signal == gpu.XID.name
            and node in self.nodes_with_log
            and _number(event, "xid") in NVLINK_5
        ):
            return None
        if _flag(event, "hardware") is False:
            return None
        fault = KernelEvent(
            Kind.NEEDS_RESET if _flag(event, "needs_reset") else kind,
            _number(event, "xid"),
            pci,
            uuid,
            _flag(event, "fatal"),
            _flag(event, "needs_reboot"),
            host=node,
            unix_time=now,
            contained=_flag(event, "contained"),
            caused_by=_number(event, "caused_by"),
            detail=details.get("detail", "")[:80] or None,
            signature=details.get("signature"),
            device=Device.GPU if uuid and kind is Kind.PCIE_ERROR else device,
        )
        # Only the owner is told the pid. NVML tells the other jobs on that instance.
        may_be_anothers = "gpu_instance" in details and "pid" not in details
        return None if may_be_anothers and fault.meaning.verdict is Verdict.CONTAINED else fault

    def _counted(self, batch: FeatureBatch) -> Iterator[tuple[Kind, str]]:
        for reading in [r for r in batch.shared.readings[:] if r.signal in _COUNTERS]:
            kind = _COUNTERS[reading.signal]
            # Under MIG the count is the whole GPU's, and does not say whose memory was hit.
            is_shared = kind is Kind.ECC_UNCORRECTED and reading.subject in self.partitioned
            if 0 < reading.value < math.inf and not is_shared:
                yield kind, reading.subject

    def _hung(self, node: Node, now: float) -> Iterator[tuple[Kind, str]]:
        stuck = self.stuck.pop(node.name, {})
        stuck = {uuid: span for uuid, span in stuck.items() if now - span[1] < _REPEAT_SECONDS}
        answers = node.latest.signals.readings(gpu.ANSWERING.name) if stuck else ()
        for uuid in (uuid for uuid, is_answering in answers if is_answering):
            stuck.pop(uuid, None)
            stuck.pop("", None)
        for event in node.latest.rest.shared.events:
            # The agent's own helper can fall silent too, with no fault of the driver's.
            if event.signal == gpu.UNRESPONSIVE.name and "nvml" in event.details.get("call", ""):
                since, _ = stuck.get(event.subject, (now, now))
                stuck[event.subject] = (since, now)
                # The whole driver is blamed only where no GPU is, and if the job uses it.
                is_ours = event.subject or (len(stuck) == 1 and node.name in self.uuids)
                if is_ours and now - since >= _STUCK_SECONDS:
                    yield Kind.UNRESPONSIVE, event.subject
        if stuck:
            self.stuck[node.name] = stuck

    def _finding(
        self,
        events: list[KernelEvent],
        key: str,
        known: _Fault | None,
        ranks: Sequence[RankHistory],
        now: float,
    ) -> Finding:
        event, status = events[-1], kernel_findings(events, self.job)[0].status
        users = [rank for rank in ranks if event.gpu and rank.gpu == event.gpu]
        user = users[0].culprit if len(users) == 1 else Culprit(node=event.host)
        first = known.finding.status.started_at if known else timestamp(now)
        status = replace(
            status,
            culprit=replace(user, gpu=status.culprit.gpu, nic=status.culprit.nic),
            impact=known.finding.status.impact if known else status.impact,
            started_at=first,
            detected_at=first,
            diagnosed_at=timestamp(now),
        )
        name = resource_name(self.job.name, self.job.uid, key, first)
        return Finding(name, self.job, status)
