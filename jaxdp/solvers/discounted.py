"""Discounted and total reward: the optimum, the soft optimum, and the value of a policy."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp._internal.backends import fetch, is_traced, to_device, xp
from jaxdp._internal.compilation import transforming
from jaxdp._internal.derivatives import with_derivative
from jaxdp._internal.memory import require_memory
from jaxdp.linear import LADDER, Ladder
from jaxdp.model import MDP, Space
from jaxdp.model.inputs import floats
from jaxdp.model.policy import Policy, PolicyLike, as_fields, checked_policy, restrict
from jaxdp.operators import Discounted, Soft
from jaxdp.solvers import settings as read
from jaxdp.solvers.broadcast import Kernel
from jaxdp.solvers.calls import conclude, core, has_small_chains, make_plan, run
from jaxdp.solvers.criteria import (
    choose,
    essential,
    hard_operator,
    named,
    reaches_one,
    require_shifting,
)
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import fixed_point, without_derivatives
from jaxdp.solvers.iteration import Method
from jaxdp.solvers.methods import METHODS
from jaxdp.solvers.result import Interrupted, Result, Status
from jaxdp.solvers.settings import Settings, read_settings
from jaxdp.solvers.sharded import takes_sharded
lazy from jaxdp.model.folding import refuse_timing
lazy from jaxdp.operators.taste_shocks import TasteShocks

type MethodName = Literal[
    "auto", "value_iteration", "policy_iteration", "modified_policy_iteration"
]


@takes_sharded
def solve(
    mdp: MDP,
    discount: ArrayLike,
    *,
    risk: Any = None,
    method: MethodName = "auto",
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    initial_policy: PolicyLike | None = None,
    history: bool = False,
    verify: bool = False,
    progress: bool | None = None,
    throw: bool = True,
) -> Result:
    """Find the optimal values and a policy that loses at most twice `error_bound`.

    Args:
        mdp: a model, or a batch of them from `stack`.
        discount: in [0, 1], where 1 means total reward. An array gives a batch of results.
        risk: a measure from `jaxdp.risk`, or your own, in place of the expectation.
        method: the default is the fastest; the textbook methods are there to study.
        tolerance: the absolute error allowed. By default 1e-8 of the largest |value|, and in
            each state 1e-6 of the largest that it can reach, or the best that the dtype allows.
        max_iterations: one million by default.
        initial_values: values [S] to start from.
        initial_policy: a policy whose values to start from.
        history: keep every iteration in `Result.history`. Under `jit` or `vmap` this needs
            `max_iterations`, which is then its length.
        verify: check a model's `monotone` on every pair, even beyond 1e8 of them.
        progress: show the iteration and its bound on a terminal, once a solve has taken two
            seconds. Batches and traced solves never do.
        throw: raise `SolveError` on a miss. If False, check `Result.status`.

    References:
        Puterman (1994), *Markov Decision Processes*, for the methods, and MacQueen (1966), "A
        modified dynamic programming method for Markovian decision problems", for the bound.

    Examples:
        >>> result = jaxdp.solve(envs.forest_management(), 0.9)
        >>> print(result.values.round(3), result.policy, result.error_bound < 1e-6)
        [26.244 29.484 33.484] [0 0 0] True
    """
    chosen = _method(method)
    if initial_policy is not None:
        evaluation = functools.partial(evaluate, risk=risk)
        initial_values = values_to_start_from(
            evaluation, initial_values, mdp, initial_policy, discount
        )
    settings = read_settings(mdp, tolerance, max_iterations, initial_values)
    discount = read.discount(discount)
    model = essential(mdp.stored() if reaches_one(discount) else mdp, risk, verify)
    operator, plan = hard_operator(model, discount, risk), make_plan(throw, progress, chosen)
    kernel, plan = choose(operator, risk, plan, fixed_point if history else None)
    solver = _with_history if history else run
    return named(conclude(lambda: solver(kernel, operator, settings, plan), mdp, plan), risk)


@takes_sharded
def solve_soft(
    mdp: MDP,
    discount: ArrayLike,
    temperature: ArrayLike | Mapping[str, ArrayLike],
    *,
    risk: Any = None,
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    verify: bool = False,
    progress: bool | None = None,
    throw: bool = True,
) -> Result:
    """Solve v = temperature · log Σ exp(Q / temperature) by Newton's method.

    `policy` and `log_policy` have shape [S, A] and are differentiable, like `values`. The other
    arguments are as in `solve`. At discount 1 every policy must end, or pay enough for lingering
    to outweigh its entropy.

    A temperature by name, as `{"retire": 0.2}`, makes the choice logit over that action axis and a
    hard maximum over the others. The policy is then [S, n], and `choices` holds the best whole
    action for each of those n options.

    References:
        Rust (1987), "Optimal replacement of GMC bus engines", and Geist, Scherrer and Pietquin
        (2019), "A theory of regularized Markov decision processes".

    Examples:
        >>> result = jaxdp.solve_soft(envs.forest_management(), 0.9, temperature=2.0)
        >>> print(result.policy.round(2))
        [[0.75 0.25]
         [0.9  0.1 ]
         [0.98 0.02]]
    """
    if temperature is None:
        raise TypeError("temperature must be a positive number; for none, use solve")
    settings = read_settings(mdp, tolerance, max_iterations, initial_values)
    discount = read.discount(discount)
    listed = reaches_one(discount) or not isinstance(temperature, Mapping)
    require_shifting(risk)
    model = essential(mdp.stored() if listed else mdp, risk, verify)
    operator = soft_operator(model, mdp.actions, discount, temperature)
    plan = make_plan(throw, progress)._replace(unproven=Status.UNDEFINED_TOTAL)
    kernel, plan = choose(operator, risk, plan, _soft)
    return named(conclude(lambda: run(kernel, operator, settings, plan), mdp, plan), risk)


def soft_operator(mdp: MDP, actions: Space, discount: Any, temperature: Any) -> Soft:
    if not isinstance(temperature, Mapping):
        return Soft(mdp, discount, read.positive("temperature", temperature))
    match list(temperature.items()):
        case [(name, scale)] if name in actions.axes and scale is not None:
            scale = read.positive("temperature", scale)
            return TasteShocks(mdp, discount, scale, actions.counts_around(name))
    raise ValueError(
        f"temperature must map one of the action axes {list(actions.axes)} to a number, not "
        f"{temperature}"
    )


@takes_sharded
def evaluate(
    mdp: MDP,
    policy: PolicyLike,
    discount: ArrayLike,
    *,
    risk: Any = None,
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    progress: bool | None = None,
    throw: bool = True,
) -> Result:
    """The values of a policy, certified as in `solve`.

    Here and everywhere, a policy is actions [S], probabilities [S, A], a `Result`, a `Mixture`, or
    a function from the named state to the named action.

    Examples:
        >>> forest, always_wait = envs.forest_management(fire=0.5), [0, 0, 0]
        >>> print(jaxdp.evaluate(forest, always_wait, 0.9).values.round(2))
        [ 8.1  9.9 13.9]
    """
    settings, plan = (
        read_settings(mdp, tolerance, max_iterations, initial_values),
        make_plan(throw, progress),
    )
    discount, policy = read.discount(discount), checked_policy(mdp, policy)
    operator = hard_operator(essential(mdp, risk), discount, risk)
    kernel, plan = choose(operator, risk, plan, around=Following)
    find = functools.partial(run, kernel, operator, settings, plan, policy)
    return named(conclude(lambda: find(small=has_small_chains(operator.mdp)), mdp, plan), risk)


def solve_operator(
    operator: Discounted,
    *,
    method: MethodName = "auto",
    ladder: Ladder = LADDER,
    tolerance: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    initial_values: ArrayLike | None = None,
    throw: bool = True,
) -> Result:
    """The fixed point of any operator, with any linear solvers. The rest is as in `solve`."""
    mdp, plan = (
        operator.mdp,
        make_plan(throw, method=dataclasses.replace(_method(method), ladder=ladder))._replace(
            unproven=Status.UNDEFINED_TOTAL
        ),
    )
    settings = read_settings(mdp, tolerance, max_iterations, initial_values)
    refuse_timing(mdp, "solve_operator")
    numbers = {
        name: floats(name, getattr(operator, name), np.float64(0)) for name in operator.numbers
    }
    operator = dataclasses.replace(operator, mdp=core(mdp.stored()), **numbers)
    return conclude(lambda: run(fixed_point, operator, settings, plan), mdp, plan)


def _method(name: str) -> Method:
    if name not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {name!r}")
    return METHODS[name]


@dataclasses.dataclass(frozen=True)
class Following:
    """A solver for the chain of a policy. Equal ones share their compilation."""

    kernel: Kernel

    def __call__(
        self, operator: Discounted, settings: Settings, policy: Policy, plan: Plan
    ) -> Result:
        chain = operator.without_choice(restrict(operator.mdp, policy))
        given: Any = as_fields(policy if is_traced(policy) else to_device(_copied(policy)))
        try:
            return dataclasses.replace(self.kernel(chain, settings, plan=plan), **given)
        except Interrupted as stop:
            raise Interrupted(dataclasses.replace(stop.result, **given)) from None


def _copied[T](tree: T) -> T:
    return jax.tree.map(np.array, tree)


def _soft(operator: Soft, settings: Settings, plan: Plan) -> Result:
    result = fixed_point(operator, settings, plan)
    if not plan.differentiable:
        return result
    # The solver's own policy was found from centred values, and lacks only the derivative.
    values = operator.centre(jnp.where(jnp.isnan(result.values), 0, result.values))
    moving = operator.decision_at(values, result.choices)["log_policy"]
    assert result.log_policy is not None
    log_policy = with_derivative(result.log_policy, jnp.where(jnp.isfinite(moving), moving, 0))
    return dataclasses.replace(result, policy=jnp.exp(log_policy), log_policy=log_policy)


def values_to_start_from(evaluation: Callable[..., Result], given: Any, *arguments: Any) -> Any:
    """The values of an initial policy, unless initial values are `given` too."""
    if given is not None:
        raise ValueError("give initial_values or initial_policy, not both")
    # A policy that never ends has no values, which is no reason to fail.
    try:
        result = evaluation(*arguments, progress=False, throw=False)
    except Interrupted:
        raise KeyboardInterrupt from None  # its bound is not on the optimum
    values = fetch(without_derivatives(result.values))
    return xp.where(xp.isfinite(values), values, 0)


def _with_history(kernel: Kernel, operator: Discounted, settings: Settings, plan: Plan) -> Result:
    def record(length: int) -> Result:
        require_memory(
            24 * length * operator.mdp.num_states,
            f"a history of {length:,} iterations",
            "lower max_iterations, or leave history off",
            on_device=True,
        )
        return run(
            kernel, operator, settings, plan._replace(history_length=length, undiscounted=False)
        )

    if transforming():
        if settings.max_iterations is None or is_traced(settings.max_iterations):
            raise ValueError("under jit or vmap, history needs max_iterations as a plain number")
        return record(int(np.max(settings.max_iterations)))
    result = record(length := 64)
    if (needed := int(np.max(result.iterations))) > length:
        result = record(1 << (needed - 1).bit_length())
    rows = (slice(None),) * result.status.ndim + (slice(needed),)
    trimmed = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)[rows]), result.history)
    return dataclasses.replace(result, history=trimmed)
