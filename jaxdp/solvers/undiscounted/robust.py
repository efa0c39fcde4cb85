"""Total reward against nature or with it, between two bounds that each prove themselves.

With a tiny cost on each step, values that satisfy the equation are below their image, so their
policy earns them. With a tiny bonus they are above it, so none earns more. A bonus would pay for
ever in a loop that is free, so there each such loop counts as one state that may stop. A nature
that harms is first held to one reply, which can only raise the values.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import largest, min_by, pytree, row_max, take, unit_roundoff
from jaxdp._internal.backends import fetch, is_traced, to_device, xp
from jaxdp._internal.compilation import compiled, compiled_for
from jaxdp._internal.scalars import Packed, pack
from jaxdp.linear import System
from jaxdp.model import MDP
from jaxdp.operators import Backup, Bounds, Discounted, Hard
from jaxdp.operators.base import COARSEST_TARGET, Values
from jaxdp.operators.q_values import finite_q_values, maximise
from jaxdp.solvers import driver, iteration
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import voided, without_derivatives
from jaxdp.solvers.guard import first_that_holds
from jaxdp.solvers.implicit import differentiable
from jaxdp.solvers.inexact import InexactPolicyIteration
from jaxdp.solvers.iteration import Method, State, Stopping
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import Settings
from jaxdp.solvers.strategies import StrategyIteration
from jaxdp.solvers.undiscounted.adjacency import graph_of
from jaxdp.solvers.undiscounted.free_loops import (
    Outcomes,
    after_reply,
    free_loops,
    kept_from,
    moves_freely,
)
from jaxdp.solvers.undiscounted.graph import Actions, Components, Pairs, States, first_best
from jaxdp.transitions import Sparse
from jaxdp.transitions.risky import ENDED

# The cost or the bonus, in multiples of the rounding in a backup.
_MARGIN = 16
_STOP, _PATIENCE = -1, 256


@pytree
class _Side(Discounted):
    may_stop: States

    def margin(self, values: Values) -> Float[Array, ""]:
        return _MARGIN * self.slack(largest(values), largest(values))

    def stopped(self, values: Values, best: Values, policy: Actions) -> Backup:
        stops = self.may_stop & (best <= 0) | self.mdp.terminal
        return Backup(values, jnp.where(stops, 0, best), jnp.where(stops, _STOP, policy))

    def certify(self, backup: Backup) -> Bounds:
        size, residual = largest(backup.best), largest(backup.best - backup.values)
        slack = self.slack(largest(backup.values), size)
        return Bounds(0 * size, size + np.inf, size, size, residual, slack, slack, jnp.bool_(True))


@pytree
class _Lower(_Side):
    def backup(self, values: Values) -> Backup:
        best, policy = maximise(self.mdp, values, self.factor)
        return self.stopped(values, best - self.margin(values), policy)

    def following(self, backup: Backup) -> Discounted:
        reply = super().following(backup._replace(policy=backup.policy.clip(0)))
        return reply.with_model(terminal=backup.policy == _STOP)


@pytree
class _Upper(_Side):
    """A backup's policy is the pair whose row each state takes, which may be another state's.

    A pair that can stay in its loop can be tried until it gives its best outcome outside.
    """

    loops: Components

    def backup(self, values: Values) -> Backup:
        q, roots = finite_q_values(self.mdp, values, self.factor), self.loops.roots
        q = jnp.where(self.loops.internal, self._exits(values)[0].reshape(q.shape), q)
        own, actions = row_max(q + self.margin(values))
        size, pairs = len(own), jnp.arange(len(own), dtype=np.int32) * q.shape[1] + actions
        best = -take(min_by(-own, roots, size), roots)
        pairs = take(min_by(jnp.where(own == best, pairs, q.size), roots, size), roots)
        return self.stopped(values, best, pairs)

    def linearise(self, backup: Backup) -> System:
        pairs = backup.policy.clip(0, self.mdp.rewards.size - 1)
        rows = self.mdp.transition.of_pairs(pairs).at(backup.values)  # type: ignore[attr-defined]
        leaves = take(self.loops.internal.ravel(), pairs)[:, None]
        target = take(self._exits(backup.values)[1], pairs)[:, None]
        surely = (np.arange(rows.successors.shape[1]) == 0) & (target != ENDED)
        weights = jnp.where(leaves, surely, rows.probabilities)
        chain = Sparse(weights, jnp.where(leaves, target.clip(0), rows.successors), rows.shape)
        return dataclasses.replace(self.system_of(chain), terminal=backup.policy == _STOP)

    def _exits(self, values: Values) -> tuple[Float[Array, " SA"], Int[Array, " SA"]]:
        """The best outcome of each pair outside its loop, and that successor."""
        mdp, outcomes = self.mdp, Outcomes.of(self.mdp)
        successors = outcomes.successors
        exits = outcomes.possible & ~outcomes.inside(mdp, self.loops.roots)
        if mdp.transition.reach:  # type: ignore[attr-defined]
            absent = mdp.transition.absent  # type: ignore[attr-defined]
            barred = self.loops.members if absent is None else self.loops.members | absent
            best = jnp.where(barred, -np.inf, values).argmax().astype(np.int32)
            successors = successors.at[:, -1].set(best)
            exits = exits.at[:, -1].set(moves_freely(mdp) & ~barred[best])
        worth = outcomes.paid + jnp.where(successors == ENDED, 0, take(values, successors.clip(0)))
        most, column = row_max(jnp.where(exits, worth, -np.inf))
        return most, jnp.take_along_axis(successors, column[:, None], 1)[:, 0]


class _Found(NamedTuple):
    values: Float[Any, " S"]
    policy: Actions
    status: Any
    iterations: Any


def solve_robust_total(operator: Hard, settings: Settings, plan: Plan) -> Result:
    terminal: Any = operator.mdp.terminal
    terminal = np.zeros(operator.mdp.num_states, bool) if terminal is None else terminal
    operator = operator.with_model(terminal=to_device(terminal), can_end=True)
    result, resting = _find(*without_derivatives((operator, settings._replace(values=None))), plan)
    if not plan.differentiable:
        return to_device(result)
    ending = operator.with_model(terminal=resting)
    values = differentiable(plan, ending, result.values, result.policy, result.converged)
    return dataclasses.replace(result, values=values)


def _find(operator: Hard, settings: Settings, plan: Plan) -> tuple[Result, States]:
    mdp, ladder = operator.mdp, plan.method.ladder
    support, never_costs = _support(mdp)
    graph = graph_of(support)
    free = free_loops(mdp, graph.playable)
    may_stop = fetch(never_costs) | free.members
    ends, towards = graph.approach(graph.playable, graph.terminal | may_stop, or_end=True)
    refused = fetch(iteration.refusal(operator, settings))
    refused = first_that_holds((refused != 0, refused), (~ends.all(), Status.UNDEFINED_TOTAL))
    limited = settings._replace(tolerance=None)
    if settings.max_iterations is None:
        limited = limited.at_most(_PATIENCE + 2 * mdp.num_states)

    def bound(side: _Side, opening: Pairs, values: Values, method: Method) -> _Found:
        first = _begin(side, opening, values, limited, refused, method)
        return fetch(_judged(side, driver.iterate(side, first, plan._replace(method=method))))

    # Each policy after one that ends also ends.
    opening = graph.mask & (np.arange(mdp.num_actions) == towards[:, None])
    below = _Lower(mdp, operator.discount, to_device(may_stop))
    lower = bound(below, opening, xp.zeros(mdp.num_states, mdp.dtype), StrategyIteration(ladder))
    helped, loops = mdp, free
    if not mdp.transition.measure.optimistic:  # type: ignore[attr-defined]
        loops = free_loops(helped := after_reply(mdp, lower.values), graph.playable)
        unproved = (refused == 0) & (lower.status == Status.PRECISION_LIMIT.value)
        if is_traced(unproved) or unproved:
            ends = ends & ~kept_from(mdp, graph.playable, graph.terminal | may_stop | ~unproved)
            refused = first_that_holds(
                (refused != 0, refused), (~ends.all(), Status.UNDEFINED_TOTAL)
            )
    above = _Upper(helped, operator.discount, *to_device((may_stop | loops.members, loops)))
    upper = bound(above, graph.mask, lower.values, InexactPolicyIteration(ladder))

    size = xp.maximum(abs(lower.values).max(), abs(upper.values).max())
    error = abs(upper.values - lower.values).max() / 2 + 2 * unit_roundoff(mdp.dtype) * size
    error = xp.where((lower.status == 0) & (upper.status == 0), error, np.inf).astype(mdp.dtype)
    coarsest = COARSEST_TARGET * (xp.maximum(size, fetch(mdp.rounding.cancelled)) - error)
    status = first_that_holds(
        (refused != 0, refused),
        (lower.status != 0, lower.status),
        (upper.status != 0, upper.status),
        (
            ~(error <= (coarsest if settings.tolerance is None else settings.tolerance)),
            Status.PRECISION_LIMIT,
        ),
    )
    resting = lower.policy == _STOP
    staying = first_best(xp.where(free.members[:, None], free.internal, graph.mask))
    fields = {
        "values": xp.where(ends, (lower.values + upper.values) / 2, np.nan),
        "policy": xp.where(resting, staying, lower.policy),
    }
    result = Result(
        **voided((refused != 0) & (refused != Status.UNDEFINED_TOTAL.value), fields),
        error_bound=error,
        status=status,
        iterations=lower.iterations + upper.iterations,
        discount=xp.ones((), jnp.result_type(float)),
    )
    return result, resting


@compiled
def _support(mdp: Any) -> tuple[MDP, Bool[Array, ""]]:
    """A model with every move that may happen, and whether none has a cost."""
    (_, successors, paid), shape = (outcomes := Outcomes.of(mdp)), mdp.transition.shape
    possible = outcomes.possible
    ending = (possible & (successors == ENDED)).any(1).reshape(shape).astype(mdp.dtype)
    moves = Sparse((possible & (successors != ENDED)).astype(mdp.dtype), successors.clip(0), shape)
    support = MDP(moves, mdp.rewards, mdp.mask, mdp.terminal, mdp.rounding, True, ending)
    return support, jnp.all((paid >= 0) | ~possible)


@compiled_for("method")
def _begin(
    side: _Side, opening: Pairs, values: Values, settings: Settings, refused: Any, method: Method
) -> Packed[State]:
    """The first backup is of some pairs only, so it proves nothing, and a step always follows."""
    first = side.with_model(mask=opening).backup(values)
    stopping = Stopping.of(side, settings, values.dtype)._replace(refusal=jnp.asarray(refused))
    state = iteration.begin(side, first, stopping, method)
    return pack(state._replace(status=jnp.where(refused != 0, refused, UNFINISHED)))


@compiled
def _judged(side: _Side, packed: Packed[State]) -> _Found:
    state = packed.unpack()
    values, best, policy = state.backup
    proved = state.bounds.residual + 2 * state.bounds.slack <= side.margin(values)
    cut_short = (state.status == UNFINISHED) | (state.status == Status.ITERATION_LIMIT.value)
    status = first_that_holds((cut_short, state.status), (~proved, Status.PRECISION_LIMIT))
    return _Found(jnp.nan_to_num(best), policy, status, state.iterations)
