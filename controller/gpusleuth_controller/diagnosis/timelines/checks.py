"""What was ruled out: each other cause's telltale signal on the culprit, before and during.

This only shows a reader the figures. The verdict is the causes' own, and does not depend on it.
"""

from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_controller.diagnosis.hypotheses import Change
from gpusleuth_core.findings import Cause, Evidence, Status, Symptom
from gpusleuth_core.signals import (
    Bad,
    Form,
    Signal,
    cuda,
    gpu,
    host,
    network,
    python,
    rdma,
    scheduler,
    steps,
)
from gpusleuth_core.timelines import Check

# Each with the smallest change that is worth a reader's attention, in the evidence's unit.
_TELLTALES: dict[Cause, dict[Signal, float]] = {
    Cause.CPU_INTERFERENCE: {scheduler.NEIGHBOUR_DELAY: 0.04},
    Cause.CPU_THROTTLED: {host.THROTTLED: 0.04},
    Cause.MEMORY_PRESSURE: {
        host.CGROUP_RECLAIM: 0.004,
        host.DIRECT_RECLAIM: 0.004,
        host.MAJOR_FAULTS: 50,
    },
    Cause.DISK_IO: {host.IO_WAIT: 0.04, host.HELPER_IO_WAIT: 0.04},
    Cause.NIC_CONTENTION: {
        network.QUEUE_PEAK: 16_000,
        network.QUEUE_DROPS: 1,
        rdma.SEND_WAIT: 1000,
        rdma.CNP_HANDLED: 10,
    },
    Cause.NETWORK_FAULT: {
        network.RETRANSMITS: 1,
        network.ERRORS: 1,
        network.LINK_UP: 0.05,
        rdma.ACK_TIMEOUTS: 1,
        rdma.SYMBOL_ERRORS: 10,
        rdma.PORT_ACTIVE: 0.05,
    },
    Cause.PCIE_PRESSURE: {gpu.PCIE_REPLAYS: 10, gpu.PCIE_WIDTH: 1, gpu.PCIE_RECEIVED: 1e9},
    Cause.GPU_THROTTLED: {gpu.SM_CLOCK: 75},
    Cause.GPU_CONTENTION: {gpu.NEIGHBOUR_UTILIZATION: 0.05},
    Cause.GPU_MEMORY: {cuda.ALLOCATION_FAILURES: 0.1},
    Cause.DATA_LOADER_STALL: {steps.DATA: 0.002},
    Cause.PYTHON_GC: {python.GC_PAUSED: 0.04},
}


def _check(cause: Cause, before: TimeRange, during: TimeRange, device: str | None) -> Check:
    moves: list[tuple[float, Change]] = []
    for signal, smallest in _TELLTALES[cause].items():
        subject = device if signal.subject.startswith("GPU") else None
        baseline, observed = before.mean(signal, subject), during.mean(signal, subject)
        if observed is None or (baseline is None and signal.bad is Bad.LOW):
            continue
        change = Change(signal, baseline, observed)
        if signal.bad is Bad.LOW:
            moves.append((-change.rise / smallest, change))
        else:
            moves.append((change.rise / max(smallest, (baseline or 0) / 2), change))
    if not moves:
        return Check(cause, None)
    moved = [move for move in moves if move[0] >= 1]
    change = max(moved, key=lambda move: move[0])[1] if moved else moves[0][1]
    return Check(cause, change.evidence(), has_moved=bool(moved))


def telltale_of(cause: Cause, before: TimeRange, during: TimeRange) -> list[Evidence]:
    """The cause's own, if it moved. A hang's evidence is only its silence."""
    check = _check(cause, before, during, None) if cause in _TELLTALES else None
    return [check.evidence] if check and check.evidence and check.has_moved else []


def checks_of(
    status: Status, before: TimeRange, during: TimeRange, device: str | None
) -> list[Check]:
    if status.symptom is Symptom.HARDWARE_FAULT:
        return []  # The device reported it, so nothing was weighed against it.
    return [
        _check(cause, before, during, device)
        for cause, signals in _TELLTALES.items()
        if cause is not status.cause
        if status.symptom not in (Symptom.HANG, Symptom.CRASH)
        or all(s.form is not Form.STEP for s in signals)
    ]
