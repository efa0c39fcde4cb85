"""Transitions that are computed from each pair's index, with no table of pairs at all."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
lazy from scipy.sparse import csr_array

from jaxdp._internal.arrays import pytree, row_sum, static, take
from jaxdp.transitions.base import Transition, every_state
from jaxdp.transitions.categorical import Chance, draw
from jaxdp.transitions.generated import Generated
from jaxdp.transitions.program import Program
from jaxdp.transitions.table import Table


@pytree
class OnDemand(Transition):
    """The first stage of a model with many actions. The programs take s * A + a."""

    successors: Program
    probabilities: Program
    size: tuple[int, int] = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def dtype(self) -> DTypeLike:
        return self.probabilities.output.dtype

    def astype(self, dtype: DTypeLike) -> OnDemand:
        return self

    @property
    def work(self) -> int:
        return 16 * self.size[0] * self.size[1] * self.probabilities.output.size

    def roundings(self) -> int:
        return 2 * self.probabilities.output.size + 1

    def expect_pair(self, values: Array, state: Int[Array, ""], action: Int[Array, ""]) -> Array:
        pair = state * self.size[1] + action
        weights = self.probabilities(pair).astype(values.dtype)
        reached = take(values, self.successors(pair).clip(0))
        return row_sum(weights * reached) / lax.stop_gradient(row_sum(weights))

    def expect(self, values: Float[Array, " K"]) -> Float[Array, "S A"]:
        return self._generated().expect(values)

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        return self._generated().highest(labels)

    def rows_at_one_width(self) -> Table:
        return self._generated().rows_at_one_width()

    def row_sums(self) -> Float[Array, "S A"]:
        return self._generated().row_sums()

    def to_scipy(self, max_entries: float) -> csr_array | None:
        return jax.device_get(self._generated()).to_scipy(max_entries)

    def restrict(self, policy: Int[Array, " S"]) -> Generated:
        return self._generated((every_state(policy) * self.size[1] + policy)[:, None])

    def sample(
        self, chance: Chance, state: Int[Array, ""], action: Int[Array, ""]
    ) -> Int[Array, ""]:
        pair = state * self.size[1] + action
        return self.successors(pair)[draw(chance, self.probabilities(pair))].clip(0)

    def _generated(self, pairs: Int[Array, "S _"] | None = None) -> Generated:
        """Some pairs or all, with their rows rescaled, and cleared where they are unsound."""
        if pairs is None:
            pairs = lax.iota(np.int32, self.size[0] * self.size[1]).reshape(self.size)
        ones = jnp.ones(pairs.shape, jnp.result_type(float, self.dtype))
        rows = Generated(self.successors, self.probabilities, pairs, ones, square=False)
        sums = lax.stop_gradient(rows).row_sums()
        return rows.rescale(jnp.where(sums > 0, 1 / sums, 0))
