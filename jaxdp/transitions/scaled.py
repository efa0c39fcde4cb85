"""Another kind's rows, each times a factor of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Real
lazy from scipy import sparse

from jaxdp._internal.arrays import pytree, static, take
from jaxdp._internal.backends import xp
from jaxdp.transitions.base import Transition, every_state, follow


@pytree
class Scaled(Transition):
    """Row (s, a) is scale[s, a] times the inner one. If it `waits`, 1 - scale goes to s itself."""

    inner: Transition
    scale: Float[Array, "S A"]
    waits: bool = static(default=False)

    @property
    def stores_rows(self) -> bool:  # type: ignore[override]
        return self.inner.stores_rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def dtype(self) -> DTypeLike:
        return self.scale.dtype

    @property
    def work(self) -> int:
        return self.inner.work + 2 * self.scale.size

    def roundings(self) -> Real[Array, ""] | int:
        return self.inner.roundings() + 3

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        expected, own = self.inner.expect(values), values[:, None]
        return own + self.scale * (expected - own) if self.waits else self.scale * expected

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S A"]:
        highest = jnp.where(self.scale > 0, self.inner.highest(labels), -1)
        staying = self.waits & (self.scale < 1)
        return jnp.maximum(highest, jnp.where(staying, labels[:, None], -1))

    def restrict(self, policy: Int[Array, " S"]) -> Scaled:
        return replace(self, inner=self.inner.restrict(policy), scale=follow(self.scale, policy))

    def mix(self, policy: Float[Array, "S A"]) -> Scaled:
        shares, total = _shares(policy * self.scale)
        return replace(self, inner=self.inner.mix(shares), scale=total)

    def blend(self, actions: Int[Array, "S K"], weights: Float[Array, "S K"]) -> Scaled:
        shares, total = _shares(weights * jnp.take_along_axis(self.scale, actions, 1))
        return replace(self, inner=self.inner.blend(actions, shares), scale=total)

    def dense(self) -> Float[Array, "S A S"]:
        moved = self.scale[..., None] * self.inner.dense()
        if not self.waits:
            return moved
        return moved + (1 - self.scale)[..., None] * jnp.eye(len(moved), dtype=self.dtype)[:, None]

    def entries(self) -> tuple[Float[Array, " N"], Int[Array, " N"], Int[Array, " N"]]:
        (weights, *places), scale = self.inner.entries(), self.scale.ravel()
        moves: Any = weights * take(scale, places[0]), *places
        if not self.waits:
            return moves
        stays = 1 - scale, every_state(scale), every_state(scale) // self.shape[1]
        return tuple(map(xp.concatenate, zip(moves, stays, strict=True)))  # type: ignore[return-value]

    def as_bands(self) -> Mapping[int, Float[Array, "S A"]] | None:
        if (bands := self.inner.as_bands()) is None:
            return None
        scaled = {offset: self.scale * band for offset, band in bands.items()}
        return scaled | {0: scaled.get(0, 0) + (1 - self.scale)} if self.waits else scaled

    def only_successors(self) -> Int[Array, "S A"] | None:
        return None if self.waits else self.inner.only_successors()

    def mean_successors(self) -> Float[Array, ""] | float | None:
        count = self.inner.mean_successors()
        return None if count is None else count + self.waits

    def to_scipy(self, max_entries: float) -> sparse.csr_array | None:
        if (matrix := self.inner.to_scipy(max_entries)) is None:
            return None
        scale, pairs = self.scale.ravel().astype(float), np.arange(self.scale.size)
        matrix = sparse.diags_array(scale) @ matrix
        if self.waits:
            matrix += sparse.csr_array((1 - scale, (pairs, pairs // self.shape[1])), matrix.shape)
        return matrix.tocsr()

    def for_many_sweeps(self) -> Scaled:
        return replace(self, inner=self.inner.for_many_sweeps())


def _shares(weights: Float[Array, "S K"]) -> tuple[Float[Array, "S K"], Float[Array, "S 1"]]:
    total = weights.sum(1, keepdims=True)
    return jnp.where(
        total > 0, weights / jnp.where(total > 0, total, 1), 1 / weights.shape[1]
    ), total
