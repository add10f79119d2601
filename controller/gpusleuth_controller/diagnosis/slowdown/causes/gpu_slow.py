"""One GPU takes longer than its peers over the same work, and reports no reason.

Convicts: it spent the lost time computing while the others spent it waiting in collectives. Where
only power is measured and all GPUs draw less alike, it may be any of them, and none is named.

Acquits: a GPU that had nothing to run or that its host never waits for, a host whose own time grew,
more work on that rank, and a lead that batches of uneven size can give by chance. A measured
reason, such as a lower clock or a neighbour, takes its place.
"""

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.hypotheses import Change, Context, Depth, Hypothesis
from gpusleuth_controller.diagnosis.slowdown.devices import (
    ACTIVITY,
    DRAIN,
    POWER,
    TIMING,
    Devices,
    Late,
)
from gpusleuth_controller.diagnosis.slowdown.links import held_groups
from gpusleuth_core.findings import Cause


def _comparison(context: Context, late: Late) -> str:
    own, others = late.own.during, late.others.during
    if late.gauge is TIMING:
        share = f"{own:.0%} of its time in collectives, and the others {others:.0%}"
        return f"{context.name} spends {share}"
    if late.gauge is ACTIVITY:
        return f"its multiprocessors are {own:.0%} active, and the others' {others:.0%}"
    if late.gauge is DRAIN:
        return "its host's launches drain evenly, while the other hosts' stall at collectives"
    return f"it draws {own:.0f} W, while the others have fallen to {others:.0f} W"


def _one_of_them(context: Context) -> Hypothesis:
    groups = ", ".join(map(str, held_groups(context)[:3])) or "the job"
    return Hypothesis(
        Cause.GPU_SLOW,
        explained=context.extra_waiting() / context.slowdown.lost_per_step,
        correlation=None,
        clause=f"the GPUs of {groups} wait for one of them, or for a link that counts no errors",
        chain=["no host is late", "all GPUs draw less power alike, so none can be singled out"],
        changes=context.changes(POWER.signal, subject=context.gpu),
        action="Run the job with TORCH_NCCL_ENABLE_TIMING=1, which names the rank but can cost "
        "overlap, or test these nodes' GPUs (dcgmi diag -r 3) and links (nccl-tests).",
        depth=Depth.INFERRED,
        is_local=False,
        most_confidence=thresholds.GPU_OR_LINK_CONFIDENCE,
    )


def _has_time_to_spare(context: Context, devices: Devices) -> bool:
    lost = context.slowdown.lost_share
    return devices.idle_share(context.position) > lost > 2 * context.during.device_wait_share()


def examine(context: Context) -> Hypothesis | None:
    devices = context.devices
    if devices is None or devices.was_starved(context.position):
        return None
    if _has_time_to_spare(context, devices) or context.may_be_its_batches:
        return None
    if (late := devices.late.get(context.position)) is None:
        return (
            _one_of_them(context)
            if not context.stands_out and devices.waiting_by is POWER
            else None
        )
    # These two say only that it was not in a collective: it may have been idle.
    may_be_the_host = (
        devices.awaits_use(context.position) or context.host_part() > thresholds.HOST_PART
    )
    if late.gauge in (TIMING, DRAIN) and may_be_the_host:
        return None
    return Hypothesis(
        Cause.GPU_SLOW,
        explained=late.share,
        correlation=None,
        clause=f"the GPU of {context.where} takes longer than its peers over the same work",
        chain=[
            f"the GPU of {context.name} reaches each collective last",
            _comparison(context, late),
        ],
        changes=context.changes(DRAIN.signal)
        if late.gauge is DRAIN
        else [Change(late.gauge.signal, late.own.before, late.own.during)],
        action=f"Move the job off {context.rank.node}, and test {context.gpu or 'that GPU'} "
        "(dcgmi diag -r 3). If the same rank is slow elsewhere, its work differs after all.",
        depth=Depth.DEVICE,
        gpu=context.gpu,
    )
