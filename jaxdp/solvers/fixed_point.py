"""One whole solve of an operator: start, iterate, certify, report, and attach the derivative."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxdp._internal.backends import is_traced, to_device, xp
from jaxdp._internal.compilation import compiled_for, transforming
from jaxdp._internal.control import when
from jaxdp._internal.scalars import Packed
from jaxdp.operators import Discounted, Hard
from jaxdp.solvers import distant_goals, driver, small_values
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.implicit import differentiable
from jaxdp.solvers.iteration import State
from jaxdp.solvers.result import UNFINISHED, Interrupted, Result, Status
from jaxdp.solvers.settings import Settings
lazy from jaxdp.solvers import searching
lazy from jaxdp.solvers.undiscounted import episodic


def fixed_point(operator: Discounted, settings: Settings, plan: Plan) -> Result:
    fixed, settings = without_derivatives((operator, settings))
    found = result = find_or_show(fixed, settings, plan)
    if isinstance(fixed, Hard) and fixed.chooses and not fixed.mdp.search:
        lost = distant_goals.may_be_lost(fixed, settings, found)
        result = fall_back(
            found,
            lost,
            lambda: distant_goals.break_ties_towards_goals(fixed, settings, found),
            plan,
        )
    if not plan.differentiable:
        return result
    policy = result.policy if result.choices is None else result.choices
    values = differentiable(plan, operator, result.values, policy, result.converged)
    discount = jnp.asarray(operator.discount, float)
    return dataclasses.replace(result, values=values, discount=discount)


def find_or_show(operator: Discounted, settings: Settings, plan: Plan) -> Result:
    """`find` on the user's own model, so that Ctrl-C can hand over the result so far."""
    if operator.mdp.search:
        return searching.find_by_search(find, _show_if_stopped, operator, settings, plan)
    return _show_if_stopped(operator, settings, plan)


def _show_if_stopped(operator: Discounted, settings: Settings, plan: Plan) -> Result:
    try:
        return find(operator, settings, plan)
    except driver.Stopped as stop:
        raise interrupted(report(operator, stop.state, Status.PRECISION_LIMIT)[0]) from None


def find(operator: Discounted, settings: Settings, plan: Plan) -> Result:
    """The solve alone, for arguments that carry no derivatives."""
    state = driver.begin(operator, settings, plan.method, plan.history_length)
    state = driver.iterate(operator, state, plan)
    search = operator.mdp.search
    of_q_values = operator.of_q_values and operator.mdp.transition.is_linear
    if operator.can_end and of_q_values and not search:
        try:
            state = episodic.tighten(operator, state, plan)
        except KeyboardInterrupt:
            raise driver.Stopped(state) from None
    result, too_coarse = report(operator, state, plan.unproven)
    if not of_q_values or (search and search.mode == "bisect"):
        return result
    return fall_back(
        result, too_coarse, lambda: small_values.refine(operator, state, result, plan), plan
    )


@compiled_for("unproven")
def report(
    operator: Discounted, packed: Packed[State], unproven: Status
) -> tuple[Result, Bool[Array, ""]]:
    """The result, and whether its small values need more work."""
    state = packed.unpack()
    bounds, status, history = state.bounds, state.status, state.history
    no_proof = (status == Status.PRECISION_LIMIT.value) & bounds.undiscounted
    no_proof &= jnp.isinf(bounds.error) & (unproven != Status.PRECISION_LIMIT)
    void = no_proof | (state.stopping.refusal != 0)
    error = jnp.where(void, jnp.inf, bounds.error)
    if history is not None:
        bounds_so_far = history.error_bound.at[state.iterations - 1].set(error)
        history = dataclasses.replace(history, error_bound=bounds_so_far)
    fields: Any = operator.answer(state.backup, bounds) | operator.decision(state.backup)
    result = Result(
        **voided(void, fields),
        error_bound=error,
        status=jnp.where(no_proof, unproven.value, status),
        iterations=state.iterations,
        discount=jnp.asarray(operator.discount, float),
        history=history,
    )
    return result, small_values.too_coarse(state)


def voided[T](void: Bool[Array, ""], fields: T) -> T:
    """NaN for numbers and -1 for actions, if a solve has no answer."""
    return jax.tree.map(lambda x: xp.where(void, np.nan if x.dtype.kind == "f" else -1, x), fields)


def without_derivatives[T](tree: T) -> T:
    return jax.lax.stop_gradient(tree) if transforming() else tree


def fall_back(
    first: Result, needed: Bool[Array, ""], second: Callable[[], Result], plan: Plan
) -> Result:
    """Take the result of a second solver, which is compiled only if it may be needed."""
    if plan.quick:
        return dataclasses.replace(first, status=jnp.where(needed, UNFINISHED, first.status))
    try:
        return when(needed, second, first)
    except KeyboardInterrupt:
        # The second solver works on a model of its own, so only the first has something to show.
        raise interrupted(first) from None


def interrupted(result: Result) -> KeyboardInterrupt:
    if is_traced(result) or np.isnan(np.asarray(result.values)).any():
        return KeyboardInterrupt()
    stopped: Any = to_device(np.int32(Status.ITERATION_LIMIT))
    return Interrupted(dataclasses.replace(result, status=stopped))
