"""Finds the GPU that arrives last, from what each one did in the time that a step has lost.

All ranks lose the same time. The late GPU spends it computing, and so stays as active as it was.
The others spend it in NCCL's kernels, which take few multiprocessors and little power. With
PyTorch's timing that wait is measured, and the late rank is the one whose collectives did not grow.
Each GPU is compared with its own past, so stages of a pipeline may differ.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown.slowdowns import SIGMA_PER_DEVIATION

Values = NDArray[np.floating]  # By rank.


class Shifts(NamedTuple):
    """Each GPU's mean reading, when the job was healthy and now."""

    before: Values
    during: Values
    noise: Values  # Of `during`: how far means over as long a time scatter.


class Parts(NamedTuple):
    """Shares of the lost time."""

    share: Values
    noise: Values


def _level_in_lost_time(shifts: Shifts, ratio: float) -> Parts:
    """`ratio` is of a step's time to its usual time."""
    level = (shifts.during * ratio - shifts.before) / (ratio - 1)
    return Parts(level, shifts.noise * ratio / (ratio - 1))


def computing_parts(activity: Shifts, ratio: float) -> Parts | None:
    """From the multiprocessors' activity, or from power."""
    if (usual := np.median(activity.before)) <= 0:
        return None
    level, noise = _level_in_lost_time(activity, ratio)
    return Parts(level / usual, noise / usual)


def parts_outside(shares: Shifts, ratio: float) -> Parts:
    """From the share of time in a state, such as in collectives or in any kernel."""
    share, noise = _level_in_lost_time(shares, ratio)
    return Parts(1 - share, noise)


def even_parts(phase_shares: Shifts, ratio: float) -> Parts | None:
    """From how each host's launches drain, once they wait for room in its GPU's queue.

    On the late GPU they flow evenly, so every phase of a step grows alike. On the others they stall
    at the collectives, which shifts the phases' shares. It takes several ranks that do the same.
    """
    before, during, noise = phase_shares
    if len(before) < thresholds.FEWEST_ALIKE or np.ptp(before) > thresholds.UNLIKE_PHASES:
        return None
    typical = np.median(moves := during - before)
    scatter = SIGMA_PER_DEVIATION * np.median(abs(moves - typical))
    if abs(typical) < thresholds.PHASE_SHIFT * (1 - 1 / ratio):
        return None
    return Parts(1 - moves / typical, np.maximum(noise, scatter) / abs(typical))


def arriving_last(parts: Parts) -> list[int]:
    """The few ranks that spent the lost time on their own, if all the others plainly did not."""
    # A wait that is timed on several streams at once counts for more than all the lost time.
    shares = np.maximum(parts.share, 0)
    falling = np.sort(shares)[::-1]
    if not (gaps := -np.diff(falling[: len(shares) // 2 + 1])).size:
        return []
    lead, count = gaps.max(), int(gaps.argmax()) + 1
    late = np.flatnonzero(shares >= falling[count - 1])
    late = late[np.argsort(-shares[late], kind="stable")][:count]
    typical = np.median(falling[count:])
    noise = max(parts.noise[late[-1]], np.median(parts.noise))
    # Readings may scatter more in a fault than they did before it.
    scatter = SIGMA_PER_DEVIATION * np.median(abs(falling[count:] - typical))
    is_apart = lead > max(
        thresholds.GPU_LEAD,
        thresholds.LEAD_DEVIATIONS * max(noise, scatter),
        falling[count] - typical,
    )
    is_surely_late = (
        falling[count - 1] - thresholds.LATE_DEVIATIONS * noise >= thresholds.LATE_SHARE > typical
    )
    return late.tolist() if is_apart and is_surely_late else []


def all_wait(parts: Parts) -> bool:
    """Most GPUs spent the lost time waiting, so it did not go into more work on all of them."""
    shares, noises = parts
    return len(shares) > 1 and bool(
        np.median(shares) + np.median(noises) / len(shares) ** 0.5 < thresholds.LATE_SHARE
    )
