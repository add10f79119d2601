"""Puts a verdict into the words of a finding."""

from gpusleuth_controller.diagnosis.hypotheses import Change, Context, name_of
from gpusleuth_controller.diagnosis.slowdown.explain import Verdict
from gpusleuth_controller.diagnosis.slowdown.links import held_groups
from gpusleuth_core.findings import Impact, Phase, Severity, Status, Symptom
from gpusleuth_core.signals import scheduler, steps

_CRITICAL_RATIO = 3.0
_PHASES = {
    steps.DATA: "data loading",
    steps.FORWARD: "forward pass",
    steps.BACKWARD: "backward pass",
    steps.COMMUNICATION_WAIT: "wait for communication",
    steps.OPTIMIZER: "optimizer",
}


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _grown_phase(context: Context) -> Change | None:
    changes = [c for phase in _PHASES if (c := context.change(phase)) and c.baseline is not None]
    grown = max(changes, key=lambda change: change.rise, default=None)
    return grown if grown and grown.rise > context.slowdown.lost_per_step / 3 else None


def status_of(verdict: Verdict, symptom: Symptom, ranks: int) -> Status:
    context, hypothesis, slowdown = verdict.context, verdict.hypothesis, verdict.context.slowdown
    percent = round(100 * (slowdown.ratio - 1))
    culprit = verdict.culprit
    has_culprit = culprit.pid is not None
    if hypothesis:
        several = "" if has_culprit or not hypothesis.is_local else ", and other ranks likewise"
        reason = f" because {hypothesis.clause}{several}"
        chain, changes, action = [*hypothesis.chain], hypothesis.changes, hypothesis.action
    elif context.is_crowded_out and not has_culprit:
        reason = ": several ranks queue for a CPU, and no neighbour or limit accounts for it"
        chain = ["several ranks are ready but have no CPU"]
        changes = context.changes(scheduler.RUN_DELAY)
        action = "Give the job more CPUs, or its ranks fewer threads and loader workers."
    elif context.devices and context.devices.waiting_by and not verdict.stands_out:
        groups = ", ".join(map(str, held_groups(context)[:3])) or "their collectives"
        reason = f": the GPUs wait longer in {groups}, and no measured cause accounts for it"
        chain, changes = ["no host is late, and no GPU computes for longer than the others"], []
        action = (
            "Check the fabric and the switches between these ranks, for example with nccl-tests."
        )
    else:
        grown = _grown_phase(context)
        who = f"{name_of(culprit)} on {culprit.node}" if has_culprit else "more than one rank"
        where = f", mostly in the {_PHASES[grown.signal]}" if grown else ""
        reason = f": {who} loses time{where}, and no measured cause accounts for it"
        chain, changes = [f"{who} loses time{where}"], [grown] if grown else []
        look = f"Profile {who}, for example with py-spy" if has_culprit else "Check the network"
        action = f"{look}, and check what changed in the job or its input when this started."
    if verdict.also:
        action += f" Besides, {verdict.also.clause}, which will delay the job once this is mended."
    if verdict.stands_out and ranks > 1:
        chain.append(f"the other ranks wait for {name_of(culprit) if has_culprit else 'them'}")
    chain.append(f"a step takes {_duration(slowdown.pace)} instead of {_duration(slowdown.usual)}")
    changes = [*changes, Change(steps.DURATION, slowdown.usual, slowdown.pace)]
    return Status(
        phase=Phase.ACTIVE,
        symptom=symptom,
        cause=verdict.cause,
        severity=Severity.CRITICAL if slowdown.ratio >= _CRITICAL_RATIO else Severity.WARNING,
        confidence=verdict.confidence,
        summary=f"Steps take {percent}% longer{reason}.",
        culprit=culprit,
        impact=Impact(slowdown_percent=percent),
        chain=chain,
        evidence=[change.evidence() for change in changes],
        alternatives=verdict.alternatives,
        action=action,
    )
