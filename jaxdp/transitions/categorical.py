"""Turn a uniform number into an index, in proportion to weights and never one of weight 0."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import pytree, row_sum, take

# Uniform in [0, 1).
type Chance = Float[Array, ""]

# A row of up to this many weights is read as fast as it is searched.
NARROW = 16


@pytree
class Categorical:
    """Rows of weights that serve many draws, as running totals: for a wide row, of its blocks."""

    totals: Float[Array, "N B"]
    wide: Float[Array, "N K"] | None = None

    @classmethod
    def of(cls, weights: Float[Array, "... K"]) -> Categorical:
        weights = weights.reshape(-1, weights.shape[-1])
        wide = weights if weights.shape[1] > NARROW**2 else None
        if wide is not None:
            rows, blocks = jnp.indices((len(wide), -(-wide.shape[1] // NARROW)), np.int32)
            weights = row_sum(_block(wide, rows[..., None], blocks[..., None]).astype(float))
        totals = jnp.cumsum(weights, 1, float)
        if totals.dtype == jnp.float64:
            return cls(totals, wide)
        # Summed in blocks, a weight of 0 could get a rounding's worth of probability.
        return cls(lax.cummax(jnp.where(weights > 0, totals, 0), 1), wide)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.totals if self.wide is None else self.wide).shape

    def draw(self, chance: Chance, row: Int[Array, ""] | int = 0) -> Int[Array, ""]:
        totals, count = self.totals.ravel(), self.totals.shape[1]
        place = first = jnp.asarray(row, jnp.int32 if totals.size < 2**31 else int) * count
        threshold = _below_one(chance) * take(totals, first + count - 1)
        while half := count // 2:
            place += jnp.where(take(totals, place + half - 1) <= threshold, half, 0)
            count -= half
        found = (place - first).astype(jnp.int32)
        if self.wide is None:
            return found
        before = jnp.where(found > 0, take(totals, jnp.maximum(place - 1, 0)), 0)
        within = (threshold - before) / (take(totals, place) - before)
        # XLA would otherwise repeat the search for each weight.
        within, found = lax.optimization_barrier((within, found))
        return NARROW * found + draw(
            within, lax.optimization_barrier(_block(self.wide, row, found))
        )


def _block(weights: Float[Array, "N K"], row: Any, block: Any) -> Float[Array, "... W"]:
    columns, last = NARROW * block + lax.iota(np.int32, NARROW), weights.shape[1] - 1
    found = weights.at[row, jnp.minimum(columns, last)]
    return jnp.where(
        columns <= last, found.get(mode="promise_in_bounds", wrap_negative_indices=False), 0
    )


@pytree
class RaggedCategorical:
    """Like `Categorical`, for rows of any lengths that follow each other in one list."""

    totals: Float[Array, " T"]
    ends: Int[Array, " N+1"]

    @classmethod
    def of(
        cls, weights: Float[Array, " T"], rows: Int[Array, " T"], num_rows: int
    ) -> RaggedCategorical:
        # One total over all rows would round the later ones away.
        def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.where(left[1] == right[1], left[0], 0) + right[0], right[1]

        ends = jnp.cumsum(jnp.bincount(rows + 1, length=num_rows + 1))
        return cls(lax.associative_scan(add, (weights.astype(float), rows))[0], ends)

    def sums(self) -> Float[Array, " N"]:
        return jnp.where(jnp.diff(self.ends) > 0, self.totals[self.ends[1:] - 1], 0)

    def draw(self, chance: Chance, row: Int[Array, ""]) -> Int[Array, ""]:
        """A place in the whole list."""
        first, last = self.ends[row], self.ends[row + 1] - 1
        threshold = _below_one(chance) * self.totals[last]

        def halve(span: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (span[0] + span[1]) // 2
            later = self.totals[middle] <= threshold
            return jnp.where(later, middle + 1, span[0]), jnp.where(later, span[1], middle)

        return varying.while_loop(lambda span: span[0] < span[1], halve, (first, last))[0]


def draw(chance: Chance, weights: Float[Array, "..."]) -> Int[Array, ""]:
    """A flat index into weights that serve only once."""
    if weights.size > NARROW:
        return Categorical.of(weights.ravel()).draw(chance)
    *totals, whole = itertools.accumulate(weights.ravel().astype(float))
    threshold = _below_one(chance) * whole
    return sum(((total <= threshold) & (total < whole) for total in totals), jnp.int32(0))


def _below_one(chance: Chance) -> Chance:
    return jnp.minimum(chance, 1 - jnp.finfo(jnp.result_type(chance)).eps)
