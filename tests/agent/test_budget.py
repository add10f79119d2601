import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpusleuth_agent.collectors.torch.steps import exposure_for
from gpusleuth_agent.uprobes.budget import Budget


def simulate(share, shortest, phases):
    """Hits cost `spending` seconds a second while attached. Returns the cost, and time attached."""
    now, cost, attached = 0.0, 0.0, 0.0
    budget = Budget(share, shortest, now)
    for spending, seconds in phases:
        end = now + seconds
        while now < end:
            is_hit = budget.attached and spending and budget.spare
            alarm = budget.spare / spending if is_hit else math.inf
            elapsed = max(min(budget.next_check - now, alarm, end - now), 1e-4)
            now += elapsed
            spent = elapsed * spending * budget.attached
            cost, attached = cost + spent, attached + elapsed * budget.attached
            budget.settle(spent, now)
    return cost, attached


@given(
    share=st.floats(0.0005, 0.01),
    shortest=st.sampled_from([0.002, 0.01, 0.25]),
    phases=st.lists(st.tuples(st.floats(0, 0.5), st.floats(0.1, 30)), min_size=1, max_size=6),
)
def test_no_pattern_of_calls_costs_more_than_the_budget(share, shortest, phases):
    cost, _ = simulate(share, shortest, phases)
    savings, one_exposure = 10 * share, 0.5 * (shortest + 0.003)
    assert cost <= share * sum(seconds for _, seconds in phases) + savings + 2 * one_exposure


def test_a_group_within_its_budget_is_never_detached():
    assert simulate(0.01, 0.25, [(0.009, 100)])[1] >= 100


def test_a_hot_group_still_gets_most_of_its_budget():
    cost, _ = simulate(0.01, 0.01, [(0.25, 100)])
    assert cost > 0.9


def test_short_bursts_do_not_blind_a_group_for_long():
    bursts = [(0.4, 0.001), (0, 0.099)] * 600
    cost, attached = simulate(0.001, 0.5, bursts)
    assert attached > 12 and cost < 0.075


def test_a_spent_group_rests_for_its_cycle():
    budget = Budget(0.001, 0.002, now=0, cycle=2)
    budget.settle(0.012, now=1)
    assert not budget.attached and budget.next_check == pytest.approx(4.2)
    budget.settle(0, now=4.21)
    assert budget.attached and budget.spare == pytest.approx(0.002, rel=0.01)


def test_a_group_in_debt_soon_follows_a_shorter_exposure():
    budget = Budget(0.01, shortest_exposure=30, now=0)
    budget.settle(0.2, now=1)
    assert budget.attached and budget.next_check <= 1.25
    budget.shortest = 0.1
    budget.settle(0.05, now=budget.next_check)
    assert not budget.attached


@pytest.mark.parametrize(
    ("milliseconds", "seconds"),
    [
        ([1] * 50, 0.1),
        ([1] * 25 + [2000] + [1] * 25, 0.1),
        ([100, 60_000, 100], 0.3),
        ([20, 20, 20, 150], 0.45),
        ([4000], 12),
    ],
    ids=["fast", "fast with a pause", "a checkpoint", "uneven requests", "slow"],
)
def test_probes_stay_for_three_of_the_longest_steps_that_are_no_pause(milliseconds, seconds):
    assert exposure_for([each * 10**6 for each in milliseconds]) == pytest.approx(seconds)


@pytest.mark.parametrize(("spending", "rests"), [(0.0005, True), (0.00005, False)])
def test_only_a_group_that_costs_something_rests(spending, rests):
    budget = Budget(0.001, 0.02, now=0)
    budget.settle(5 * spending, now=5, may_rest=True)
    assert budget.attached is not rests
    budget.settle(0, now=13)
    assert budget.attached
