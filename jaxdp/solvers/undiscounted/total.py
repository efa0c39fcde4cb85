"""Total reward where play need not end: free loops, dead ends and loops that pay.

The graph settles which states are worth ±inf and merges the loops that are free. What is left is
a model in which lingering costs, which the ordinary solve certifies.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdp._internal.arrays import row_any
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp._internal.batching import batched_for
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import when
from jaxdp.model import MDP
from jaxdp.operators import Hard
from jaxdp.solvers.calls import QUICK_ITERATIONS
from jaxdp.solvers.driver import Plan
from jaxdp.solvers.fixed_point import fall_back, find, fixed_point, without_derivatives
from jaxdp.solvers.guard import first_that_holds
from jaxdp.solvers.implicit import differentiable
from jaxdp.solvers.inexact import InexactPolicyIteration
from jaxdp.solvers.result import UNFINISHED, Result, Status
from jaxdp.solvers.settings import MAX_ITERATIONS, Settings
from jaxdp.solvers.undiscounted.graph import Actions, Components, Graph, Pairs, States, first_best
lazy from jaxdp.solvers.undiscounted import plateaus
lazy from jaxdp.solvers.undiscounted.adjacency import graph_of
lazy from jaxdp.solvers.undiscounted.collapse import collapse
lazy from jaxdp.solvers.undiscounted.gains import component_gains


class _Loops(NamedTuple):
    paying: States  # in an end component with a positive gain
    level: States  # in one that has gains and losses, which may cancel
    policy: Actions
    status: Int[Any, ""]


def solve_ending(operator: Hard, settings: Settings, plan: Plan) -> Result:
    """Try the ordinary solve, and analyse the graph only if that can't certify a discount of 1."""
    patience = xp.where(operator.discount == 1, _patience(operator.mdp, plan), np.inf)
    first = fixed_point(operator, settings.at_most(patience), plan)
    limit = MAX_ITERATIONS if settings.max_iterations is None else settings.max_iterations
    status = fetch(first.status)
    cut_short = (status == Status.ITERATION_LIMIT.value) & (patience < limit)
    missed = (status == Status.NEEDS_PLAIN_DISCOUNT.value) | (
        status == Status.PRECISION_LIMIT.value
    )
    hard = cut_short | (operator.discount == 1) & (missed | _is_coarse(operator.mdp, first))
    return fall_back(first, hard, lambda: solve_total(operator.mdp, settings, plan), plan)


def solve_absorbing(operator: Hard, settings: Settings, plan: Plan) -> Result:
    """The same, for a model that ends as matrices do: in states that absorb for nothing."""
    absorbing, allowed = _absorbing(without_derivatives(operator.mdp))
    patience = xp.where(fetch(absorbing).any(), _patience(operator.mdp, plan), 1)
    ending = operator.with_model(terminal=absorbing, can_end=True)
    first = fixed_point(ending, settings.at_most(patience), plan)
    status, policy, absorbing, allowed = fetch((first.status, first.policy, absorbing, allowed))
    policy = xp.where(absorbing & (status == 0), allowed, policy)
    first = dataclasses.replace(first, policy=to_device(policy))
    misses = Status.ITERATION_LIMIT, Status.PRECISION_LIMIT, Status.NEEDS_PLAIN_DISCOUNT
    hard = (status == np.array(misses)).any() | _is_coarse(operator.mdp, first)
    return fall_back(first, hard, lambda: solve_total(operator.mdp, settings, plan), plan)


def _is_coarse(mdp: MDP, result: Result) -> Bool[Any, ""]:
    numbers = without_derivatives((result.values, result.error_bound, result.status))
    return plateaus.is_coarse(mdp, *fetch(numbers))


def _patience(mdp: MDP, plan: Plan) -> int:
    # On a grid, the iterations grow with the side.
    iterations = max(QUICK_ITERATIONS, math.isqrt(mdp.num_states))
    return iterations if isinstance(plan.method, InexactPolicyIteration) else 100 * iterations


@compiled
def _absorbing(mdp: MDP) -> tuple[States, Actions]:
    """The states where every allowed action stays put and pays 0, and one allowed action."""
    graph = Graph(mdp)
    idle = graph.stays(graph.states) & (mdp.rewards == 0)
    return (idle | ~mdp.mask).all(1), first_best(mdp.mask)


def solve_total(mdp: MDP, settings: Settings, plan: Plan) -> Result:
    fixed = without_derivatives((mdp, settings._replace(values=None)))
    result, resting = batched_for(mdp.transition.work, functools.partial(_find, plan=plan))(*fixed)
    if not plan.differentiable:
        return to_device(result)
    # Play from the other states ends or comes to rest, so their derivatives are the usual ones.
    finite = jnp.isfinite(result.values)
    ending = Hard(mdp, np.float64(1)).with_model(terminal=resting | ~finite, can_end=True)
    arguments = jnp.where(finite, result.values, 0), result.policy, result.converged
    values = differentiable(plan, ending, *arguments)
    return dataclasses.replace(result, values=jnp.where(finite, values, result.values))


def _find(mdp: MDP, settings: Settings, plan: Plan) -> tuple[Result, States]:
    graph, rewards = graph_of(mdp), fetch(mdp.rewards)
    endless = graph.endless(graph.playable)
    free = graph.end_components(endless & (rewards == 0))
    loops = _judge_loops(mdp, graph, endless, settings.max_iterations, plan)

    safe = graph.safe_pairs(graph.terminal | free.members | loops.paying)
    doomed = ~row_any(safe) & ~graph.terminal
    unbounded, towards_pay = graph.approach(safe, loops.paying)
    # Such a state can win without limit only by risking a loss without limit, or swings for ever.
    undefined, _ = graph.approach(graph.playable, loops.paying | (loops.level & doomed))
    undefined = undefined & ~unbounded

    finite = ~(doomed | unbounded)
    free = Components(free.roots, free.internal & finite[:, None])
    proving = plan._replace(unproven=Status.PRECISION_LIMIT)

    def solve(
        sets: Components, paid: Float[Any, "S A"], stops: Float[Any, " S"], expected: Float[Any, ""]
    ) -> plateaus.Found:
        limited = settings.at_most(2 * xp.maximum(expected, _patience(mdp, plan)))
        collapsed = collapse(mdp, paid, sets, safe & finite[:, None], stops)
        merged = fetch(find(Hard(collapsed.mdp, np.float64(1)), limited, proving))
        policy = xp.maximum(merged.policy, 0)
        return plateaus.Found(
            collapsed.values(merged.values),
            *collapsed.policy(graph, policy, first_best(free.internal)),
            merged.error_bound,
            merged.status,
            merged.iterations,
        )

    found = plateaus.solve_or_bracket(solve, mdp, graph, free, finite & ~graph.terminal, settings)
    uncertified = (found.status == Status.PRECISION_LIMIT.value) & xp.isinf(found.error)
    undefined |= uncertified & loops.level & ~unbounded
    status = first_that_holds(
        (found.status == UNFINISHED, UNFINISHED),
        (loops.status != 0, loops.status),
        (undefined.any(), Status.UNDEFINED_TOTAL),
        (np.True_, found.status),
    )
    # NaN is kept for the states to blame; a bound of inf speaks for the rest.
    values = xp.where(uncertified & xp.isnan(found.values), 0, found.values)
    values = xp.where(unbounded, np.inf, xp.where(doomed, -np.inf, values))
    policy = xp.where(unbounded, xp.where(loops.paying, loops.policy, towards_pay), found.policy)
    policy = xp.where(doomed, first_best(graph.mask), policy)
    result = Result(
        values=xp.where(undefined, np.nan, values),
        policy=xp.where(undefined | uncertified | xp.isnan(values), -1, policy),
        error_bound=xp.where(undefined.any() | (loops.status != 0), np.inf, found.error),
        status=status,
        iterations=found.iterations,
        discount=xp.ones((), jnp.result_type(float)),
    )
    return result, graph.terminal | found.stays


def _judge_loops(mdp: MDP, graph: Graph, endless: Pairs, limit: Any, plan: Plan) -> _Loops:
    """Only an end component with a reward above 0 can pay, so most models need no more."""
    rewards, rounding = fetch((mdp.rewards, mdp.rounding))
    earning = endless & (rewards > -2 * rounding.rewards * rounding.cancelled) & (rewards != 0)

    def judge() -> _Loops:
        every = graph.end_components(endless)
        suspect = every.anywhere(row_any(every.internal & earning))
        suspects = every._replace(internal=every.internal & suspect[:, None])
        gains = component_gains(mdp, suspects, limit, plan)
        paying = suspect & (gains.gain > gains.error)
        return _Loops(
            paying, suspect & (abs(gains.gain) <= gains.error), gains.policy, gains.status
        )

    nowhere = graph.states < 0
    return when(earning.any(), judge, _Loops(nowhere, nowhere, 0 * graph.states, np.int32(0)))
