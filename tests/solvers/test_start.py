"""The start that tries to rule actions out of a large dense model unseen."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp.solvers import shortlist
from tests.reference import Case, policy_iteration, random_rows

SIZE, ACTIONS = 256, 4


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
@pytest.mark.parametrize(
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
