"""A risk measure in place of the expectation. It is the one kind that is not linear."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import matmul, pytree, row_sum, static, take
from jaxdp._internal.control import when
from jaxdp.transitions.base import Transition, every_state, highest_possible
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.sparse import Sparse
from jaxdp.transitions.table import Table

ENDED = -1


@pytree
class Risky(Transition):
    """Each row is `measure(values of its outcomes + bonuses / discount, chances)`.

    The chances are probabilities, or a pair of limits on them. The successor `ENDED` is worth 0.
    """

    measure: Any
    table: Table
    bonuses: Float[Array, "N K"] | None  # what each outcome pays, less the pair's mean reward
    discount: Float[Array, ""] | None
    size: tuple[int, int] = static()
    # 1 or -1 if nature may also move to the best or the worst of all states.
    reach: int = static(default=0)
    absent: Bool[Array, " S"] | None = None  # from the model, and so out of nature's reach

    is_linear: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def dtype(self) -> DTypeLike:
        return self._possible.dtype

    @property
    def work(self) -> int:
        return 16 * self._possible.size + 2 * self.size[0] * self.size[1]

    @property
    def holds_rewards(self) -> bool:
        return self.bonuses is not None

    def roundings(self) -> int:
        return 1

    def expect(self, values: Float[Array, " K"]) -> Float[Array, "S A"]:
        def row_by_row() -> Float[Array, " N"]:
            return self._each_row(lambda *row: self.measure(*row[:2]), values)

        if self.bonuses is None and hasattr(self.measure, "by_expectation"):
            measured, sound = self.measure.by_expectation(_with_ended(values), self._mean)
            measured = when(~sound, row_by_row, measured)
        else:
            measured = row_by_row()
        return self._by_pair(measured).reshape(self.size)

    def at(self, values: Float[Array, " S"]) -> Sparse:
        weights, successors = self.weights(values)
        return Sparse(jnp.where(successors == ENDED, 0, weights), successors.clip(0), self.size)

    def weights(self, values: Float[Array, " S"]) -> tuple[Float[Array, "SA K"], Array]:
        """The measure's derivative in each outcome of each pair, and its successor."""

        def slopes(outcomes: Array, chances: Any, successors: Array) -> tuple[Array, Array]:
            return jax.grad(self.measure)(outcomes, chances), successors

        return jax.tree.map(self._by_pair, self._each_row(slopes, values))

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        table = self.support()
        possible = jnp.where(table.each_successor == ENDED, 0, table.probabilities)
        return highest_possible(possible, take(labels, table.each_successor.clip(0))).reshape(
            self.size
        )

    def support(self) -> Table:
        """Positive where nature can give an outcome of the model's own any chance."""
        return self.table._replace(probabilities=self._possible).by_pair()

    def restrict(self, policy: Int[Array, " S"]) -> Risky:
        return self.of_pairs(every_state(policy) * self.size[1] + policy)

    def row_work(self) -> int | None:
        return self._possible.shape[1] if self.table.rows is None else None

    def select_rows(self, actions: Int[Array, " N"], states: Int[Array, " N"]) -> Risky:
        return self.of_pairs(states * self.size[1] + actions)

    def of_pairs(self, pairs: Int[Array, " S"]) -> Risky:
        """The chain in which each state has the row of some pair."""
        table, bonuses, rows = self.table, self.bonuses, self.table.row_of(pairs)
        if len(self._possible) <= len(pairs):
            return replace(self, table=table._replace(rows=rows[:, None]), size=(len(pairs), 1))
        chances, bonuses = jax.tree.map(lambda x: take(x, rows), (table.probabilities, bonuses))
        successors = take(table.successors, rows) if table.successors.ndim > 1 else table.successors
        return replace(self, table=Table(chances, successors), bonuses=bonuses, size=(len(rows), 1))

    @property
    def _possible(self) -> Float[Array, "*batch N K"]:
        return jax.tree.leaves(self.table.probabilities)[-1]

    def _by_pair(self, by_row: Array) -> Array:
        return by_row if self.table.rows is None else take(by_row, self.table.rows.ravel())

    def _mean(self, outcomes: Float[Array, " S+1"]) -> Float[Array, " N"]:
        # XLA would otherwise take each power again for every entry that reads it.
        outcomes = lax.optimization_barrier(outcomes)
        chances, reached = self.table.probabilities, take(outcomes, self.table.successors + 1)
        return matmul(chances, reached) if reached.ndim == 1 else row_sum(chances * reached)

    def _each_row(self, function: Callable[[Array, Any, Array], Any], values: Array) -> Any:
        table, (count, width) = self.table, self._possible.shape
        extended = _with_ended(values)
        absent = np.zeros(len(values), bool) if self.absent is None else self.absent
        appeal = jnp.where(absent, -np.inf, self.reach * lax.stop_gradient(values))
        furthest = appeal.argmax().astype(np.int32)

        def one(row: Int[Array, ""]) -> Any:
            chances = jax.tree.map(lambda x: take(x, row), table.probabilities)
            # A pair that is not in use may have an empty row, which no measure need cope with.
            empty = (row_sum(jax.tree.leaves(chances)[-1]) == 0) & (np.arange(width) == 0)
            chances = jax.tree.map(lambda x: x + empty, chances)
            successors = table.successors
            successors = take(successors, row) if successors.ndim > 1 else successors
            if self.reach and self.absent is not None:
                nowhere = (successors != ENDED) & take(self.absent, successors.clip(0))
                successors = jnp.where(nowhere & (chances == 0), furthest, successors)
            if self.reach:
                chances, successors = jnp.pad(chances, (0, 1)), jnp.append(successors, furthest)
            outcomes = take(extended, successors + 1)
            if self.bonuses is not None and self.discount is not None:
                outcomes += take(self.bonuses, row) / self.discount
            # XLA would otherwise repeat the gather for each comparison of two outcomes.
            return function(lax.optimization_barrier(outcomes), chances, successors)

        return map_blocks(one, lax.iota(np.int32, count), width, max(2**19, len(values)))


def _with_ended(values: Float[Array, " S"]) -> Float[Array, " S+1"]:
    return jnp.concatenate([jnp.zeros(1, values.dtype), values])
