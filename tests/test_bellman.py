import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxdp
from jaxdp import bellman
from tests.reference import Exact, quick_jit, random_case

VALUES = np.arange(6.0) - 2


@quick_jit
def operators(mdp, actions, mixture):
    return {
        "q": jaxdp.q_values(mdp, VALUES, 0.9),
        "backup": bellman.backup(mdp, VALUES, 0.9),
        "greedy": bellman.greedy(mdp, VALUES, 0.9),
        "soft": bellman.soft_backup(mdp, VALUES, 0.9, 0.5),
        "actions": bellman.policy_backup(mdp, actions, VALUES, 0.9),
        "mixture": bellman.policy_backup(mdp, mixture, VALUES, 0.9),
        "in place": bellman.in_place_sweep(mdp, VALUES, 0.9),
        "in place, mixture": bellman.in_place_sweep(mdp, VALUES, 0.9, mixture),
    }


@pytest.mark.parametrize("seed", range(12))
def test_operators_match_their_equations(seed):
    case = random_case(seed, ends=True)
    exact, actions = Exact(case), np.zeros(6, int)
    rows, rewards = exact.rows.astype(float), exact.rewards.astype(float)
    mixture = exact.allowed / exact.allowed.sum(1, keepdims=True)

    def q_of(values):
        return np.where(exact.allowed, rewards + 0.9 * rows @ (values * exact.live), -np.inf)

    def mixed(q):
        return (mixture * np.where(exact.allowed, q, 0)).sum(1)

    def in_place(choose):
        values = VALUES.copy()
        for state in range(6):
            values[state] = choose(q_of(values))[state]
        return values

    q, rounding = q_of(VALUES), 1e-14 * (1 + abs(rewards[:, 0]).max())
    expected = {
        "q": q,
        "backup": q.max(1),
        "greedy": q.argmax(1),
        "soft": 0.5 * logsumexp(q / 0.5, 1) * exact.live,
        "actions": q[:, 0],
        "mixture": mixed(q),
        "in place": in_place(lambda q: q.max(1)),
        "in place, mixture": in_place(mixed),
    }
    for name, found in jax.device_get(operators(case.build(), actions, mixture)).items():
        np.testing.assert_allclose(found, expected[name], 1e-11, rounding, err_msg=name)


def test_values_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"shape \(6,\), not \(5,\)"):
        bellman.backup(random_case(0).build(), np.zeros(5), 0.9)


def test_an_in_place_sweep_refuses_a_large_model():
    states = np.arange(20_000)
    mdp = jaxdp.MDP.from_sparse((np.ones(20_000), (states, states)), np.zeros((20_000, 1)))
    with pytest.raises(MemoryError, match="dense form"):
        bellman.in_place_sweep(mdp, states, 0.9)


def test_several_discounts_are_not_taken_for_one_an_action():
    mdp = jaxdp.MDP.from_dense(np.full((2, 2, 2), 0.5), np.zeros((2, 2)))
    for operator in bellman.q_values, bellman.backup, bellman.in_place_sweep:
        with pytest.raises(ValueError, match="one discount"):
            operator(mdp, np.ones(2), np.array([0.5, 0.9]))
    with pytest.raises(ValueError, match="one temperature"):
        bellman.soft_backup(mdp, np.ones(2), 0.5, np.array([0.5, 0.9]))
