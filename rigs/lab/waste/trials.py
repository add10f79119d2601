"""Runs one job with its flaw and without, and scores what diagnosis says of the recording."""

import math
import os
import time
from contextlib import ExitStack
from statistics import fmean
from types import SimpleNamespace
from typing import NamedTuple

import msgspec

from gpusleuth_cli.local.session import LocalSession
from gpusleuth_core.batches import Arrival
from gpusleuth_core.findings import Culprit, Symptom, seconds_of
from gpusleuth_core.recordings import read_recording
from lab.gpu.rig import Rig
from lab.gpu.workloads import Workload
from lab.truth import Setting
from lab.waste.cases import CASES
from support.paths import CACHE
from support.waiting import eventually

_FIRST_SECONDS, _HEALTHY_SECONDS, _LATER_SECONDS, _MENDED_SECONDS = 36, 14, 14, 9
_MARGIN = 6  # Steps, so that every rank has the order in time.
_TOLERANCE, _DEADLINE = 0.2, 60


class Trial(msgspec.Struct):
    case: str
    backend: str
    size: float
    seed: int
    first_step_at: float = 0.0
    switched_at: float = 0.0
    flawed_step: float = 0.0  # Seconds, by the job's own clock.
    mended_step: float = 0.0

    @property
    def name(self):
        return f"{self.case}-{self.backend}-{self.seed}"

    @property
    def true_share(self):
        return 1 - self.mended_step / self.flawed_step


def _whole_cycles(steps):
    """From one pause to another, where there are pauses."""
    lengths = [step.end - step.start for step in steps]
    pauses = [n for n, length in enumerate(lengths) if length > 4 * fmean(lengths)]
    return fmean(lengths[pauses[0] : pauses[-1]] if pauses[1:] else lengths)


def record(trial, folder):
    case, nodes = CASES[trial.case], 2 if trial.case == "exposed" else 1
    spells = "mended flawed" if case.starts_later else "flawed mended"
    command = f"{trial.backend} {case.flaw} {trial.size} {spells}"
    workload = Workload(case.name, f"lab.waste.job {command}", nodes, 2 // nodes, 1)
    model = "H100" if nodes > 1 or trial.seed % 2 else "A100"
    setting = Setting("none", [], timing=trial.seed % 4 < 2, model=model)
    os.environ["LAB_DISK"] = str(CACHE)
    with ExitStack() as resources:
        rig = Rig(SimpleNamespace(workload=workload, setting=setting, seed=trial.seed), resources)
        eventually(lambda: rig.check() or rig.steps(), "a step", timeout=180)
        time.sleep(_HEALTHY_SECONDS if case.starts_later else _FIRST_SECONDS)
        rig.orders[0]["last_step"] = switch = len(rig.steps()) + _MARGIN
        eventually(lambda: len(rig.steps()) > switch, "the switch", timeout=60)
        time.sleep(_LATER_SECONDS if case.starts_later else _MENDED_SECONDS * bool(case.cause))
        # The agents run in both spells, or their own cost would count as the flaw's.
        steps, recording = rig.steps(), rig.finish_recording()
    trial.first_step_at, trial.switched_at = steps[0].end, steps[switch].start
    first = _whole_cycles(steps[10:switch])
    second = _whole_cycles(steps[switch + 10 :]) if case.cause else first
    trial.flawed_step, trial.mended_step = (second, first) if case.starts_later else (first, second)
    (folder / f"{trial.name}.rec").write_bytes(recording)
    (folder / f"{trial.name}.trial.json").write_bytes(msgspec.json.encode(trial))


class Result(NamedTuple):
    trial: Trial
    flaws: list[str]
    share: float | None = None  # As estimated.
    seconds: float | None = None

    @property
    def is_gain_right(self):
        return self.share is not None and abs(self.share / self.trial.true_share - 1) <= _TOLERANCE


def score(path):
    trial = msgspec.json.decode(path.read_bytes(), type=Trial)
    case = CASES[trial.case]
    until = math.inf if case.starts_later else trial.switched_at
    with LocalSession() as session:
        for arrival in read_recording(path.with_name(f"{trial.name}.rec")):
            if arrival.at > until:
                session.receive(Arrival(at=until))
                break
            session.receive(arrival)
    statuses = [finding.status for finding in session.findings.values()]
    symptom = Symptom.SLOWDOWN if case.starts_later else Symptom.INEFFICIENCY
    right = [s for s in statuses if (s.symptom, s.cause) == (symptom, case.cause)]
    right = [status for status in right if case.words in status.summary][:1]
    flaws = [f"{s.symptom}: {s.summary}" for s in statuses if s not in right]
    flaws += ["diagnosis failed"] * session.has_failed
    if not right:
        return Result(trial, flaws + ["missed"] * bool(case.cause))
    (status,) = right
    if status.culprit.rank != 1 if case.has_culprit else status.culprit != Culprit():
        flaws.append(f"blames {status.culprit}")
    onset = trial.switched_at if case.starts_later else trial.first_step_at
    seconds, percent = seconds_of(status.detected_at) - onset, status.impact.slowdown_percent
    flaws += ["late"] * (seconds > _DEADLINE)
    return Result(trial, flaws, percent / (100 + percent), seconds)
