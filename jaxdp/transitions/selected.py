"""Some rows of a sparse model, read where they lie."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import fused_reduce, pytree, take
from jaxdp.transitions.base import Transition

# From this width, a jump to each row costs less than the page faults of copying them together.
WIDE = 512


@pytree
class Selected(Transition):
    probabilities: Float[Array, "R K"]
    successors: Int[Array, "R K"]
    rows: Int[Array, " N"]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), 1

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "N 1"]:
        # XLA would otherwise copy the rows once, before a loop.
        rows, values = lax.optimization_barrier((self.rows, values))
        reached = take(values, take(self.successors, rows))
        terms = take(self.probabilities, rows) * reached
        return fused_reduce((jnp.add, terms, 0), axes=(1,))[0][:, None]
