"""Carries out one plan, and leaves one recording of all its nodes, and the truth."""

import time
from contextlib import ExitStack

import msgspec

from lab.gpu.faults import FAULTS, HANG_SECONDS, SLOWDOWN_SECONDS
from lab.gpu.rig import Rig
from lab.outsiders import measuring_loads
from lab.truth import Truth
from support.waiting import eventually

_START_SECONDS, _WATCHDOG_SECONDS = 180, 45
_AFTER_THE_END = 2


def _await_step(rig, timeout):
    made = len(rig.steps())
    eventually(lambda: rig.check() or len(rig.steps()) > made, "a step", timeout=timeout)


def _inject(rig, episode):
    with ExitStack() as faults:
        episode.start = time.time()
        for injection in episode.injections:
            faults.enter_context(FAULTS[injection.fault].inject(rig, injection))
        if episode.injections[0].is_final:
            rig.await_watchdog(_WATCHDOG_SECONDS)
        else:
            time.sleep(HANG_SECONDS if episode.shape == "hang" else SLOWDOWN_SECONDS)
    episode.end = time.time()


def _perform(plan, rig):
    _await_step(rig, _START_SECONDS)
    time.sleep(plan.lead_in)
    for episode in plan.episodes:
        _await_step(rig, _WATCHDOG_SECONDS)
        _inject(rig, episode)
        time.sleep(_AFTER_THE_END if episode.injections[0].is_final else plan.rest)


def record(plan, folder):
    """Writes NAME.rec and, last, NAME.truth.json."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        rig, start = Rig(plan, resources), time.time()
        with measuring_loads() as loads:
            _perform(plan, rig)
        (folder / f"{plan.name}.rec").write_bytes(rig.finish_recording())
        job = plan.workload.name, plan.workload.ranks
        truth = Truth(*job, start, time.time(), plan.episodes, rig.steps(), loads, plan.setting)
    for episode in truth.episodes:
        episode.delay = round(truth.delay(episode.start, episode.end), 3)
    (folder / f"{plan.name}.truth.json").write_bytes(msgspec.json.encode(truth))
    return truth
