"""Real traces from A100, V100, MI250 and CPU runs, as they are."""

import json
from collections import Counter

import numpy as np
import pytest

from gpusleuth_controller.diagnosis.kernels import guesses
from gpusleuth_controller.diagnosis.kernels.graph import Graph
from gpusleuth_controller.diagnosis.kernels.job import diagnose
from gpusleuth_controller.diagnosis.kernels.occupancy import estimate
from gpusleuth_controller.diagnosis.kernels.records import NONE, Launch
from gpusleuth_controller.diagnosis.kernels.routine import Comparison
from support.paths import shared_data
from support.planting import load
from support.trials import real_timeline as timeline
from support.trials import statuses

WORKERS0, WORKERS4 = (f"v100-resnet50-workers{count}.json.gz" for count in (0, 4))


def report(name, baseline=None):
    return diagnose([lambda: timeline(name)], [lambda: timeline(baseline)] if baseline else [])


def causes(name, baseline=None):
    return [problem.key[0] for problem in report(name, baseline).problems]


@pytest.fixture(scope="module")
def expected():
    return json.loads(shared_data("traces/expected.json").read_text())


def test_kernel_counts_and_busy_times_match_an_independent_script(expected):
    ranks = {name: report(name).ranks[0] for name in expected}
    assert expected == {
        name: {"kernels": rank.kernels, "kernelBusyUs": round(rank.kernel_busy)}
        for name, rank in ranks.items()
    }


def test_only_the_job_with_no_loader_workers_has_a_finding(expected):
    found = {name: causes(name) for name in expected}
    assert found == {name: ["DataLoaderStall"] * (name == WORKERS0) for name in expected}
    assert 0.3 < report(WORKERS0).problems[0].share < 0.4


def test_no_trace_regresses_against_itself(expected):
    assert [name for name in expected if causes(name, baseline=name)] == []


def test_two_runs_of_one_job_differ_only_by_the_loader():
    assert causes(WORKERS0, baseline=WORKERS4) == ["DataLoaderStall"]
    assert causes(WORKERS4, baseline=WORKERS0) == []


def test_healthy_ranks_do_not_accuse_each_other():
    one, other = (f"two-of-128-ranks/rank-{rank}.json.gz" for rank in (0, 1))
    assert statuses(shared_data("traces/two-of-128-ranks")) == []
    assert causes(one, baseline=other) == causes(other, baseline=one) == []


@pytest.mark.parametrize("baseline", ["cpu-only.json.gz", "mi250.json.gz", WORKERS4])
def test_a_baseline_of_another_job_is_pointed_out(baseline):
    result = report("a100-ddp-rank0.json.gz", baseline)
    assert result.problems == []
    assert "other work" in result.notes[0]


@pytest.mark.parametrize("name", [WORKERS4, "a100-ddp-rank0.json.gz", "mi250.json.gz"])
def test_every_kernel_leads_back_to_an_operator(name):
    assert (Graph(timeline(name)).operator != NONE).all()


@pytest.mark.parametrize("name", [WORKERS4, "a100-ddp-rank0.json.gz"])
def test_estimated_occupancy_agrees_with_the_profilers_own_estimate(name):
    events = load(shared_data(f"traces/{name}"))["traceEvents"]
    differences = []
    for args in (event["args"] for event in events if event.get("cat", "").lower() == "kernel"):
        sizes = tuple(args["grid"]), tuple(args["block"])
        launch = Launch(*sizes, args["registers per thread"], args["shared memory"])
        # Kineto says 0 for a kernel that opts in to more than 48 KiB of shared memory.
        if theirs := args["est. achieved occupancy %"]:
            ours = 100 * estimate(launch, timeline(name).devices[args["device"]]).occupancy
            differences.append(abs(ours - theirs))
    assert len(differences) > 1000
    assert max(differences) <= 1


def test_guessed_operators_are_those_that_the_profiler_recorded():
    verdicts = Counter()
    for name in (WORKERS4, "a100-ddp-rank3.json.gz", "two-of-128-ranks/rank-0.json.gz"):
        graph = Graph(timeline(name))
        works = np.unique(graph.work["name"], return_index=True)[1]
        guessed = [(guesses.operator_of_work(graph, at), graph.call[at]) for at in works]
        waits = Comparison(graph).seen.waits
        guessed += [(guesses.operator_of_wait(graph, wait), wait.call) for wait in waits]
        for guess, call in guessed:
            if guess and call != NONE:
                path = {graph.name(graph.spans, at) for at in graph.ancestry(graph.call_span[call])}
                verdicts[guess, not path.isdisjoint(guess.split(" or "))] += 1
    assert verdicts["aten::item or aten::to", True] > 20 and verdicts["aten::to", True] > 20
    # The old profiler does not record the copy that addmm makes of its bias.
    assert {guess: n for (guess, right), n in verdicts.items() if not right} == {"aten::copy_": 1}
