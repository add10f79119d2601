"""Batches of a made-up synchronous job, on a virtual clock, for tests of pure diagnosis."""

import random
from collections import defaultdict

from gpusleuth_core.batches import BATCH_VERSION, SECOND_NS, TICK_NS, FeatureBatch, JobId, Step
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.signals import Form, scheduler

JOB = JobId("research", "PyTorchJob", "llama", "uid-1")
START = 1_800_000_000.0
WINDOW = 0.5


class SimulatedRank:
    def __init__(self, number, node, work):
        self.number, self.node, self.pid = number, node, 1000 + number
        self.pod = f"pod-{number}"
        self.work = work  # Seconds of computing per step.
        self.calls, self.events = [], []  # Sent once, with its next batch.
        self.is_gone = False
        self.estimates = set()  # The signals whose readings are scaled up from a look.
        self.heal()

    def heal(self):
        self.neighbour = 0.0  # The share of its CPU that another process takes.
        self.stolen = 0.0  # The share of its CPU that the hypervisor withholds.
        self.sleep = 0.0  # Seconds per step, outside any phase.
        self.data = 0.0  # Seconds per step in the loader.
        self.extra_forward = 0.0  # Seconds of computing per step.
        self.rows = 1.0  # Times its usual batch, which its products and its computing follow.
        self.handling = 0.0  # Seconds per request, outside a server's model.
        self.signals = {}  # Any other signal's value, by Signal or by (Signal, subject).

    def own_time(self, speed):
        computing = self.work * self.rows / speed / (1 - self.neighbour) / (1 - self.stolen)
        return computing + self.sleep + self.data + self.extra_forward + self.handling

    def call(self, operation, sequence, **fields):
        """Enters a collective, which stays open unless it is given `waited_ns`."""
        numbered = {"communicator_is_global": True, "sequence_is_absolute": True}
        named = {"backend": "gloo", "communicator": "0", "operation": operation}
        self.calls.append({**numbered, **named, "sequence": sequence, **fields})

    def event(self, signal, subject="", *, shared=False, **details):
        texts = {name: str(value) for name, value in details.items()}
        self.events.append((shared, {"signal": signal.name, "subject": subject, "details": texts}))

    def exit(self, **how):
        self.event(scheduler.PROCESS_EXIT, str(self.pid), **how)
        self.is_gone = True


class SimulatedJob:
    """Each node has a clock of its own, far from the others'."""

    def __init__(self, ranks=4, per_node=2, step=0.1, noise=0.02, seed=0, job=JOB):
        self.job, self.noise, self.random = job, noise, random.Random(seed)
        self.ranks = [SimulatedRank(n, f"node-{n // per_node}", step) for n in range(ranks)]
        self.now = self.step_start = START
        self.speed = 1.0  # Of every processor.
        self.transfer = step / 20 if ranks > 1 else 0.0  # Seconds per step that all ranks wait.
        self.kind = Step.TRAINING
        self.is_stalled = False
        self.silent_nodes, self.stopping_nodes = set(), set()
        self._boots = {rank.node: START - self.random.uniform(1e3, 1e6) for rank in self.ranks}
        self._sequence, self.agents = 0, Summarisers()
        self._unfinished = None
        self._agent_run, self._has_seen_work = "run", True

    def restart_agents(self):
        """They know of no rank until it makes a step."""
        self._agent_run, self._has_seen_work = f"run-{self._sequence}", False

    def arrivals(self, seconds):
        """(batch, time of arrival) for each node, for each half second."""
        for _ in range(round(seconds / WINDOW)):
            self.now += WINDOW
            self._sequence += 1
            steps = self._finished_steps()
            self._has_seen_work |= bool(steps)
            for node in (node for node in self._boots if node not in self.silent_nodes):
                yield self._batch(node, steps), self.now + 0.01

    def batches(self, seconds):
        """The same, as its agents send them."""
        return ((self.agents.summarise(window), at) for window, at in self.arrivals(seconds))

    def feed(self, diagnoser, seconds):
        return [finding for each in self.batches(seconds) for finding in diagnoser.feed(*each)]

    def pause_once(self, data=0.0, sleep=0.0):
        """On every rank, the next step waits this much longer: for its batch, or elsewhere."""
        for rank in self.ranks:
            rank.data, rank.sleep = rank.data + data, rank.sleep + sleep
        self._unfinished = self._next_step()
        for rank in self.ranks:
            rank.data, rank.sleep = rank.data - data, rank.sleep - sleep

    def set_clock(self, node, by):
        self._boots[node] -= by

    def _ns(self, node, at):
        return round((at - self._boots[node]) * SECOND_NS)

    def _finished_steps(self):
        steps = defaultdict(list)
        while True:
            self._unfinished = self._unfinished or self._next_step()
            duration, by_rank = self._unfinished
            if self.is_stalled:
                self.step_start = self.now
            if self.step_start + duration > self.now:
                return steps
            for rank, step in by_rank.items():
                steps[rank].append(step)
            self.step_start, self._unfinished = self.step_start + duration, None

    def _next_step(self):
        speed = self.speed * self.random.lognormvariate(0, self.noise)
        own = {r: r.own_time(speed * self.random.lognormvariate(0, 0.01)) for r in self.ranks}
        duration = max(own.values()) + self.transfer

        def step(rank):
            others = rank.sleep + rank.data + rank.extra_forward + rank.handling
            computing = round((own[rank] - others) * SECOND_NS)
            extra = round(rank.extra_forward * SECOND_NS)
            training = self.kind != Step.INFERENCE
            return Step(
                kind=self.kind,
                start_ns=self._ns(rank.node, self.step_start),
                duration_ns=round(duration * SECOND_NS),
                data_ns=round(rank.data * SECOND_NS),
                forward_ns=extra + (computing * 3 // 10 if training else computing),
                backward_ns=computing * 6 // 10 * training,
                optimizer_ns=computing // 10 * training,
                communication_wait_ns=round((duration - own[rank]) * SECOND_NS),
                handling_ns=round(rank.handling * SECOND_NS),
                work=round(rank.rows * 1e9),
            )

        return duration, {rank: step(rank) for rank in self.ranks}

    def _batch(self, node, steps):
        start_ns = self._ns(node, self.now - WINDOW)
        batch = FeatureBatch(
            version=BATCH_VERSION,
            job=self.job.message(),
            node=node,
            agent_run=self._agent_run,
            sequence=self._sequence,
            start_ns=start_ns,
            end_ns=self._ns(node, self.now),
            is_last=node in self.stopping_nodes,
        )
        for rank in (rank for rank in self.ranks if rank.node == node):
            if rank.is_gone and not rank.events:
                continue
            if not self._has_seen_work:
                batch.idle_pids.append(rank.pid)
                continue
            message = batch.ranks.add(
                pid=rank.pid,
                rank=rank.number,
                world_size=len(self.ranks),
                pod=rank.pod,
                steps=steps[rank],
            )
            for call in rank.calls:
                message.collectives.add(arrival_ns=start_ns, **call)
            for is_shared, event in rank.events:
                place = batch.shared if is_shared else message.measurements
                place.events.add(at_ns=start_ns + 1000 * rank.number, **event)
            rank.calls, rank.events = [], []
            # The scheduler's clock runs on while the hypervisor has the CPU.
            computing = rank.work * rank.rows / self.speed / (1 - rank.stolen) + rank.extra_forward
            running = 0 if self.is_stalled else computing / self._unfinished[0]
            delayed = running * rank.neighbour / (1 - rank.neighbour)
            values = {
                scheduler.RUN_DELAY: delayed,
                scheduler.NEIGHBOUR_DELAY: delayed,
                scheduler.CPU_TIME: running * WINDOW,
                (scheduler.CPU_TAKEN, "pid 77 (miner)"): delayed * WINDOW,
                **rank.signals,
            }
            if rank.stolen:
                steal = {"signal": scheduler.CPU_STEAL.name, "subject": str(rank.number)}
                batch.shared.readings.add(**steal, value=rank.stolen * WINDOW)
            for key, value in values.items():
                signal, subject = key if isinstance(key, tuple) else (key, "")
                named = {"signal": signal.name, "subject": subject}
                if signal.form is Form.SERIES:
                    count = round(WINDOW * SECOND_NS / TICK_NS)
                    ticks = value if isinstance(value, list) else [value] * count
                    message.measurements.series.add(**named, start_ns=start_ns, values=ticks)
                elif value is not None:
                    message.measurements.readings.add(
                        **named, value=value, estimated=signal in rank.estimates
                    )
        return batch
