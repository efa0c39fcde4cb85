"""Derivatives of a fixed point, by the implicit function theorem.

If v = T(v, θ), then (I - γ P) dv = ∂T/∂θ dθ, where P follows the policy that attains T. Nothing
is differentiated through the iterations, so memory does not grow with them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.batching import batched_for
from jaxdp._internal.derivatives import push_forward
from jaxdp._internal.scalars import Packed
from jaxdp.linear import System
from jaxdp.operators import Linear
from jaxdp.operators.base import Equation, Values
from jaxdp.solvers import driver
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.guard import first_that_holds, guarded
from jaxdp.solvers.iteration import State
from jaxdp.solvers.result import UNFINISHED, Status
from jaxdp.solvers.settings import Settings


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(
    plan: Plan,
    equation: Equation,
    values: Float[Array, "*parts S"],
    policy: Array,
    solved: Bool[Array, ""],
) -> Float[Array, "*parts S"]:
    """Give values, found with no regard to derivatives, those of the equation's solution."""
    return values


def _tangent(
    plan: Plan, primals: tuple, tangents: tuple
) -> tuple[Float[Array, "*parts S"], Float[Array, "*parts S"]]:
    equation, _, policy, solved = primals
    values = differentiable(plan, *primals)
    # A failed element's NaN must not reach the derivatives that it shares with others.
    point, policy = jnp.where(solved, values, 0), jnp.where(solved, policy, 0)
    backup, change = push_forward(lambda x: x.follow(point, policy), equation, tangents[0])
    solve = functools.partial(solve_linear, solvable=solved, plan=plan)
    return values, equation.solve_linearised(backup, change.best, solve)


differentiable.defjvp(_tangent, symbolic_zeros=True)


@jax.custom_jvp
def unless_ill_conditioned(values: Array, ill_conditioned: Bool[Array, ""]) -> Array:
    """Make a derivative raise. It subtracts, so elimination can't stand in for its solves."""
    return values


@unless_ill_conditioned.defjvp
def _refuse_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    status = first_that_holds((primals[1], Status.ILL_CONDITIONED))
    return unless_ill_conditioned(*primals), guarded(tangents[0], status)


def solve_linear(
    system: System, target: Values, solvable: Bool[Array, ""], plan: Plan, rounds: int = 100_000
) -> Values:
    """Solve x = target + system.carry(x) to a relative 1e-8, or as rounding allows.

    The result can be differentiated and transposed. A miss raises, or without `throw` gives NaN.
    """
    plan = plan.auxiliary()
    solve = functools.partial(_solve, solvable=solvable, plan=plan, rounds=rounds)
    if not plan.differentiable:
        return solve(system, fetch(target))

    def apply(x: Values) -> Values:
        return x - system.carry_tangent(x)

    def forward(_: Any, target: Values) -> Values:
        return solve(lax.stop_gradient(system), target)

    def backward(_: Any, target: Values) -> Values:
        solution = solve(lax.stop_gradient(system).transpose(), target)
        # A loss that makes no use of a failed element is none the worse for it.
        return jnp.where(jnp.all(target == 0), 0, solution)

    return lax.custom_linear_solve(apply, target, forward, backward)


def _solve(
    system: System, target: Values, solvable: Bool[Array, ""], plan: Plan, rounds: int
) -> Values:
    equation = Linear(system, xp.where(solvable, target, 0))

    def refine(equation: Linear) -> Packed[State]:
        first = driver.begin(equation, Settings(max_iterations=np.float64(rounds)), plan.method)
        return driver.iterate(equation, first, plan)

    last = batched_for(equation.work, refine)(equation).unpack()
    met = last.status == Status.CONVERGED.value
    solution = xp.where(met & solvable, fetch(last.backup.best) + last.bounds.shift, np.nan)
    if not (plan.throw or (plan.quick and plan.differentiable)):
        return solution
    # A NaN that the caller fed in is theirs to find.
    missed = plan.throw & solvable & ~met & xp.all(xp.isfinite(target))
    cases = (last.unfinished, UNFINISHED), (missed, Status.ILL_CONDITIONED)
    return guarded(solution, first_that_holds(*cases))
