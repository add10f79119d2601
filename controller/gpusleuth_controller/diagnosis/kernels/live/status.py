"""A verdict on a kernel window as a finding's status, still without its times."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.hypotheses import culprit_in_common, name_of
from gpusleuth_controller.diagnosis.kernels.anomalies import as_finding
from gpusleuth_controller.diagnosis.kernels.incidents import seconds
from gpusleuth_controller.diagnosis.kernels.live.baselines import Verdict
from gpusleuth_controller.diagnosis.kernels.live.gauges import (
    Gauges,
    gauge_evidence,
    gauge_sentence,
)
from gpusleuth_controller.diagnosis.kernels.wording import span_of_time
from gpusleuth_core.batches import JobId
from gpusleuth_core.findings import Impact, Status


def kernel_status(
    job: JobId, verdict: Verdict, gauges: Gauges, guilty: Sequence[RankHistory], rank: RankHistory
) -> Status:
    """The verdict is that on `rank`, which is one of the guilty."""
    story, percent = verdict.problem.story, round(100 * (verdict.pace / verdict.usual_pace - 1))
    where = f"{name_of(rank.culprit)} on {rank.node}"
    others = f" and {len(guilty) - 1} more" if guilty[1:] else ""
    culprit = culprit_in_common(guilty)
    return replace(
        as_finding(verdict.problem, job).status,
        summary=f"{story.headline} in {where}{others}, which makes steps {percent}% slower.",
        culprit=culprit if guilty[1:] else replace(culprit, gpu=rank.gpu),
        impact=Impact(slowdown_percent=percent),
        chain=[
            *story.chain,
            gauge_sentence(gauges, verdict.usual_gauges),
            f"A step takes {span_of_time(verdict.pace)} and took"
            f" {span_of_time(verdict.usual_pace)} before.",
        ],
        evidence=[
            *story.evidence,
            seconds("step_time", verdict.pace, verdict.usual_pace),
            seconds("time_lost_per_step", verdict.lost_per_step),
            *gauge_evidence(gauges, verdict.usual_gauges),
        ],
    )
