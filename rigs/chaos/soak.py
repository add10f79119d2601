"""Jobs come and go while one fault follows another, and every finding is accounted for."""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from chaos.faults import AGENT_STOPPED, NAMES, OF_ONE_AGENT, every_fault
from chaos.rig import play
from chaos.scripts import FAILURES, PLACES, clock, compare, describe, script_of
from chaos.usage import Row, Usage
from gpusleuth_core.findings import Cause
from support.waiting import eventually

SLOWED = "of live jobs that the soak itself slowed"
FAULT_SECONDS, CALM_SECONDS = (5, 40), 15
_RETURN_SECONDS = 15  # For an agent to notice that its link is back.
_RELEARNING_SECONDS = 15  # For a new agent's ranks to have a healthy past again.
_SETTLED_SECONDS = 150  # After a job's end, no new finding comes.


class Run(NamedTuple):
    name: str
    recording: object
    nodes: list[str]
    shift: float
    start: float
    end: float


class Fault(NamedTuple):
    name: str
    node: str  # If it is of one agent.
    start: float
    end: float


def say(text):
    print(clock(time.time()), text, flush=True)


class Soak:
    def __init__(self, rig, live_node, recordings, dice):
        self._rig, self._live, self._recordings, self._dice = rig, live_node, recordings, dice
        self._numbers, self._started_at = itertools.count(), time.monotonic()
        self._faults, self._reviewed, self._so_far = [], set(), Counter()
        self.runs, self.usage, self.survived, self.troubles = [], [], Counter(), []

    def run(self, seconds, jobs, has_faults):
        until, ending, aborted = time.monotonic() + seconds, threading.Event(), threading.Event()
        with ThreadPoolExecutor(jobs + len(self._live.kinds)) as pool:
            lanes = [pool.submit(self._launch_jobs, until, aborted) for _ in range(jobs)]
            lanes += [pool.submit(self._live.keep_launching, k, ending) for k in self._live.kinds]
            try:
                self._disturb(until, has_faults)
                ending.set()
                for lane in lanes:
                    lane.result()
            finally:
                ending.set()
                aborted.set()
        client = self._rig.redis.client
        eventually(lambda: not client.keys(), "the ended jobs to leave Redis", 660, every=1)
        self._note_usage()

    def _launch_jobs(self, until, aborted):
        """Each lane runs at least one job, and then those that can end in time."""
        for turn in itertools.count():
            if aborted.wait(self._dice.uniform(0, 10)):
                return
            left = until - time.monotonic()
            fitting = [r for r in self._recordings if script_of(r).seconds < left]
            if turn and not fitting:
                return
            recording = self._dice.choice(fitting or self._recordings)
            name, nodes = f"job-{next(self._numbers)}", self._dice.sample(self._rig.nodes, PLACES)
            with self._rig.job(name, nodes) as send:
                start, shift = time.time(), play(script_of(recording).timed(), send, aborted)
                names = [node.name for node in nodes]
                if not aborted.is_set():
                    self.runs.append(Run(name, recording, names, shift, start, time.time()))

    def _disturb(self, until, has_faults):
        rig, dice = self._rig, self._dice
        for name in itertools.cycle(dice.sample(NAMES, len(NAMES))):
            time.sleep(min(CALM_SECONDS, max(until - time.monotonic(), 0)))
            self._note_usage()
            self._review()
            if (left := until - time.monotonic()) <= 0:
                return
            rig.rotate_credentials()
            if has_faults:
                self._inflict(name, dice.choice(rig.nodes), min(dice.uniform(*FAULT_SECONDS), left))

    def _inflict(self, name, node, seconds):
        rig, victim, start = self._rig, node.name * (name in OF_ONE_AGENT), time.time()
        say(f"{name} for {seconds:.0f} s {victim}")
        with every_fault(rig, lambda: rig.controllers[1], lambda: node)[name]():
            time.sleep(seconds)
        self._faults.append(Fault(name, victim, start, time.time()))
        try:
            rig.wait_recovered()
            self.survived[name] += 1
        except AssertionError as error:
            self.troubles.append(f"After {name}: {error}")
            say(self.troubles[-1])

    def _note_usage(self):
        rig = self._rig
        services = {
            "Agent": self._live.agent,
            "Controller": rig.controllers[0].server,
            "Operator": rig.operator,
            "Redis": rig.redis,
        }
        minute, earlier = (time.monotonic() - self._started_at) / 60, self.usage[-1:]
        row = Row(minute, len(self.runs), {name: Usage.of(each) for name, each in services.items()})
        self.usage.append(row)
        say(" | ".join(row.cells(*earlier)))

    def _review(self):
        """Tells of each job as soon as it can, so that nobody waits an hour for bad news."""
        for run in list(self.runs):
            if run.name not in self._reviewed and time.time() - run.end > _SETTLED_SECONDS:
                findings = self._rig.findings(run.name)
                # Faults may have put off its end. One that stays Active is counted after the soak.
                if all(finding.status.resolved_at for finding in findings):
                    self._so_far += self._judge(run, findings)
        say(f"{len(self._reviewed)} jobs reviewed: {dict(self._so_far)}")

    def _judge(self, run, findings):
        published = [each.status for each in findings if each.job.name == run.name]
        faults = [
            f for f in self._faults if f.start < run.end and f.end + _RETURN_SECONDS > run.start
        ]
        stops = (f for f in faults if f.name == AGENT_STOPPED and f.node in run.nodes)
        absences = [(f.start, f.end + _RELEARNING_SECONDS) for f in stops]
        nodes = {f"node-{place}": node for place, node in enumerate(run.nodes)}
        expected = script_of(run.recording).expected
        outcomes = compare(expected, run.shift, published, absences, nodes)
        if run.name not in self._reviewed and any(outcomes[each] for each in FAILURES):
            say(f"{run.name} ({run.recording.name} on {run.nodes}, shifted by {run.shift:.2f} s):")
            for fault in faults:
                print(f"  {clock(fault.start)} to {clock(fault.end)} {fault.name} {fault.node}")
            print(*describe(expected, run.shift, published), dict(+outcomes), sep="\n", flush=True)
        self._reviewed.add(run.name)
        return outcomes

    def outcomes(self):
        findings = self._rig.findings()
        total = sum((self._judge(run, findings) for run in self.runs), Counter())
        for finding in (each for each in findings if each.job.name.startswith("live-")):
            status = finding.status
            say(f"{finding.job.name}: {status.cause}, {status.phase}. {status.summary}")
            total["left Active"] += status.resolved_at is None
            # Those jobs are healthy, but they do share their CPUs with all of the soak.
            total[SLOWED if status.cause is Cause.CPU_INTERFERENCE else "false"] += 1
        return total
