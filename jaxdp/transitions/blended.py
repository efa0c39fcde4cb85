"""The chain of a policy that mixes a few actions in each state."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real
lazy from scipy import sparse

from jaxdp._internal.arrays import pytree, row_sum, static
from jaxdp.transitions.base import Transition, highest_possible


@pytree
class Blended(Transition):
    """Row s is Σ weights[s, k] times row s of chain k. The chains are stacked on a first axis."""

    chains: Any
    weights: Float[Array, "S K"]
    work_of_one: int = static()

    @classmethod
    def of(cls, whole: Transition, actions: Int[Array, "S K"], weights: Array) -> Blended:
        one = jax.eval_shape(whole.restrict, actions[:, 0])
        zeros = jax.tree.map(lambda x: np.broadcast_to(0, x.shape), one)
        return cls(jax.vmap(whole.restrict, 1)(actions), weights, zeros.work)

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[-2], 1

    @property
    def work(self) -> int:
        return self.weights.shape[-1] * self.work_of_one

    def roundings(self) -> Real[Array, ""]:
        return jax.vmap(lambda x: jnp.asarray(x.roundings()))(self.chains).max() + self._count

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S 1"]:
        each = jax.vmap(lambda chain: chain.expect(values)[:, 0], out_axes=1)(self.chains)
        return row_sum(self.weights * each)[:, None]

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return self.chains.is_linear

    def at(self, values: Float[Array, " S"]) -> Blended:
        if self.is_linear:
            return self
        return replace(self, chains=jax.vmap(lambda chain: chain.at(values))(self.chains))

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S 1"]:
        each = jax.vmap(lambda chain: chain.highest(labels)[:, 0], out_axes=1)(self.chains)
        return highest_possible(self.weights, each)[:, None]

    def dense(self) -> Float[Array, "S 1 S"]:
        each = jax.vmap(lambda chain: chain.dense())(self.chains)
        return (self.weights.T[..., None, None] * each).sum(0)

    def for_many_sweeps(self) -> Blended:
        return replace(self, chains=jax.vmap(lambda chain: chain.for_many_sweeps())(self.chains))

    def mean_successors(self) -> Float[Array, ""] | float | None:
        count = self._chain(0).mean_successors()
        return None if count is None else self._count * count

    def to_scipy(self, max_entries: float) -> sparse.csr_array | None:
        parts: list[Any] = [self._chain(k).to_scipy(max_entries) for k in range(self._count)]
        if any(part is None for part in parts):
            return None
        for part in parts:
            part.resize(self.shape[0], max(x.shape[1] for x in parts))
        scales = map(sparse.diags_array, self.weights.T.astype(float))
        weighted = (scale @ part for scale, part in zip(scales, parts, strict=True))
        return functools.reduce(lambda x, y: x + y, weighted).tocsr()

    @property
    def _count(self) -> int:
        return self.weights.shape[-1]

    def _chain(self, number: int) -> Transition:
        return jax.tree.map(lambda leaf: leaf[number], self.chains)
