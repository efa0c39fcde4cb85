"""Transitions whose states are split over devices, in equal blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Real, Shaped

from jaxdp._internal.arrays import pytree, static, take
from jaxdp._internal.devices import AXIS, SPLIT
from jaxdp.transitions.base import Transition


@pytree
class Split(Transition):
    """Each device holds the rows of its block. Spare states at the end fill the last blocks."""

    blocks: Transition  # every array has a first axis over the devices
    mesh: Mesh = static()
    reachable: int = static()  # the states that are not spare

    @property
    def shape(self) -> tuple[int, int]:
        size, actions = self._one.shape
        return self.mesh.size * size, actions

    @property
    def dtype(self) -> DTypeLike:
        return self._one.dtype

    @property
    def work(self) -> int:
        return self._one.work

    @property
    def is_split(self) -> bool:
        return True

    def roundings(self) -> Real[Array, ""]:
        return self._each(lambda block: jnp.asarray(block.roundings())[None]).max()

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        return self._each(lambda block, own: block.expect(self._read(block, own)), values)

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S A"]:
        return self._each(lambda block, own: block.highest(self._read(block, own)), labels)

    def restrict(self, policy: Int[Array, " S"]) -> Split:
        return self._changed(lambda block, own: block.restrict(own), policy)

    def mix(self, policy: Float[Array, "S A"]) -> Split:
        return self._changed(lambda block, own: block.mix(own), policy)

    def blend(self, actions: Int[Array, "S K"], weights: Float[Array, "S K"]) -> Split:
        def spread(block: Transition, actions: Array, weights: Array) -> Transition:
            table = jnp.zeros(block.shape, weights.dtype)
            return block.mix(table.at[np.arange(len(table))[:, None], actions].add(weights))

        return self._changed(spread, actions, weights)

    def for_many_sweeps(self) -> Split:
        return self._changed(lambda block: block.for_many_sweeps())

    @property
    def _one(self) -> Transition:
        """The shapes of one device's block."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.blocks)

    def _each(self, function: Callable[..., Any], *arrays: Array) -> Any:
        def own(blocks: Transition, *arrays: Array) -> Any:
            return function(jax.tree.map(lambda x: x[0], blocks), *arrays)

        specs: Any = {"in_specs": SPLIT, "out_specs": SPLIT, "check_vma": False}
        return jax.shard_map(own, mesh=self.mesh, **specs)(self.blocks, *arrays)

    def _changed(self, change: Callable[..., Transition], *arrays: Array) -> Split:
        def stacked(*arguments: Any) -> Transition:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], change(*arguments))

        return replace(self, blocks=self._each(stacked, *arrays))

    def _read(self, block: Transition, own: Shaped[Array, " M"]) -> Shaped[Array, " K"]:
        """The values that a block reads: those of all states, or its own between its edges."""
        count, size = self.mesh.size, len(own)
        if block.edges is None:
            return lax.all_gather(own, AXIS, tiled=True)[: self.reachable]
        before, after = block.edges
        if max(before, after) > size:
            places = lax.axis_index(AXIS) * size + np.arange(-before, size + after)
            return take(lax.all_gather(own, AXIS, tiled=True), places % (count * size))

        def passed(edge: Array, step: int) -> Array:
            pairs = [(i, (i + step) % count) for i in range(count)]
            return lax.ppermute(edge, AXIS, pairs) if len(edge) else edge

        return jnp.concatenate([passed(own[size - before :], 1), own, passed(own[:after], -1)])
