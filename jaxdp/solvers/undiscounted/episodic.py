"""A bound for models that end, where 1 / (1 - γ) overstates how long errors can add up.

Take a bonus ε of four times the residual of nearly exact values v and its rounding, and solve to
within ε / 4 for the x ≥ 0 that rewards Q - v + ε are worth. Then every action falls strictly short
of v + x, so no policy beats that, and one that never ends loses without limit. The greedy policy
makes x fall by ε / 2 a step, so it ends, and it earns at least v - x. The argument is that for
stochastic shortest paths (Bertsekas and Tsitsiklis 1991).
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdp._internal.arrays import extremes
from jaxdp._internal.backends import xp
from jaxdp._internal.compilation import compiled, compiled_for
from jaxdp._internal.control import when
from jaxdp._internal.scalars import Packed, pack
from jaxdp.model.rounding import Rounding
from jaxdp.operators import Discounted
from jaxdp.solvers import driver, iteration
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.iteration import Method, State, Stopping
from jaxdp.solvers.result import UNFINISHED


def tighten(operator: Discounted, packed: Packed[State], plan: Plan) -> Packed[State]:
    """Where rounding stopped a solve short of its target, try this bound."""
    state = packed.unpack()
    needed = state.exhausted & (operator.discount > 63 / 64) & xp.isfinite(state.bounds.residual)
    needed &= state.stopping.refusal == 0
    needed &= ~(state.bounds.error <= state.stopping.relative * state.bounds.size)
    if plan.quick and not plan.undiscounted:
        return pack(state._replace(status=jnp.where(needed, UNFINISHED, state.status)))
    plan = plan.auxiliary()

    def tightened() -> Packed[State]:
        rewards, rounding, first = _begin_excess(operator, packed, needed, plan.method)
        excess = operator.with_model(rewards=rewards, rounding=rounding)
        return _judge(operator, packed, driver.iterate(excess, first, plan))

    return when(needed, tightened, packed)


def _bonus(operator: Discounted, state: State) -> tuple[Float[Array, ""], Float[Array, ""]]:
    slack = state.bounds.slack + operator.discount_error * state.bounds.size
    return 4 * (state.bounds.residual + slack), slack


@compiled_for("method")
def _begin_excess(
    operator: Discounted, packed: Packed[State], needed: Bool[Array, ""], method: Method
) -> tuple[Float[Array, "S A"], Rounding, Packed[State]]:
    state = packed.unpack()
    bonus, _ = _bonus(operator, state)
    excess, zero = operator.with_bonus(state.backup.values, bonus), jnp.zeros_like(bonus)
    limit = needed * (1000 + 10 * jnp.minimum(state.iterations, 10**6))
    stopping = Stopping(zero, zero, bonus / 16, limit, state.stopping.refusal)
    first = iteration.begin(excess, excess.from_zero(), stopping, method)
    return excess.mdp.rewards, excess.mdp.rounding, pack(first)


@compiled
def _judge(operator: Discounted, packed: Packed[State], solved: Packed[State]) -> Packed[State]:
    state, excess = packed.unpack(), solved.unpack()
    bonus, slack = _bonus(operator, state)
    low, high = extremes(excess.backup.values)
    miss = excess.bounds.residual + excess.bounds.slack + operator.discount_error * high
    error = jnp.where((miss <= bonus / 4) & (low >= 0), high + slack, jnp.inf)
    bounds = state.bounds._replace(error=jnp.minimum(state.bounds.error, error))
    status = state.stopping.status(bounds, state.exhausted, state.iterations)
    status = jnp.where(excess.unfinished, UNFINISHED, status)
    return pack(state._replace(bounds=bounds, status=status))
