"""Measures of risk, and of doubt about the model, for a solver's `risk=`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import take
from jaxdp._internal.compilation import compiled
from jaxdp.model import MDP, inputs
from jaxdp.model.folding import folded
from jaxdp.model.rounding import mean_reward, sum_error
from jaxdp.model.validation import invalid_if
from jaxdp.operators.measures import L1, CVaR, Entropic, Intervals, PowerMean
from jaxdp.operators.q_values import zero_terminal
from jaxdp.operators.risk import with_risk
from jaxdp.transitions import Sparse
from jaxdp.transitions.risky import ENDED

__all__ = ["L1", "CVaR", "Entropic", "Intervals", "PowerMean", "chosen_model"]


def chosen_model(mdp: MDP, risk: Any, result: Any) -> MDP | list[MDP]:
    """The probabilities that nature picks against a result's values, as a model to simulate.

    They are the measure's derivatives in the outcomes, scaled to sum to 1. For `L1`, `Intervals`
    and `CVaR`, the result's policy earns its values there. A finite horizon gives a list of stages.

    Examples:
        >>> forest, doubt = envs.forest_management(), jaxdp.risk.L1(0.2)
        >>> result = jaxdp.solve(forest, 0.9, risk=doubt)
        >>> worst = jaxdp.risk.chosen_model(forest, doubt, result)
        >>> print(jaxdp.q_values(worst, [1.0, 0.0, 0.0], 1.0)[0, 0].round(2))  # fires double
        0.2
    """
    if mdp.batch_shape or result.status.ndim:
        raise ValueError("chosen_model takes one model and one result; use jax.vmap over a batch")
    if result.horizon is not None and result.values.ndim == 1:
        raise ValueError("nature's choice needs the next stage's values; solve with stages=True")
    risky = folded(with_risk(mdp := mdp.stored(), risk), result.discount)[0]
    if result.horizon is None:
        return _model(mdp, risky, result.values)
    return [_model(mdp, risky, values) for values in result.values[1:]]


def _model(mdp: MDP, risky: Any, values: Float[Array, " S"]) -> MDP:
    weights, successors, paid, (rewards, cancelled) = _choice(risky, values)
    shape, ended = mdp.transition.shape, successors == ENDED
    transition = Sparse(jnp.where(ended, 0, weights), successors.clip(0), shape)
    averaging = sum_error(weights.shape[1], mdp.dtype), cancelled
    parts = inputs.Parts(transition, rewards.reshape(shape), averaging=averaging)
    options: Any = {x: getattr(mdp, x) for x in ("mask", "terminal", "start", "states", "actions")}
    if mdp.termination is not None:
        options["termination"] = jnp.where(ended, weights, 0).sum(1).reshape(shape)
    built = MDP._build(parts, options)
    rounding = invalid_if(jnp.isnan(risky.rounding.rows), built.rounding)
    built = dataclasses.replace(built, rounding=rounding, costs=mdp.costs)
    if risky.transition.bonuses is None:
        return built
    return built.with_outcomes(_outcomes, paid, weights, successors, np.int32(shape[1]))


@compiled
def _choice(mdp: Any, values: Float[Array, " S"]) -> tuple:
    weights, successors = mdp.transition.weights(zero_terminal(mdp.terminal, values))
    weights = jnp.maximum(weights, 0)
    totals = weights.sum(1, keepdims=True)
    # A power mean of 0 has no derivative, and there nature leaves the row alone.
    if not mdp.transition.reach:
        weights = jnp.where(totals > 0, weights, mdp.transition.support().probabilities)
    weights /= jnp.maximum(weights.sum(1, keepdims=True), jnp.finfo(mdp.dtype).tiny)
    bonuses = mdp.transition.bonuses
    paid = mdp.rewards.reshape(-1, 1) + (0 if bonuses is None else bonuses)
    means = (mdp.rewards, mdp.rounding.cancelled) if bonuses is None else mean_reward(weights, paid)
    return weights, successors, paid, means


def _outcomes(
    paid: Array, weights: Array, successors: Array, count: Array, *step: Int[Array, ""]
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    paid, weights, successors = jax.tree.map(
        lambda x: take(x, step[0] * count + step[1]), (paid, weights, successors)
    )
    return paid, jnp.where(successors == step[2], weights, 0)
