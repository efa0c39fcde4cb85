"""A deterministic step to a post-decision state, then independent chance along each axis."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int
lazy from scipy import sparse

from jaxdp._internal.arrays import matmul, pytree, static, take, take_actions
from jaxdp._internal.backends import stop_gradient, xp
from jaxdp._internal.compilation import compiled
from jaxdp.transitions.base import (
    Sampler,
    Transition,
    every_state,
    highest_possible,
    probabilities_or_nan,
    scaled,
)
from jaxdp.transitions.categorical import Categorical, Chance
from jaxdp.transitions.sparse import Sparse
from jaxdp.transitions.staged import Staged
from jaxdp.transitions.table import Table, require_room


@pytree
class Factored(Transition):
    """P[s, a, s'] = Π matrices[i][post(s, a)ᵢ, s'ᵢ], where None stands for the identity.

    `post_states` holds flat indices, with 0 in place of those marked `outside` their range. The
    last matrix is stored transposed, so that no product has to transpose it.
    """

    post_states: Int[Array, "S A"]
    matrices: tuple[Float[Array, "_ _"] | None, ...]
    state_shape: tuple[int, ...] = static()
    post_shape: tuple[int, ...] = static()
    outside: Bool[Array, "S A"] | None = None

    @classmethod
    def build(
        cls,
        post_states: Sequence[Int[Array, "S A"]],
        matrices: Sequence[Float[Array, "_ _"] | None],
        state_shape: tuple[int, ...],
    ) -> Factored:
        """Take one index array and one matrix for each axis."""
        post_shape = tuple(
            size if matrix is None else len(matrix)
            for size, matrix in zip(state_shape, matrices, strict=True)
        )
        flat, inside = xp.zeros((), np.int32), xp.ones((), bool)
        for index, size in zip(post_states, post_shape, strict=True):
            flat = flat * size + index.astype(jnp.int32)
            inside = inside & (index >= 0) & (index < size)
        flat = xp.where(inside, flat, 0)
        return cls(flat, _flip_last(matrices), state_shape, post_shape, ~inside)

    @property
    def shape(self) -> tuple[int, int]:
        return self.post_states.shape[-2], self.post_states.shape[-1]

    @property
    def work(self) -> int:
        # Products run from cache, several times faster than the gather.
        size = max(math.prod(self.state_shape), math.prod(self.post_shape))
        return 2 * self.post_states.size + size * self.roundings() // 4

    def roundings(self) -> int:
        sizes = zip(self.state_shape, self.matrices, strict=True)
        return sum(size + 1 for size, matrix in sizes if matrix is not None)

    def mean_successors(self) -> Float[Array, ""] | float:
        matrices = jax.tree.leaves(_flip_last(self.matrices))
        return math.prod(xp.count_nonzero(matrix) / len(matrix) for matrix in matrices)

    def only_successors(self) -> Int[Array, "S A"] | None:
        return None if jax.tree.leaves(self.matrices) else self.post_states

    def as_factors(self) -> list[tuple[Int[Array, "S A"], Array | None, int]]:
        parts = zip(self.factors(self.post_states), self.state_shape, strict=True)
        return [(*factor, size) for factor, size in parts]

    def expect(self, values: Float[Array, " K"]) -> Float[Array, "S A"]:
        for axis, matrix in enumerate(self.matrices):
            if matrix is None:
                continue
            size, after = self.state_shape[axis], math.prod(self.state_shape[axis + 1 :])
            if axis == len(self.matrices) - 1:
                values = matmul(values.reshape(-1, size), matrix)
            elif axis == 0:
                values = matmul(matrix, values.reshape(size, after))
            else:
                values = matmul(matrix, values.reshape(-1, size, after))
        return take(values.ravel(), self.post_states)

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        labels = labels.reshape(self.state_shape)
        for axis, matrix in enumerate(_flip_last(self.matrices)):
            if matrix is not None:
                last = jnp.moveaxis(labels, axis, -1)[..., None, :]
                labels = jnp.moveaxis(highest_possible(matrix, last), -1, axis)
        return take(labels.ravel(), self.post_states)

    def restrict(self, policy: Int[Array, " S"]) -> Factored:
        post_states = take_actions(self.post_states, policy, every_state(policy))
        return Factored(post_states, self.matrices, self.state_shape, self.post_shape)

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Factored:
        post_states = take(self.post_states, states[number])
        return Factored(post_states, self.matrices, self.state_shape, self.post_shape)

    def mix(self, policy: Float[Array, "S A"]) -> Staged:
        return self._after(policy, self.post_states)

    def blend(self, actions: Int[Array, "S K"], weights: Float[Array, "S K"]) -> Staged:
        return self._after(weights, jnp.take_along_axis(self.post_states, actions, 1))

    def _after(self, weights: Float[Array, "S K"], post_states: Int[Array, "S K"]) -> Staged:
        """A mixture of post-decision states, and then chance."""
        every = lax.iota(np.int32, math.prod(self.post_shape))[:, None]
        chance = Factored(every, self.matrices, self.state_shape, self.post_shape)
        return Staged(Sparse(weights, post_states, (self.shape[0], 1)), (chance,), weights.dtype)

    def dense(self) -> Float[Array, "S A S"]:
        product = jnp.ones((*self.shape, 1), self.dtype)
        for axis, (index, matrix) in enumerate(self.factors(self.post_states)):
            size = self.state_shape[axis]
            rows = jnp.eye(size, dtype=self.dtype)[index] if matrix is None else matrix[index]
            product = (product[..., None] * rows[..., None, :]).reshape(*self.shape, -1)
        return product

    def rows_at_one_width(self) -> Table:
        """A row for each post-decision state, over the axes that chance moves."""
        count = math.prod(self.post_shape)
        axes = zip(self.state_shape, self.matrices, strict=True)
        require_room(count, math.prod(size for size, matrix in axes if matrix is not None))
        return Table(*_post_decision_rows(self), self.post_states)

    @property
    def num_chances(self) -> int:
        return len(self.matrices)

    def sampler(self) -> Sampler:
        categoricals = jax.tree.map(Categorical.of, _flip_last(self.matrices))
        return Partial(Factored._sample, self, categoricals)

    def _sample(
        self,
        categoricals: tuple[Categorical | None, ...],
        chances: Sequence[Chance],
        state: Int[Array, ""],
        action: Int[Array, ""],
    ) -> Int[Array, ""]:
        flat, post = jnp.int32(0), self.post_states[state, action]
        for axis, categorical in enumerate(categoricals):
            stride = np.int32(math.prod(self.post_shape[axis + 1 :]))
            index, post = lax.div(post, stride), lax.rem(post, stride)
            if categorical is not None:
                index = categorical.draw(chances[axis], index)
            flat = flat * self.state_shape[axis] + index
        return flat

    def row_sums(self) -> Float[Array, "S A"]:
        sums = xp.ones((), self.dtype)
        for size, matrix in zip(self.post_shape, _flip_last(self.matrices), strict=True):
            totals = np.ones(size, self.dtype) if matrix is None else _totals(matrix)
            sums = sums[..., None] * totals
        sums = take(sums.ravel(), self.post_states)
        return sums if self.outside is None else xp.where(self.outside, jnp.nan, sums)

    def flaw(self, state: int, action: int) -> str:
        if self.outside is not None and self.outside[state, action]:
            return f"leads to a post-decision state outside the shape {self.post_shape}"
        axis, index = next(
            (axis, int(index))
            for axis, (index, matrix) in enumerate(self.factors(self.post_states[state, action]))
            if matrix is not None and xp.isnan(_totals(matrix)[index])
        )
        return f"{super().flaw(state, action)}, in row {index} of matrix {axis}"

    def cleared(self) -> Factored:
        def sound(matrix: Float[Array, "_ _"]) -> Float[Array, "_ _"]:
            return xp.where(xp.isfinite(_totals(matrix))[:, None], matrix, 0)

        return replace(self, matrices=_flip_last(jax.tree.map(sound, _flip_last(self.matrices))))

    def normalise(self, factors: Float[Array, "S A"]) -> Factored:
        def normalised(matrix: Float[Array, "_ _"]) -> Float[Array, "_ _"]:
            totals = stop_gradient(_totals(matrix))[:, None]
            return scaled(matrix, xp.where(totals > 0, 1 / totals, 0))

        matrices = _flip_last(jax.tree.map(normalised, _flip_last(self.matrices)))
        return Factored(self.post_states, matrices, self.state_shape, self.post_shape)

    def to_scipy(self, max_entries: float) -> sparse.csr_array | None:
        if (
            max(self.post_states.size, math.prod(self.post_shape)) * self.mean_successors()
            > max_entries
        ):
            return None
        factors = [
            sparse.eye_array(size) if matrix is None else sparse.csr_array(matrix, dtype=float)
            for size, matrix in zip(self.state_shape, _flip_last(self.matrices), strict=True)
        ]
        return functools.reduce(sparse.kron, factors).tocsr()[self.post_states.ravel()]

    def factors(self, post_states: Int[Array, "..."]) -> list[tuple[Array, Array | None]]:
        """For each axis, the index of these post-decision states along it, and its matrix."""
        indices = xp.unravel_index(post_states, self.post_shape)
        return list(zip(indices, _flip_last(self.matrices), strict=True))


@compiled
def _post_decision_rows(factored: Factored) -> tuple[Float[Array, "P K"], Int[Array, "P K"]]:
    count = math.prod(factored.post_shape)
    weights, successors = jnp.ones((count, 1), factored.dtype), jnp.zeros((count, 1), np.int32)
    factors = factored.factors(lax.iota(np.int32, count))
    for size, (index, matrix) in zip(factored.state_shape, factors, strict=True):
        if matrix is None:
            successors = successors * size + index[:, None]
            continue
        weights = (weights[..., None] * take(matrix, index)[:, None]).reshape(count, -1)
        successors = (successors[..., None] * size + lax.iota(np.int32, size)).reshape(count, -1)
    return weights, successors


def _flip_last(matrices: Sequence[Array | None]) -> tuple[Array | None, ...]:
    *others, last = matrices
    return (*others, None if last is None else last.T)


def _totals(matrix: Float[Array, "N _"]) -> Float[Array, " N"]:
    return probabilities_or_nan(matrix).sum(1)
