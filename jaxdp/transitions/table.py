"""Every row of a transition at one width, for what needs more than an expectation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import take
from jaxdp._internal.memory import require_memory

_BYTES_PER_ENTRY = 40


class Table(NamedTuple):
    """Zeros and repeated successors may occur."""

    probabilities: Float[Array, "N K"] | Any  # for `risk.Intervals`, a pair of limits
    successors: Int[Array, "*N K"]  # without a first axis if all rows have the same
    rows: Int[Array, "S A"] | None = None  # each pair's row, unless that is s * A + a

    def by_pair(self) -> Table:
        """With a row of its own for each pair."""
        if self.rows is None:
            return self
        require_room(self.rows.size, self.probabilities.shape[1])
        rows, shared = self.rows.ravel(), self.successors.ndim == 1
        successors = self.successors if shared else take(self.successors, rows)
        return Table(take(self.probabilities, rows), successors)

    @property
    def each_successor(self) -> Int[Array, "N K"]:
        return jnp.broadcast_to(self.successors, self.probabilities.shape)

    def then(self, later: Table) -> Table:
        """Followed by a stage with one action."""
        count, width = self.probabilities.shape
        require_room(count, width * later.probabilities.shape[1])
        rows = later.row_of(self.each_successor)
        probabilities = self.probabilities[..., None] * take(later.probabilities, rows)
        successors = take(later.each_successor, rows)
        return Table(probabilities.reshape(count, -1), successors.reshape(count, -1), self.rows)

    def row_of(self, pairs: Int[Any, "..."]) -> Int[Array, "..."]:
        return pairs if self.rows is None else take(self.rows.ravel(), pairs)


def require_room(rows: int, width: int) -> None:
    require_memory(
        _BYTES_PER_ENTRY * rows * width,
        f"a table of {rows:,} rows with room for {width:,} outcomes each",
        "risk and durations by successor need one, so use fewer states, actions or events",
        on_device=True,
    )


def every_successor(count: int) -> Int[Any, " K"]:
    return np.arange(count, dtype=np.int32)
