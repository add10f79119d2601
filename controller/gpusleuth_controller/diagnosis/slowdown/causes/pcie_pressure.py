"""Copies between the host and the rank's GPU got slower.

Convicts: the rank waits longer for its copies or its GPU, while the link has lost lanes, replays
packets, or carries more traffic although the job has slowed.

Acquits: a link that always had fewer lanes than it could, and a lower generation, which an idle GPU
chooses by itself.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Change, Context, Depth, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import cuda, gpu

_FAULTS = (gpu.PCIE_WIDTH, gpu.PCIE_REPLAYS)
HAS_INDICATORS = True


def _trouble(context: Context, device: str) -> tuple[Change, str] | None:
    for width in context.changes(gpu.PCIE_WIDTH, subject=device):
        if width.baseline and width.observed < 0.8 * width.baseline:
            return width, "has lost lanes"
    for replays in context.changes(gpu.PCIE_REPLAYS, subject=device):
        if replays.observed > max(thresholds.PCIE_REPLAYS, 4 * (replays.baseline or 0)):
            return replays, "keeps sending packets again"
    for traffic in context.changes(gpu.PCIE_RECEIVED, gpu.PCIE_SENT, subject=device):
        if traffic.baseline is not None and traffic.rise > max(
            thresholds.PCIE_TRAFFIC, traffic.baseline
        ):
            return traffic, "carries far more traffic"
    return None


def examine(context: Context) -> Hypothesis | None:
    if not (device := context.gpu) or not (trouble := _trouble(context, device)):
        return None
    change, words = trouble
    waiting = max(context.per_step_waiting_for_device(), context.extra_waiting())
    return Hypothesis(
        Cause.PCIE_PRESSURE,
        explained=waiting / context.slowdown.lost_per_step,
        correlation=None,
        clause=f"the PCIe link to the GPU of {context.where} {words}",
        chain=[f"the GPU's PCIe link {words}", f"{context.name} waits longer for its copies"],
        changes=[change, *context.changes(cuda.COPY_WAIT)],
        action=f"Check {device} on {context.rank.node} (lspci -vv, nvidia-smi dmon -s t). "
        "For lost lanes or replays, reseat the card; for traffic, find its other user.",
        # Transfers to other nodes cross it too, and so hold their port for longer.
        depth=Depth.ROOT if change.signal in _FAULTS else Depth.MEASURED,
        gpu=device,
    )
