"""Carries out one plan under the real `gpusleuth watch`, and leaves a recording and the truth."""

import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import msgspec

from lab.faults import FAULTS, INNOCENTS
from lab.outsiders import measuring_loads
from lab.plans import seconds_of
from lab.rig import Rig
from lab.truth import Truth
from support.children import child
from support.paths import GPUSLEUTH
from support.waiting import eventually

_INJECTORS = FAULTS | INNOCENTS
_SPIKE, _SPIKE_PERIOD = 0.45, 1.4
_DRIFT_STAGES = 20
_AFTER_AN_EXIT = 3


class _Run:
    def __init__(self, plan, resources):
        self._plan, self.rig = plan, Rig(plan.workload, resources)
        self._steps_before_launch = 0
        folder = self.rig.folder
        self._watch = resources.enter_context(
            child(
                *(GPUSLEUTH, "watch", "--pid", self.rig.launcher.pid),
                *("--record", folder / "recording", "--out", folder / "findings"),
                *("--host-root", self.rig.host_root),
                stdout=subprocess.DEVNULL,
            )
        )

    def perform(self):
        episodes = self._plan.episodes
        if not episodes or episodes[0].shape != "first-step":
            self._launch()
            self._wait(self._plan.lead_in)
        for episode in episodes:
            self._restart(episode) if episode.shape == "restart" else self._inject(episode)
            if any(_INJECTORS[each.fault].ends_run for each in episode.injections):
                break
            self._await_step()
            self._wait(self._plan.rest_after(episode))
        else:
            self._end_job()
            self._wait(_AFTER_AN_EXIT)
        self._watch.send_signal(signal.SIGTERM)
        assert self._watch.wait(30) == 0, "gpusleuth watch failed"

    def _wait(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            self._watch.wait(0)
            raise AssertionError("gpusleuth watch ended early")
        time.sleep(seconds)

    def _await_step(self):
        log = self.rig.folder / "steps0"
        size = log.stat().st_size
        try:
            eventually(lambda: log.stat().st_size > size, "the job to make a step", timeout=40)
        except AssertionError as error:
            error.add_note((self.rig.folder / "errors").read_text())
            raise

    def _launch(self):
        self._steps_before_launch = self._steps_made()
        self.rig.launcher.tell()
        self._await_step()

    def _steps_made(self):
        return sum(step.is_regular for step in self.rig.steps())

    def _end_job(self):
        last_step = self._steps_made() - self._steps_before_launch + 10
        for orders in self.rig.orders:
            orders["last_step"] = last_step
        self.rig.launcher.hear()
        for orders in self.rig.orders:
            orders["last_step"] = 0

    def _restart(self, episode):
        episode.start = time.time()
        self._end_job()
        self._launch()
        episode.end = time.time()

    def _inject(self, episode):
        seconds = seconds_of(episode)
        with ExitStack() as injectors:
            dials = [
                (injectors.enter_context(_INJECTORS[i.fault].inject(self.rig, i.rank)), i.level)
                for i in episode.injections
            ]

            def hold(share, duration):
                for dial, level in dials:
                    dial(share * level)
                self._wait(duration)

            episode.start = time.time()
            if episode.shape == "first-step":
                hold(1, 0)
                self._launch()
                episode.start = self.rig.steps()[0].start
                self._wait(seconds)
            elif episode.shape == "spikes":
                for spike in range(round(seconds / _SPIKE_PERIOD)):
                    hold(0, _SPIKE_PERIOD - _SPIKE if spike else 0)
                    hold(1, _SPIKE)
            elif episode.shape == "drift":
                for stage in range(1, _DRIFT_STAGES + 1):
                    hold(stage / _DRIFT_STAGES, seconds / _DRIFT_STAGES)
            else:
                hold(1, seconds)
            hold(0, 0)
        episode.end = time.time()


def record(plan, folder):
    """Writes NAME.rec, NAME.live.jsonl (the findings at the time) and, last, NAME.truth.json."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        run = _Run(plan, resources)
        start = time.time()
        with measuring_loads() as loads:
            run.perform()
        job = plan.workload.name, plan.workload.ranks
        truth = Truth(*job, start, time.time(), plan.episodes, run.rig.steps(), loads)
        shutil.copy(run.rig.folder / "recording", folder / f"{plan.name}.rec")
        shutil.copy(run.rig.folder / "findings", folder / f"{plan.name}.live.jsonl")
    for episode in truth.episodes:
        if episode.shape != "restart":
            episode.delay = round(truth.delay(episode.start, episode.end), 3)
    (folder / f"{plan.name}.truth.json").write_bytes(msgspec.json.encode(truth))
    return truth
