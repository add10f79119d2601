"""Jobs come and go while one fault follows another, and every finding is accounted for."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from chaos.faults import NAMES, every_fault
from chaos.rig import play
from chaos.scripts import PLACES, compare, script_of
from gpusleuth_core.findings import Finding, seconds_of
from support.vitals import metrics
from support.waiting import eventually

FAULT_SECONDS, CALM_SECONDS = (5, 40), 15


class Run(NamedTuple):
    name: str
    recording: object
    shift: float


class Memory(NamedTuple):
    minute: float
    jobs_so_far: int
    controller: float  # In bytes, of the one that is never restarted.
    redis: float


class Soak:
    def __init__(self, rig, recordings, dice):
        self._rig, self._recordings, self._dice = rig, recordings, dice
        self._numbers, self._started_at = itertools.count(), time.monotonic()
        self.runs, self.memory, self.survived = [], [], Counter()

    def run(self, seconds, jobs, has_faults):
        ending, aborted = threading.Event(), threading.Event()
        with ThreadPoolExecutor(jobs) as pool:
            lanes = [pool.submit(self._launch_jobs, ending, aborted) for _ in range(jobs)]
            try:
                self._disturb(time.monotonic() + seconds, has_faults)
                ending.set()
                for lane in lanes:
                    lane.result()
            finally:
                ending.set()
                aborted.set()
        client = self._rig.redis.client
        eventually(lambda: not client.keys(), "the ended jobs to leave Redis", 180, every=1)
        self._note_memory()

    def _launch_jobs(self, ending, aborted):
        while not ending.wait(self._dice.uniform(0, 10)):
            name, recording = f"job-{next(self._numbers)}", self._dice.choice(self._recordings)
            with self._rig.job(name, self._dice.sample(self._rig.nodes, PLACES)) as send:
                shift = play(script_of(recording).timed(), send, aborted)
            self.runs.append(Run(name, recording, shift))

    def _disturb(self, until, has_faults):
        rig, dice = self._rig, self._dice
        faults = every_fault(rig, lambda: rig.controllers[1], lambda: dice.choice(rig.nodes))
        for name in itertools.cycle(dice.sample(NAMES, len(NAMES))):
            time.sleep(CALM_SECONDS)
            self._note_memory()
            if time.monotonic() > until:
                return
            rig.rotate_credentials()
            if has_faults:
                seconds = dice.uniform(*FAULT_SECONDS)
                print(f"{time.strftime('%T')} {name} for {seconds:.0f} s", flush=True)
                with faults[name]():
                    time.sleep(seconds)
                rig.wait_recovered()
                self.survived[name] += 1

    def _note_memory(self):
        controller = metrics(self._rig.controllers[0].http)["process_resident_memory_bytes"]
        redis = self._rig.redis.client.info("memory")["used_memory"]
        minute = (time.monotonic() - self._started_at) / 60
        self.memory.append(Memory(minute, len(self.runs), controller, redis))

    def outcomes(self):
        findings, total = list(map(Finding.of, self._rig.namespace.anomalies())), Counter()
        for run in self.runs:
            published = [each.status for each in findings if each.job.name == run.name]
            expected = script_of(run.recording).expected
            total += (outcomes := compare(expected, run.shift, published))
            if not outcomes["right"] == len(expected) == len(published):
                _show_difference(run, expected, published)
        return total


def _show_difference(run, expected, published):
    print(f"\n{run.name} ({run.recording.name}) differs:")
    for side, statuses, shift in (("expected", expected, run.shift), ("published", published, 0)):
        for status in sorted(statuses, key=lambda status: status.started_at):
            span = (status.started_at, status.resolved_at or status.started_at)
            start, end = (time.strftime("%T", time.localtime(seconds_of(t) + shift)) for t in span)
            print(f"  {side:9} {start} to {end} {status.cause} of rank {status.culprit.rank}")
