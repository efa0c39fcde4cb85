"""Head for a goal whose value is lost in the error bound.

A state is flat if its value can't be told from that of earning its present reward for ever. Let w
be that number in flat states, and the lower bound on the values in the others. If w ≤ T w, any
action with Q ≥ w earns at least w, so among those a flat state may take the one that leads soonest
to a state whose future is better than its present.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdp._internal import varying
from jaxdp._internal.arrays import extremes, fused_reduce, row_max
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import when
from jaxdp.operators import Hard
from jaxdp.operators.base import STATE_TARGET, Backup, Values
from jaxdp.operators.q_values import finite_q_values, zero_terminal
from jaxdp.solvers.result import Result
from jaxdp.solvers.settings import Settings
from jaxdp.solvers.small_values import FAR_SMALLER
lazy from jaxdp.solvers.undiscounted.adjacency import graph_of

# A danger makes w too high near it. Each backup mends that one step further away.
_MOST_BACKUPS = 256


class _Levels(NamedTuple):
    floor: Values  # w
    flat: Bool[Array, " S"]
    rising: Bool[Array, " S"]
    error: Values | Float[Array, ""]
    slack: Values | Float[Array, ""]

    @classmethod
    def of(cls, operator: Hard, settings: Settings, result: Result) -> _Levels:
        values = result.values
        _, size, least, _ = extremes(abs(values), operator.scales(_as_backup(result), values))
        error, slack = result.error_bound, operator.slack(size, size)
        if settings.tolerance is None:
            # Small values are far more accurate than the bound on all of them.
            scale = jnp.maximum(abs(values), least)
            share = jnp.minimum(scale / (FAR_SMALLER * size), 1)
            error, slack = jnp.clip(STATE_TARGET * scale, share * error, error), share * slack
        for_ever, flat = _flat(operator, result, error)
        rising = _live(operator, result) & (values - error > for_ever)
        floor = zero_terminal(operator.mdp.terminal, jnp.where(flat, for_ever, values - error))
        return cls(floor, flat, rising, error, slack)


def _as_backup(result: Result) -> Backup:
    return Backup(result.values, result.values, jnp.maximum(result.policy, 0))


def _live(operator: Hard, result: Result) -> Bool[Array, "..."]:
    terminal, solved = operator.mdp.terminal, result.converged & (operator.gap > 0)
    return solved if terminal is None else solved & ~terminal


def _flat(operator: Hard, result: Result, error: Array) -> tuple[Values, Bool[Array, " S"]]:
    for_ever = operator.earnings(_as_backup(result)) / operator.gap
    return for_ever, _live(operator, result) & (abs(result.values - for_ever) <= error)


def may_be_lost(operator: Hard, settings: Settings, result: Result) -> Bool[Array, ""]:
    """Whether a flat state borders on better ones, as a trap or a walled-off room does not."""
    some = _any_flat(operator, result)
    return when(some, lambda: _borders(operator, settings, result), some)


@compiled
def _any_flat(operator: Hard, result: Result) -> Bool[Array, ""]:
    return fused_reduce((jnp.logical_or, _flat(operator, result, result.error_bound)[1], False))[0]


@compiled
def _borders(operator: Hard, settings: Settings, result: Result) -> Bool[Array, ""]:
    floor, flat, rising, error, slack = _Levels.of(operator, settings, result)
    best = operator.backup(floor + 8 * error * rising).best
    return fused_reduce((jnp.logical_or, flat & (best > floor + slack), False))[0]


def break_ties_towards_goals(operator: Hard, settings: Settings, result: Result) -> Result:
    tied, greedy, rising, error = fetch(_ties(operator, settings, result))
    reached, towards = graph_of(operator.mdp).approach(tied, rising)
    policy, before = fetch((result.policy, result.error_bound))
    sound = error < (np.inf if settings.tolerance is None else settings.tolerance)
    policy = xp.where(sound, xp.where(reached & ~rising, towards, greedy), policy)
    changes = {"policy": policy, "error_bound": xp.where(sound, error, before)}
    return dataclasses.replace(result, **to_device(changes))


@compiled
def _ties(operator: Hard, settings: Settings, result: Result) -> tuple[Array, ...]:
    """The pairs that earn w, a policy that does, the goal, and the bound if they are used."""
    floor, flat, rising, _, slack = _Levels.of(operator, settings, result)

    def lower(state: tuple) -> tuple:
        floor, _, backups = state
        q = finite_q_values(operator.mdp, floor, operator.factor)
        falls = (best := row_max(q)[0]) < floor - slack
        (more,) = fused_reduce((jnp.logical_or, falls, False))
        going = more & (backups < _MOST_BACKUPS)
        return jnp.where(falls & going, best, floor), q, jnp.where(going, backups + 1, -1)

    first = floor, operator.mdp.rewards, 0
    floor, q, _ = varying.while_loop(lambda state: state[2] >= 0, lower, first)
    best, greedy = row_max(q)
    # A policy earns w, less what it falls short in each step, rounding included.
    short = jnp.maximum(floor - best, slack) + slack
    _, short, _, below = extremes(short, result.values - result.error_bound - floor)
    error = result.error_bound + (short / operator.gap + jnp.maximum(below, 0)) / 2
    return flat[:, None] & (q >= (floor - slack)[:, None]), greedy, rising, error
