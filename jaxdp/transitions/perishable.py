"""Perishable stock, whose orders only shift in: one stock-to-stock law serves every order."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxdp._internal.arrays import fused_reduce, matmul, pytree, row_max, row_sum, static, take
from jaxdp._internal.backends import xp
from jaxdp.transitions.base import (
    Followed,
    Score,
    Transition,
    every_state,
    highest_possible,
    probabilities_or_nan,
)
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.categorical import Chance, draw

# A matrix product, or its like for maxima.
type Product = Callable[[Array, Array], Array]


@pytree
class Perishable(Transition):
    """Two products, of which the second may be absent.

    The state is (h, n, x): the first product's units that outlive today, those that do not, and
    the second's stock. Chance picks a case j, which leaves `other_left[j]` of the second product,
    and a demand k on h, which leaves `left[h, k]`, with probability cases[x, j] · laws[j, n, k].
    Each product's order then goes in front of what is left of it.
    """

    left: Int[Array, "H K"]
    laws: Float[Array, "J N K"]
    other_left: Int[Array, " J"]
    cases: Float[Array, "X J"]
    orders: tuple[int, int] = static()

    @property
    def shape(self) -> tuple[int, int]:
        num_states = self.left.shape[-2] * self.laws.shape[-2] * self.cases.shape[-2]
        return num_states, math.prod(self.orders)

    @property
    def work(self) -> int:
        return self._shared_work + math.prod(self.shape) * (2 + self.cases.shape[-1] // 4)

    @property
    def _shared_work(self) -> int:
        gathered = self.left.size * self.cases.shape[-1] * self.shape[1]
        return gathered * (2 + self.laws.shape[-2] // 4)

    def as_stock(self) -> Perishable:
        return self

    def roundings(self) -> int:
        return self.left.shape[-1] + self.cases.shape[-1]

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return self._map(values, matmul, lambda _, table: self._mix(matmul, table))

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S A"]:
        return self._map(labels, _highest, lambda _, table: self._mix(_highest, table))

    def maximise(
        self, values: Float[Array, " S"] | None, score: Score
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        if values is None:
            return super().maximise(values, score)

        def best(head: Int[Array, ""], table: Float[Array, "J N A"]) -> tuple[Array, Array]:
            return row_max(score(self._mix(matmul, table), lambda full: self._rows(full, head)))

        return self._map(values, matmul, best)

    def restrict(self, policy: Int[Array, " S"]) -> _Ordered:
        return _Ordered(self, policy)

    def sample(
        self, chance: Chance, state: Int[Array, ""], action: Int[Array, ""]
    ) -> Int[Array, ""]:
        weights, successors = self.branches(state, action)
        return successors.ravel()[draw(chance, weights)].astype(jnp.int32)

    def branches(
        self, state: Int[Array, ""], action: Int[Array, ""]
    ) -> tuple[Float[Array, "J K"], Int[Array, "J K"]]:
        """One pair's probability and successor for each case and demand."""
        sizes = len(self.left), self.laws.shape[1], len(self.cases)
        head, expiring, other = jnp.unravel_index(state, sizes)
        first, second = jnp.divmod(action, self.orders[1])
        places = first, self.left[head], second, self.other_left[:, None]
        successors = jnp.ravel_multi_index(places, self._next_shape, mode="clip")
        return self.cases[other][:, None] * self.laws[:, expiring], successors

    def row_sums(self) -> Float[Array, "S 1"]:
        sums = matmul(probabilities_or_nan(self.cases), probabilities_or_nan(self.laws).sum(-1))
        return xp.tile(sums.T.ravel(), len(self.left))[:, None]

    @property
    def _next_shape(self) -> tuple[int, int, int, int]:
        return self.orders[0], len(self.left), self.orders[1], len(self.cases) // self.orders[1]

    def _map(
        self, values: Shaped[Array, " S"], product: Product, finish: Callable[[Array, Array], Any]
    ) -> Any:
        """Reduce over demand for each h; `finish(h, table [J, N, A])` gives its states' rows."""
        num_heads, (num_cases, size, demands) = len(self.left), self.laws.shape
        by_stock = values.reshape(self._next_shape).transpose(3, 1, 0, 2)
        by_case = take(by_stock, self.other_left).reshape(num_cases, num_heads, -1)

        def one(head: Int[Array, ""]) -> Any:
            reached = jnp.take(by_case, take(self.left, head), axis=1, mode="clip")
            return finish(head, product(self.laws, reached))

        footprint = self.shape[1] * max(num_cases * demands, size * len(self.cases))
        rows = map_blocks(one, every_state(self.left), footprint)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rows)

    def _mix(self, product: Product, table: Shaped[Array, "J N A"]) -> Shaped[Array, "NX A"]:
        num_cases, size, num_actions = table.shape
        mixed = product(self.cases, table.reshape(num_cases, -1)).reshape(-1, size, num_actions)
        return mixed.swapaxes(0, 1).reshape(-1, num_actions)

    def _rows(self, table: Shaped[Array, "S ..."], head: Int[Array, ""]) -> Shaped[Array, "NX ..."]:
        return take(table.reshape(len(self.left), -1, *table.shape[1:]), head)


@pytree
class _Ordered(Followed):
    """A policy's chain, which mixes the cases for only the order that each state places."""

    inner: Perishable

    @property
    def work(self) -> int:
        return self.inner._shared_work + 4 * self.shape[0] * self.inner.cases.shape[-1]

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S 1"]:
        stock = self.inner
        if stock.cases.shape != (1, 1):
            return self._reduce(values, matmul, lambda weights, chosen: row_sum(weights * chosen))

        # With one product, a state has too few successors for sharing to pay.
        def one(head: Int[Array, ""]) -> Float[Array, " N"]:
            orders = stock._rows(self.policy, head)[:, None]
            successors = orders * len(stock.left) + take(stock.left, head)
            return row_sum(stock.laws[0] * take(values, successors))

        heads = every_state(stock.left)
        return map_blocks(one, heads, stock.laws.size, len(values)).reshape(-1, 1) * stock.cases

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S 1"]:
        return self._reduce(labels, _highest, highest_possible)

    def _reduce(self, values: Shaped[Array, " S"], product: Product, dot: Product) -> Array:
        def finish(head: Int[Array, ""], table: Shaped[Array, "J N A"]) -> Shaped[Array, "NX 1"]:
            num_cases, size, num_actions = table.shape
            orders = self.inner._rows(self.policy, head).reshape(size, -1)
            places = orders + num_actions * np.arange(size, dtype=np.int32)[:, None]
            return dot(self.inner.cases, take(table.reshape(num_cases, -1).T, places)).reshape(
                -1, 1
            )

        return self.inner._map(values, product, finish)


def _highest(
    weights: Float[Array, "... N K"], labels: Int[Array, "... K A"]
) -> Int[Array, "... N A"]:
    possible = jnp.where(weights[..., None] > 0, labels[..., None, :, :], -1)
    return fused_reduce((jnp.maximum, possible, -1), axes=(possible.ndim - 2,))[0]
