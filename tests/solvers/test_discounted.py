"""How solves are called, batched, and fail."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, SolveError, Status
from tests.reference import compilations, policy_iteration, quick_jit, random_rows

_rng = np.random.default_rng(0)
ROWS, REWARDS = random_rows(_rng, (6, 3, 6), 0.2), _rng.normal(size=(6, 3))
MODEL = MDP.from_dense(ROWS, REWARDS)
VALUES, POLICY = policy_iteration(ROWS, REWARDS, 0.9)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"discount": 1.5}, r"discount must lie in \[0, 1\], not 1.5"),
        ({"discount": np.nan}, "discount must"),
        ({"discount": [0.5, -0.1]}, r"discount\[1\] must"),
        ({"discount": []}, "empty"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"max_iterations": 0}, "max_iterations"),
        ({"max_iterations": 2.5}, "max_iterations"),
        ({"method": "newton"}, "method must be one of"),
        ({"initial_values": np.zeros(5)}, "shape"),
        ({"initial_values": VALUES * np.inf}, r"initial_values\[0\] must be finite"),
        ({"initial_values": VALUES, "initial_policy": POLICY}, "not both"),
        ({"discount": [0.1, 0.2], "tolerance": [1, 2, 3]}, "broadcast"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.solve(MODEL, **{"discount": 0.9} | arguments)


@pytest.mark.parametrize("temperature", [0, -1.0, np.inf, np.nan])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature"):
        jaxdp.solve_soft(MODEL, 0.9, temperature)


@pytest.mark.parametrize(
    "arguments, status",
    [
        ({"max_iterations": 1}, Status.ITERATION_LIMIT),
        ({"tolerance": 1e-30}, Status.PRECISION_LIMIT),
    ],
)
def test_a_miss_raises_and_says_why(arguments, status):
    with pytest.raises(SolveError, match=status.name.lower().replace("_", " ")) as caught:
        jaxdp.solve(MODEL, 0.9, **arguments)
    assert caught.value.status == status


def traced_solve(rows, rewards, discount, throw=True):
    return jaxdp.solve(MDP.from_dense(rows, rewards), discount, throw=throw)


def test_bad_traced_elements_get_a_status_and_spoil_no_other():
    rows, rewards, discounts = np.stack([ROWS] * 8), np.stack([REWARDS] * 8), np.full(8, 0.9)
    rows[1, 2, 0], rows[2, 0, 0] = np.nan, [2, -1, 0, 0, 0, 0]
    rewards[3, 1], rewards[4, 0, 0] = -np.inf, np.inf
    discounts[5:7] = 1.5, np.nan
    solve = quick_jit(jax.vmap(lambda *x: traced_solve(*x, throw=False)))
    result = jax.device_get(solve(rows, rewards, discounts))
    failures = [Status.INVALID_MODEL] * 4 + [Status.INVALID_SETTING] * 2
    assert result.status.tolist() == [0, *failures, 0]
    assert np.isnan(result.values[1:7]).all() and np.isinf(result.error_bound[1:7]).all()
    np.testing.assert_allclose(result.values[[0, 7]], [VALUES] * 2, 1e-7)


def test_a_compiled_batch_raises_when_only_the_policy_is_read():
    policies = quick_jit(jax.vmap(lambda discount: jaxdp.solve(MODEL, discount).policy))
    np.testing.assert_array_equal(policies(np.array([0.9, 0.9])), [POLICY] * 2)
    with compilations() as seen:
        for discount, message in (1.5, "invalid setting"), (1.0, "plain number"):
            with pytest.raises(Exception, match=message):
                policies(np.array([0.9, discount])).block_until_ready()
    assert not seen


def test_changing_a_number_compiles_nothing():
    assert jaxdp.solve(MODEL, 0.9, max_iterations=100).converged
    other = MDP.from_dense(ROWS[::-1], 2 * REWARDS, mask=REWARDS < 9, states=list("abcdef"))
    with compilations() as seen:
        for discount in 0, 0.5, np.float64(0.7), np.array(0.8):
            assert jaxdp.solve(other, discount, max_iterations=200).converged
    assert not seen


def test_discounts_broadcast_against_a_stack_of_models():
    models = jaxdp.stack([MODEL, MDP.from_dense(ROWS, -REWARDS)])
    discounts = np.array([[0.0], [0.5], [0.99]])
    result = jaxdp.solve(models, discounts)
    best = np.asarray(jaxdp.best_actions(models, result))
    assert result.values.shape == (3, 2, 6) and result.status.shape == (3, 2)
    for i, j in np.ndindex(3, 2):
        values, policy = policy_iteration(ROWS, (1 - 2 * j) * REWARDS, discounts[i, 0])
        np.testing.assert_allclose(np.asarray(result.values)[i, j], values, 1e-7)
        np.testing.assert_array_equal(best[i, j], np.eye(3)[policy])


def test_an_optimal_initial_policy_leaves_little_to_do():
    result = jaxdp.solve(MODEL, 0.9, initial_policy=POLICY, max_iterations=2)
    np.testing.assert_allclose(result.values, VALUES, 1e-7)


def test_history_holds_each_iteration_with_its_bound():
    result = jax.device_get(jaxdp.solve(MODEL, 0.9, method="value_iteration", history=True))
    history, values = result.history, np.zeros(6)
    assert len(history.values) == result.iterations
    np.testing.assert_array_equal(history.values[-1], result.values)
    assert np.all(abs(history.values - VALUES).max(1) <= history.error_bound)
    for row, policy in zip(history.values, history.policy, strict=True):
        q = REWARDS + 0.9 * ROWS @ values
        values = q.max(1)
        np.testing.assert_allclose(row - row[0], values - values[0], atol=1e-12)
        np.testing.assert_array_equal(policy, q.argmax(1))


def test_ties_are_all_found_and_split_evenly():
    # With these rewards every action is worth the same, by a different route.
    rewards = VALUES[:, None] - 0.9 * ROWS @ VALUES
    rewards[0, 0], rewards[1, 2] = -np.inf, rewards[1, 2] - 1e-4
    mdp = MDP.from_dense(ROWS, rewards)
    result, tied = jaxdp.solve(mdp, 0.9, max_iterations=50), np.ones((6, 3), bool)
    tied[0, 0] = tied[1, 2] = False
    np.testing.assert_array_equal(jaxdp.best_actions(mdp, result), tied)
    np.testing.assert_allclose(jaxdp.even_policy(mdp, result), tied / tied.sum(1, keepdims=True))


def test_a_solve_exports_for_cuda():
    states = np.arange(300)
    ring = MDP.from_sparse((np.ones(300), (states, np.roll(states, 1))), np.ones((300, 1)))
    solve = jax.jit(lambda discount: jaxdp.solve(ring, discount, throw=False).values)
    exported = jax.export.export(solve, platforms=["cuda"])(0.9)
    assert exported.out_avals[0].shape == (300,) and "callback" not in exported.mlir_module()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("actions", [1, 2])
@pytest.mark.first_is_quick
def test_a_model_with_one_state(actions, dtype):
    mdp = MDP.from_dense(np.ones((1, actions, 1), dtype), np.full((1, actions), 7, dtype))
    assert float(jaxdp.solve(mdp, 0.5).values[0]) == pytest.approx(14)
    slope = jax.grad(lambda x: jaxdp.solve(mdp, x).values[0])(0.5)
    assert float(slope) == pytest.approx(28)
