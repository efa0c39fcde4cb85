"""The entries of a sparse model that do not fit in their rows."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import first_true, pytree, row_sum, static, sum_by, take
from jaxdp._internal.backends import xp
from jaxdp._internal.control import when

# A tail with fewer entries is read as fast as it is sorted.
_WORTH_SORTING = 2**15


@pytree
class Tail:
    """Blocks of entries, padded with zeros and sorted by row."""

    probabilities: Float[Array, "T W"]
    rows: Int[Array, " T"]
    successors: Int[Array, "T W"]
    # Whether the blocks past the first `usual` hold anything. None if they must always be read.
    spills: Bool[Array, ""] | None = None
    usual: int | None = static(default=None)
    deepest: int = static(default=0)  # at least the most blocks in one row, of a whole model

    @property
    def work(self) -> int:
        return (self.usual or self.rows.size) * (4 * self.successors.shape[-1] + 8)

    def totals(self, term: Callable[[Array, Array], Array], size: int) -> Float[Array, " N"]:
        """Sum `term(probabilities, successors)` over each of `size` rows."""

        def over(blocks: slice) -> Float[Array, " N"]:
            terms = row_sum(term(self.probabilities[blocks], self.successors[blocks]))
            return sum_by(terms, self.rows[blocks], size)

        totals = over(slice(self.usual))
        if self.spills is None:
            return totals
        return when(self.spills, lambda: totals + over(slice(self.usual, None)), totals)

    def by_row(self, size: int) -> list[Array]:
        """The probabilities and the successors, each with a row for each of `size`."""
        ranks = jnp.arange(len(self.rows)) - jnp.searchsorted(self.rows, self.rows)
        blanks = size, self.deepest, self.successors.shape[1]
        return [
            jnp.zeros(blanks, x.dtype).at[self.rows, ranks].set(x).reshape(size, -1)
            for x in (self.probabilities, self.successors)
        ]

    def joined(self, other: Tail | None) -> Tail:
        """With the blocks of another, cut to this one's width."""
        if other is None:
            return self
        width = self.successors.shape[1]
        parts = -(-other.successors.shape[1] // width)
        rows = np.append(self.rows, np.repeat(np.asarray(other.rows), parts))
        order, spare = np.argsort(rows, stable=True), parts * width - other.successors.shape[1]

        def both(own: Array, more: Array) -> Array:
            return xp.vstack([own, xp.pad(more, ((0, 0), (0, spare))).reshape(-1, width)])[order]

        probabilities = both(self.probabilities, other.probabilities)
        return Tail(probabilities, rows[order], both(self.successors, other.successors))  # type: ignore[arg-type]

    def of_rows(self, rows: Int[np.ndarray, "N M"], number: int) -> Tail:
        """For one of N lists of rows, numbered by their place, with as many blocks as any has."""
        listed = np.asarray(self.rows)
        firsts, ends = np.searchsorted(listed, rows), np.searchsorted(listed, rows, "right")
        counts, size = (ends - firsts)[number], max(1, (ends - firsts).sum(1).max())
        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        blocks = np.arange(len(owners)) + (firsts[number] - np.cumsum(counts) + counts)[owners]
        blocks, used = np.pad(blocks, (0, size - len(owners))), np.arange(size) < len(owners)
        owners = np.pad(owners, (0, size - len(owners)), constant_values=len(counts) - 1)
        probabilities = xp.where(used[:, None], take(self.probabilities, blocks), 0)
        return Tail(probabilities, owners, take(self.successors, blocks))  # type: ignore[arg-type]

    def only(self, chosen: Bool[Array, " T"], rows: Int[Array, " T"], share: float) -> Tail:
        """Some blocks, which tend to be this share of all, under new row numbers.

        Their number is not known when compiling, so they go first and the rest is seldom read.
        """
        if self.successors.size < _WORTH_SORTING or share > 0.5:
            return Tail(jnp.where(chosen[:, None], self.probabilities, 0), rows, self.successors)
        places, count = first_true(chosen, len(chosen))
        usual = math.ceil(len(chosen) * max(1.4 * share, 1 / 16))
        filled = jnp.arange(len(chosen))[:, None] < count
        probabilities = jnp.where(filled, take(self.probabilities, places), 0)
        successors = take(self.successors, places)
        return Tail(probabilities, take(rows, places), successors, count > usual, usual)
