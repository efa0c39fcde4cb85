"""How often a policy visits each state and action.

An error in these equations counts once for each step that the chain takes to forget it, so a small
residual proves nothing by itself. An iterative answer is kept only if that wait is short enough.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import unit_roundoff
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import when
from jaxdp._internal.derivatives import push_forward
from jaxdp._internal.memory import require_memory
from jaxdp.analysis.waiting import longest_wait
from jaxdp.linear import System
from jaxdp.model import MDP
from jaxdp.model.folding import folded, refuse_timing, uniformised
from jaxdp.model.policy import (
    Mixture,
    Policy,
    PolicyLike,
    checked_policy,
    clean_policy,
    restrict,
    start_distribution,
)
from jaxdp.operators import Hard
from jaxdp.operators.base import RELATIVE_TARGET, Values
from jaxdp.operators.q_values import zero_terminal
from jaxdp.solvers import Status, settings
from jaxdp.solvers.calls import core, has_small_chains, in_stages, make_plan
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import without_derivatives
from jaxdp.solvers.guard import first_that_holds, guarded
from jaxdp.solvers.implicit import solve_linear, unless_ill_conditioned
from jaxdp.solvers.iteration import refusal
from jaxdp.solvers.result import UNFINISHED
from jaxdp.solvers.settings import Settings
lazy from jaxdp.solvers.undiscounted import exact
lazy from jaxdp.solvers.undiscounted.long_run import LongRun

_SHORT = 1000
# The share of the total that an entry may be off by, where JAX has no float64.
LOOSE_TARGET = 1e-5


class _Visits(NamedTuple):
    table: Float[Array, "S ..."]
    status: Int[Array, "..."]


def occupancy(
    mdp: MDP,
    policy: PolicyLike,
    discount: ArrayLike,
    start: ArrayLike | Mapping[str, Any] | None = None,
) -> Float[Array, "*batch S A"]:
    """The expected discounted number of times that a policy takes each action in each state.

    Terminal states count no visits, so `(occupancy * mdp.rewards).sum()` is the start's value.
    At discount 1 the policy must end from every state. `start` is as in `simulate`. Each entry is
    right to 1e-8 of the total, or this raises `SolveError`.

    Examples:
        >>> always_wait = [0, 0, 0]
        >>> print(jaxdp.occupancy(envs.forest_management(), always_wait, 0.9, start=0).round(2))
        [[1.9  0.  ]
         [1.54 0.  ]
         [6.56 0.  ]]
    """
    policy, first = checked_policy(mdp, policy, True), start_distribution(mdp, start)
    refuse_timing(mdp, "occupancy", "discounts")
    require_memory(
        16 * mdp.num_states * mdp.num_actions,
        "a table of visits",
        "use fewer states or actions",
        on_device=True,
    )
    discounts, plan = settings.discount(discount), make_plan(progress=False)

    def visits(discount: Float[Array, "*batch"]) -> _Visits:
        if discount.ndim:
            return jax.vmap(visits)(discount)
        small = has_small_chains(mdp)
        return in_stages(_occupancy, plan, small, core(mdp), policy, discount, first)

    return guarded(*visits(discounts))


def stationary_distribution(
    mdp: MDP, policy: PolicyLike, start: ArrayLike | Mapping[str, Any] | None = None
) -> Float[Array, " S"]:
    """The share of time that a policy spends in each state in the long run.

    `start`, as in `simulate`, matters only if the chain has several recurrent classes. An episode
    that ends counts nowhere, so the shares then sum to the chance that it never does. Each is
    right to 1e-8, or this raises `SolveError`.

    References:
        Grassmann, Taksar and Heyman (1985), "Regenerative analysis and steady state distributions
        for Markov chains", for chains that mix slowly.

    Examples:
        >>> always_wait = [0, 0, 0]
        >>> print(jaxdp.stationary_distribution(envs.forest_management(), always_wait).round(2))
        [0.1  0.09 0.81]
    """
    policy, first = checked_policy(mdp, policy, True), start_distribution(mdp, start)
    # Under a trace, the analysis of the graph takes time quadratic in the number of states.
    small = has_small_chains(mdp) and mdp.num_states <= _SHORT
    return guarded(*in_stages(_shares, make_plan(progress=False), small, core(mdp), policy, first))


def _occupancy(
    mdp: MDP, policy: Policy, discount: Float[Array, ""], start: Values, plan: Plan
) -> _Visits:
    wide, factor = (mdp, discount) if mdp.timing is None else folded(_widest(mdp), discount)
    found = _checked(_Discounted, Hard(widest_chain(wide, policy), fetch(factor)), start, plan)
    return found._replace(table=_by_action(mdp, policy, found.table, discount))


def _shares(mdp: MDP, policy: Policy, start: Values, plan: Plan) -> _Visits:
    chain = widest_chain(mdp, policy)
    if chain.timing is not None and chain.timing.durations is not None:
        chain = uniformised(chain)[0]
    found = _checked(_LongRun, Hard(chain, np.float64(1)), start, plan)
    return found._replace(table=to_device(found.table.astype(mdp.dtype)))


class _Discounted:
    def __init__(self, chain: Hard, start: Values, solve: Callable[..., Values]) -> None:
        self._chain, self._system = chain, chain.system_of(chain.mdp.transition)
        self.estimate = solve(self._system.transpose(), start)

    def wait(self, good_enough: Array, solve: Callable[[System], Array]) -> Float[Array, ""]:
        """If the chain can't end, the total is known, and errors also cancel where paths meet."""
        system, horizon = self._system, 1 / xp.maximum(self._chain.gap, 1e-30)
        if system.centred:
            busiest = np.arange(system.size) == self.estimate.argmax()
            system = dataclasses.replace(system, terminal=busiest, centred=False)
        return when(horizon > good_enough, lambda: xp.minimum(solve(system), horizon), horizon)

    @staticmethod
    def eliminate(chain: exact.Listed, start: Any, discount: Any) -> Any:
        return exact.visits(chain, start, discount)


class _LongRun:
    def __init__(self, chain: Hard, start: Values, solve: Callable[..., Values]) -> None:
        self._long_run = LongRun(chain.mdp, solve)
        self.estimate = self._long_run.shares(start)

    def wait(self, good_enough: Array, solve: Callable[[System], Array]) -> Float[Array, ""]:
        return solve(self._long_run.until_busiest(self.estimate))

    @staticmethod
    def eliminate(chain: exact.Listed, start: Any, discount: Any) -> Any:
        return exact.shares(chain, start)


def _checked(question: Any, moving: Hard, start: Values, plan: Plan) -> _Visits:
    start = fetch(start).astype(moving.mdp.dtype)
    chain, first = without_derivatives((moving, start))
    refused = fetch(refusal(chain, Settings()))
    refused = first_that_holds((xp.isnan(first).any(), Status.INVALID_MODEL), (np.True_, refused))
    quiet, rounds = plan._replace(throw=False), exact.patience(chain.mdp)
    solve = functools.partial(solve_linear, solvable=refused == 0, plan=quiet, rounds=rounds)
    attempt = question(chain, first, solve)

    unit, size = unit_roundoff(first.dtype), len(first)
    per_step = 4 * (fetch(chain.mdp.rounding.rows) + 8 * unit)
    # No chain of many states meets itself in much less time than it has states.
    longest = xp.clip(16 * size, RELATIVE_TARGET / per_step, LOOSE_TARGET / per_step)
    solved = ~xp.isnan(attempt.estimate).any()
    wait = attempt.wait(longest, lambda system: longest_wait(system, solved, rounds, quiet))
    unproven = (refused == 0) & ~(solved & (wait <= longest))
    visits = xp.maximum(attempt.estimate, 0)
    if not plan.quick:
        arguments = question.eliminate, unproven, first + np.nan, chain.mdp, first, chain.discount
        visits = when(unproven, lambda: exact.on_the_host(*arguments), visits)
    status = first_that_holds(
        (refused != 0, refused),
        (unproven & plan.quick, UNFINISHED),
        (xp.isinf(visits).any(), Status.UNDEFINED_TOTAL),
        (xp.isnan(visits).any(), Status.ILL_CONDITIONED),
    )
    if plan.differentiable:
        sound = (status == 0) & (wait * per_step <= unit ** (1 / 3))
        visits = _differentiable(question, plan, (moving, start), visits, sound)
        visits = unless_ill_conditioned(visits, (status == 0) & ~sound)
    return _Visits(visits, status)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(
    question: Any, plan: Plan, inputs: tuple[Hard, Values], visits: Values, sound: Bool[Array, ""]
) -> Values:
    """Give visits, however they were found, the derivatives of the iterative answer."""
    return visits


def _tangent(question: Any, plan: Plan, primals: tuple, tangents: tuple) -> tuple[Values, Values]:
    inputs, _, sound = primals
    solve = functools.partial(solve_linear, solvable=sound, plan=plan)
    _, tangent = push_forward(lambda x: question(*x, solve).estimate, inputs, tangents[0])
    return _differentiable(question, plan, *primals), tangent


_differentiable.defjvp(_tangent, symbolic_zeros=True)


@compiled
def widest_chain(mdp: MDP, policy: Policy) -> MDP:
    """A policy's chain, in float64 if JAX has it."""
    return restrict(_widest(mdp), policy)


def _widest(mdp: MDP) -> MDP:
    if mdp.dtype == jnp.result_type(float):
        return mdp
    mdp = mdp.stored()
    options: Any = {"mask": mdp.mask, "terminal": mdp.terminal, "termination": mdp.termination}
    # An invalid model stays so.
    rewards = jnp.zeros(mdp.rewards.shape) + 0 * mdp.rounding.rows
    return MDP.from_transition(mdp.transition, rewards, durations=mdp.timing, **options)  # type: ignore[arg-type]


@compiled
def _by_action(mdp: MDP, policy: Policy, visits: Values, discount: Any) -> Float[Array, "S A"]:
    policy = clean_policy(mdp, policy)[0]
    if isinstance(policy, Mixture):
        table = jnp.zeros(mdp.transition.shape, mdp.dtype)
        policy = table.at[np.arange(len(table))[:, None], policy.indices].add(policy.weights)
    elif policy.ndim == 1:
        policy = jax.nn.one_hot(policy, mdp.num_actions, dtype=mdp.dtype)
    if mdp.timing is not None and mdp.timing.exponential:
        # Such a step is paid while it lasts, so it counts with its mean discount.
        policy *= mdp.timing.factors(discount)
    return zero_terminal(mdp.terminal, visits[:, None] * policy).astype(mdp.dtype)
