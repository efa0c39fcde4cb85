"""Total reward where actions tie, and some of them would take too long to end for any bound.

The chance of reaching a target is like that: in a slippery corridor, even walking away gets there
in the end. So the optimum is bracketed. With a tiny cost on each step, no policy that lingers is
best, and the values are a lower bound. With free moves among states of the same value, none has to
linger, and they are an upper bound. That solve is for the advantages, whose far smaller rounding
tells near ties apart.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import min_by, sum_by, take
from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import repeat, when
from jaxdp.model import MDP
from jaxdp.operators.base import COARSEST_TARGET, STATE_TARGET
from jaxdp.solvers.result import UNFINISHED, Status
from jaxdp.solvers.settings import Settings
from jaxdp.solvers.undiscounted.graph import Actions, Components, Graph, States

# The cost of a step outweighs the bonus of the bound, in multiples of the rounding in a backup.
_COST = 128
_OVERCHARGE = 1024
# The gaps within which values count as the same, in the same unit: for the lower bound's values,
# for those that this gives, and for the lower bound's again, whose costs may have tilted a plateau.
_GAPS = 0, 4, 4096 * _COST
_PLAIN, _LOWER, _NARROW, _DONE = 0, 1, 3, 5


class Found(NamedTuple):
    values: Float[Any, " S"]
    policy: Actions
    stays: States
    error: Float[Any, ""]
    status: Int[Any, ""]
    iterations: Int[Any, ""]


# From the sets to merge, the rewards, what stopping in each set pays, and the iterations to expect.
type Solver = Callable[[Components, Float[Any, "S A"], Float[Any, " S"], Float[Any, ""]], Found]


def is_coarse(mdp: MDP, values: Array, error: Array, status: Array) -> Bool[Any, ""]:
    """Whether a solve converged with a bound that ties may have widened."""
    wide = (status == 0) & (error > STATE_TARGET * abs(values).max())
    return when(wide, lambda: may_tie(mdp), wide)


def may_tie(mdp: MDP) -> Bool[Any, ""]:
    # In float32 the costs would add up to more than they could gain.
    live = np.True_ if mdp.terminal is None else ~fetch(mdp.terminal)[:, None]
    free = xp.any(fetch(mdp.mask) & (fetch(mdp.rewards) == 0) & live)
    return free & (mdp.num_actions > 1) & (mdp.dtype == np.float64)


def solve_or_bracket(
    solve: Solver, mdp: MDP, graph: Graph, free: Components, playing: States, settings: Settings
) -> Found:
    """The solves run in one loop, so that a trace holds only one."""
    zeros = np.zeros(mdp.num_states, mdp.dtype)
    rewards, rounding = fetch((mdp.rewards, mdp.rounding))

    ties = may_tie(mdp) & (settings.max_iterations is None)

    def from_above(values: Array, gap: Array) -> tuple:
        sets = _plateaus(mdp, graph, playing, values, gap)
        stops = xp.where(free.members, xp.maximum(values, 0), values)
        stops = -take(min_by(-stops, sets.roots, len(stops)), sets.roots)
        if not mdp.transition.stores_rows:
            return zeros, (sets, rewards, stops)
        base = take(values, sets.roots)
        return base, (sets, fetch(_advantages(mdp, base)), stops - base)

    def advance(state: tuple[Array, Found, Found, Array]) -> tuple[Array, Found, Found, Array]:
        stage, best, lower, latest = state
        size = xp.nan_to_num(abs(best.values).max(), nan=0, posinf=0)
        slack = fetch(rounding.slack(size, size))
        base, problem = when(
            stage > _LOWER,
            lambda: from_above(
                xp.where(stage == _NARROW, latest, lower.values),
                slack * take(np.array(_GAPS, mdp.dtype), xp.clip(stage - _LOWER - 1, 0, 2)),
            ),
            (zeros, (free, rewards - xp.where(stage == _LOWER, _COST * slack, 0), zeros)),
        )
        # Ties may stall any solve but the lower one, which shows how long the others should take.
        found = solve(*problem, xp.where((stage != _LOWER) & ties, lower.iterations, np.inf))
        found = found._replace(values=found.values + base)

        cut_short = (best.status == Status.ITERATION_LIMIT.value) & (lower.iterations == 0)
        too_soon = cut_short & (2 * found.iterations > best.iterations)
        # A solve that was cut short may leave huge values, which make the costs far too high.
        overcharged = xp.isinf(best.error) & (size > _OVERCHARGE * abs(found.values).max())
        back = xp.where(too_soon, _PLAIN, xp.where(overcharged, _LOWER, stage + 1))
        following = xp.where((stage == _LOWER) & (found.status == 0), back, stage + 1)

        both, stopped = _bracket(best, lower, found, settings), found.status == UNFINISHED
        best = _choose((stage > _LOWER) & (both.error < best.error), both, best)
        best = _choose((stage == _PLAIN) | stopped, found, best)
        lower = _choose(stage == _LOWER, found, lower)
        # Without a bound, these are the values to show.
        unproven = lower._replace(error=best.error, status=np.int32(Status.PRECISION_LIMIT))
        shown = (stage == _LOWER) & (lower.status == 0) & xp.isinf(best.error)
        best = _choose(shown, unproven, best)
        missed = best.status == Status.PRECISION_LIMIT.value
        missed |= (best.status == Status.ITERATION_LIMIT.value) & ties
        missed |= is_coarse(mdp, best.values, best.error, best.status)
        stage = xp.where(missed & xp.isfinite(lower.error), following, _DONE)
        return stage, best, lower, xp.nan_to_num(found.values)

    blank = Found(zeros, 0 * graph.states, graph.states < 0, zeros[0], np.int32(0), np.int32(0))
    first: Any = np.int32(_PLAIN), blank, blank, zeros
    return repeat(lambda state: state[0] < _DONE, advance, first)[1]


@compiled
def _advantages(mdp: MDP, values: Float[Any, " S"]) -> Float[Array, "S A"]:
    """At least Q - v, as a sum of differences, which hardly round where values are level."""
    weights, rows, successors = mdp.transition.entries()
    rises = weights * (take(values, successors) - take(values, rows // mdp.num_actions))
    total, size = (
        sum_by(x, rows, mdp.rewards.size).reshape(mdp.rewards.shape) for x in (rises, abs(rises))
    )
    ending = 0 if mdp.termination is None else mdp.termination * values[:, None]
    paid = jnp.where(mdp.rewards == 0, 0, abs(mdp.rewards) + 2 * mdp.rounding.cancelled)
    error = (2 * mdp.rounding.rows + mdp.rounding.rewards) * (size + abs(ending) + paid)
    return mdp.rewards + total - ending + error


def _plateaus(mdp: MDP, graph: Graph, playing: States, values: Array, gap: Array) -> Components:
    """The runs of values with no wider gaps."""
    order = xp.argsort(xp.where(playing, values, np.inf))
    breaks = (xp.diff(take(values, order)) > gap) | ~take(playing, order)[1:]
    labels = take(xp.append(0, xp.cumsum(breaks)), xp.argsort(order)).astype(np.int32)
    roots = take(min_by(graph.states, labels, len(labels)), labels)
    level = graph.playable & playing[:, None] & (fetch(mdp.rewards) == 0) & ~graph.may_end
    return Components(roots, level & graph.stays(roots))


def _bracket(best: Found, lower: Found, upper: Found, settings: Settings) -> Found:
    error = abs(upper.values - lower.values).max() + lower.error + upper.error
    coarsest = COARSEST_TARGET * (abs(upper.values).max() - error)
    met = error <= (coarsest if settings.tolerance is None else settings.tolerance)
    status = xp.where(met, 0, Status.PRECISION_LIMIT.value).astype(np.int32)
    iterations = best.iterations + upper.iterations
    return lower._replace(values=upper.values, error=error, status=status, iterations=iterations)


def _choose(condition: Bool[Any, ""], first: Found, second: Found) -> Found:
    return jax.tree.map(lambda x, y: xp.where(condition, x, y), first, second)
