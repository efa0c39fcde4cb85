"""Give small values their own accuracy, where rounding in large ones stopped a solve."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxdp._internal.arrays import largest
from jaxdp._internal.compilation import compiled, transforming
from jaxdp._internal.scalars import Packed, pack
from jaxdp.operators import Discounted
from jaxdp.operators.base import STATE_TARGET
from jaxdp.operators.statewise import Statewise
from jaxdp.solvers import driver
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.iteration import State
from jaxdp.solvers.methods import METHODS
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import Settings

# Values that are closer in size than this share most of their rounding.
FAR_SMALLER = 1e-3


def too_coarse(state: State) -> Bool[Array, ""]:
    bounds = state.bounds
    by_default = (state.status == Status.CONVERGED.value) & (state.stopping.relative > 0)
    missed = bounds.error > STATE_TARGET * bounds.least
    return by_default & missed & (bounds.least - bounds.error < FAR_SMALLER * bounds.size)


def refine(operator: Discounted, packed: Packed[State], result: Result, plan: Plan) -> Result:
    statewise, state = _resumed(operator, packed, result)
    if transforming():
        # A caller's `jit` compiles this for every solve, so there it gets the shortest program.
        plan = plan._replace(method=METHODS["value_iteration"])
    else:
        settings = Settings(max_iterations=state.unpack().stopping.limit, values=result.values)
        state = driver.begin(statewise, settings, plan.method)
    return _merged(statewise, result, driver.iterate(statewise, state, plan))


@compiled
def _resumed(
    operator: Discounted, packed: Packed[State], result: Result
) -> tuple[Statewise, Packed[State]]:
    state, zero = packed.unpack(), jnp.int32(0)
    horizon = jnp.minimum(1 / operator.gap, result.error_bound / state.bounds.slack + 1)
    state = state._replace(
        backup=state.backup._replace(best=result.values),
        memory=None,
        history=None,
        status=zero + UNFINISHED,
        iterations=zero,
        rises=zero,
    )
    return Statewise(operator, horizon), pack(state)


@compiled
def _merged(operator: Statewise, result: Result, packed: Packed[State]) -> Result:
    state = packed.unpack()
    values = state.backup.best
    # The residual that was ignored is within the slack, which the first bound counted once.
    error = result.error_bound + jnp.maximum(
        largest(values - result.values), 2 * result.error_bound
    )
    fields: Any = operator.decision(state.backup) | {"values": values, "error_bound": error}
    return dataclasses.replace(result, **fields, status=state.status)
