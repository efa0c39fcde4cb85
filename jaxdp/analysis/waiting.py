"""Bound how long a chain takes to stop, which is the condition number of its equations."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdp._internal.backends import xp
from jaxdp._internal.batching import batched_for
from jaxdp._internal.compilation import compiled_for
from jaxdp._internal.scalars import Packed, pack
from jaxdp.linear import System
from jaxdp.operators import Linear
from jaxdp.operators.q_values import zero_terminal
from jaxdp.solvers import driver, iteration
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.iteration import Method, State, Stopping


def longest_wait(
    system: System, needed: Bool[Array, ""], rounds: int, plan: Plan
) -> Float[Array, ""]:
    """At least the expected discounted steps before a terminal state, from any state, or inf.

    If m - γ P m ≥ 1 - ρ everywhere, the steps are at most m / (1 - ρ). So a rough m will do.
    """
    plan = plan.auxiliary()

    def solve(system: System, limit: Array) -> Packed[State]:
        steps, first = _begin(system, limit, plan.method)
        return driver.iterate(Linear(system, steps), first, plan)

    bounds = batched_for(system.work, solve)(system, needed * np.int32(rounds)).unpack().bounds
    miss = bounds.residual + bounds.slack
    return xp.where(miss < 0.75, (bounds.size + 1) / (1 - xp.minimum(miss, 0.75)), np.inf)


@compiled_for("method")
def _begin(system: System, limit: Array, method: Method) -> tuple[Array, Packed[State]]:
    zero = jnp.zeros_like(system.gap)
    equation = Linear(system, zero_terminal(system.terminal, jnp.ones(system.size, zero.dtype)))
    stopping = Stopping(zero, zero, zero + 0.5, limit, jnp.int32(0))
    return equation.target, pack(iteration.begin(equation, equation.from_zero(), stopping, method))
