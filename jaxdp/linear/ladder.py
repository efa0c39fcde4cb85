"""Linear solvers in order, from cheap to sure, and the rule for moving between them.

Sweeps come first, and an iterative solver takes over when they slow down. If that fails, it sits
out some rounds while sweeps do the work. A direct solve is due once the work spent equals its cost,
which is the rule for renting or buying (Karlin et al. 1988), unless at their rate so far the
iterations would finish for less.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdp._internal.arrays import largest, on_cpu, sum_by, take, unit_roundoff
from jaxdp._internal.backends import fetch, on_host, xp
from jaxdp._internal.callbacks import call_host, interruptibly
from jaxdp._internal.compilation import compiled_for, transforming
from jaxdp._internal.scalars import jointly
from jaxdp.linear.base import DirectSolver, IterativeSolver
from jaxdp.linear.sweeps import sweep_while_fast
from jaxdp.linear.system import System, Vector

type Work = Float[Array, ""]

# The iterative solver's first budget in sweeps, and for how many budgets a failure sits out.
_FIRST_BUDGET, _WAIT = 32, 9
# No discount limits the sweeps that the long run may need, so there a direct solve comes sooner.
_HASTE = 4
# The most work in one round, so that the host has its turn about once a second. The iterative
# solver always has its first budget, since a Krylov method that restarts sooner gains little.
_LONGEST_ROUND = 2.0**31


class Effort(NamedTuple):
    """What the earlier rounds of a solve have shown."""

    budget: Work  # for the iterative solver's next run
    wait: Work  # in sweeps alone, before that run
    last_run: Work
    spent: Work  # since the last direct solve
    price: Work | None  # of a direct solve, if there is one
    worst: Float[Array, ""]  # the largest residual since the last direct solve

    def after(self, work: Work, residual: Float[Array, ""], system: System) -> Effort:
        work *= 1 if system.anchors is None else _HASTE
        return self._replace(spent=self.spent + work, worst=jnp.maximum(self.worst, residual))

    def direct_is_due(self, residual: Array, reduction: Array) -> Bool[Array, ""] | np.bool_:
        """Given the residual, and the factor by which it must yet fall."""
        if self.price is None:
            return np.False_
        behind = jnp.log(jnp.maximum(self.worst / residual, 1))
        ahead = -jnp.log(reduction)
        return (self.spent >= self.price) & (self.spent * ahead >= self.price * behind)


class Ladder(NamedTuple):
    """Of each sort, the first solver that suits a system is used. Either sort may be empty."""

    iterative: tuple[IterativeSolver, ...] = ()
    direct: tuple[DirectSolver, ...] = ()

    def direct_solver(self, system: System) -> DirectSolver | None:
        usable = [x for x in self.direct if (on_cpu() or not x.on_host) and x.suits(system)]
        return min(usable, key=lambda solver: not solver.beats_iteration(system), default=None)

    def starts_direct(self, system: System) -> bool:
        solver = self.direct_solver(system)
        return solver is not None and solver.beats_iteration(system)

    def begin(self, system: System) -> Effort:
        solver = self.direct_solver(system)
        price = None if solver is None else jnp.asarray(solver.cost(system), float)
        zero = jnp.zeros(())
        return Effort(zero + _FIRST_BUDGET * float(system.work), zero, zero, zero, price, zero)

    def iterate(
        self,
        system: System,
        target: Vector,
        initial: Float[Array, ""],
        reduction: Float[Array, ""],
        sweeps: Array,
        settled: Bool[Array, ""],
        effort: Effort,
    ) -> tuple[Vector, Work, Effort]:
        """One round on the iterative rungs, for a centred target with entries up to about 1.

        `initial` is its squared 2-norm. `sweeps` is their number while the iterative solver waits,
        and `settled` says that the next round will be on the same system.
        """
        solver = next((x for x in self.iterative if x.suits(system)), None)
        unit, longest = float(system.work), max(8.0 * system.work, _LONGEST_ROUND)
        waiting = (effort.wait > 0) | (solver is None)
        count = jnp.where(waiting, jnp.minimum(sweeps, int(longest / unit)), 1).astype(jnp.int32)
        goal = initial * jnp.maximum(reduction, 32 * unit_roundoff(target.dtype)) ** 2
        budget = jnp.minimum(effort.budget, max(longest, _FIRST_BUDGET * unit))
        waiting, count, goal, budget = jointly((waiting, count, goal, budget))
        swept = sweep_while_fast(system, target, goal, count, initial)
        if solver is None:
            return swept.later, swept.work, effort

        run = solver.solve(system, swept.later - swept.earlier, goal, ~waiting * budget)
        solution = swept.earlier + run.solution
        # A run that falls short still counts if it gained a factor of 10, and more if it was long.
        enough = run.squared * (10 + run.work * (0.3 / unit)) ** 2 <= initial
        useful = (run.work > 0) & ((run.squared <= goal) | enough)
        if not system.centred:
            # Without a discount, a policy that never ends has no solution, and an attempt gives its
            # loops any values at all. So a large solution must wait until the policy has settled.
            error = system.row_error
            undiscounted = jnp.where(settled, error ** (2 / 3), error ** (1 / 3))
            least_gap = jnp.where(system.gap > 0, 16 * error, undiscounted)
            useful &= least_gap * largest(solution) < 1
        # A restart throws away what a Krylov method has learned, so a run cut short gets more.
        effort = effort._replace(
            budget=jnp.where((run.work >= budget) & (useful | settled), 2 * budget, budget),
            wait=jnp.where((run.work > 0) & ~useful, _WAIT * budget, effort.wait - swept.work),
            last_run=run.work,
        )
        return jnp.where(useful, solution, swept.later), swept.work + run.work, effort

    def climb(self, system: System, target: Vector, effort: Effort) -> tuple[Vector, Effort, Work]:
        """Make the direct solve that is due, unless its graph shows that it is not due yet."""
        solution, price = fetch(self.factorise(system, target, effort.spent))
        target, row_error = fetch((target, system.row_error))
        # The work that was to go into sweeps goes towards the next direct solve. All of it does
        # if the system is close to singular, since iteration would find only rounding there.
        singular = abs(solution).max() * row_error**0.5 > abs(target).max()
        saved = xp.where(singular, price, xp.clip(effort.wait, 0, price))
        done = price <= effort.spent
        after = effort._replace(spent=saved, wait=effort.wait - saved, worst=0 * effort.worst)
        effort = jax.tree.map(functools.partial(xp.where, done), after, effort)
        return solution, effort._replace(price=price), xp.where(done, price, 0)

    def factorise(self, system: System, target: Vector, spent: Work) -> tuple[Vector, Work]:
        """A direct solution and its price. NaN if that is more than `spent`, or the solve fails."""
        solver = self.direct_solver(system)
        assert solver is not None
        if not solver.on_host:
            return _compiled_solve(solver, system, target, spent)
        solve = functools.partial(_solve, solver)
        if not transforming():
            call = functools.partial(solve, *fetch((system, target, spent)))
            return interruptibly(call) if spent > _LONGEST_ROUND / 4 else call()
        failure = jnp.full_like(target, jnp.nan), jnp.full_like(spent, jnp.inf)
        return call_host(solve, failure, system, target, spent, elsewhere=lambda: failure)


def _solve(solver: DirectSolver, system: System, target: Vector, spent: Work) -> tuple:
    try:
        price = xp.asarray(solver.price(system), spent.dtype)
        if on_host(price, spent) and price > spent:
            return np.full_like(target, np.nan), price
        return _solve_regular(solver, system, target), price
    except MemoryError, RuntimeError, np.linalg.LinAlgError:
        if not solver.on_host:
            raise
        return np.full_like(target, np.nan), 4 * spent


def _solve_regular(solver: DirectSolver, system: System, target: Vector) -> Vector:
    """Solve at a discount just low enough to keep the matrix regular.

    A policy that never ends then gets huge values, which the next improvement flees.
    """
    anchors = system.anchors
    gap = 4 * system.row_error if anchors is None else system.row_error ** (2 / 3)
    regular = dataclasses.replace(system, discount=xp.minimum(system.discount, 1 - gap))
    if anchors is not None and system.transposed:
        target = target - sum_by(regular.discounts * target, anchors, len(target))
    solution = solver.solve(regular, target).astype(target.dtype)
    if anchors is not None and not system.transposed:
        solution -= regular.discounts * take(solution, anchors)
    return system.centre(solution)


_compiled_solve = compiled_for("solver")(_solve)
