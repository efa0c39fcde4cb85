"""Ruling actions out unseen, against plain backups in NumPy."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxdp
from jaxdp.operators import shortlist
from jaxdp.transitions.selected import Selected
from tests.reference import Case, policy_iteration, random_rows
from tests.risk_reference import iterated

SIZE, ACTIONS = 256, 4
every_model = pytest.mark.parametrize(
    "name",
    [
        "fast mixing",
        "slow mixing",
        "all tied",
        "close calls",
        "few allowed",
        "huge penalties",
        "hidden prize",
    ],
)


def model(name):
    rng = np.random.default_rng(len(name))
    rows = random_rows(rng, (SIZE, ACTIONS, SIZE), 0.01 if name == "slow mixing" else 1)
    rewards = rng.random((SIZE, ACTIONS))
    match name:
        case "all tied":
            rewards[:] = 1
        case "close calls":
            rewards = rewards[:, :1] + 1e-4 * rewards
        case "few allowed":
            rewards[10:, 1:] = -np.inf
        case "huge penalties":
            rewards[:, 2] = -1e30
        case "hidden prize":
            # The worst action at first sight leads to a state that is worth staying in.
            rows[0], rewards[0] = np.eye(SIZE)[0], 1.5
            rows[7, 3], rewards[7, 3] = np.eye(SIZE)[0], -5
    return rows, rewards


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@every_model
@pytest.mark.first_is_quick
def test_the_bound_holds_whether_or_not_actions_are_ruled_out(name, dtype):
    rows, rewards = (x.astype(dtype) for x in model(name))
    mdp = Case(rows, rewards).build()
    assert shortlist.pays(mdp)
    rows, states = rows / rows.sum(-1, keepdims=True, dtype=float), np.arange(SIZE)
    for discount in 0.0, 0.5, 0.95, 0.9999:
        truth, _ = policy_iteration(rows, rewards.astype(float), discount)
        own_error = 1e-14 * abs(truth).max() / (1 - discount)
        for limit in 1, 50:
            result = jax.device_get(jaxdp.solve(mdp, discount, max_iterations=limit, throw=False))
            assert abs(result.values - truth).max() <= result.error_bound + own_error
            chosen = states, result.policy
            earned = np.linalg.solve(np.eye(SIZE) - discount * rows[chosen], rewards[chosen])
            assert (truth - earned).max() <= 2 * result.error_bound + own_error
        assert result.converged or (dtype, name, discount) == (np.float32, "hidden prize", 0.9999)


def test_a_batch_of_discounts_shares_the_shortlist():
    rows, rewards = model("hidden prize")
    discounts = [0.1, 0.5, 0.9, 0.99]
    result = jaxdp.solve(Case(rows, rewards).build(), discounts)
    for values, discount in zip(result.values, discounts, strict=True):
        np.testing.assert_allclose(values, policy_iteration(rows, rewards, discount)[0], 1e-7)


def induct(matrix, rewards, discount, final, horizon):
    """The Q-values of every stage, from time 0 on."""
    stages = []
    for _ in range(horizon):
        stages.append(rewards + discount * (matrix @ final).reshape(rewards.shape))
        final = stages[-1].max(1)
    return np.array(stages[::-1])


def check_stages(result, q):
    allowed = result.error_bound + 1e-13 * abs(q.max(2)).max()
    assert abs(result.values[:-1] - q.max(2)).max() <= allowed
    chosen = np.take_along_axis(q, np.asarray(result.policy)[..., None], 2)[..., 0]
    assert (q.max(2) - chosen).max() <= 2 * allowed


@every_model
def test_every_stage_of_a_long_horizon(name):
    rows, rewards = model(name)
    mdp = Case(rows, rewards).build()
    for discount, final in (1.0, np.zeros(SIZE)), (0.8, 50 * np.sin(np.arange(SIZE))):
        result = jaxdp.solve_finite(mdp, 40, discount, terminal_values=final)
        check_stages(result, induct(rows, rewards, discount, final, 40))


def test_a_long_horizon_under_vmap_and_grad():
    rows, rewards = model("fast mixing")
    mdp, discounts = Case(rows, rewards).build(), np.array([0.5, 0.9])

    def truth(discount):
        return induct(rows, rewards, discount, np.zeros(SIZE), 40)[0, 0].max()

    def value(discount):
        return jaxdp.solve_finite(mdp, 40, discount).values[0, 0]

    slopes = [(truth(x + 1e-6) - truth(x - 1e-6)) / 2e-6 for x in discounts]
    np.testing.assert_allclose(jax.vmap(value)(discounts), list(map(truth, discounts)), 1e-12)
    np.testing.assert_allclose(
        jax.grad(lambda x: jax.vmap(value)(x).sum())(discounts), slopes, 1e-6
    )


@every_model
@pytest.mark.first_is_quick
def test_the_gain_lies_within_odonis_bounds(name):
    rows, rewards = model(name)
    result = jax.device_get(jaxdp.solve_average(Case(rows, rewards).build()))
    change = (rewards + rows @ result.values).max(1) - result.values
    assert abs(change - result.gain).max() <= result.error_bound + 1e-12 <= 1e-7


@pytest.mark.slow
def test_a_batch_of_rewards_holds_one_shortlist_at_a_time():
    rows, rewards = model("hidden prize")
    mdp, scales = Case(rows, rewards).build(), np.linspace(1, 2, 256)
    values = jax.vmap(
        lambda mdp, x: jaxdp.solve(mdp.replace(rewards=x * rewards), 0.9).values, (None, 0)
    )
    compiled = jax.jit(values).lower(mdp, scales).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(scales) * SIZE**2 * 8 / 4
    truth = scales[:, None] * policy_iteration(rows, rewards, 0.9)[0]
    np.testing.assert_allclose(compiled(mdp, scales), truth, 1e-7)


@pytest.mark.parametrize("prize", [0, 30])
@pytest.mark.slow
def test_a_large_sparse_model(prize):
    rng, size, width = np.random.default_rng(prize), 8192, 32
    chances = random_rows(rng, (size * ACTIONS, width))
    successors = np.sort(rng.integers(size - width, size=chances.shape)) + np.arange(width)
    starts = np.arange(0, chances.size + 1, width)
    matrix = sparse.csr_array((chances.ravel(), successors.ravel(), starts), (len(chances), size))
    rewards = rng.random((size, ACTIONS))
    rewards[::500] += prize
    mdp = jaxdp.MDP.from_sparse(matrix, rewards)
    assert shortlist.pays(mdp)
    q = induct(matrix, rewards, 0.8, np.zeros(size), 150)
    result = jaxdp.solve(mdp, 0.8)
    assert abs(result.values - q[0].max(1)).max() <= result.error_bound + 1e-12
    assert (result.iterations == 1) == (prize == 0)
    check_stages(jaxdp.solve_finite(mdp, 40, 0.8), q[-40:])


@pytest.mark.parametrize("actions", [2, 4])
@pytest.mark.first_is_quick
def test_wide_rows_of_nearly_one_length_are_read_in_place(actions):
    rng, size = np.random.default_rng(actions), 800
    rows = rng.random((size * actions, size)) * (rng.random((size * actions, size)) < 0.7)
    rows, rewards = rows / rows.sum(1, keepdims=True), rng.random((size, actions))
    mdp = jaxdp.MDP.from_sparse(sparse.csr_array(rows), rewards)
    assert isinstance(mdp.transition.select_rows(*np.zeros((2, 1), int)), Selected)
    result = jaxdp.solve(mdp, 0.99)
    truth = policy_iteration(rows.reshape(size, actions, size), rewards, 0.99)[0]
    assert abs(result.values - truth).max() <= result.error_bound + 1e-11 <= 1e-6
    assert result.iterations == 1


@pytest.mark.parametrize("name", ["fast mixing", "slow mixing", "hidden prize"])
@pytest.mark.slow
def test_actions_are_ruled_out_under_a_risk_measure(name):
    rows, rewards = model(name)
    mdp, measure = Case(rows, rewards).build(), jaxdp.risk.Entropic(-2.0)

    def backup(values):
        return rewards - 0.8 * np.log(rows @ np.exp(-2 * values)) / 2

    result, truth = jaxdp.solve(mdp, 0.8, risk=measure), iterated(backup, SIZE, 0.8)
    assert abs(result.values - truth).max() <= result.error_bound + 1e-13 <= 1e-6
    assert result.iterations == 1 or name != "fast mixing"
    stages = jaxdp.solve_finite(mdp, 200, 0.8, risk=measure)
    assert abs(stages.values[0] - truth).max() <= stages.error_bound + 1e-13
