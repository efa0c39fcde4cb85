"""Risk measures, against published results, linear programs and plain iteration."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import MDP, SolveError, Status, envs, risk
from jaxdp.operators.risk import with_risk
from tests import risk_reference as reference
from tests.reference import differences, quick_jit, random_rows
from tests.risk_reference import river
from tests.transitions import test_kinds

PUBLISHED = 5e-9  # the rounding in eight decimals


def close(result, states, expected):
    errors = abs(np.asarray(result.values)[states] - expected)
    return errors.max() <= result.error_bound + PUBLISHED


def test_an_l1_ball_on_the_river():
    for radius, value in (0, 4.66930016), (0.1, 2.20250414), (0.2, 0.92201072):
        result = jaxdp.solve(river(), 0.95, risk=risk.L1(float(radius)))
        assert close(result, 0, value)
    worst = risk.chosen_model(river(), risk.L1(0.2), result)
    moved = abs(worst.transition.dense() - river().transition.dense()).sum(-1)
    assert moved.max() == pytest.approx(0.2)
    played = jaxdp.simulate(worst, result, 0.95, start=0, episodes=4000, max_steps=300)
    assert played.returns.mean() == pytest.approx(0.922, abs=0.06)


@pytest.mark.slow
def test_the_slope_in_the_radius():
    slope = jax.grad(lambda x: jaxdp.solve(river(), 0.95, risk=risk.L1(x)).values[0])(0.1)
    assert slope == pytest.approx(-17.720334, abs=1e-6)


@pytest.mark.slow
def test_an_l1_ball_within_the_support_of_the_forest():
    expected = {0.2: (20.736, 23.616, 27.616), 1.0: (5.184, 6.624, 10.624)}
    for radius, values in expected.items():
        measure = risk.L1(radius, within_support=True)
        assert close(jaxdp.solve(envs.forest_management(), 0.9, risk=measure), ..., values)


@pytest.mark.slow
def test_risk_sensitive_valuation():
    x = jaxdp.tauchen(180, 0.96, 0.1, width=10)
    mdp = MDP.from_dense(x.matrix[:, None], x.values[:, None])
    expected = -52.45351636, -12.65510021, -12.20167142, 28.15247272
    assert close(jaxdp.solve(mdp, 0.95, risk=risk.Entropic(-1)), [0, 89, 90, 179], expected)


def job_search(dtype=np.float64):
    x = jaxdp.tauchen(200, 0.9, 0.2)
    rows = np.stack([x.matrix, 0 * x.matrix], 1).astype(dtype)
    rewards = np.stack([np.ones(200), np.exp(x.values) / 0.02], 1).astype(dtype)
    return MDP.from_dense(rows, rewards, termination=np.tile([0, 1], (200, 1)).astype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_risk_sensitive_job_search(dtype):
    thetas = -10, -1, -0.1, -0.01, 0, 0.1
    values = 50.34647674, 52.84035432, 61.20534474, 67.47173006, 68.85177826, 111.14401819
    for theta, value, first in zip(thetas, values, (101, 106, 125, 141, 145, 193), strict=True):
        result = jaxdp.solve(job_search(dtype), 0.98, risk=risk.Entropic(float(theta)))
        assert close(result, 0, value)
        assert result.values[0] == pytest.approx(value, rel=1e-4)
        assert abs(result.policy.argmax() - first) <= (dtype == np.float32)


@pytest.mark.slow
def test_the_slope_in_theta():
    mdp = job_search()
    slope = jax.grad(lambda x: jaxdp.solve(mdp, 0.98, risk=risk.Entropic(x)).values[0])
    assert slope(-0.1) == pytest.approx(40.1536, abs=1e-4)


@pytest.mark.slow
def test_epstein_zin():
    x = jaxdp.tauchen(200, 0.96, 0.1, width=5)
    mdp = MDP.from_dense(x.matrix[:, None], 0.01 * np.exp(0.75 * x.values)[:, None])
    result = jaxdp.solve(mdp, 0.99, risk=risk.PowerMean(-2 / 0.75))
    assert close(result, [0, 100, 199], np.array([0.74556577, 0.98912347, 1.55237815]) ** 0.75)
    assert result.iterations < 20


def robot(delta=0.1):
    low = np.zeros((6, 2, 6))
    low[0, 0, :2], low[0, 1, [1, 3, 4]] = (0.4, 0.6), (0.1, 0.8, 0.1)
    low[4, 0, 5], low[4, 1, 3:5], low[5, 0, [2, 5]], low[5, 1, 4] = 1, (0.6, 0.4), (0.9, 0.1), 1
    low[2, :, 2] = low[3, :, 3] = 1
    low[1, 0, 1:3], low[1, 1, [2, 4]] = (0.1, 0.8), 0.5
    wider, doubtful = np.zeros((2, 6, 2, 6))
    wider[1, 0, 1:3], doubtful[1, 1, [2, 4]] = 0.1, 1
    return low + wider / 2, low - delta * doubtful, low + wider + delta * doubtful


def reach(limits, targets, optimistic, rewards=None):
    rows, low, high = limits
    terminal = np.isin(np.arange(len(rows)), targets)
    rewards = np.broadcast_to(terminal, rows.shape) if rewards is None else rewards
    mdp = MDP.from_dense(rows, 1.0 * rewards, terminal=terminal)
    return jaxdp.solve(mdp, 1.0, risk=risk.Intervals(low, high, optimistic=optimistic))


@pytest.mark.slow
def test_the_robot():
    assert close(reach(robot(), [5], False), 0, 0.4)
    assert close(reach(robot(), [5], True), 0, 0.6)
    steps = -np.ones((6, 2))
    assert close(reach(robot(), [2, 3, 5], True, steps), 0, -109 / 90)
    assert close(reach(robot(), [2, 3, 5], False, steps), 0, -98 / 80)
    assert close(reach(robot(), [2, 3], False, steps), 0, -31 / 24)
    assert jax.grad(lambda x: reach(robot(x), [5], False).values[0])(0.1) == pytest.approx(-1)


@functools.cache
def consensus():
    """Two processes, of which the first has a biased coin."""

    def moves(counter, phase, coin):
        if phase == 0:
            return [(counter, 1, 0), (counter, 1, 1)]
        if phase == 1:
            return [(counter + 2 * coin - 1, 2, 0)]
        return [
            (counter, 3, 0)
            if counter <= 2
            else (counter, 3, 1)
            if counter >= 10
            else (counter, 0, 0)
        ]

    states, steps = [(6, (0, 0), (0, 0))], []
    for number, (counter, *processes) in enumerate(states):
        for action in (i for i in range(2) if processes[i][0] < 3):
            for after, *own in (options := moves(counter, *processes[action])):
                state = after, *(tuple(own) if i == action else processes[i] for i in range(2))
                states += [state] * (state not in states)
                doubt = 0.1 * (len(options) == 2 and action == 0)
                steps.append((number, action, states.index(state), 1 / len(options), doubt))
    rows, doubts = np.zeros((2, len(states), 2, len(states)))
    for *place, chance, doubt in steps:
        rows[*place], doubts[*place] = chance, doubt
    coins = np.array([(a[1], b[1]) for _, a, b in states])
    return rows, doubts, ~rows.any((1, 2)), coins


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent, nature, in_time, steps, outcome",
    [
        (-1, -1, 0.44490355232820333, 31.111111, 0.114195),
        (-1, 1, 0.7649865690618753, 48, 0.418800),
        (1, -1, 0.9041842818260193, 75, 0.101786),
        (1, 1, 0.9852687856874977, 162.375, 0.324995),
    ],
)
def test_consensus(agent, nature, in_time, steps, outcome):
    rows, doubts, finished, coins = consensus()
    assert len(rows) == 272
    measure = risk.Intervals(rows - doubts, rows + doubts, optimistic=agent == nature)

    def model(rewards):
        paid = agent * np.broadcast_to(1.0 * rewards, rows.shape)
        return MDP.from_dense(rows, paid, mask=rows.any(2), terminal=finished)

    result = jaxdp.solve_finite(model(finished), 100, risk=measure)
    assert abs(agent * result.values[0, 0] - in_time) <= result.error_bound
    wanted = finished & (coins.sum(1) == (2 if agent < 0 else 1))
    for rewards, expected in (1, steps), (wanted, outcome):
        result = jaxdp.solve(model(rewards), 1.0, risk=measure)
        assert agent * result.values[0] == pytest.approx(expected, abs=2e-6)
        assert result.error_bound < 1e-8 * expected


def drawn(seed, dtype):
    rng = np.random.default_rng(seed)
    rows = rng.multinomial(64, random_rows(rng, (5, 3, 5), 0.6)) / 64
    mask = (rng.random((5, 3)) < 0.7) | (np.arange(3) == 0)
    rewards = (10 ** rng.uniform(-3, 3) * rng.normal(size=rows.shape)).astype(dtype).astype(float)
    return rng, rows, rewards, mask


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["cvar", "l1", "support", "intervals"])
@pytest.mark.slow
def test_bounds_hold_against_linear_programs(name, dtype):
    for seed in range(8):
        rng, rows, rewards, mask = drawn(seed, dtype)
        number, hopeful = rng.integers(1, 65) / 64, seed % 4 == 3
        low, high = (rows - number / 4).clip(0), (rows + number / 4).clip(0, 1)
        discount = rng.choice([0, 0.5, 0.9, 0.99] + [0.9999] * (dtype == np.float64))
        if name == "l1":
            rewards = rewards[..., :1].repeat(5, 2)
        flags = {"optimistic": hopeful, "within_support": name == "support"}

        def choose(s, a, outcomes):
            outcomes = outcomes / max(abs(outcomes).max(), 1e-300)
            if name == "cvar":
                return reference.cvar_row(number, outcomes, rows[s, a])
            if name == "intervals":
                return reference.between(low[s, a], high[s, a], outcomes, hopeful)
            return reference.l1_row(2 * number, outcomes, rows[s, a], **flags)

        measure = {
            "cvar": risk.CVaR(number),
            "intervals": risk.Intervals(low, high, optimistic=hopeful),
        }.get(name, risk.L1(2 * number, **flags))
        mdp = MDP.from_dense(rows.astype(dtype), rewards.astype(dtype), mask=mask)
        result = jaxdp.solve(mdp, discount, risk=measure)
        truth = reference.robust_values(choose, rewards, mask, discount)
        assert abs(result.values - truth).max() <= result.error_bound + 1e-12 * abs(truth).max()
        assert result.iterations < 30


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["entropic", "power"])
def test_bounds_hold_against_iteration(name, dtype):
    for seed in range(10):
        rng, rows, rewards, mask = drawn(seed, dtype)
        discount, number = rng.choice([0.5, 0.9]), rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 1)
        if name == "entropic":
            number = float(dtype(100 * number / abs(rewards).max()))
            measure, given = risk.Entropic(number), rewards
        else:
            number, given = float(dtype(number)), abs(rewards[..., 0])
            measure = risk.PowerMean(number)

        def backup(values):
            q = np.full(mask.shape, -np.inf)
            for s, a in np.argwhere(mask):
                if name == "entropic":
                    outcomes = given[s, a] / discount + values
                    q[s, a] = discount * reference.entropic(number, outcomes, rows[s, a])
                else:
                    q[s, a] = given[s, a] + discount * reference.power_mean(
                        number, values, rows[s, a]
                    )
            return q

        mdp = MDP.from_dense(rows.astype(dtype), given.astype(dtype), mask=mask)
        result, truth = (
            jaxdp.solve(mdp, discount, risk=measure),
            reference.iterated(backup, 5, discount),
        )
        assert abs(result.values - truth).max() <= result.error_bound + 1e-13 * abs(truth).max()


@pytest.mark.slow
@pytest.mark.parametrize("kind", test_kinds.KINDS)
def test_every_kind_has_the_values_of_its_dense_form(kind):
    rows, mask, build = test_kinds.KINDS[kind](0.3)
    options = {"mask": mask, "terminal": test_kinds.TERMINAL}
    own, dense = (
        f(test_kinds.REWARDS, **options) for f in (build, functools.partial(MDP.from_dense, rows))
    )
    for measure in risk.CVaR(0.3), risk.L1(0.3):
        found, expected = (jaxdp.solve(x, 0.9, risk=measure) for x in (own, dense))
        np.testing.assert_allclose(found.values, expected.values, atol=1e-7)


@pytest.mark.slow
def test_rewards_of_events_count_inside_the_measure():
    def step(state, action, event):
        return {"x": state.x}, jnp.where(action.bet == 1, 3.0 * event.coin - 1, 0.2)

    mdp = MDP.from_function(step, states={"x": 1}, actions={"bet": 2}, events={"coin": 2})
    assert jaxdp.solve(mdp, 0.5, risk=risk.CVaR(1.0)).values[0] == pytest.approx(1.0)
    assert jaxdp.solve(mdp, 0.5, risk=risk.CVaR(0.5)).values[0] == pytest.approx(0.4)
    with pytest.raises(ValueError, match="within_support"):
        jaxdp.solve(mdp, 0.5, risk=risk.L1(0.1))
    doubt = risk.L1(0.1, within_support=True)
    assert jaxdp.solve(mdp, 0.5, risk=doubt).values[0] == pytest.approx(2 * (0.45 * 3 - 1))


@pytest.mark.slow
def test_a_measure_of_ones_own():
    own = jaxdp.solve(river(), 0.95, risk=lambda v, p: -jnp.log(p @ jnp.exp(-v)))
    np.testing.assert_allclose(
        own.values, jaxdp.solve(river(), 0.95, risk=risk.Entropic(-1)).values
    )

    def value(weight):
        def measure(v, p):
            return p @ v - weight * p @ jnp.maximum(p @ v - v, 0)

        return jaxdp.solve(river(), 0.95, risk=measure, tolerance=1e-10).values[0]

    assert jax.grad(value)(0.3) == pytest.approx(
        differences(quick_jit(lambda x: value(*x)), np.array([0.3]))[0], rel=1e-5
    )


@pytest.mark.parametrize(
    "measure, words",
    [
        (risk.CVaR(0), "level must lie"),
        (risk.L1(-0.1), "radius"),
        (risk.Entropic(np.nan), "theta"),
        (risk.Entropic(np.ones(2)), "one number"),
        (risk.PowerMean(2), "positive, unlike state 0"),
        (risk.Intervals(), "needs `low` and `high`"),
        (risk.Intervals(*np.zeros((2, 6, 2, 6))), "at least 1"),
        (risk.Intervals(*np.ones((2, 5, 2, 5))), "do not fit"),
        (lambda v, p: 2 * p @ v, "rise by c"),
        (lambda v, p: p @ v - p @ (v - p @ v) ** 2, "must not fall"),
    ],
)
def test_a_bad_measure_is_refused(measure, words):
    with pytest.raises(ValueError, match=words):
        jaxdp.solve(river(), 0.9, risk=measure)


@pytest.mark.slow
def test_a_bad_traced_number_spoils_only_its_own_solve():
    solve = jax.vmap(lambda x: jaxdp.solve(river(), 0.9, risk=risk.CVaR(x), throw=False))
    assert solve(jnp.array([0.5, 1.5])).status.tolist() == [0, Status.INVALID_MODEL]


@pytest.mark.slow
def test_a_cost_that_nature_can_prolong_for_ever_is_no_number():
    rows = np.array([[[0.5, 0.5]], [[0.0, 1.0]]])
    mdp = MDP.from_dense(rows, -np.ones((2, 1)), terminal=np.array([False, True]))
    assert jaxdp.solve(mdp, 1.0, risk=risk.L1(0.5)).values[0] == pytest.approx(-4)
    with pytest.raises(SolveError, match=r"go on for ever.*see state 0"):
        jaxdp.solve(mdp, 1.0, risk=risk.L1(1.0))
    statuses = jax.vmap(lambda x: jaxdp.solve(mdp, 1.0, risk=risk.L1(x), throw=False).status)
    assert statuses(np.array([0.5, 1.0])).tolist() == [0, jaxdp.Status.UNDEFINED_TOTAL]


@pytest.mark.slow
@pytest.mark.parametrize("optimistic", [False, True])
@pytest.mark.parametrize("name", ["anywhere", "support", "intervals"])
def test_reaching_a_target_is_the_limit_of_long_horizons(name, optimistic):
    """Nature can often close a loop that pays nothing, or open it."""

    def solve(rows, radius):
        rewards, terminal = np.zeros((7, 2, 7)), np.arange(7) == 1
        rewards[(0, ...) if name == "anywhere" else (..., 1)] = 1
        measure = risk.L1(radius, optimistic=optimistic, within_support=name == "support")
        if name == "intervals":
            limits = (rows - radius).clip(0), (rows + radius * (rows > 0)).clip(0, 1)
            measure = risk.Intervals(*limits, optimistic=optimistic)
        mdp = MDP.from_dense(rows, rewards, terminal=terminal)
        result = jaxdp.solve(mdp, 1.0, risk=measure)
        limit = jaxdp.solve_finite(mdp, 20_000, risk=measure, stages=False)
        earned = jaxdp.evaluate_finite(mdp, result.policy, 20_000, risk=measure, stages=False)
        return result.values, limit.values, earned.values

    for seed in range(30):
        rng = np.random.default_rng(seed)
        rows = rng.multinomial(10, random_rows(rng, (7, 2, 7), 0.2)) / 10
        rows[0] = np.eye(7)[1]
        found, *others = solve(rows, seed % 5 / 5)
        np.testing.assert_allclose(others, [found, found], atol=1e-7)


@pytest.mark.slow
def test_nature_can_not_move_to_padding(tmp_path):
    rng, doubt = np.random.default_rng(0), risk.L1(0.2)
    small, large = (
        MDP.from_dense(random_rows(rng, (n, 2, n)), 1 + rng.random((n, 2))) for n in (3, 4)
    )
    jaxdp.save(tmp_path / "both", jaxdp.stack([small, large]))
    found = jaxdp.solve(jaxdp.load(tmp_path / "both"), 0.9, risk=doubt).values[0, :3]
    np.testing.assert_allclose(found, jaxdp.solve(small, 0.9, risk=doubt).values)

    first = MDP.from_dense(np.array([[[0, 0.5, 0.5]]] * 3), np.ones((3, 1)), states=["s", "a", "b"])
    later = MDP.from_dense(np.ones((2, 1, 2)) / 2, np.ones((2, 1)), states=["a", "b"])
    stages = [first, later, later]
    result = jaxdp.solve_finite(stages, 3, risk=doubt)
    np.testing.assert_allclose(result.values[0], 3)
    np.testing.assert_allclose(jaxdp.evaluate_finite(stages, result, 3, risk=doubt).values[0], 3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_one_product_gives_the_entropic_measure_within_the_models_rounding(dtype):
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.full(12, 0.05), (12, 2)).astype(dtype)
    rows[rows < 1e-30] = 0  # XLA reads subnormal numbers as 0
    mdp = MDP.from_dense(rows, np.zeros((12, 2), dtype))
    exact = np.asarray(mdp.transition.dense(), np.longdouble)
    exact /= exact.sum(-1, keepdims=True)
    expect = jax.jit(lambda model, values: model.transition.expect(values))
    for theta in -1e4, -200, -20, -0.4, -0.37, -1e-9, 0.3, 0.5, 30, 1e3:
        values = rng.permutation(np.linspace(-1, 1, 12)).astype(dtype)
        model = with_risk(mdp, risk.Entropic(theta))
        exponents = np.where(exact > 0, theta * np.longdouble(values), -np.inf)
        top = exponents.max(-1, keepdims=True)
        near = np.log1p((exact * np.expm1(exponents - top)).sum(-1, keepdims=True).clip(-0.9))
        far = np.log((exact * np.exp(exponents - top)).sum(-1, keepdims=True))
        truth = (top + (near if abs(theta) < 1 else far))[..., 0] / theta
        assert abs(np.asarray(expect(model, values)) - truth).max() <= float(model.rounding.rows)
