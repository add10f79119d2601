"""A slowdown of any shape stays one finding while an agent is not running."""

# ruff: noqa: F811

import pytest

from gpusleuth_core.batches import Step
from gpusleuth_core.signals import host, network, python, scheduler
from support.scenes import NODES, Scene, client  # noqa: F401

FAULTS = {
    "CPUInterference": lambda rank, extra: setattr(rank, "neighbour", extra / (1 + extra)),
    "DataLoaderStall": lambda rank, extra: setattr(rank, "data", extra * rank.work),
    "Unknown": lambda rank, extra: setattr(rank, "sleep", extra * rank.work),
}
# The rank's extra time, as a share of its work, so many seconds after the fault began.
SHAPES = {
    "steady": lambda seconds: 1.0,
    "mild": lambda seconds: 0.2,
    "spikes": lambda seconds: 2.5 * (seconds % 2.5 == 0),
    "drift": lambda seconds: min(seconds / 100, 0.4),
    "from birth": lambda seconds: 1.0,
}
# Without a cause, neither spikes nor a slow start are a finding.
INCIDENTS = [
    (cause, shape)
    for cause in FAULTS
    for shape in SHAPES
    if shape in ("steady", "mild", "drift") or cause == "CPUInterference"
] + [("DataLoaderStall", "spikes")]


class SickScene(Scene):
    def __init__(self, client, cause, shape, nodes=NODES):
        self.fault, self.shape = FAULTS[cause], SHAPES[shape]
        self.sick_for = 0 if shape == "from birth" else None
        super().__init__(client, nodes=nodes)
        self.sick_for = self.sick_for or 0
        self.run(50 if shape == "drift" else 15)
        assert [(phase, found) for phase, _, found, _ in self.story()] == [("Active", cause)]

    def run(self, seconds, dead=()):
        for _ in range(round(2 * seconds)):
            self.job.ranks[1].heal()
            if self.sick_for is not None:
                self.fault(self.job.ranks[1], self.shape(self.sick_for))
                self.sick_for += 0.5
            super().run(0.5, dead=dead)

    def outcome(self):
        return [(phase, cause, rank) for phase, _, cause, rank in self.story()]


@pytest.mark.parametrize(
    "dead",
    [["node-1"], *(pytest.param(dead, marks=pytest.mark.long) for dead in (["node-0"], NODES))],
    ids="+".join,
)
@pytest.mark.parametrize(("cause", "shape"), INCIDENTS)
def test_it_stays_open_and_keeps_its_culprit(client, cause, shape, dead):
    scene = SickScene(client, cause, shape)
    scene.run(35, dead=dead)
    assert scene.outcome() == [("Active", cause, 1)]
    scene.job.restart_agents()
    scene.run(20)
    assert scene.outcome() == [("Active", cause, 1)]
    scene.sick_for = None
    scene.run(20)
    assert scene.outcome() == [("Resolved", cause, 1)]


@pytest.mark.long
@pytest.mark.parametrize("dead", NODES)
@pytest.mark.parametrize(("cause", "shape"), INCIDENTS)
def test_it_resolves_if_the_job_recovers_meanwhile(client, cause, shape, dead):
    scene = SickScene(client, cause, shape)
    scene.run(20, dead=[dead])
    scene.sick_for = None
    scene.run(15, dead=[dead])
    assert scene.outcome() == [("Resolved", cause, 1)]


@pytest.mark.parametrize("cause", FAULTS)
def test_it_keeps_its_culprit_in_a_job_that_is_screened(client, cause):
    scene = SickScene(client, cause, "steady", [f"node-{n}" for n in range(8)])
    scene.run(20, dead=["node-1"])
    assert scene.outcome() == [("Active", cause, 1)]


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_waiting_rank_is_not_blamed_for_its_loader_as_a_peer_falls_silent(client, ranks):
    scene = Scene(client, nodes=[f"node-{n}" for n in range(ranks)])
    scene.run(2, dead=["node-1"])
    scene.job.ranks[0].data, scene.job.ranks[1].sleep = 0.25, 0.5
    scene.run(15, dead=["node-1"])
    assert scene.story() == [("Active", "Slowdown", "Unknown", None)]


@pytest.mark.parametrize("cause", FAULTS)
def test_retransmits_do_not_take_a_finding_from_its_unheard_culprit(client, cause):
    scene = SickScene(client, cause, "steady")
    scene.run(3, dead=["node-1"])
    scene.job.ranks[0].signals = {network.RETRANSMITS: 20}
    scene.run(20, dead=["node-1"])
    assert scene.outcome() == [("Active", cause, 1)]


def test_spikes_resolve_though_training_is_seen_only_between_evaluations(client):
    scene = SickScene(client, "DataLoaderStall", "spikes")
    scene.sick_for = None
    for kind in [Step.INFERENCE, Step.TRAINING] * 4:
        scene.job.kind = kind
        scene.run(4)
    assert scene.outcome() == [("Resolved", "DataLoaderStall", 1)]


HALF = {scheduler.RUN_DELAY: 0.48}


@pytest.mark.parametrize(
    ("cause", "field", "signals"),
    [
        ("CPUThrottled", "sleep", {**HALF, host.THROTTLED: 0.48}),
        ("DiskIO", "sleep", {host.IO_WAIT: 0.45}),
        ("MemoryPressure", "data", {host.MEMORY_LIMIT_HITS: 200, host.MAJOR_FAULTS: 2000}),
        ("PythonGC", "extra_forward", {python.GC_PAUSED: 0.47}),
    ],
)
def test_a_rank_that_was_never_heard_while_healthy_has_its_cause(client, cause, field, signals):
    scene = Scene(client, dead=["node-1"])
    setattr(scene.job.ranks[1], field, 0.25)
    scene.job.ranks[1].signals = signals
    scene.run(15)
    assert scene.story() == [("Active", "Slowdown", cause, 1)]
