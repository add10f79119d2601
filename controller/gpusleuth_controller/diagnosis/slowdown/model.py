"""A Gaussian mixture of what a job normally does, such as plain steps and steps with a checkpoint.

A point is a sample's log step time and its phase shares. Step times count from the job's level at
the time, so a fit stays good while the machine's speed wanders.

Only the fitted numbers are kept, so that scoring is cheap and stored state does not depend on
scikit-learn's version.
"""

import itertools
import math
import warnings
from collections.abc import Sequence

import msgspec
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Reference, jitter

# For good, because `catch_warnings` is not safe while other jobs are fitted in other threads.
warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")

_ROOT_OF_TAU = math.sqrt(math.tau)
_ORDERS_OF_SIZE = math.log(30)  # From steps that are a tenth longer to twenty times as long.
_TINY = 1e-12


class Mode(msgspec.Struct, frozen=True, array_like=True):
    weight: float
    mean: float  # Of log step time, less the level.
    spread: float
    phases: tuple[float, ...]
    phase_spread: float
    longest_stay: float  # Seconds.


class Model(msgspec.Struct, frozen=True):
    modes: list[Mode]  # That of plain steps comes first.

    @property
    def is_narrowest(self) -> bool:
        """Then no later fit could make it more sensitive."""
        return len(self.modes) == 1 and self.modes[0].spread < 1.5 * thresholds.NARROWEST_PACE

    def scores(self, samples: Sequence[Sample], level: float, smallest: float) -> list[float]:
        """For each sample, the likelihood ratio of "slowed by at least `smallest`" to "healthy".

        `level` and `smallest` are logarithms.
        """
        plain, *others = self.modes
        shift, scores = max(smallest, plain.spread), []
        excesses = [math.log(sample.pace) - level - plain.mean for sample in samples]
        pairs = zip(samples, excesses, strict=True)
        for is_pause, group in itertools.groupby(pairs, lambda pair: pair[1] > 2 * shift):
            run = list(group)
            # A mode excuses no pause that goes on for much longer than the job ever stayed in it.
            seconds = sum(s.end - s.start for s, _ in run[1:]) if is_pause else 0
            modes = [m for m in others if seconds <= thresholds.STAY_GROWTH * m.longest_stay]
            for sample, excess in run:
                slowed = thresholds.FAINT_SHARE * _normal(excess - shift, plain.spread)
                if excess > shift:  # Of the larger ones, each order of size is as likely.
                    slowed += (1 - thresholds.FAINT_SHARE) / (excess * _ORDERS_OF_SIZE)
                healthy = plain.weight * _normal(excess, plain.spread) + _TINY
                for mode in modes:
                    healthy += self._density(mode, excess + plain.mean, sample)
                scores.append(slowed / healthy)
        return scores

    def _density(self, mode: Mode, pace: float, sample: Sample) -> float:
        """A pause excuses only a sample whose time went to the same phases."""
        misfit = _misfit(mode, sample) - _misfit(self.modes[0], sample)
        return mode.weight * _normal(pace - mode.mean, mode.spread) * math.exp(-max(misfit, 0))

    def longest_stay(self, sample: Sample, level: float) -> float:
        """For how many seconds on end the job has been seen to pause like this."""
        pace, reach = math.log(sample.pace) - level, thresholds.MODE_REACH
        alike = (
            mode
            for mode in self.modes[1:]
            if abs(pace - mode.mean) < reach * mode.spread < mode.mean - self.modes[0].mean
            if _misfit(mode, sample) < reach**2
        )
        return max((mode.longest_stay for mode in alike), default=0.0)


def _normal(distance: float, spread: float) -> float:
    return math.exp(-0.5 * (distance / spread) ** 2) / (spread * _ROOT_OF_TAU)


def _misfit(mode: Mode, sample: Sample) -> float:
    return 0.5 * (math.dist(sample.make_up, mode.phases) / mode.phase_spread) ** 2


def fit(samples: Sequence[Sample], is_on_gpus: bool) -> Model:
    units = [thresholds.NARROWEST_PACE, *[thresholds.NARROWEST_PHASE] * len(samples[0].make_up)]
    points = np.array([(math.log(sample.pace), *sample.make_up) for sample in samples])
    blocks = max(len(samples) // thresholds.BASELINE_SAMPLES, 1)
    for block in np.array_split(np.arange(len(samples)), blocks):
        points[block, 0] -= Reference.of(samples[: block[-1] + 1], is_on_gpus).level
    mixture = _best_mixture(points / units)
    labels = mixture.predict(points / units).tolist()
    means, spreads = mixture.means_ * units, np.sqrt(mixture.covariances_) * units

    stays: dict[int, list[float]] = {label: [] for label in labels}
    for label, stay in itertools.groupby(zip(labels, samples, strict=True), lambda pair: pair[0]):
        stays[label].append(sum(sample.end - sample.start for _, sample in stay))
    # Medians, so that neither an odd step nor a spell at another speed makes a mode cover a fault.
    centres = {label: float(np.median(points[np.equal(labels, label), 0])) for label in stays}
    common = (
        label for label in stays if labels.count(label) >= len(labels) / thresholds.MOST_MODES
    )
    plain = min(common, key=centres.__getitem__)

    def mode(label: int) -> Mode:
        spread, *phase_spreads = spreads[label].tolist()
        noise = jitter([s.pace for s, own in zip(samples, labels, strict=True) if own == label])
        narrowest = thresholds.PAUSE_SPREAD * (centres[label] - centres[plain])
        # A pause counts by how often it begins, or one slow spell would excuse the next fault.
        count = labels.count(label) if label == plain else len(stays[label])
        return Mode(
            weight=count / len(labels),
            mean=centres[label],
            spread=max(min(spread, noise), narrowest, thresholds.NARROWEST_PACE),
            phases=tuple(means[label, 1:].tolist()),
            phase_spread=max(phase_spreads),
            longest_stay=max(stays[label]),
        )

    return Model([mode(plain), *(mode(label) for label in stays if label != plain)])


def _best_mixture(points: np.ndarray) -> GaussianMixture:
    """Modes are added for as long as BIC improves."""
    best, least = None, math.inf
    for count in range(1, thresholds.MOST_MODES + 1):
        # Seeded, so that a replay fits what the live run fitted.
        mixture = GaussianMixture(
            count, covariance_type="diag", reg_covar=1, init_params="k-means++", random_state=0
        ).fit(points)
        if (bic := mixture.bic(points)) >= least:
            break
        best, least = mixture, bic
        if mixture.covariances_.max() < 2:  # Every mode is about as narrow as it may be.
            break
    return best
