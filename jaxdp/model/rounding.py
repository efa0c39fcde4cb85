"""What a model knows about the rounding in its own numbers, for the error bound to count."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdp._internal.arrays import row_sum, unit_roundoff
from jaxdp._internal.backends import stop_gradient, xp


class Rounding(NamedTuple):
    # The error of an expectation, relative to the largest |value|. NaN marks an invalid model.
    rows: Float[Array, ""]
    # The error of a reward that is a mean, relative to its size plus twice `cancelled`.
    rewards: Float[Array, ""]
    # The most that cancelled between gains and losses in any such mean.
    cancelled: Float[Array, ""]

    def slack(self, values: Float[Array, "*#S"], best: Float[Array, "*#S"]) -> Float[Array, "*S"]:
        """Bound the error in a Bellman residual, given the largest |value| before and after.

        Only rewards of size up to their sum can matter, so huge penalties cost nothing.
        """
        size = values + best
        slack = (
            self.rows * values
            + self.rewards * (size + 2 * self.cancelled)
            + 3 * unit_roundoff(size.dtype) * size
        )
        # XLA flushes denormals to zero.
        smallest = jnp.finfo(size.dtype).tiny / unit_roundoff(size.dtype)
        return slack + jnp.where(size > 0, smallest * (self.rows + self.rewards), 0)


def sum_error(terms: Array | int, dtype: jnp.dtype) -> Float[Array, ""]:
    """The relative error of a sum weighted by probabilities that were themselves rescaled."""
    return xp.asarray((2 * terms + 4) * unit_roundoff(dtype), dtype)


def mean_reward(
    weights: Float[Array, "... K"], rewards: Float[Array, "... K"]
) -> tuple[Float[Array, "..."], Float[Array, ""]]:
    """Weighted sums of rewards, and the most that cancels in any of them."""
    terms = weights * rewards
    fixed = stop_gradient(terms)
    cancelled = xp.minimum(row_sum(xp.maximum(fixed, 0)), row_sum(xp.maximum(-fixed, 0)))
    return row_sum(terms), cancelled.max()
