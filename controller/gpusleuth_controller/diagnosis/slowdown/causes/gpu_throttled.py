"""The rank's GPU ran at a lower clock.

Convicts: the driver gives a reason for holding the clock down, and the clock fell by enough to
account for what the job lost.

Acquits: a power cap that was in force before at the same clock, as under any heavy load, and a
clock that fell because the GPU had nothing to do.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Context, Hypothesis
from gpusleuth_core.findings import Cause
from gpusleuth_core.signals import gpu

_REASONS = {
    gpu.THROTTLED_BY_HARDWARE: ("an emergency slowdown", "Check its power supply and cooling"),
    gpu.THROTTLED_BY_HEAT: ("heat", "Check its fans, heat sink and inlet temperature"),
    gpu.THROTTLED_BY_POWER: ("its power limit", "Compare its power limit with the other GPUs'"),
    gpu.THROTTLED_BY_SETTING: ("a clock setting", "Reset its clocks (nvidia-smi -rgc, -rac)"),
}
HAS_INDICATORS = True


def examine(context: Context) -> Hypothesis | None:
    if not (device := context.gpu) or not (clock := context.change(gpu.SM_CLOCK, device)):
        return None
    usual = clock.baseline or context.during.mean(gpu.SM_CLOCK_MAX, device)
    signal = next((s for s in _REASONS if (context.during.mean(s, device) or 0) > 0.3), None)
    if not (usual and signal) or (drop := 1 - clock.observed / usual) < thresholds.CLOCK_DROP:
        return None
    reason, remedy = _REASONS[signal]
    return Hypothesis(
        Cause.GPU_THROTTLED,
        explained=drop / (1 - 1 / context.slowdown.ratio),
        correlation=None,
        clause=f"the GPU of {context.where} is slowed by {reason}",
        chain=[f"{reason} lowers the GPU's clock from {usual:.0f} to {clock.observed:.0f} MHz"],
        changes=[clock, *context.changes(signal, gpu.TEMPERATURE, gpu.POWER_LIMIT, subject=device)],
        action=f"{remedy}: {device} on {context.rank.node}.",
        gpu=device,
    )
