"""Take a call as users make it, single or batched, eager or traced, to the solver for it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxdp._internal.backends import is_traced
from jaxdp._internal.compilation import SMALL_OPTIONS, compiled, transforming, under_axis
from jaxdp._internal.varying import as_varying
from jaxdp.model import MDP
from jaxdp.operators import Discounted
from jaxdp.solvers.broadcast import Kernel, batch_shapes, solve_batch
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.guard import DIAGNOSING_AXIS, guarded, raise_on_failure
from jaxdp.solvers.iteration import Method
from jaxdp.solvers.methods import METHODS
from jaxdp.solvers.result import UNFINISHED, Interrupted, Result
from jaxdp.solvers.settings import Settings

# What a first attempt at an undiscounted model may spend before the analysis of its graph.
QUICK_ITERATIONS = 128

# The most work in a small solve's backup, and in all of its first try.
SMALL_WORK, _BRIEF_WORK = 2**19, 2.0**30

# A function that is traced over an axis of this name gets quick solves, which raise if they need
# what they left out. A sweep then traces it again without the name.
QUICK_AXIS = "jaxdp_quick"


def make_plan(
    throw: bool = True, progress: bool | None = None, method: Method = METHODS["auto"]
) -> Plan:
    if not transforming():
        return Plan(method, throw, progress is None or progress)
    return Plan(method, throw, quick=under_axis(QUICK_AXIS))


def core(mdp: MDP, verify: bool = False) -> MDP:
    """What solvers read of a model, so that nothing else can cause a compilation."""
    bare: Any = mdp.bare()
    if verify and mdp.search:
        return bare.with_search(trusted=False)
    if mdp.termination is None and mdp.timing is None:
        return bare
    return dataclasses.replace(bare, termination=mdp.termination, timing=mdp.timing)


def run(
    kernel: Kernel,
    operator: Discounted,
    settings: Settings,
    plan: Plan,
    *shared: Any,
    small: bool | None = None,
) -> Result:
    """Call `kernel(operator, settings, *shared, plan=plan)` for every element of the batch."""
    if shapes := batch_shapes(operator, settings):
        return solve_batch(kernel, operator, settings, plan, shared, shapes)
    small = operator.work <= SMALL_WORK if small is None else small
    return in_stages(kernel, plan, small, operator, settings, *shared)


def has_small_chains(mdp: MDP) -> bool:
    return mdp.transition.work <= SMALL_WORK * mdp.num_actions


def in_stages[T](function: Callable[..., T], plan: Plan, small: bool, *arguments: Any) -> T:
    """Call `function(*arguments, plan=plan)`, whose result has a status, traced or from the host.

    A small solve takes less time than a few returns to the host, so it is first tried whole.
    """
    if transforming():
        # A diagnosis may switch the caller's `jit` off, and needs no more than that.
        with jax.disable_jit(False) if under_axis(DIAGNOSING_AXIS) else contextlib.nullcontext():
            return _whole(function, plan, arguments)
    if small:
        brief = plan._replace(throw=False, progress=False, quick=True, budget=_BRIEF_WORK)
        result = _whole_and_small(function, brief, arguments)
        if np.asarray(result.status) != UNFINISHED:  # type: ignore[attr-defined]
            return result
    return function(*arguments, plan=plan)


def _call[T](function: Callable[..., T], plan: Plan, arguments: tuple) -> T:
    return as_varying(functools.partial(function, plan=plan), *arguments)


_whole = compiled(_call, "function", "plan")

_whole_and_small = compiled(_call, "function", "plan", options=SMALL_OPTIONS)


def conclude(find: Callable[[], Result], mdp: MDP, plan: Plan) -> Result:
    """Run a solve, raise if it failed, and label its result."""
    labels = {"states": mdp.states, "actions": mdp.actions}
    try:
        result = find()
    except Interrupted as stop:
        vars(stop.result).update(labels)
        raise
    if is_traced(result.status):
        if plan.throw or plan.quick:
            status = jnp.where(plan.throw | (result.status == UNFINISHED), result.status, 0)
            result = guarded(result, status, result.error_bound, _culprit(result))
    elif np.count_nonzero(np.asarray(result.status)) and (plan.throw or plan.quick):
        fixed = lax.stop_gradient(result)
        raise_on_failure(fixed.status, fixed.error_bound, _culprit(fixed), mdp.states.describe)
    # Nobody else holds the result yet, and a copy would take as long as a small solve.
    vars(result).update(labels)
    return result


def _culprit(result: Result) -> Int[Array, "*batch"]:
    return jnp.isnan(result.values).reshape(*result.status.shape, -1).argmax(-1)
