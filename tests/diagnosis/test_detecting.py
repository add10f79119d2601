"""The mixture and the sequential test, on samples alone."""

import itertools
import random

import msgspec
import pytest

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown import detect
from gpusleuth_controller.diagnosis.slowdown.detect import Detector
from gpusleuth_controller.diagnosis.slowdown.model import fit
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Shape

COMPUTING, LOADING = (0.0, 0.3, 0.6, 0.1, 0.0), (0.6, 0.12, 0.24, 0.04, 0.0)
EPOCH = [1] * 7 + [(2.5, LOADING)]


class Job:
    def __init__(self, noise=0.01):
        self.detector, self.now, self.noise, self.dice = Detector(), 1e3, noise, random.Random(0)

    def alarms(self, ratios):
        """For each sample, the alarms that stand after it."""
        found = []
        for each in ratios:
            ratio, phases = each if isinstance(each, tuple) else (each, COMPUTING)
            pace = 0.1 * ratio * self.dice.lognormvariate(0, self.noise)
            self.detector.add(Sample(self.now, self.now + 0.5, pace, pace, phases, 0))
            self.now += 0.5
            found.append(self.detector.slowdowns(is_new_job=False))
        return found

    def first_alarm(self, ratios):
        """After how many samples, and its shape and onset, in samples from now."""
        start = self.now
        count, [alarm, *_] = next(each for each in enumerate(self.alarms(ratios), 1) if each[1])
        return count, alarm.shape, round(2 * (alarm.start - start))


def grown(pattern=(1,), **how):
    job = Job(**how)
    job.alarms(itertools.islice(itertools.cycle(pattern), 200))
    return job


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15, 0.4])
def test_false_alarms_stay_within_the_budget_however_noisy_the_job(noise):
    count = 4000
    alarms = sum(map(bool, grown(noise=noise).alarms([1] * count)))
    assert alarms <= count / thresholds.SAMPLES_PER_FALSE_ALARM


@pytest.mark.parametrize("ratio", [1.12, 1.5, 20])
def test_a_step_of_any_size_takes_three_samples_and_has_its_onset(ratio):
    assert grown().first_alarm([1] * 4 + [ratio] * 6) == (7, Shape.STEP, 4)


def test_a_milder_spell_before_it_does_not_move_its_onset():
    job = grown()
    job.alarms([1.15] * 10)
    onset = job.now
    assert job.alarms([2] * 4)[-1][0].start == onset


@pytest.mark.parametrize("gap", [2, 5, 8])
def test_the_third_spike_raises_the_alarm(gap):
    assert grown().first_alarm(([3] + [1] * gap) * 3) == (2 * gap + 3, Shape.SPIKES, 0)


def test_pauses_that_the_job_has_always_had_raise_none():
    assert not any(grown(EPOCH).alarms(EPOCH * 20))


def test_as_high_a_pause_in_another_phase_does():
    assert grown(EPOCH).first_alarm([1, 2.5, 1, 1, 2.5, 1, 2.5])[1] is Shape.SPIKES


def test_so_does_a_known_pause_that_does_not_end():
    count, shape, onset = grown(EPOCH).first_alarm([1] + [(2.5, LOADING)] * 10)
    assert (shape, onset) == (Shape.STEP, 1) and count <= 6


def test_a_slower_pace_that_gave_no_finding_becomes_the_baseline():
    job = grown()
    job.alarms([1.4] * 100)
    assert job.detector.usual.pace == pytest.approx(0.14, rel=0.02)
    assert {alarm.shape for alarms in job.alarms([1.4] * 40) for alarm in alarms} == {Shape.DRIFT}


def test_a_model_of_a_noisy_start_is_replaced():
    job = Job(noise=0.3)
    job.alarms([1] * 30)
    job.noise = 0.01
    job.alarms([1] * 200)
    assert job.first_alarm([1.12] * 3) == (3, Shape.STEP, 0)


@pytest.mark.parametrize(("noise", "most"), [(0.01, 1), (0.05, 20)])
def test_an_hour_takes_few_fits_and_leaves_a_few_kilobytes(monkeypatch, noise, most):
    fits = []
    monkeypatch.setattr(detect, "fit", lambda *given: fits.append(1) or fit(*given))
    job = Job(noise)
    job.alarms([1] * 7200)
    assert len(fits) <= most
    assert len(msgspec.msgpack.encode(job.detector)) < 8000
