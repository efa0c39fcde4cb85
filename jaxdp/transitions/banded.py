"""Transitions whose successors lie at a few fixed offsets, so that shifts replace gathers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxdp._internal.arrays import pytree, static, take
from jaxdp._internal.backends import is_traced, xp
from jaxdp.transitions.base import every_state, follow, probabilities_or_nan, scaled
from jaxdp.transitions.categorical import Chance, draw
from jaxdp.transitions.listed import Listed
from jaxdp.transitions.table import Table


@pytree
class Banded(Listed):
    """P[s, a, (s + offsets[d]) mod S] = bands[d][s, a], with the offsets in rising order."""

    bands: tuple[Float[Array, "S A"], ...]
    offsets: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.bands[0].shape[-2], self.bands[0].shape[-1]

    @property
    def work(self) -> int:
        return len(self.bands) * self.bands[0].size

    def roundings(self) -> int:
        return len(self.bands)

    def expect(self, values: Float[Array, " K"]) -> Float[Array, "S A"]:
        return functools.reduce(jnp.add, map(jnp.multiply, self.bands, self._shifted(values)))

    def highest(self, labels: Int[Array, " K"]) -> Int[Array, "S A"]:
        pairs = zip(self.bands, self._shifted(labels), strict=True)
        return functools.reduce(jnp.maximum, (jnp.where(p > 0, label, -1) for p, label in pairs))

    def as_bands(self) -> dict[int, Float[Array, "S A"]]:
        return dict(zip(self.offsets, self.bands, strict=True))

    def mean_successors(self) -> float:
        return len(self.bands)

    def _shifted(self, values: Shaped[Array, " K"]) -> list[Shaped[Array, "S 1"]]:
        """The value at each band's successor."""
        size, before, wrapped = self.shape[0], self._reach[0], self._between_edges(values)
        return [wrapped[before + offset : before + offset + size, None] for offset in self.offsets]

    @property
    def _reach(self) -> tuple[int, int]:
        return max(0, -self.offsets[0]), max(0, self.offsets[-1])

    def _between_edges(self, values: Shaped[Array, " S"]) -> Shaped[Array, " K"]:
        before, after = self._reach
        wrapped = jnp.concatenate([values[len(values) - before :], values, values[:after]])
        # Fused into each band's product, it would cost a branch for every entry.
        return lax.optimization_barrier(wrapped)

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Strip:
        """A step around the end passes over the spare states, which drift out of their own."""
        size, own = self.shape[0], states[number]
        spare, places = states.size - size, number * len(own) + np.arange(len(own))
        bands: dict[int, Any] = {}
        for offset, band in zip(self.offsets, self.bands, strict=True):
            rows = xp.where((places < size)[:, None], take(band, own), 0)
            around = band[size - offset :] if offset > 0 else band[:-offset]
            if spare and offset and (is_traced(band) or around.any()):
                wraps = ((own + offset < 0) | (own + offset >= size))[:, None]
                longer = offset + (spare if offset > 0 else -spare)
                bands[longer] = bands.get(longer, 0) + xp.where(wraps, rows, 0)
                rows = xp.where(wraps, 0, rows)
            bands[offset] = bands.get(offset, 0) + rows
        drift = min(filter(None, self.offsets), key=abs, default=-1)
        drifting = np.repeat((places >= size)[:, None], self.shape[1], 1).astype(self.dtype)
        bands[drift] = bands.get(drift, 0) + drifting
        return Strip(tuple(bands[offset] for offset in sorted(bands)), tuple(sorted(bands)))

    def mix(self, policy: Int[Array, " S"] | Float[Array, "S A"]) -> Banded:
        return jax.tree.map(lambda band: follow(band, policy), self)

    restrict = mix

    def entries(self) -> tuple[Float[Array, " N"], Int[Array, " N"], Int[Array, " N"]]:
        num_states, num_actions = self.shape
        rows = every_state(self.bands[0].ravel())
        successors = (rows // num_actions + np.array(self.offsets, np.int32)[:, None]) % num_states
        return xp.stack(self.bands).ravel(), xp.tile(rows, len(self.bands)), successors.ravel()

    def rows_at_one_width(self) -> Table:
        weights, _, successors = (x.reshape(len(self.bands), -1).T for x in self.entries())
        return Table(weights, successors)

    def sample(
        self, chance: Chance, state: Int[Array, ""], action: Int[Array, ""]
    ) -> Int[Array, ""]:
        band = draw(chance, jnp.stack([band[state, action] for band in self.bands]))
        return _wrap(state + take(jnp.array(self.offsets, jnp.int32), band), self.shape[0])

    def row_sums(self) -> Float[Array, "S A"]:
        first, *others = map(probabilities_or_nan, self.bands)
        return sum(others, first)

    def rescale(self, factors: Float[Array, "S A"]) -> Banded:
        return jax.tree.map(lambda band: scaled(band, factors), self)


@pytree
class Strip(Banded):
    """A block of states, which is given their values between those of its edges."""

    @property
    def edges(self) -> tuple[int, int]:
        return self._reach

    def _between_edges(self, values: Shaped[Array, " K"]) -> Shaped[Array, " K"]:
        return values


def _wrap(states: Int[Array, "*N"], size: int) -> Int[Array, "*N"]:
    return jnp.where(states < 0, states + size, jnp.where(states >= size, states - size, states))
