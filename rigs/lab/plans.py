"""Deals faults out to runs from a seed, always the cause that has had the fewest turns."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

from lab.faults import FAULTS, INNOCENTS
from lab.truth import Episode, Injection
from lab.workloads import WORKLOADS, Workload

# The workloads of each set, in turn. One in brackets gets an innocent run.
SETS = {
    "tuning": "cnn mlp classifier cnn mlp (cnn) (classifier) (mlp)",
    "heldout": "transformer pipeline sharded server transformer pipeline sharded "
    "transformer pipeline sharded server transformer pipeline sharded "
    "(server) (transformer) (pipeline)",
    "healthy": "(transformer) (cnn) (pipeline) (classifier) (sharded) (server)",
}
_RUN_SECONDS = 160  # From the first step.
_HEALTHY_SECONDS = 600
_SHAPE_SECONDS = {"spikes": 10, "drift": 16, "first-step": 14, "innocent": 5, "restart": 6}
_SHARE_SHAPED = 0.35


class Plan(NamedTuple):
    name: str
    workload: Workload
    episodes: list[Episode]
    lead_in: float = 14
    rest: float = 5.5

    def rest_after(self, episode):
        """A job that has yet to be seen healthy gets as long as any other."""
        return self.lead_in if episode.shape in ("first-step", "restart") else self.rest

    @property
    def seconds(self):
        is_born_sick = self.episodes and self.episodes[0].shape == "first-step"
        episodes = sum(seconds_of(each) + self.rest_after(each) for each in self.episodes)
        return episodes + (0 if is_born_sick else self.lead_in)


def seconds_of(episode):
    return _SHAPE_SECONDS.get(episode.shape) or FAULTS[episode.injections[0].fault].seconds


class _Dealer:
    def __init__(self, seed):
        self._draw, self._turns = random.Random(seed), Counter()

    def _rarest(self, choices, key=lambda choice: choice):
        return min(choices, key=lambda choice: (self._turns[key(choice)], self._draw.random()))

    def _fault(self, workload, suits):
        names = [n for n, fault in FAULTS.items() if fault.targets(workload) and suits(fault)]
        if not names:
            return None
        cause = self._rarest(dict.fromkeys(FAULTS[name].cause for name in names))
        return self._rarest(name for name in names if FAULTS[name].cause == cause)

    def _episode(self, workload, name, shape):
        fault = FAULTS[name]
        rank = self._draw.choice(fault.targets(workload))
        names = [name]
        if shape == "pair":  # On one rank, so that neither hides in the wait for the other.
            names.append(
                self._fault(
                    workload,
                    lambda f: (
                        "pair" in f.shapes
                        and f.cause != fault.cause
                        and rank in f.targets(workload)
                    ),
                )
            )
        weakest = {"spikes": 0.9, "drift": 0.6, "pair": 0.4}.get(shape, 0.15)
        injections = [
            Injection(each, FAULTS[each].cause, rank, round(self._draw.uniform(weakest, 1), 2))
            for each in names
        ]
        return Episode(injections, "hang" if fault.stops_job else shape)

    def _count(self, episode):
        first = episode.injections[0]
        self._turns[episode.shape] += 1
        if episode.shape != "pair":  # Which is scored apart from either cause.
            self._turns.update([first.cause, first.fault])

    def _next(self, plan, earlier):
        """Never the same cause twice running, or one finding could pass for both."""
        name = self._fault(plan.workload, lambda f: not f.ends_run and f.cause not in earlier)
        shapes = [
            shape
            for shape in FAULTS[name].shapes
            # With no peer and no past, a job has nothing to be slower than.
            if shape != "first-step" or (not earlier and plan.workload.ranks > 1)
        ]
        is_shaped = shapes and self._draw.random() < _SHARE_SHAPED * (1 if earlier else 2)
        return self._episode(plan.workload, name, self._rarest(shapes) if is_shaped else "steady")

    def faulty(self, name, workload):
        plan = Plan(name, workload, [], lead_in=round(self._draw.uniform(13, 15), 2))
        last = self._fault(workload, lambda fault: fault.ends_run)
        ending = [self._episode(workload, last, "hang")] if last else []
        room = _RUN_SECONDS - sum(map(seconds_of, ending))
        while True:
            episode = self._next(plan, plan.episodes[-1].causes if plan.episodes else [])
            if plan._replace(episodes=[*plan.episodes, episode]).seconds > room + plan.rest:
                break
            plan.episodes.append(episode)
            self._count(episode)
        for episode in ending:
            plan.episodes.append(episode)
            self._count(episode)
        return plan

    def innocent(self, name, workload):
        names = [name for name, burst in INNOCENTS.items() if burst.targets(workload)]
        episodes = [
            Episode([Injection(each, None, 0, round(self._draw.uniform(0.1, 1), 2))], "innocent")
            for each in itertools.islice(itertools.cycle(names), 4)
        ]
        episodes.append(Episode([], "restart"))
        self._draw.shuffle(episodes)
        return Plan(name, workload, episodes, lead_in=20, rest=8)


def plans(set_name, seed):
    """An endless series, the same for the same seed."""
    dealer = _Dealer(f"{set_name} {seed}")
    for number, entry in enumerate(itertools.cycle(SETS[set_name].split())):
        workload = WORKLOADS[entry.strip("()")]
        deal = dealer.innocent if entry.startswith("(") else dealer.faulty
        plan = deal(f"{seed}-{number:02}-{workload.name}", workload)
        if set_name == "healthy":
            pause = _HEALTHY_SECONDS / (len(plan.episodes) + 1)
            plan = plan._replace(lead_in=pause, rest=pause)
        yield plan
