"""What gpusleuth is compared with: itself without its mixture, and three textbook detectors.

The detectors raise alarms, and name no cause or rank. All see the same windows: the log of the mean
step time, and each phase's share of it. Each learns from the first seconds, and again every ten
from all the windows that it did not flag. An alarm takes three slow, odd windows running, which is
about as long as gpusleuth waits.
"""

import math
import warnings
from unittest.mock import patch

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown import detect
from gpusleuth_controller.diagnosis.slowdown.model import Mode, Model
from gpusleuth_core.batches import SECOND_NS, Step

_WARM_UP, _BLOCK = 4, 20  # Windows.
_TO_ALARM, _TO_CLEAR = 3, 6
# The shares of known windows that would themselves be flagged: each one's best on the tuning set.
_FOREST_SHARE, _MIXTURE_SHARE = 0.05, 0.01


def _unfitted(samples, is_on_gpus):
    """With this model a sample is slow if it is far enough above the baseline, in any job."""
    return Model([Mode(1, 0, thresholds.NARROWEST_PACE, samples[0].make_up, 1, 0)])


# Each gives a context in which diagnosis lacks that much, and is otherwise the same.
ABLATIONS = {
    "One Gaussian": lambda: patch.object(thresholds, "MOST_MODES", 1),
    "A fixed threshold": lambda: patch.object(detect, "fit", _unfitted),
}


def _windows(arrivals):
    """Rows of the time and the features. With no step, the wait for one is the step time."""
    stepped_at = None
    for arrival in arrivals:
        steps = [step for rank in arrival.batch.ranks for step in rank.steps]
        if steps:
            stepped_at = arrival.at
            phases = np.mean([_phases(step) for step in steps], axis=0) / SECOND_NS
            seconds = max(phases.sum(), 1e-6)
            yield arrival.at, math.log(seconds), *(phases / seconds)
        elif not arrival.batch.ranks:
            stepped_at = None
        elif stepped_at:
            yield arrival.at, math.log(max(arrival.at - stepped_at, 1e-6)), 0, 0, 0, 0, 0, 1


def _phases(step):
    named = [step.data_ns, step.forward_ns, step.backward_ns, step.optimizer_ns]
    named.append(step.communication_wait_ns)
    is_idle_between = step.kind == Step.INFERENCE
    return [*named, 0 if is_idle_between else max(step.duration_ns - sum(named), 0)]


def _three_sigma(known, new):
    return new[:, 0] > known[:, 0].mean() + 3 * known[:, 0].std()


def _isolation_forest(known, new):
    return IsolationForest(contamination=_FOREST_SHARE, random_state=0).fit(known).predict(new) < 0


def _mixture(known, new):
    candidates = (
        GaussianMixture(count, covariance_type="diag", reg_covar=1e-3, random_state=0)
        for count in range(1, min(4, 1 + len(known) // 10) + 1)
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        best = min((each.fit(known) for each in candidates), key=lambda each: each.bic(known))
    return best.score_samples(new) < np.quantile(best.score_samples(known), _MIXTURE_SHARE)


PEERS = {
    "3-sigma threshold": _three_sigma,
    "Isolation forest": _isolation_forest,
    "Mixture alone": _mixture,
}


def _flags(detector, features):
    flags = np.zeros(len(features), bool)
    for first in range(_BLOCK, len(features), _BLOCK):
        known, new = features[:first][~flags[:first]], features[first : first + _BLOCK]
        flags[first : first + _BLOCK] = detector(known, new) & (new[:, 0] > np.median(known[:, 0]))
    return flags


def alarms(detector, arrivals):
    """The times at which the detector raises one."""
    rows = np.array(list(_windows(arrivals))[_WARM_UP:]).reshape(-1, 8)
    raised, is_raised, flags = [], False, _flags(detector, rows[:, 1:])
    for end, at in enumerate(rows[:, 0].tolist(), 1):
        if is_raised:
            is_raised = flags[:end][-_TO_CLEAR:].any()
        elif is_raised := flags[:end][-_TO_ALARM:].all():
            raised.append(at)
    return raised
