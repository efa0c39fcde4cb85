"""Transitions stored in full."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int
lazy from scipy.sparse import csr_array

from jaxdp._internal.arrays import matmul, pytree, row_sum, take, take_actions
from jaxdp._internal.backends import xp
from jaxdp.transitions.base import (
    Sampler,
    Transition,
    every_state,
    highest_possible,
    mix_rows,
    probabilities_or_nan,
    scaled,
)
from jaxdp.transitions.categorical import Categorical, Chance


@pytree
class Dense(Transition):
    probabilities: Float[Array, "*batch S A K"]  # K is S, unless these are some rows of a model

    stores_rows: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.probabilities.shape[-3], self.probabilities.shape[-2]

    @property
    def work(self) -> int:
        return self.probabilities.size

    def expect(self, values: Float[Array, " K"]) -> Float[Array, "S A"]:
        return matmul(self.probabilities.reshape(-1, len(values)), values).reshape(self.shape)

    def roundings(self) -> Int[Array, ""]:
        # Adding a zero is exact.
        return xp.count_nonzero(self.probabilities, axis=-1).max()

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        return highest_possible(self.probabilities, labels)

    def row_work(self) -> int:
        return self.probabilities.shape[-1]

    def select_rows(self, actions: Int[Array, " N"], states: Int[Array, " N"]) -> Dense:
        return Dense(take_actions(self.probabilities, actions, states))

    def restrict(self, policy: Int[Array, " S"]) -> Dense:
        return self.select_rows(policy, every_state(policy))

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Dense:
        return Dense(take(self.probabilities, states[number]))

    def mix(self, policy: Float[Array, "S A"]) -> Dense:
        return Dense(mix_rows(policy, self.probabilities))

    def dense(self) -> Float[Array, "S A S"]:
        return self.probabilities

    as_array = dense

    def to_scipy(self, max_entries: float) -> csr_array | None:
        rows = self.probabilities.reshape(-1, self.shape[0])
        return csr_array(rows, dtype=float) if np.count_nonzero(rows) <= max_entries else None

    def sampler(self) -> Sampler:
        return Partial(_sample, Categorical.of(self.probabilities))

    def row_sums(self) -> Float[Array, "S A"]:
        return row_sum(probabilities_or_nan(self.probabilities))

    def rescale(self, factors: Float[Array, "S A"]) -> Dense:
        return Dense(scaled(self.probabilities, factors[..., None]))


def _sample(
    rows: Categorical, chances: Sequence[Chance], state: Int[Array, ""], action: Int[Array, ""]
) -> Int[Array, ""]:
    num_pairs, num_states = rows.shape
    return rows.draw(chances[0], state * (num_pairs // num_states) + action)
