"""Transitions stored as successor indices and their probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Real

from jaxdp._internal.arrays import pytree, row_sum, static, take
from jaxdp._internal.backends import on_host, xp
from jaxdp.transitions.base import (
    Sampler,
    Score,
    Transition,
    every_state,
    highest_possible,
    probabilities_or_nan,
    scaled,
)
from jaxdp.transitions.categorical import NARROW, Categorical, Chance, RaggedCategorical, draw
from jaxdp.transitions.listed import Listed
from jaxdp.transitions.selected import WIDE, Selected
from jaxdp.transitions.table import Table, require_room
from jaxdp.transitions.tail import Tail


@pytree
class Packing:
    """Where rows are kept when most pairs are forbidden. The last row is empty and serves those."""

    pairs: Int[Array, " N-1"]
    rows: Int[Array, "S A"]


@pytree
class Sparse(Listed):
    """Rows of one width, padded with zeros. Row s * A + a is that pair's, unless `packing` says."""

    probabilities: Float[Array, "N K"]
    successors: Int[Array, "N K"]
    size: tuple[int, int] = static()
    tail: Tail | None = None
    packing: Packing | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def work(self) -> int:
        return 4 * self.successors.size + (self.tail.work if self.tail else 0)

    def roundings(self) -> Real[Array, ""] | int:
        if self.tail is None and on_host(self.probabilities):
            return self.successors.shape[1]  # the layout makes many rows this long
        return self._totals(lambda weights, _: (weights != 0).astype(weights.dtype)).max()

    def expect(self, values: Float[Array, " K"]) -> Float[Array, "S A"]:
        return self._unpack(self._expect_rows(values))

    def maximise(
        self, values: Float[Array, " S"] | None, score: Score
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        if self.packing is None:
            return super().maximise(values, score)
        (num_states, num_actions), pairs = self.size, self.packing.pairs
        states, actions = jnp.divmod(pairs, num_actions)
        expected = 0 if values is None else self._expect_rows(values)[:-1]
        scores = score(expected, lambda table: table[states, actions])
        best = jax.ops.segment_max(scores, states, num_states, indices_are_sorted=True)
        actions = jnp.where(scores < take(best, states), num_actions, actions)
        return best, jax.ops.segment_min(actions, states, num_states, indices_are_sorted=True)

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        highest = highest_possible(self.probabilities, take(labels, self.successors))
        if (tail := self.tail) is not None:
            possible = highest_possible(tail.probabilities, take(labels, tail.successors))
            highest = highest.at[tail.rows].max(possible)
        return self._unpack(highest)

    def only_successors(self) -> Int[Array, "S A"] | None:
        single = self.successors.shape[1] == 1 and self.tail is None
        return self._unpack(self.successors[:, 0]) if single else None

    def mean_successors(self) -> float:
        return self.work / 4 / len(self.successors)

    def row_work(self) -> int | None:
        return None if self.tail or self.packing else self.successors.shape[1]

    def select_rows(self, actions: Int[Array, " N"], states: Int[Array, " N"]) -> Transition:
        rows = self._row(states, actions)
        if self.successors.shape[1] >= WIDE:
            return Selected(self.probabilities, self.successors, rows)
        return self._copy(rows)

    def _copy(self, rows: Int[Array, " N"]) -> Sparse:
        """It leaves the tail out."""
        return Sparse(take(self.probabilities, rows), take(self.successors, rows), (len(rows), 1))

    def restrict(self, policy: Int[Array, " S"]) -> Sparse:
        chain = self._copy(self._row(every_state(policy), policy))
        if self.tail is None:
            return chain
        states = self._pair(self.tail.rows) // self.size[1]
        chosen = self._row(states, take(policy, states)) == self.tail.rows
        return replace(chain, tail=self.tail.only(chosen, states, 1 / self.size[1]))

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Sparse:
        """Packed rows become a tail, which takes no room for the pairs that are forbidden."""
        rows = self._row(states[..., None], np.arange(self.size[1])).reshape(len(states), -1)  # type: ignore[arg-type]
        tail, head = self.tail, (self.probabilities, self.successors)
        if self.packing is not None:
            tail = Tail(head[0][:-1], every_state(head[1][:-1]), head[1][:-1]).joined(tail)
            head = 0 * head[0][:, :1], head[1][:, :1]
        probabilities, successors = (take(x, rows[number]) for x in head)
        tail = tail and tail.of_rows(np.asarray(rows), number)
        return Sparse(probabilities, successors, (states.shape[1], self.size[1]), tail)

    def mix(self, policy: Float[Array, "S A"]) -> Sparse:
        weighted = self._reweight(lambda weights, pairs: weights * take(policy.ravel(), pairs))
        num_states, num_actions = self.size
        if self.packing is not None:
            probabilities, pairs, successors = weighted.entries()
            order = jnp.argsort(pairs)
            tail = Tail(
                probabilities[order, None], pairs[order] // num_actions, successors[order, None]
            )
            empty = jnp.zeros((num_states, 1), probabilities.dtype)
            return Sparse(empty, empty.astype(jnp.int32), (num_states, 1), tail)
        return Sparse(
            weighted.probabilities.reshape(num_states, -1),
            self.successors.reshape(num_states, -1),
            (num_states, 1),
            weighted.tail and replace(weighted.tail, rows=weighted.tail.rows // num_actions),
        )

    def entries(self) -> tuple[Float[Array, " N"], Int[Array, " N"], Int[Array, " N"]]:
        head = Tail(self.probabilities, every_state(self.successors), self.successors)
        parts = [
            (
                x.probabilities.ravel(),
                xp.repeat(x.rows, x.successors.shape[1]),
                x.successors.ravel(),
            )
            for x in filter(None, (head, self.tail))
        ]
        probabilities, rows, successors = map(xp.concatenate, zip(*parts, strict=True))
        return probabilities, self._pair(rows), successors

    def rows_at_one_width(self) -> Table:
        rows, tail = self.packing.rows if self.packing else None, self.tail
        if tail is None:
            return Table(self.probabilities, self.successors, rows)
        count, width = self.successors.shape
        require_room(count, width + tail.deepest * tail.successors.shape[1])
        pairs = zip((self.probabilities, self.successors), tail.by_row(count), strict=True)
        return Table(*map(jnp.hstack, pairs), rows)  # type: ignore[call-arg]

    @property
    def num_chances(self) -> int:
        return 1 if self.tail is None else 3

    def sampler(self) -> Sampler:
        columns, blocks = self.probabilities, None
        if (tail := self.tail) is not None:
            # A row's tail is one more column, from which a block is drawn, and then an entry.
            blocks = RaggedCategorical.of(row_sum(tail.probabilities), tail.rows, len(columns))
            columns = jnp.column_stack([columns, blocks.sums()])
        table = Categorical.of(columns) if columns.shape[1] > NARROW else columns
        return Partial(Sparse._sample, self, table, blocks)

    def _sample(
        self,
        table: Categorical | Float[Array, "N _"],
        blocks: RaggedCategorical | None,
        chances: Sequence[Chance],
        state: Int[Array, ""],
        action: Int[Array, ""],
    ) -> Int[Array, ""]:
        row = self._row(state, action)
        if isinstance(table, Categorical):
            column = table.draw(chances[0], row)
        else:
            column = draw(chances[0], take(table, row))
        successor = self.successors[row, column]
        if blocks is None or self.tail is None:
            return successor
        block = blocks.draw(chances[1], row)
        beyond = self.tail.successors[block, draw(chances[2], self.tail.probabilities[block])]
        return jnp.where(column < self.successors.shape[1], successor, beyond)

    def row_sums(self) -> Float[Array, "S A"]:
        # Summed in float32, a long row would seem to miss 1.
        sums = self._totals(
            lambda weights, _: probabilities_or_nan(weights).astype(float, copy=False)
        )
        return self._unpack(sums).astype(self.probabilities.dtype)

    def rescale(self, factors: Float[Array, "S A"]) -> Sparse:
        return self._reweight(lambda weights, pairs: scaled(weights, take(factors.ravel(), pairs)))

    def _reweight(self, change: Callable[[Array, Array], Array]) -> Sparse:
        """Apply `change(probabilities, their pairs)` to every entry."""
        pairs, tail = self._pair(every_state(self.successors))[:, None], self.tail
        if tail is not None:
            changed = change(tail.probabilities, self._pair(tail.rows)[:, None])
            tail = replace(tail, probabilities=changed)
        return replace(self, probabilities=change(self.probabilities, pairs), tail=tail)

    def _expect_rows(self, values: Float[Array, " S"]) -> Float[Array, " N"]:
        return self._totals(lambda weights, successors: weights * take(values, successors))

    def _totals(self, term: Callable[[Array, Array], Array]) -> Float[Array, " N"]:
        """Sum `term(probabilities, successors)` over each row."""
        totals = row_sum(term(self.probabilities, self.successors))
        return totals if self.tail is None else totals + self.tail.totals(term, len(totals))

    def _unpack(self, totals: Real[Array, " N"]) -> Real[Array, "S A"]:
        return take(totals, self.packing.rows) if self.packing else totals.reshape(self.size)

    def _row(self, states: Int[Array, "..."], actions: Int[Array, "..."]) -> Int[Array, "..."]:
        if self.packing is None:
            return states * self.size[1] + actions
        return self.packing.rows[states, actions]

    def _pair(self, rows: Int[Array, "..."]) -> Int[Array, "..."]:
        return xp.take(self.packing.pairs, rows, mode="clip") if self.packing else rows
