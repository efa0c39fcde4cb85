"""Solvers for models whose steps have discounts or durations, around the ordinary ones."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdp._internal.arrays import largest, unit_roundoff
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp._internal.compilation import compiled, compiled_for
from jaxdp._internal.control import repeat, when
from jaxdp._internal.scalars import Packed, pack
from jaxdp.model import MDP
from jaxdp.model.folding import folded, uniformised
from jaxdp.operators import Average, Discounted, Hard
from jaxdp.operators.base import Values
from jaxdp.operators.q_values import zero_terminal
from jaxdp.solvers import driver, iteration
from jaxdp.solvers.broadcast import Kernel
from jaxdp.solvers.calls import QUICK_ITERATIONS
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import find, without_derivatives
from jaxdp.solvers.guard import first_that_holds
from jaxdp.solvers.iteration import Method, State, Stopping
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import Settings
from jaxdp.transitions.scaled import Scaled

_MOST_ROUNDS = 1000
# Where durations differ by more, the shortest says little about the work or the error of a solve.
_STIFF, _MOST_SECANTS = 16, 64


@dataclasses.dataclass(frozen=True)
class Folded:
    """A solver for the model with its discount folded in. Equal ones share their compilation."""

    kernel: Kernel

    def __call__(
        self, operator: Discounted, settings: Settings, *shared: Any, plan: Plan
    ) -> Result:
        mdp, discount = folded(operator.mdp, operator.discount)
        own = dataclasses.replace(operator, mdp=mdp, discount=fetch(discount))
        result = self.kernel(own, settings, *shared, plan=plan)
        return dataclasses.replace(result, discount=jnp.asarray(operator.discount, float))


@dataclasses.dataclass(frozen=True)
class Transient:
    """A solver for rows that need not sum to 1, if under every policy their products die out.

    Let no policy's expected discounted steps exceed W. An error then counts at most W times, as it
    does at the discount 1 - 1 / W, so the rows are divided by that discount and solved at it.
    """

    kernel: Kernel

    def __call__(self, operator: Discounted, settings: Settings, plan: Plan) -> Result:
        steps, status = _most_steps(*without_derivatives((operator.mdp, operator.discount)), plan)
        discount = to_device(xp.asarray(operator.discount * (1 - 1 / steps), float))
        own = dataclasses.replace(operator, mdp=_divided(operator.mdp, discount), discount=discount)
        result = self.kernel(own, settings, plan=plan)
        return dataclasses.replace(
            result, status=to_device(xp.where(status != 0, status, fetch(result.status)))
        )


@compiled
def _divided(mdp: MDP, discount: Float[Array, ""]) -> MDP:
    factor = jnp.where(discount > 0, discount, 1).astype(mdp.dtype)
    rows = mdp.rounding.rows + 4 * unit_roundoff(mdp.dtype)
    transition = Scaled(mdp.transition, jnp.broadcast_to(1 / factor, mdp.transition.shape))
    return dataclasses.replace(
        mdp, transition=transition, rounding=mdp.rounding._replace(rows=rows)
    )


def _most_steps(mdp: MDP, discount: Any, plan: Plan) -> tuple[Float[Any, ""], Any]:
    """W, or NaN, and a status. If w > 0 and w - P w ≥ 1 - ρ for all actions, W ≤ w / (1 - ρ)."""
    plan, (bottom, top) = plan.auxiliary(), fetch(_sums(mdp))
    needed = (_STIFF * (1 - top) <= xp.maximum(1 - bottom, 0)) & (discount == 1)

    def solve() -> tuple[Any, Any]:
        counting, first = _begin(mdp, needed, plan.method)
        return fetch(_steps(driver.iterate(counting, first, plan)))

    plain = 1 / (1 - xp.where(top < 1, xp.maximum(top, 0.5), 0.5))
    steps, status = when(needed, solve, (plain, np.int32(0)))
    served = (top < 1) & (status != UNFINISHED) & ((status != 0) | (plain < steps))
    steps, status = xp.where(served, plain, steps), xp.where(served, 0, status)
    # The discount must stay far enough from 1 to be told from it.
    steps = steps / xp.maximum(1 - 4 * unit_roundoff(steps.dtype) * steps, 1e-30)
    return xp.where(status == 0, steps, np.nan), status


@compiled
def _sums(mdp: MDP) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The least that a row in use sums to, and a bound on the most."""
    sums = mdp.transition.expect(zero_terminal(mdp.terminal, jnp.ones(mdp.num_states, mdp.dtype)))
    used = zero_terminal(mdp.terminal, mdp.mask) > 0
    top = sums.max(where=used, initial=0) + 2 * mdp.rounding.rows
    return sums.min(where=used, initial=1).astype(float), top.astype(float)


@compiled_for("method")
def _begin(mdp: MDP, needed: Bool[Array, ""], method: Method) -> tuple[Hard, Packed[State]]:
    zero, ones = jnp.zeros((), mdp.dtype), zero_terminal(mdp.terminal, mdp.mask.astype(mdp.dtype))
    exact = mdp.rounding._replace(rewards=zero, cancelled=zero)
    counting = Hard(dataclasses.replace(mdp, rewards=ones, rounding=exact), jnp.ones(()))
    stopping = Stopping(zero, zero, zero + 0.25, needed * np.int32(_MOST_ROUNDS), jnp.int32(0))
    return counting, pack(iteration.begin(counting, counting.from_zero(), stopping, method))


@compiled
def _steps(packed: Packed[State]) -> tuple[Float[Array, ""], Array]:
    state = packed.unpack()
    miss, values = state.bounds.residual + state.bounds.slack, state.backup.values
    proved = (miss < 0.75) & (values.min() >= 0)
    status = first_that_holds((state.unfinished, UNFINISHED), (~proved, Status.INFINITE_HORIZON))
    return ((largest(values) + 2) / (1 - miss)).astype(float), status


@dataclasses.dataclass(frozen=True)
class PerUnitOfTime:
    """A solver for the average reward of a model with durations."""

    kernel: Kernel

    def __call__(self, operator: Hard, settings: Settings, plan: Plan) -> Result:
        mdp, shortest = uniformised(operator.mdp)
        bias = settings.values
        if bias is None and not mdp.can_end:
            bias = _rough_bias(without_derivatives(operator.mdp), plan)
        start = settings._replace(values=None if bias is None else bias / shortest)
        result = self.kernel(Hard(mdp, operator.discount), start, plan=plan)
        return dataclasses.replace(result, values=result.values * shortest)


class _Secant(NamedTuple):
    count: Any
    gain: Float[Any, ""]
    earlier: Float[Any, "2"]  # the gain before, and its excess
    bias: Float[Any, " S"]


def _rough_bias(mdp: Any, plan: Plan) -> Values:
    """The best gain g makes the rewards r - g t worth 0 a step, on the chain of the steps alone.

    That chain mixes as fast whatever the durations, and its excess is convex in g.
    """
    rewards, durations, mask = fetch((mdp.rewards, mdp.timing.durations, mdp.mask))
    longest, shortest = xp.where(mask, durations, 0).max(), xp.where(mask, durations, np.inf).min()
    bare, anchors = mdp.bare(), np.zeros(mdp.num_states, np.int32)

    def advance(state: _Secant) -> _Secant:
        count, gain, (before, excess_before), bias = state
        paid = to_device(xp.where(mask, rewards - gain * durations, 0))
        steps = Average(dataclasses.replace(bare, rewards=paid), np.float64(1), anchors)
        found: Any = fetch(
            find(steps, Settings(values=bias).at_most(QUICK_ITERATIONS), plan.auxiliary())
        )
        excess, error = found.gain[0], found.error_bound
        slope = (excess_before - excess) / xp.where(count == 0, 1, gain - before)
        slope = xp.where(count == 0, longest, xp.clip(slope, shortest, longest))
        following = (gain + excess / slope).astype(mdp.dtype)
        going = (abs(excess) > error) & (following != gain) & (found.status != UNFINISHED)
        bias = xp.where(xp.isfinite(found.values).all(), found.values, bias)
        return _Secant(
            xp.where(going, count + 1, _MOST_SECANTS).astype(np.int32),
            following,
            xp.stack([gain, excess]),
            bias,
        )

    lowest = xp.where(mask, rewards / durations, -np.inf).max(1).min()
    count = xp.where(longest > _STIFF * shortest, 0, _MOST_SECANTS).astype(np.int32)
    first: Any = _Secant(count, lowest, np.zeros(2, mdp.dtype), np.zeros(mdp.num_states, mdp.dtype))
    return repeat(lambda state: state.count < _MOST_SECANTS, advance, first).bias
