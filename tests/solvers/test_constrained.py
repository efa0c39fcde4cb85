"""Budgets, against the linear program over occupancies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from experiments.benchmarks import arrays, sides
from jaxdp import MDP, SolveError, Status
from tests.reference import differences, quick_jit, random_rows
from tests.risk_reference import constrained_optimum, river

EFFORT = np.tile([0.0, 1.0], (1, 6, 1))


def test_the_river_on_a_budget(tmp_path):
    plan = jaxdp.solve_constrained(river(), 0.95, {"effort": EFFORT[0]}, {"effort": 10}, 0)
    assert abs(plan.value - 2.38465008) <= plan.error_bound + 5e-9
    assert plan.multipliers["effort"] == pytest.approx(0.22846501, abs=5e-9)
    assert plan.policy[0, 1] == pytest.approx(0.08329282, abs=5e-9)
    assert 10 - 1e-9 < plan.costs["effort"] <= 10
    jaxdp.save(tmp_path / "plan", plan)
    assert jax.tree.all(jax.tree.map(np.array_equal, jaxdp.load(tmp_path / "plan"), plan))
    with pytest.raises(SolveError, match="rise by 1.5") as failure:
        jaxdp.solve_constrained(river(), 0.95, EFFORT, [-1.5], 0)
    assert failure.value.status == Status.INFEASIBLE


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("count", [1, 3])
def test_bounds_hold_against_the_linear_program(dtype, count):
    statuses = set()
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rows = rng.multinomial(64, random_rows(rng, (8, 3, 8), 0.3)) / 64
        mask, start = (rng.random((8, 3)) < 0.8) | (np.arange(3) == 0), np.eye(8)[0]
        rewards, discount = rng.normal(size=(8, 3)).astype(dtype), rng.choice([0.5, 0.9, 0.99])
        costs = (
            rng.integers(4, size=(count, 8, 3)) * 4.0 ** rng.integers(-3, 4, (count, 1, 1))
        ).astype(dtype)
        budgets = (costs.max((1, 2)) * rng.uniform(0.1, 0.7, count) / (1 - discount)).astype(dtype)
        mdp = MDP.from_dense(rows.astype(dtype), rewards, mask=mask)
        plan = jaxdp.solve_constrained(mdp, discount, costs, budgets, 0, throw=False)
        problem = rows, rewards, mask, discount, costs
        truth = constrained_optimum(*problem, budgets, start)
        statuses.add(int(plan.status))
        if truth.success:
            assert plan.converged
            assert abs(plan.value + truth.fun) <= plan.error_bound + 1e-10
            chain = np.einsum("sa,sat->st", policy := np.float64(plan.policy), rows)
            visits = np.linalg.solve(np.eye(8) - discount * chain.T, start)[:, None] * policy
            assert np.all((costs * visits).sum((1, 2)) <= budgets * (1 + 100 * np.finfo(dtype).eps))
        else:
            assert plan.status == Status.INFEASIBLE
            rises = float(plan.shortfall) * np.array([0.99, 1.01])
            met = [constrained_optimum(*problem, budgets + x, start).success for x in rises]
            assert met == [False, True]
    assert statuses == {Status.CONVERGED, Status.INFEASIBLE}


@pytest.mark.slow
@pytest.mark.parametrize("budget, value", [(0.0, 0.1), (100.0, 4.66930016)])
def test_budgets_with_no_room_or_too_much(budget, value):
    plan = jaxdp.solve_constrained(river(), 0.95, EFFORT, [budget], 0)
    assert plan.value == pytest.approx(value, abs=1e-8)


@pytest.mark.slow
def test_transformations():
    def value(budget, discount=0.95, scale=1.0):
        return jaxdp.solve_constrained(
            river(), discount, scale * EFFORT, jnp.array([budget]), 0
        ).value

    point = np.array([10, 0.95, 1])
    slopes = jax.grad(lambda x: value(*x))(point)
    assert slopes[0] == pytest.approx(0.22846501)
    np.testing.assert_allclose(slopes, differences(quick_jit(lambda x: value(*x)), point), 1e-5)
    budgets = np.array([2.0, 10.0, 30.0])
    expected = [value(x) for x in budgets]
    np.testing.assert_allclose(jax.vmap(value)(budgets), expected)
    with pytest.warns(RuntimeWarning, match="1 of 4 points failed.*infeasible"):
        table = jaxdp.sweep(lambda budget: value(budget), budget=[*budgets, -1.0])
    np.testing.assert_allclose(table["result"], [*expected, np.nan])


@pytest.mark.parametrize(
    "costs, budgets, discount, words",
    [
        (EFFORT, [1, 2], 0.9, "must have shape"),
        (EFFORT, [np.inf], 0.9, "must be finite"),
        (EFFORT * np.nan, [1], 0.9, "not finite at state 0"),
        ({"effort": EFFORT[0]}, {"fuel": 1}, 0.9, "no cost named 'fuel'"),
        (EFFORT, [1], 1.0, "discount 1"),
    ],
)
def test_bad_budgets_are_refused(costs, budgets, discount, words):
    with pytest.raises(ValueError, match=words):
        jaxdp.solve_constrained(river(), discount, costs, budgets, 0)


@pytest.mark.slow
def test_a_budget_holds_over_many_states_that_start_alike():
    """Half of the steps may pay 1, and every step leads to one of two states at random."""
    size, rng = 100_000, np.random.default_rng(0)
    successors = rng.integers(size, size=(size, 2, 2))
    paying = np.tile([0.0, 1.0], (size, 1))
    mdp = sides.as_mdp(arrays.from_successors(successors, np.array(0.5), paying))
    plan = jaxdp.solve_constrained(mdp, 0.9, paying[None], [5.0])
    assert abs(float(plan.value) - 5) <= plan.error_bound <= 1e-7
    assert plan.costs[0] <= 5
