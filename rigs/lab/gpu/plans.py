"""Deals jobs, settings and faults out to runs from a seed, using each deck up in turn."""

import itertools
import random
from typing import NamedTuple

from lab.gpu.faults import FAULTS
from lab.gpu.workloads import WORKLOADS, Workload
from lab.truth import Episode, Injection, Setting
from virtual_gpu.hardware import MODELS


class Set(NamedTuple):
    """A word stands for each of its kinds in turn, and "+" adds stray errors on another node."""

    slowdowns: str
    hangs: str
    endings: str  # These last until the watchdog ends the job.
    counts: tuple[int, int] = (7, 3)  # Slowdowns and hangs in a run of three minutes.


SETS = {
    "gpu": Set(
        "slow-gpu-20 slow-gpu-20 slow-gpu-20 slow-gpu-20 slow-gpu slow-gpu slow-gpu-20+ slow-gpu+ "
        "slow-link slow-link slow-link slow-loader gc-churn cpu-limit",
        "stuck-gpu stuck-gpu stuck-gpu downed-link stalled-host stalled-host",
        "mismatch mismatch stuck-gpu stalled-host downed-link",
    ),
    "gpu-hardware": Set("hot-gpu shared-gpu narrow-pcie full-gpu", "", "lost-gpu", (8, 0)),
}
_INNOCENTS = "stray-errors quiet"
_WAYS_OF_WAITING = ("all", "some", "none")


class Plan(NamedTuple):
    name: str
    workload: Workload
    setting: Setting
    episodes: list[Episode]
    seed: int  # Of the GPUs' differences and noise.
    lead_in: float = 12
    rest: float = 4


class _Dealer:
    def __init__(self, seed):
        self._draw, self._decks = random.Random(seed), {}

    def _deal(self, cards):
        deck = self._decks.setdefault(tuple(cards), [])
        if not deck:
            deck += self._draw.sample(list(cards), len(cards))
        return deck.pop()

    def _setting(self, workload):
        # Six runs see each way of waiting with and without timing.
        waiting, timing = self._deal([*itertools.product(_WAYS_OF_WAITING, (False, True))])
        some = self._draw.choice((1, workload.ranks // 2))
        count = {"all": workload.ranks, "some": some, "none": 0}[waiting]
        synchronisers = sorted(self._draw.sample(range(workload.ranks), count))
        return Setting(waiting, synchronisers, timing, self._deal(MODELS))

    def _episode(self, plan, word, is_final):
        workload, draw = plan.workload, self._draw
        name = self._deal([n for n in FAULTS if n.partition("/")[0] == word.rstrip("+")])
        fault = FAULTS[name]
        # Never the same place twice running, or one finding could pass for both.
        last = plan.episodes[-1].injections[0] if plan.episodes else Injection("", None, None, 0)
        if fault.is_of_a_node:
            rank, node = None, draw.choice([n for n in range(workload.nodes) if n != last.node])
        else:
            ranks = [rank for rank in range(workload.ranks) if rank != last.rank]
            # Where few ranks synchronise, chance alone would seldom pick one of them.
            few = [rank for rank in ranks if rank in plan.setting.synchronisers]
            rank = draw.choice(few if few and draw.random() < 0.3 else ranks)
            node = rank // workload.gpus_per_node
        level = round(draw.random(), 2) if fault.level is None else fault.level
        injections = [Injection(name, fault.cause, rank, level, node, is_final)]
        if word.endswith("+"):
            elsewhere = draw.choice([n for n in range(workload.nodes) if n != node])
            injections.append(Injection("stray-errors", None, None, 0, elsewhere))
        shape = "hang" if fault.hangs else "steady" if fault.cause else "innocent"
        return Episode(injections, shape)

    def plan(self, name, chosen):
        workload = WORKLOADS[self._deal(WORKLOADS)]
        plan = Plan(
            f"{name}-{workload.name}",
            workload,
            self._setting(workload),
            [],
            self._draw.randrange(1 << 30),
        )
        slowdowns, hangs = chosen.counts
        decks = [chosen.slowdowns] * slowdowns + [chosen.hangs] * hangs + [_INNOCENTS]
        self._draw.shuffle(decks)
        for deck in decks:
            words = [w for w in deck.split() if w != "cpu-limit" or workload.has_light_hosts]
            plan.episodes.append(self._episode(plan, self._deal(words), False))
        plan.episodes.append(self._episode(plan, self._deal(chosen.endings.split()), True))
        return plan


def plans(set_name, seed):
    """An endless series, the same for the same seed."""
    dealer = _Dealer(f"{set_name} {seed}")
    for number in itertools.count():
        yield dealer.plan(f"{set_name}-{seed}-{number:02}", SETS[set_name])
