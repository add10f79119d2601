"""Synchronous jobs of any size, on nodes of eight ranks, made of the footage.

A job takes its steps from its own place in the healthy footage. Each rank adds noise of its own to
every step, and a step lasts as long as its slowest rank needs. Each rank and node takes its signals
from its own place, so their real bursts fall at different times. In a fault, one rank and its node
replay the real culprit's steps and signals, and the others the steps of the rank that waited.
A fault that stops the job makes one step last throughout.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np

from gpusleuth_core.batches import BATCH_VERSION, SECOND_NS, FeatureBatch, JobId, Rank, Step
from scale_rig.footage import Fault, footage
from scale_rig.stops import Stop

RANKS_PER_NODE = 8
WINDOW = 0.5
NOISE = 0.03  # The standard deviation of a rank's own time in one step, beyond the footage's.
_UPTIME = 100_000.0


def node_ns(seconds):
    return round((_UPTIME + seconds) * SECOND_NS)


class Planted(NamedTuple):
    start: float  # Of a stop, a whole number of windows.
    fault: Fault | Stop
    rank: int


class Retimer:
    """Moves recorded batches to one window. Each is serialised once for all who replay it."""

    def __init__(self, window):
        self.window, self.start_ns, self._made = window, node_ns(window * WINDOW), {}

    def signals(self, source, rank):
        """A Rank with only measurements or, for no rank, a batch with only what is shared."""
        if (key := (id(source), rank)) not in self._made:
            if rank is None:
                message = FeatureBatch(shared=source.shared, collectors=source.collectors)
            else:
                message = Rank(measurements=source.ranks[rank].measurements)
            place = message.shared if rank is None else message.measurements
            for series in place.series:
                series.start_ns += self.start_ns - source.start_ns
            for event in place.events:
                event.at_ns += self.start_ns - source.start_ns
            self._made[key] = message.SerializeToString()
        return self._made[key]

    def calls(self, source):
        if (key := (id(source), "calls")) not in self._made:
            message = Rank(collectives=source.ranks[0].collectives)
            for number, call in enumerate(message.collectives):
                call.arrival_ns += self.start_ns - source.start_ns
                call.sequence = 100 * (self.window + 1) + number
            self._made[key] = message.SerializeToString()
        return self._made[key]

    def calls_since(self, source, rank, sequence, window):
        """That rank's own calls, numbered as if `sequence` had been that window's first."""
        if (key := (id(source), rank, window)) not in self._made:
            message = Rank(collectives=source.ranks[rank].collectives)
            for call in message.collectives:
                call.arrival_ns += self.start_ns - source.start_ns
                call.sequence += 100 * (window + 1) - sequence
            self._made[key] = message.SerializeToString()
        return self._made[key]


class Job:
    def __init__(self, job: JobId, first_node, nodes, seconds, planted, seed):
        self.id, self.planted, self.size = job, planted, nodes * RANKS_PER_NODE
        self._slowdowns = [each for each in planted if isinstance(each.fault, Fault)]
        self._stops = [each for each in planted if isinstance(each.fault, Stop)]
        dice, windows = np.random.default_rng(seed), len(footage().healthy.batches)
        self._place = int(dice.integers(windows))
        self._places = dice.integers(2 * windows, size=self.size).tolist()
        self._make_steps(seconds, dice)
        self.nodes = [Node(self, n, first_node + n, dice.uniform(0, WINDOW)) for n in range(nodes)]

    def _planted_at(self, at):
        return next((p for p in self._slowdowns if 0 <= at - p.start < p.fault.seconds), None)

    def _stop_in(self, window):
        """A killed job stays so."""
        for planted in self._stops:
            since, is_final = window * WINDOW - planted.start, planted.fault.cause == "RankExited"
            if 0 <= since < (math.inf if is_final else planted.fault.seconds):
                return planted, round(since / WINDOW)
        return None, 0

    def _make_steps(self, seconds, dice):
        healthy, at, count = footage().healthy, 0.0, 0
        place = int(dice.integers(len(healthy.work)))
        # One rank replays the footage's other rank, so that a single one wanders as well.
        odd = int(dice.integers(self.size))
        self._ends, self._steps = [], []
        while at < seconds + 1:
            planted = self._planted_at(at)
            place, count = place + 1, count + 1 if planted else 0
            if planted:
                clip, row, role = planted.fault.clip, count - 1, planted.fault.rank
            else:
                clip, row, role = healthy, place, 0
            row %= len(clip.work)
            special = planted.rank if planted else odd
            phases = clip.phases[row]
            noise = dice.lognormal(0, NOISE, self.size).astype(np.float32)
            own = noise * phases[1 - role].sum()
            own[special] = noise[special] * phases[role].sum()
            duration = round(float(own.max() + clip.transfer[row]))
            for stop in (p for p in self._stops if 0 <= p.start - at < duration / SECOND_NS):
                duration += round((stop.fault.seconds + WINDOW) * SECOND_NS)
            parts = phases[1 - role].tolist(), phases[role].tolist()
            self._steps.append((at, duration, noise, special, parts, int(clip.work[row])))
            at += duration / SECOND_NS
            self._ends.append(at)

    def batch(self, node, retimer):
        start = retimer.window * WINDOW + node.phase
        first, last = (bisect.bisect(self._ends, at) for at in (start, start + WINDOW))
        healthy, planted = footage().healthy.batches, self._planted_at(start + WINDOW / 2)
        numbers = range(node.index * RANKS_PER_NODE, (node.index + 1) * RANKS_PER_NODE)
        sick = None
        if planted and planted.rank in numbers:
            clip = planted.fault.clip.batches
            sick = clip[min(int((start + WINDOW / 2 - planted.start) / WINDOW), len(clip) - 1)]

        def source(place):
            return healthy[(place + retimer.window) % len(healthy)]

        batch = FeatureBatch(
            version=BATCH_VERSION,
            job=self.id.message(),
            node=node.name,
            agent_run="run",
            sequence=retimer.window + 1,
            start_ns=retimer.start_ns,
            end_ns=node_ns((retimer.window + 1) * WINDOW),
        )
        batch.MergeFromString(retimer.signals(sick or source(self._places[numbers[0]]), None))
        stop, since = self._stop_in(retimer.window)
        for number in numbers:
            rank = batch.ranks.add(
                pid=1000 + number, rank=number, world_size=self.size, pod=node.pod
            )
            if stop:
                stop.fault.add_rank(batch, rank, since, retimer, is_culprit=number == stop.rank)
                continue
            for step in self._steps[first:last]:
                _add_step(rank, step, node.phase)
            place = self._places[number]
            signals = source(place), place // len(healthy)
            if sick and number == planted.rank:
                signals = sick, [each.rank for each in sick.ranks].index(planted.fault.rank)
            rank.MergeFromString(retimer.calls(source(self._place)) + retimer.signals(*signals))
        return batch


def _add_step(rank, step, phase):
    at, duration, noise, special, parts, work = step
    scale = noise.item(rank.rank)
    data, forward, backward, optimizer, other = [
        int(part * scale) for part in parts[rank.rank == special]
    ]
    rank.steps.add(
        kind=Step.TRAINING,
        start_ns=node_ns(at - phase),
        duration_ns=duration,
        data_ns=data,
        forward_ns=forward,
        backward_ns=backward,
        optimizer_ns=optimizer,
        communication_wait_ns=max(duration - data - forward - backward - optimizer - other, 1),
        work=work,
    )


class Node:
    """Its clock, and so its windows, are `phase` seconds behind the run's."""

    def __init__(self, job, index, number, phase):
        self.job, self.index, self.phase = job, index, phase
        self.name, self.pod = node_name(number), f"{job.id.name}-{index}"


def node_name(number):
    return f"node-{number}"


def small_jobs(namespace, nodes, seconds, fault_at, faults):
    """One node each. A tenth of them, and at least five, get a fault."""
    every, jobs = min(10, max(nodes // 5, 1)), []
    for n in range(nodes):
        planted = Planted(fault_at, faults[n // every % len(faults)], n % RANKS_PER_NODE)
        job = JobId(namespace, "PyTorchJob", f"job-{n}", f"uid-{n}")
        jobs.append(Job(job, n, 1, seconds, [planted] * (n % every == 0), seed=n))
    return jobs


def one_job(namespace, nodes, seconds, fault_starts, faults):
    dice = np.random.default_rng(nodes)
    planted = [
        Planted(start, faults[n % len(faults)], int(dice.integers(nodes * RANKS_PER_NODE)))
        for n, start in enumerate(fault_starts)
    ]
    return [Job(JobId(namespace, "PyTorchJob", "large", "uid"), 0, nodes, seconds, planted, nodes)]


def batches_of(jobs, seconds):
    """Each with its node, after the time at which it is due."""
    nodes = sorted((node for job in jobs for node in job.nodes), key=lambda node: node.phase)
    for window in range(math.ceil(seconds / WINDOW)):
        retimer = Retimer(window)
        for node in nodes:
            yield (window + 1) * WINDOW + node.phase, node, node.job.batch(node, retimer)
