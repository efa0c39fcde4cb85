"""Results with their labels, and how models and results print."""

import dataclasses

import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, envs

RANDOM = np.random.default_rng(0)
ROWS, REWARDS = RANDOM.dirichlet(np.ones(6), (6, 3)), RANDOM.normal(size=(6, 3))
ACTIONS = ["wait", "fix", "sell"]
MODEL = MDP.from_dense(ROWS, REWARDS, states={"age": 2, "wear": list("cba")}, actions=ACTIONS)


def relabelled(result, **labels):
    mdp = MODEL.replace(**labels)
    return dataclasses.replace(result, states=mdp.states, actions=mdp.actions)


@pytest.fixture(scope="module")
def result():
    return jaxdp.solve(MODEL, 0.9)


def test_states_and_actions_go_by_label(result):
    frame, dataset = result.to_pandas(), result.to_xarray()
    assert frame.index.names == ["age", "wear"]
    assert frame.index.tolist() == [MODEL.states.label(i) for i in range(6)]
    assert frame["values"].tolist() == result.values.tolist()
    assert frame["action"].tolist() == [ACTIONS[i] for i in result.policy.tolist()]
    assert dataset["values"].sel(age=1, wear="c") == result.values.tolist()[3]
    assert dataset["discount"] == 0.9 and dataset["error_bound"] == float(result.error_bound)


def test_a_batch_carries_its_discounts_and_its_failures():
    batch = jaxdp.solve(MODEL, np.array([0.5, 0.9]))
    dataset = batch.to_xarray().swap_dims(batch_0="discount")
    assert dataset["values"].sel(discount=0.9).values.ravel().tolist() == batch.values.tolist()[1]
    failed = dataclasses.replace(
        batch,
        values=np.array([[np.nan] * 6, range(6)]),
        policy=np.array([[-1] * 6, [2] * 6]),
        status=np.array([4, 0]),
    )
    frame = failed.to_pandas()
    assert frame.loc[0, "action"].isna().all() and (frame.loc[1, "action"] == "sell").all()
    assert "1 converged, 1 invalid_model; discount from 0.5 to 0.9" in repr(failed)
    assert "from 0 to 5" in repr(failed)


def test_a_horizon_has_no_last_action():
    plan = relabelled(jaxdp.solve_finite(MODEL, 2), states={"time": 6})
    frame = plan.to_pandas()
    assert frame.index.names == ["time", "time_"]
    assert frame.loc[1, "action"].tolist() == [ACTIONS[i] for i in REWARDS.argmax(1)]
    assert frame.loc[2, "action"].isna().all() and not frame.loc[2, "values"].any()
    assert "horizon 2" in repr(plan)


def test_a_soft_policy_has_an_axis_of_actions():
    plan = jaxdp.solve_finite(MODEL, 2, temperature=1.0)
    chances = np.exp(REWARDS) / np.exp(REWARDS).sum(1, keepdims=True)
    selling = plan.to_xarray()["policy"].sel(time=1, action="sell")
    np.testing.assert_allclose(selling.values.ravel(), chances[:, 2])
    assert plan.to_pandas()["policy"][1, 0, "b", "fix"] == pytest.approx(chances[1, 1])


def test_gains_several_action_axes_and_names_that_clash(result):
    labels = {"states": {"status": 2, "order": 3}, "actions": {"order": [5, 7, 9], "lane": 1}}
    average = dataclasses.replace(relabelled(result, **labels), gain=np.arange(6.0))
    frame = average.to_pandas()
    assert frame.index.names == ["status_", "order"] and frame["gain"].tolist() == list(range(6))
    assert frame["order_"].tolist() == [5 + 2 * i for i in result.policy.tolist()]
    assert not frame["lane"].any() and not frame["status"].any()
    assert "average reward; gain (6,) from 0 to 5" in repr(average)


def test_statuses_keep_the_numbers_that_files_hold():
    names = """converged iteration_limit precision_limit undefined_total invalid_model
        invalid_setting needs_plain_discount ill_conditioned infeasible infinite_horizon"""
    assert {x.value: x.name.lower() for x in jaxdp.Status} == dict(enumerate(names.split()))


def test_models_print_briefly_and_as_text():
    assert repr(MDP.from_dense(ROWS, REWARDS)) == "MDP(6 states, 3 actions, dense, float64)"
    assert repr(envs.jacks_car_rental()).endswith("; cars_1 0..20 × cars_2 0..20; move -5..5)")
    shown = repr(MODEL.replace(states={"a\x1b[2J": 6}, actions=["\x07\n", "x" * 999, "\x9b"]))
    assert shown.isprintable() and len(shown) < 150
