"""A step in stages, each a small matrix, so that the work is their sum and not their product."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Real
lazy from scipy.sparse import csr_array

from jaxdp._internal.arrays import pytree, static, take
from jaxdp._internal.backends import numpy_or_jit, stop_gradient, xp
from jaxdp.transitions.base import Sampler, Transition
from jaxdp.transitions.categorical import Chance
from jaxdp.transitions.sparse import Sparse
from jaxdp.transitions.table import Table


@pytree
class Lookup(Transition):
    """A stage with no chance in it: pair (s, a) leads to by_state[s] + by_action[a]."""

    by_state: Int[Any, " S"]
    by_action: Int[Any, " A"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_state.shape[-1], self.by_action.shape[-1]

    @property
    def work(self) -> int:
        return 2 * math.prod(self.shape)

    def roundings(self) -> int:
        return 0

    def only_successors(self) -> Int[Array, "S A"]:
        return self.by_state[:, None] + self.by_action

    def expect(self, values: Real[Array, " K"]) -> Real[Array, "S A"]:
        return take(values, self.only_successors())

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        return self.expect(labels)

    def expect_pair(self, values: Array, state: Int[Array, ""], action: Int[Array, ""]) -> Array:
        return take(values, self.sample(None, state, action))

    def restrict(self, policy: Int[Array, " S"]) -> Lookup:
        return Lookup(self.by_state + take(self.by_action, policy), jnp.zeros(1, np.int32))

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Lookup:
        return Lookup(take(self.by_state, states[number]), self.by_action)

    def mix(self, policy: Float[Array, "S A"]) -> Sparse:
        return Sparse(policy, self.only_successors(), (self.shape[0], 1))

    def blend(self, actions: Int[Array, "S K"], weights: Float[Array, "S K"]) -> Sparse:
        successors = self.by_state[:, None] + take(self.by_action, actions)
        return Sparse(weights, successors, (self.shape[0], 1))

    def sample(self, chance: Any, state: Int[Array, ""], action: Int[Array, ""]) -> Int[Array, ""]:
        return take(self.by_state, state) + take(self.by_action, action)

    def row_sums(self) -> Float[Any, "S 1"]:
        return np.ones((self.shape[0], 1), np.float32)

    def mean_successors(self) -> float:
        return 1

    def to_scipy(self, max_entries: float) -> csr_array | None:
        if (size := math.prod(self.shape)) > max_entries:
            return None
        return csr_array((np.ones(size), self.only_successors().ravel(), np.arange(size + 1)))


@pytree
class Staged(Transition):
    """P = first · later[0] · later[1] ⋯, where each later stage has one action.

    The later stages' rows sum to 1, or to 0 where no allowed pair leads.
    """

    first: Transition
    later: tuple[Transition, ...]
    precision: np.dtype = static()

    @classmethod
    def of(cls, first: Transition, later: Sequence[Transition], dtype: DTypeLike) -> Staged:
        """From later stages that are `normalised`, in any dtype."""
        later = [x if x.dtype == dtype else normalised(x, dtype) for x in later]
        return cls(first.astype(dtype), tuple(later), np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def dtype(self) -> DTypeLike:
        return self.precision

    def astype(self, dtype: DTypeLike) -> Staged:
        return Staged.of(self.first, self.later, dtype)

    @property
    def stages(self) -> tuple[Transition, ...]:
        return self.first, *self.later

    @property
    def work(self) -> int:
        return sum(stage.work for stage in self.stages)

    def roundings(self) -> Real[Array, ""] | int:
        return sum(stage.roundings() + 2 for stage in self.stages)

    def expect(self, values: Float[Array, " V"]) -> Float[Array, "S A"]:
        return self.first.expect(self.after_first(values))

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Staged:
        return Staged(self.first.block(states, number), self.later, self.precision)

    def in_a_table(self) -> Staged:
        """Of one whose first stage is generated."""
        return Staged(self.first.in_a_table(), self.later, self.precision)  # type: ignore[attr-defined]

    def after_first(self, values: Float[Array, " S"]) -> Float[Array, " K"]:
        """The expectation from wherever the first stage may lead."""
        return functools.reduce(lambda x, stage: stage.expect(x)[:, 0], self.later[::-1], values)

    def highest(self, labels: Int[Array, " V"]) -> Int[Array, "S A"]:
        for stage in self.later[::-1]:
            labels = stage.highest(labels)[:, 0]
        return self.first.highest(labels)

    def restrict(self, policy: Int[Array, " S"]) -> Staged:
        return replace(self, first=self.first.restrict(policy))

    def mix(self, policy: Float[Array, "S A"]) -> Staged:
        return replace(self, first=self.first.mix(policy))

    def blend(self, actions: Int[Array, "S K"], weights: Float[Array, "S K"]) -> Staged:
        return replace(self, first=self.first.blend(actions, weights))

    def rows_at_one_width(self) -> Table:
        table = self.later[-1].rows_at_one_width() if self.later else None
        for stage in self.stages[: -1 if self.later else None][::-1]:
            if table is not None and (successors := stage.only_successors()) is not None:
                table = table._replace(rows=table.row_of(successors))
            else:
                own = stage.rows_at_one_width()
                table = own if table is None else own.then(table)
        assert table is not None
        return table._replace(probabilities=table.probabilities.astype(self.dtype))

    def for_many_sweeps(self) -> Staged:
        return replace(self, first=self.first.for_many_sweeps())

    def row_sums(self) -> Float[Array, "S A"]:
        return self.first.row_sums().astype(self.dtype)

    def rescale(self, factors: Float[Array, "S A"]) -> Staged | None:
        first = self.first.rescale(factors)
        return None if first is None else replace(self, first=first)

    @property
    def num_chances(self) -> int:
        return sum(stage.num_chances for stage in self.stages)

    def sampler(self) -> Sampler:
        return Partial(Staged._sample, self, [stage.sampler() for stage in self.stages])

    def _sample(
        self,
        samplers: list[Sampler],
        chances: Sequence[Chance],
        state: Int[Array, ""],
        action: Int[Array, ""],
    ) -> Int[Array, ""]:
        for stage, sampler in zip(self.stages, samplers, strict=True):
            state, action = sampler(chances[: stage.num_chances], state, action), jnp.int32(0)
            chances = chances[stage.num_chances :]
        return state

    def mean_successors(self) -> Float[Array, ""] | float | None:
        counts: list[Any] = [stage.mean_successors() for stage in self.stages]
        if any(count is None for count in counts):
            return None
        return xp.minimum(math.prod(counts), self.shape[0])

    def to_scipy(self, max_entries: float) -> csr_array | None:
        product, columns = None, self.shape[0]
        for stage in self.stages[::-1]:
            if (matrix := stage.to_scipy(max_entries)) is None:
                return None
            matrix.resize(matrix.shape[0], columns)
            if product is not None:
                reached = (matrix != 0) @ np.diff(product.indptr).astype(float)
                if np.minimum(reached, self.shape[0]).sum() > max_entries:
                    return None
                matrix = matrix @ product
            product, columns = matrix, matrix.shape[0]
        return product


def normalised(stage: Transition, dtype: DTypeLike) -> Transition:
    """A stage whose rows sum to 1, or to 0 if they held something other than probabilities."""
    return _normalised(stage.astype(dtype))


@numpy_or_jit
def _normalised(stage: Transition) -> Transition:
    sums = stop_gradient(stage).row_sums()
    return stage.normalise(xp.where(abs(sums - 1) < 1e-3, 1 / sums, 0)) or stage
