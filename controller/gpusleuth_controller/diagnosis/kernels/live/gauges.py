"""What NVML's GPM measured of a rank's GPU during a kernel window. It needs Hopper or later."""

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.history.time_ranges import TimeRange
from gpusleuth_core.batches import Step
from gpusleuth_core.findings import Evidence
from gpusleuth_core.signals import gpu

Gauges = dict[str, float]  # Shares, by signal.
_LABELS = {
    gpu.SM_ACTIVITY: "SM activity",
    gpu.SM_OCCUPANCY: "occupancy",
    gpu.MEMORY_BANDWIDTH: "memory bandwidth",
}


def read_gauges(rank: RankHistory, start: float, end: float) -> Gauges:
    during = TimeRange(rank, start, end, Step.TRAINING)
    if not (place := next(iter(during.subjects(gpu.MIG_IN_USE)), rank.gpu)):
        return {}
    means = {signal.name: during.mean(signal, place) for signal in _LABELS}
    return {name: round(mean, 3) for name, mean in means.items() if mean is not None}


def gauge_evidence(now: Gauges, healthy: Gauges) -> list[Evidence]:
    return [
        Evidence(signal=name, baseline=healthy.get(name), observed=share, unit="share")
        for name, share in now.items()
    ]


def gauge_sentence(now: Gauges, healthy: Gauges) -> str:
    parts = [
        f"{label} {now[signal.name]:.0%}"
        + (f" ({healthy[signal.name]:.0%} before)" if signal.name in healthy else "")
        for signal, label in _LABELS.items()
        if signal.name in now
    ]
    if not parts:
        return "The GPU gave no GPM readings, so its occupancy is only estimated."
    return f"Over the whole window the GPU had {', '.join(parts)} (measured by GPM)."
