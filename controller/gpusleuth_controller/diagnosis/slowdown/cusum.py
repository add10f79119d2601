"""Page's sequential test: it adds up log likelihood ratios, and starts again at zero.

It runs twice over the mixture's scores: for a slowdown that hits nearly every sample, and for one
that hits a few. Where a sum last was zero is the onset.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown.samples import Sample

# The mean run between false alarms is at least e to this power. The two tests share the budget.
_ALARM = math.log(2 * thresholds.SAMPLES_PER_FALSE_ALARM)


class Rise(NamedTuple):
    samples: Sequence[Sample]  # Since the onset.
    is_alarm: bool


def steady(samples: Sequence[Sample], scores: Sequence[float], usual: float) -> Rise:
    onset, total = _cusum(
        _evidence(score, thresholds.STEADY_SHARE, sample.end - sample.start)
        for sample, score in zip(samples, scores, strict=True)
    )
    if total < _ALARM:
        return Rise(samples[onset:], False)
    # Now that its size is known, a milder spell that came before it can be told apart.
    heights = [math.log(sample.pace / usual) for sample in samples[onset:]]
    size = median(heights[-3:])
    later, _ = _cusum((height - size / 2 for height in heights), ceiling=size)
    if 0 < later < len(heights):
        onset += later - (heights[later - 1] > thresholds.EDGE_SHARE * size)
    return Rise(samples[onset:], True)


def spikes(samples: Sequence[Sample], scores: Sequence[float], floor: float) -> Rise:
    """Only those count that stand at least half as high above the floor as the second highest."""
    paces = sorted(sample.pace for sample in samples)
    lowest = max(thresholds.SPIKE_RATIO * floor, math.sqrt(floor * paces[-2:][0]))
    if paces[-1] <= lowest:
        return Rise([], False)
    increments, counted = [], 0.0
    for sample, score in zip(samples, scores, strict=True):
        increment = _evidence(score, thresholds.SPIKY_SHARE)
        if increment > 0 and sample.pace > lowest:  # Slow samples in a row are one spike.
            increments.append(max(increment - counted, 0))
            counted = max(increment, counted)
        else:
            increments.append(min(increment, 0))
            counted = 0.0
    onset, total = _cusum(increments)
    return Rise(samples[onset:], total >= _ALARM)


def _evidence(score: float, share: float, seconds: float = 0.0) -> float:
    """What a likelihood ratio says for a slowdown that hits this share of the samples.

    It is capped, because any job has a hiccup now and then. A long sample is more than a hiccup.
    """
    most = _ALARM * max(thresholds.HICCUP_SHARE, seconds / thresholds.BURST_SECONDS)
    return min(math.log(1 - share + share * score), most)


def _cusum(
    increments: Iterable[float], ceiling: float = thresholds.CEILING * _ALARM
) -> tuple[int, float]:
    """Where the latest rise began, and its sum."""
    onset, total = 0, 0.0
    for following, increment in enumerate(increments, 1):
        total = min(total + increment, ceiling)
        if total <= 0:
            onset, total = following, 0.0
    return onset, total
