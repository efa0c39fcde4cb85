"""The best policy within budgets, by column generation (Dantzig and Wolfe 1960).

At multipliers λ, an ordinary solve of the rewards r - λ · c bounds the optimum from above, and its
policy joins those that a small linear program mixes. The mixture is then evaluated on its own, so
the bound does not rest on that program.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import largest, matmul, pytree, row_sum, static, unit_roundoff
from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.batching import batched_for
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import repeat
from jaxdp._internal.derivatives import with_derivative
from jaxdp._internal.scalars import Packed
from jaxdp.model import MDP, Space
from jaxdp.model.policy import restrict
from jaxdp.model.rounding import Rounding, mean_reward, sum_error
from jaxdp.operators import Hard, Linear
from jaxdp.operators.base import COARSEST_TARGET, RELATIVE_TARGET, Values
from jaxdp.solvers import driver
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import find, voided, without_derivatives
from jaxdp.solvers.guard import first_that_holds
from jaxdp.solvers.implicit import differentiable
from jaxdp.solvers.iteration import State, refusal
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import AS_EXACT_AS_POSSIBLE, Settings
from jaxdp.solvers.simplex import Master, optimised
from jaxdp.transitions.base import follow

# The policies that are kept, for each row of the linear program.
KEPT = 6
_MOST_SOLVES = 10_000


@pytree
class Constrained:
    """A policy within budgets, with |value - best value| ≤ error_bound. Only `value` has slopes.

    If the budgets were given by name, so are `costs` and `multipliers`.

    Examples:
        >>> waiting = np.array([[1.0, 0.0]] * 3)
        >>> forest = envs.forest_management()
        >>> plan = jaxdp.solve_constrained(forest, 0.9, {"wait": waiting}, {"wait": 8}, start=0)
        >>> print(f"{plan.costs['wait']:.1f} spent, each worth {plan.multipliers['wait']:.2f}")
        8.0 spent, each worth 2.62
    """

    value: Float[Array, ""]
    policy: Float[Array, "S A"]
    costs: Any  # [K], what the policy spends
    multipliers: Any  # [K], the slope of the value in each budget
    error_bound: Float[Array, ""]
    shortfall: Float[Array, ""]  # how far all budgets would have to rise, if they can't be met
    status: Int[Array, ""]
    iterations: Int[Array, ""]
    states: Space = static(default=None)
    actions: Space = static(default=None)

    # As in a `Result`, so that it can stand for its policy.
    choices: ClassVar[None] = None
    horizon: ClassVar[None] = None

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED.value


class Problem(NamedTuple):
    mdp: MDP
    discount: Float[Any, ""]
    costs: Float[Array, "K S A"]
    budgets: Float[Array, " K"]
    start: Float[Array, " S"]


class _Search(NamedTuple):
    master: Master
    policies: Int[Array, "M S"]
    values: Values
    ceiling: Float[Array, ""]  # on the best value
    floor: Float[Array, ""]  # on how far the budgets must rise
    going: Bool[Array, ""]
    status: Int[Array, ""]
    iterations: Int[Array, ""]


def generate_columns(problem: Problem, settings: Settings, plan: Plan) -> Constrained:
    search = functools.partial(_find, plan=plan.auxiliary())
    fixed = without_derivatives((problem, settings))
    result = batched_for(problem.mdp.transition.work, search)(*fixed)
    if not plan.differentiable:
        return result
    # By the envelope theorem, the value moves as the Lagrangian does with all else held.
    solved, mask = result.converged, problem.mdp.mask
    policy = jnp.where(solved, result.policy, mask / mask.sum(1, keepdims=True))
    prices = jnp.where(solved, result.multipliers, 0)
    chain = Hard(restrict(_priced(problem, jnp.ones(()), prices), policy), problem.discount)
    values = find(without_derivatives(chain), Settings(), plan.auxiliary()).values
    values = differentiable(plan, chain, values, jnp.zeros(len(values), np.int32), solved)
    moving = matmul(problem.start, values) + matmul(prices, problem.budgets)
    return dataclasses.replace(result, value=with_derivative(result.value, moving))


def _find(problem: Problem, settings: Settings, plan: Plan) -> Constrained:
    """Each solve stands in a loop, so that a trace holds it once."""
    count, first = len(problem.budgets), _first(problem, settings)
    exact = AS_EXACT_AS_POSSIBLE.at_most(xp.where(fetch(first.going), np.inf, 1))

    def visits_of(policy: Int[Array, " S"]) -> Packed[State]:
        equation = _arrivals(problem, policy)
        return driver.iterate(equation, driver.begin(equation, exact, plan.method), plan)

    def advance(search: _Search) -> _Search:
        operator = Hard(_priced(problem, *_prices(search)), problem.discount)
        found = find(operator, exact._replace(values=search.values), plan)
        return _joined(problem, settings, search, found, visits_of(found.policy))

    search = repeat(lambda x: x.going, advance, first)

    def add(state: tuple[Any, Array]) -> tuple[Any, Array]:
        policy, weight = _member(problem, search, state[0])
        return state[0] + 1, _added(state[1], weight, policy, visits_of(policy))

    occupancy: Any = np.int32(0), jnp.zeros_like(problem.mdp.rewards)
    policy = _mixture(search, repeat(lambda state: state[0] <= count, add, occupancy)[1])

    def evaluate(state: tuple[Any, Array]) -> tuple[Any, Array]:
        found = find(_chain_paying(problem, policy, state[0]), exact, plan)
        return state[0] + 1, _with_total(state[1], state[0], problem.start, found)

    totals: Any = np.int32(0), jnp.zeros((3, count + 1), problem.mdp.dtype)
    totals = repeat(lambda state: state[0] <= count, evaluate, totals)[1]
    return _concluded(problem, settings, search, policy, totals)


@compiled
def _first(problem: Problem, settings: Settings) -> _Search:
    mdp, budgets = problem.mdp, problem.budgets
    refused = first_that_holds(
        ((refused := refusal(Hard(mdp, problem.discount), settings)) != 0, refused),
        (~jnp.isfinite(problem.costs.sum() + problem.start.sum()), Status.INVALID_MODEL),
        (~jnp.isfinite(budgets).all() | (problem.discount == 1), Status.INVALID_SETTING),
    )
    master = Master.of(budgets, budgets[0], budgets, KEPT * (len(budgets) + 1))
    policies = jnp.tile(mdp.mask.argmax(1).astype(np.int32), (len(master.rewards), 1))
    zeros, infinity = jnp.zeros(mdp.num_states, mdp.dtype), jnp.array(np.inf, mdp.dtype)
    return _Search(master, policies, zeros, infinity, -infinity, refused == 0, refused, 0 * refused)


@compiled
def _prices(search: _Search) -> tuple[Float[Array, ""], Float[Array, " K"]]:
    """The weight of the rewards, and those of the costs. The first solve has no budgets."""
    opening, master = search.iterations == 0, search.master
    prices = jnp.where(opening, 0, jnp.maximum(master.prices[:-1], 0))
    return (opening | master.feasible).astype(prices.dtype), prices


@compiled
def _priced(problem: Problem, weight: Array, prices: Float[Array, " K"]) -> MDP:
    mdp, tables = problem.mdp, jnp.stack([problem.mdp.rewards, *problem.costs], -1)
    rewards, cancelled = mean_reward(jnp.append(weight, -prices).astype(mdp.dtype), tables)
    rows, paid, before = mdp.rounding
    errors = rows, paid + sum_error(len(prices), mdp.dtype), before + cancelled
    return dataclasses.replace(mdp, rewards=rewards, rounding=Rounding(*errors))


@compiled
def _arrivals(problem: Problem, policy: Int[Array, " S"]) -> Linear:
    operator = Hard(problem.mdp, problem.discount)
    chain = problem.mdp.transition.restrict(policy.clip(0))
    return Linear(operator.system_of(chain).transpose(), problem.start)


def _rounding(problem: Problem) -> Float[Array, ""]:
    """About the relative error in a policy's totals."""
    operator, unit = Hard(problem.mdp, problem.discount), unit_roundoff(problem.mdp.dtype)
    return 2 * (problem.mdp.rounding.rows + 8 * unit + operator.discount_error) / operator.gap


def _target(problem: Problem, settings: Settings, master: Master, value: Array) -> Array:
    worth = abs(value) + matmul(abs(master.prices[:-1]), abs(problem.budgets))
    return RELATIVE_TARGET * worth if settings.tolerance is None else settings.tolerance


@compiled
def _joined(
    problem: Problem, settings: Settings, search: _Search, found: Result, visited: Packed[State]
) -> _Search:
    """Add a policy, mix anew, and see whether the bounds have met."""
    (weight, prices), visits, policy = _prices(search), visited.unpack(), found.policy.clip(0)
    tables = jnp.stack([*problem.costs, problem.mdp.rewards])
    # A product would sum in order, and over many states round by more than the budgets allow for.
    totals = jax.vmap(lambda x: row_sum(visits.backup.best * follow(x, policy)[:, 0]))(tables)
    dual = _total(problem.start, found).sum() + matmul(prices, problem.budgets)
    dual += (len(prices) + 2) * unit_roundoff(dual.dtype) * matmul(prices, abs(problem.budgets))
    ceiling = jnp.where(weight > 0, jnp.fmin(search.ceiling, dual), search.ceiling)
    floor = jnp.where(weight > 0, search.floor, jnp.fmax(search.floor, -dual))

    opening, room = search.iterations == 0, KEPT * len(totals)
    added = jax.tree.map(
        functools.partial(jnp.where, opening),
        Master.of(totals[:-1], totals[-1], problem.budgets, room),
        search.master.with_policy(totals[:-1], totals[-1]),
    )
    policies = jnp.where(opening, policy, search.policies).at[added.turn].set(policy)
    master = optimised(added, _rounding(problem))
    stalled = ~opening & ~jnp.isin(added.turn, master.basis) & (master.feasible == (weight > 0))
    settled = ~master.feasible & (stalled | (master.rise - floor <= RELATIVE_TARGET * floor))
    # A rise that can't be proved is rounding, and the last check judges what it does.
    forgiven = settled & (floor <= 0)
    master = optimised(master, jnp.where(forgiven, np.inf, _rounding(problem)))

    value = matmul(master.weights, master.rewards[master.basis])
    met = ceiling - value <= _target(problem, settings, master, value) / 2
    done = master.feasible & ~forgiven & (met | stalled)
    limit = _MOST_SOLVES if settings.max_iterations is None else settings.max_iterations
    status = first_that_holds(
        ((found.status == UNFINISHED) | visits.unfinished, UNFINISHED),
        (settled & ~forgiven, Status.INFEASIBLE),
        (~jnp.isfinite(dual), Status.PRECISION_LIMIT),
        (~done & (search.iterations + 1 >= limit), Status.ITERATION_LIMIT),
    )
    going, values = ~done & (status == 0), jnp.nan_to_num(found.values)
    return _Search(master, policies, values, ceiling, floor, going, status, search.iterations + 1)


def _total(start: Values, found: Result) -> Float[Array, "2"]:
    """The start's value, and its error."""
    summing = sum_error(len(start).bit_length() + 32, start.dtype)
    size = row_sum(start * abs(found.values))
    return jnp.stack([row_sum(start * found.values), found.error_bound + summing * size])


@compiled
def _member(problem: Problem, search: _Search, number: Any) -> tuple[Array, Float[Array, ""]]:
    """A policy of the mixture and its weight, with budgets lowered by what rounding may hide."""
    master, gap = search.master, Hard(problem.mdp, problem.discount).gap
    policies, mixed = search.policies[master.basis], master.basis > master.num_budgets
    spent = jax.vmap(lambda policy: jax.vmap(follow, (0, None))(problem.costs, policy))(policies)
    sizes = jnp.where(mixed[:, None], abs(spent).max((2, 3)), 0).max(0) / gap
    lowered = master._replace(limits=master.limits.at[:-1].add(-2 * _rounding(problem) * sizes))
    # With no room to spare, lowering them would only spoil the mixture.
    spare = jnp.isclose((lowered.weights * mixed).sum(), 1, 0, 64 * unit_roundoff(sizes.dtype))
    return policies[number], (jnp.where(spare, lowered.weights, master.weights) * mixed)[number]


@compiled
def _added(occupancy: Array, weight: Array, policy: Array, visited: Packed[State]) -> Array:
    visits = weight * jnp.maximum(visited.unpack().backup.best, 0)
    return occupancy.at[np.arange(len(policy)), policy].add(visits)


@compiled
def _mixture(search: _Search, occupancy: Float[Array, "S A"]) -> Float[Array, "S A"]:
    """In a state that it never visits, it does as the heaviest policy does."""
    master, totals = search.master, occupancy.sum(1, keepdims=True)
    heaviest = master.basis[
        jnp.where(master.basis > master.num_budgets, master.weights, -1).argmax()
    ]
    spare = jax.nn.one_hot(search.policies[heaviest], occupancy.shape[1], dtype=occupancy.dtype)
    return jnp.where(totals > 0, occupancy / jnp.where(totals > 0, totals, 1), spare)


@compiled
def _chain_paying(problem: Problem, policy: Float[Array, "S A"], number: Any) -> Hard:
    """The chain that is paid one of the costs, or after them the rewards."""
    mdp, tables = problem.mdp, jnp.stack([*problem.costs, problem.mdp.rewards])
    return Hard(
        restrict(dataclasses.replace(mdp, rewards=tables[number]), policy), problem.discount
    )


@compiled
def _with_total(totals: Float[Array, "3 K+1"], number: Any, start: Values, found: Result) -> Array:
    return totals.at[:, number].set(jnp.append(_total(start, found), found.status == UNFINISHED))


@compiled
def _concluded(
    problem: Problem, settings: Settings, search: _Search, policy: Array, totals: Array
) -> Constrained:
    master, budgets, (sums, errors, unfinished) = search.master, problem.budgets, totals
    value, costs, prices = sums[-1], sums[:-1], jnp.maximum(master.prices[:-1], 0)
    # Only where the budgets leave no room may a cost pass them, and then by its rounding.
    over = jnp.maximum(costs + errors[:-1] - budgets, 0)
    error = jnp.maximum(search.ceiling - value, errors[-1]) + errors[-1] + 2 * matmul(prices, over)
    within = over <= 4 * errors[:-1] + 4 * _rounding(problem) * (abs(budgets) + abs(costs))
    target = _target(problem, settings, master, value)
    if settings.tolerance is None:
        size = jnp.maximum(target / RELATIVE_TARGET, largest(search.values))
        target = COARSEST_TARGET * (size - error)
    status = first_that_holds(
        (search.status != 0, search.status),
        (unfinished.any(), UNFINISHED),
        (~(within.all() & (error <= target)), Status.PRECISION_LIMIT),
    )
    void = (status >= Status.INVALID_MODEL.value) | ~master.feasible
    fields: Any = {"value": value, "policy": policy, "costs": costs, "multipliers": prices}
    return Constrained(
        **voided(void, fields),
        error_bound=jnp.where(void, np.inf, error),
        shortfall=jnp.where(status == Status.INFEASIBLE.value, master.rise, 0),
        status=status,
        iterations=search.iterations,
    )
