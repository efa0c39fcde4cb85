"""The actions that a result can't tell apart from the best."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdp import bellman
from jaxdp._internal.compilation import compiled
from jaxdp.model import MDP
from jaxdp.model.folding import refuse_timing
from jaxdp.solvers.result import Result
from jaxdp.solvers.schedule import Schedule, read_schedule
from jaxdp.transitions.base import follow


def best_actions(mdp: MDP | Sequence[MDP] | Schedule, result: Result) -> Bool[Array, "*batch S A"]:
    """Mark every action that the error bound can't rule out as greedy for the true values.

    A finite horizon gives [T, S, A], and takes the model as `solve_finite` did. At discount 1, some
    may loop for ever if always taken. For average reward, they keep the gain and do as well as
    the policy on its bias.

    Examples:
        >>> grid = envs.corner_grid(2)
        >>> print(jaxdp.best_actions(grid, jaxdp.solve(grid, 0.9))[1])  # north, east, south, west
        [False False  True  True]
    """
    if result.log_policy is not None:
        raise ValueError("a soft result has no best actions; its policy holds their probabilities")
    if result.risk:
        raise ValueError("best_actions does not combine with risk")
    if result.horizon is not None and result.values.ndim - result.status.ndim == 1:
        raise ValueError("best actions need the values of the next stage; solve with stages=True")
    unlabelled: Any = {"history": None, "states": None, "actions": None}
    result = lax.stop_gradient(dataclasses.replace(result, **unlabelled))
    first, schedule = (mdp, None) if isinstance(mdp, MDP) else read_schedule(mdp, _horizon(result))
    refuse_timing(first, "best_actions")
    return _best_actions(first.bare(), result, schedule)


def _horizon(result: Result) -> int:
    if result.horizon is None:
        raise TypeError("only a finite horizon has a model for each time; pass one MDP")
    return result.horizon


def even_policy(mdp: MDP | Sequence[MDP] | Schedule, result: Result) -> Float[Array, "*batch S A"]:
    """The policy that splits its probability evenly among `best_actions`.

    Examples:
        >>> grid = envs.corner_grid(2)
        >>> print(jaxdp.even_policy(grid, jaxdp.solve(grid, 0.9))[1])
        [0.  0.  0.5 0.5]
    """
    best = best_actions(mdp, result).astype(result.values.dtype)
    return best / best.sum(-1, keepdims=True)


@compiled
def _best_actions(mdp: MDP, result: Result, schedule: Schedule | None) -> Array:
    if batch := result.status.shape:
        model_axis = 0 if len(mdp.batch_shape) == len(batch) else None
        if model_axis == 0 and mdp.batch_shape[0] != batch[0]:
            mdp, model_axis = jax.tree.map(lambda leaf: leaf[0], mdp), None
        return jax.vmap(_best_actions, (model_axis, 0, None))(mdp, result, schedule)

    def close(model: MDP, values: Float[Array, " S"], policy: Array | None = None) -> Array:
        q = bellman.q_values(model, values, result.discount)
        top = q.max(1, keepdims=True) if policy is None else follow(q, jnp.maximum(policy, 0))
        slack = model.rounding.slack(_largest(values), _largest(top))
        return model.mask & (q >= top - 2 * (result.discount * result.error_bound + slack))

    def close_at(time: Array) -> Array:
        model = mdp if schedule is None else schedule(time)
        # A state that is terminal now may be worth something at the next time.
        found = close(dataclasses.replace(model, terminal=None), result.values[time + 1])
        ended = model.terminal
        return found if ended is None else jnp.where(ended[:, None], model.mask, found)

    if result.horizon is not None:
        return lax.map(close_at, jnp.arange(result.horizon))
    if result.gain is not None:
        unpaid = dataclasses.replace(mdp.stored(), rewards=jnp.zeros_like(mdp.rewards))
        return close(unpaid, result.gain, result.policy) & close(mdp, result.values, result.policy)
    return close(mdp, result.values)


def _largest(values: Float[Array, "..."]) -> Float[Array, ""]:
    return jnp.where(jnp.isinf(values), 0, abs(values)).max()
