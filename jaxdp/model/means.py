"""Reduce each pair's events to one number."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import row_sum
from jaxdp._internal.backends import numpy_or_jit, stop_gradient
from jaxdp._internal.faults import Faults
from jaxdp.model.rounding import mean_reward
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.program import Program


def mean_of(
    chances: Float[Array, " E"], paid: Float[Array, " #E"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """A pair's mean reward if the episode goes on, and how much cancels in it."""
    if len(paid) == 1:
        return paid[0], jnp.zeros((), paid.dtype)
    weights = chances.astype(paid.dtype)
    total = stop_gradient(row_sum(weights))
    weights /= jnp.where(total > 0, total, 1)
    # An event that never happens may pay anything. A finite reward stays, for derivatives.
    mean, cancelled = mean_reward(weights, jnp.where((weights > 0) | jnp.isfinite(paid), paid, 0))
    return jnp.where(jnp.all(paid == -jnp.inf), -jnp.inf, mean), cancelled


@numpy_or_jit
def mean_rewards(
    chances: Program, rewards: Program, pairs: Int[Array, "S A"]
) -> tuple[Float[Array, "S A"], Float[Array, "S A"]]:
    return map_blocks(
        lambda pair: mean_of(chances(pair), rewards(pair)), pairs, rewards.output.size
    )


@numpy_or_jit
def first_rewards(
    chances: Program, rewards: Program, pairs: Int[Array, "S A"]
) -> tuple[Float[Array, "S A"], Float[Array, "S A"]]:
    """The same, where all events pay alike."""
    return map_blocks(lambda pair: mean_of(chances(pair), rewards(pair)[:1]), pairs, 1)


@numpy_or_jit
def worst_faults(program: Program, pairs: Int[Array, "S A"]) -> Faults:
    return map_blocks(lambda pair: program(pair).max(), pairs, program.output.size)
