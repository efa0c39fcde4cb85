import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, Status
from jaxdp.sweeps.footprint import footprint
from tests.reference import compilations, policy_iteration, random_rows

_rng = np.random.default_rng(0)
ROWS, REWARDS = random_rows(_rng, (6, 3, 6), 0.3), _rng.normal(size=(6, 3))


def model(cost=0.0, leak=0.0):
    return MDP.from_dense(ROWS * (1 - leak), REWARDS - cost * np.arange(3))


def truth(cost, discount):
    return policy_iteration(ROWS, REWARDS - cost * np.arange(3), discount)


def test_points_equal_plain_solves_and_failures_are_counted():
    axes = {"discount": [0.5, 0.99], "cost": np.linspace(-1, 1, 35), "leak": [0.0, 0.1]}
    with pytest.warns(RuntimeWarning, match="70 of 140 points"):
        table = jaxdp.sweep(model, **axes)
    assert table["values"].dims == ("discount", "cost", "leak", "state")
    failed = table.sel(leak=0.1)
    assert failed["values"].isnull().all() and (failed.status == Status.INVALID_MODEL).all()
    for discount in axes["discount"]:
        for cost in axes["cost"]:
            point = table.sel(discount=discount, cost=cost, leak=0)
            values, policy = truth(cost, discount)
            assert abs(point["values"] - values).max() <= point.error_bound + 1e-12
            np.testing.assert_array_equal(point.policy, policy)
    with compilations() as seen:
        jaxdp.sweep(model, **axes | {"discount": [0.1, 0.2], "leak": [0.0, 1e-12]})
    assert not seen


def test_an_axis_that_changes_shapes_aligns_states_and_actions_by_label():
    def stay(reach):
        places = np.arange(-reach, reach + 1)
        rows = np.broadcast_to(np.eye(len(places))[:, None], (len(places),) * 3)
        rewards = places[:, None] - abs(places[:, None] - places)
        return MDP.from_dense(rows, rewards, states={"x": places}, actions={"guess": places})

    table = jaxdp.sweep(stay, discount=0.5, reach=[1, 2])
    assert table.x.values.tolist() == [-2, -1, 0, 1, 2]
    expected = [[np.nan, -2, 0, 2, np.nan], [-4, -2, 0, 2, 4]]
    np.testing.assert_allclose(table["values"], expected, atol=1e-8)
    np.testing.assert_array_equal(table.guess[table.policy.sel(reach=2)], table.x)


def test_state_axes_are_named_as_in_a_single_result():
    mdp = model().replace(states={"time": 2, "status": 3})
    table = jaxdp.sweep(lambda run: jaxdp.solve_finite(mdp, 2), run=["only"])
    alone = jaxdp.solve_finite(mdp, 2).to_xarray()
    assert table["values"].dims[1:] == alone["values"].dims == ("time", "time_", "status_")
    np.testing.assert_array_equal(table["values"][0], alone["values"])


@pytest.mark.slow
def test_a_function_that_returns_gradients():
    def sensitivity(cost, discount):
        value, slope = jax.value_and_grad(lambda x: jaxdp.solve(model(x), discount).values[0])(cost)
        return {"value": value, "slope": slope}

    with pytest.warns(RuntimeWarning, match="1 of 3 points"):
        table = jaxdp.sweep(sensitivity, discount=0.9, cost=[0.0, np.nan, 0.5])
    assert table.status.values.tolist() == [0, Status.INVALID_MODEL, 0]
    for cost in 0.0, 0.5:
        low, high = (truth(cost + step, 0.9)[0][0] for step in (0, 1e-6))
        found = table.isel(cost=int(4 * cost))
        np.testing.assert_allclose([found.value, found.slope], [low, (high - low) / 1e-6], 1e-6)


@pytest.mark.parametrize("wrap", [lambda x: x, jax.jit], ids=["plain", "jitted"])
@pytest.mark.slow
def test_a_solve_that_raises_inside_the_function_keeps_its_status(wrap):
    def first(cost):
        return {"value": jaxdp.solve(model(cost), 0.9, tolerance=1e-6 * (cost != 2)).values[0]}

    with pytest.warns(RuntimeWarning, match="2 of 3 points"):
        table = jaxdp.sweep(wrap(first), cost=[0.0, np.nan, 2])
    assert table.status.values.tolist() == [0, Status.INVALID_MODEL, Status.INVALID_SETTING]
    np.testing.assert_allclose(table.value, [truth(0, 0.9)[0][0], np.nan, np.nan], atol=1e-6)


def test_a_function_that_returns_a_batch_of_results():
    table = jaxdp.sweep(lambda cost: jaxdp.solve(model(float(cost)), [0.5, 0.9]), cost=[0.0, 1.0])
    expected = [[truth(cost, discount)[0] for discount in (0.5, 0.9)] for cost in (0, 1)]
    np.testing.assert_allclose(table["values"], expected, 1e-7)


def test_vector_string_and_untraceable_axes():
    def measure(pair, how, count, scale):
        return {"size": scale * getattr(jnp, how)(pair) * len(range(count))}

    table = jaxdp.sweep(measure, pair=[(1, 2), (5, 3)], how=["min", "max"], count=[1, 3], scale=10)
    assert table["size"].dims == ("pair", "how", "count")
    np.testing.assert_array_equal(table["size"], 10 * np.multiply.outer([[1, 2], [3, 5]], [1, 3]))
    assert table.pair_0.values.tolist() == [1, 5] and table.how.values.tolist() == ["min", "max"]


def test_a_second_sweep_sees_changed_globals():
    settings = {"offset": 1.0, "weights": np.ones(2), "power": 2}

    def function(x):
        return {"y": (settings["weights"] * x ** settings["power"]).sum() + settings["offset"]}

    assert jaxdp.sweep(function, x=[1.0, 2.0]).y.values.tolist() == [3, 9]
    settings["offset"], settings["weights"][0] = 0.0, 2
    assert jaxdp.sweep(function, x=[1.0, 2.0]).y.values.tolist() == [3, 12]
    settings["power"] = 3
    assert jaxdp.sweep(function, x=[1.0, 2.0]).y.values.tolist() == [3, 24]


@pytest.mark.parametrize(
    "function, axes, error, message",
    [
        (model, {"cost": [0, 1]}, TypeError, "needs a discount"),
        (model, {"discount": [0.5, 2]}, ValueError, r"discount\[1\]"),
        (model, {"discount": 0.5, "cost": []}, ValueError, "cost is empty"),
        (model, {"discount": 0.5, "costs": [1]}, TypeError, "costs"),
        (lambda x: {"y": x}, {"discount": 0.5, "x": [1]}, TypeError, "discount"),
        (lambda x: {"x": x}, {"x": [1]}, ValueError, "both an axis"),
        (model, {"cost": range(10**5), "leak": range(10**5)}, MemoryError, "points"),
        (lambda x: {"y": x + jnp.zeros(10**6)}, {"x": range(10**6)}, MemoryError, "GiB"),
    ],
)
def test_refusals(function, axes, error, message):
    with pytest.raises(error, match=message):
        jaxdp.sweep(function, **axes)


def test_measuring_a_trace_does_not_keep_it_alive():
    jaxpr = jax.make_jaxpr(lambda x: x * 2)(np.ones(100)).jaxpr.replace()
    assert footprint(jaxpr) == (100, 100, False)
    watched = weakref.ref(jaxpr)
    del jaxpr
    gc.collect()
    assert watched() is None


def test_only_what_varies_counts_towards_a_points_memory():
    table = np.ones((50, 40))

    def shared(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: x * (jnp.exp(table) @ y)[:40], jnp.ones(40))

    def own(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: x + (table * y).max(0), jnp.ones(40))

    assert footprint(jax.make_jaxpr(shared)(1.0).jaxpr) == (2000, 50, True)
    assert footprint(jax.make_jaxpr(own)(1.0).jaxpr) == (2000, 2000, True)


@pytest.mark.parametrize(
    "function, axis",
    [
        (lambda k: 10**-k, [0, 2]),
        (lambda k: 1.0 * k**4, [3, 10**6]),
        (lambda k: 1.0 * (k * k), np.array([3, 100], np.int8)),
        (lambda k: 1.0 * (k - 5), np.array([3, 9], np.uint8)),
        (lambda k: 1.0 * ((k > 0) + (k > 1)), [1, 2]),
        (lambda k: k / 2, [1, 2**63]),
    ],
)
def test_an_integer_axis_gives_what_python_does(function, axis):
    table = jaxdp.sweep(lambda k, x: {"y": x * function(k)}, k=axis, x=[1.0])
    assert table.y.values.ravel().tolist() == [function(int(k)) for k in axis]


def test_a_step_may_take_a_negative_power_of_an_axis():
    def reward(k):
        mdp = MDP.from_function(lambda s, a: (0, 2**-k), states={"x": 1}, actions={"a": 1})
        return {"y": mdp.rewards[0, 0]}

    assert jaxdp.sweep(reward, k=[1, 2]).y.values.tolist() == [0.5, 0.25]


def test_each_point_draws_for_itself():
    generator = np.random.default_rng(0)

    def noisy(noise, x):
        return {"y": x + (generator.random() if noise == "on" else 0)}

    table = jaxdp.sweep(noisy, noise=["off", "on"], x=[0.0, 1, 2])
    assert table.y[0].values.tolist() == [0, 1, 2]
    assert len(set((table.y[1] % 1).values.round(9))) == 3
    assert (table.y[1] // 1).values.tolist() == [0, 1, 2]


def test_a_lookup_out_of_range_fails_its_point_if_it_matters():
    costs = jnp.array([0.0, 0.5, 1.0])

    def charged(k):
        rewards = REWARDS - costs[k + jnp.arange(3)]
        return MDP.from_dense(ROWS, rewards, mask=np.tile([True, True, False], (6, 1)))

    def looped(k):
        return {"y": costs[k + 1] > 2**-k}

    for function, options in (charged, {"discount": 0.5}), (looped, {}):
        with pytest.warns(RuntimeWarning, match="1 of 3 points"):
            table = jaxdp.sweep(function, k=[0, 1, 2], **options)
        assert table.status.values.tolist() == [0, 0, Status.INVALID_MODEL]


def test_a_branch_sees_a_changed_global():
    def offset():
        return settings["offset"]

    for settings in {"offset": 1.0}, {"offset": 2.0}:
        table = jaxdp.sweep(lambda x: {"y": jax.lax.cond(x > 0, offset, offset)}, x=[1.0])
        assert table.y.values.tolist() == [settings["offset"]]


def test_annotations_are_not_evaluated():
    def half(x: Unimported, discount: Unimported):  # noqa: F821
        return {"y": x * discount}

    assert jaxdp.sweep(half, discount=0.5, x=[2.0]).y.values.tolist() == [1]
