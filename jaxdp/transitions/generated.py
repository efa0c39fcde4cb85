"""Transitions that are computed when they are needed, a block of state-action pairs at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
lazy from scipy.sparse import csr_array

from jaxdp._internal.arrays import on_cpu, pytree, row_sum, static, take, take_actions
from jaxdp._internal.backends import xp
from jaxdp._internal.compilation import compiled
from jaxdp.transitions.base import Transition, every_state, highest_possible
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.categorical import Chance, draw
from jaxdp.transitions.program import Program
from jaxdp.transitions.sparse import Sparse
from jaxdp.transitions.table import Table, require_room
lazy from jaxdp.transitions import tabulation

OUTSIDE = -1
# A policy's chain is read many times, so up to this many events (200 MB) it is stored.
_STORED_CHAIN = 2**24


@pytree
class Generated(Transition):
    """Row (s, a) puts scale[s, a] * probabilities(i)[e] on successors(i)[e], at i = pairs[s, a]."""

    successors: Program
    probabilities: Program
    pairs: Int[Array, "S A"]
    scale: Float[Array, "S A"]
    square: bool = static(default=True)  # False for a stage, whose successors are not its states

    @property
    def shape(self) -> tuple[int, int]:
        return self.pairs.shape[-2], self.pairs.shape[-1]

    @property
    def dtype(self) -> DTypeLike:
        return self.scale.dtype

    def astype(self, dtype: DTypeLike) -> Generated:
        return replace(self, scale=self.scale.astype(dtype))

    @property
    def num_events(self) -> int:
        return self.probabilities.output.size

    @property
    def work(self) -> int:
        return 16 * self.pairs.size * self.num_events

    def roundings(self) -> int:
        return self.num_events + 1

    def expect(self, values: Float[Array, " V"]) -> Float[Array, "S A"]:
        return self.scale * self._map(lambda p, successors: row_sum(p * take(values, successors)))

    def highest(self, labels: Int[Array, " V"]) -> Int[Array, "S A"]:
        highest = self._map(lambda p, successors: highest_possible(p, take(labels, successors)))
        return jnp.where(self.scale > 0, highest, -1)

    def restrict(self, policy: Int[Array, " S"]) -> Generated:
        states = every_state(policy)
        pairs, scale = (take_actions(table, policy, states) for table in (self.pairs, self.scale))
        return replace(self, pairs=pairs, scale=scale)

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Generated:
        pairs, scale = (take(table, states[number]) for table in (self.pairs, self.scale))
        return replace(self, pairs=pairs, scale=scale)

    def sample(
        self, chance: Chance, state: Int[Array, ""], action: Int[Array, ""]
    ) -> Int[Array, ""]:
        pair = self.pairs[state, action]
        return self.successors(pair)[draw(chance, self.probabilities(pair))].clip(0)

    def row_sums(self) -> Float[Array, "S A"]:
        def total(pair: Int[Array, ""]) -> Float[Array, ""]:
            weights = checked_weights(self.probabilities(pair), self.successors(pair))
            return row_sum(weights.astype(float)).astype(self.dtype)

        return self.scale * map_blocks(total, self.pairs, self.num_events)

    def rescale(self, factors: Float[Array, "S A"]) -> Generated:
        return replace(self, pairs=only(factors != 0, self.pairs), scale=self.scale * factors)

    def to_scipy(self, max_entries: float) -> csr_array | None:
        used = self.scale != 0
        if np.count_nonzero(used) * self.num_events > max_entries:
            return None
        if not used.any():
            return csr_array((used.size, self.shape[0]))
        table = jax.device_get(tabulation.tabulated(self, used, True, self.pairs))
        return table.to_scipy(max_entries).multiply(self.scale.reshape(-1, 1)).tocsr()

    def rows_at_one_width(self) -> Table:
        require_room(self.pairs.size, self.num_events)
        return _table(self)

    def in_a_table(self) -> Sparse:
        table = self.rows_at_one_width()
        return Sparse(table.probabilities, table.successors, self.shape)

    def for_many_sweeps(self) -> Transition:
        """A chain as a table, if it is small. On CPU a batch holds one such table at a time."""
        if self.shape[1] > 1 or self.shape[0] * self.num_events > _STORED_CHAIN or not on_cpu():
            return self
        return self.in_a_table()

    def _row(self, pair: Int[Array, ""]) -> tuple[Float[Array, " E"], Int[Array, " E"]]:
        weights = self.probabilities(pair).astype(self.dtype)
        # Only if no row is in use, as when every state is terminal, can a weight be NaN.
        return jnp.where(jnp.isfinite(weights), weights, 0), self.successors(pair).clip(0)

    def _map(self, reduce: Callable[[Array, Array], Array]) -> Array:
        # A transposed block writes a whole vector of values, so it should be as long as one.
        return map_blocks(
            lambda pair: reduce(*self._row(pair)), self.pairs, self.num_events, self.shape[0]
        )


@compiled
def _table(generated: Generated) -> Table:
    weights, successors = jax.vmap(generated._row)(generated.pairs.ravel())
    return Table(generated.scale.reshape(-1, 1) * weights, successors)


def checked_weights(
    probabilities: Float[Array, "... E"], successors: Int[Array, "... E"]
) -> Float[Array, "... E"]:
    """Probabilities, with NaN for those that are negative or may lead outside the states."""
    sound = (probabilities == 0) | ((probabilities > 0) & (successors != OUTSIDE))
    return xp.where(sound, probabilities, jnp.nan)


def only(used: Bool[Any, "..."], pairs: Int[Any, "..."]) -> Int[Array, "..."]:
    """Replace the unused pairs by a used one: even a discarded NaN would spoil a gradient."""
    return xp.where(used, pairs, take(pairs.ravel(), xp.argmax(used)))
