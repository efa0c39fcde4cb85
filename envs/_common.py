"""What the ready models share: checks on parameters, and the Poisson law."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdp._internal.arrays import matmul
from jaxdp._internal.backends import is_traced, xp
from jaxdp.model.inputs import numbers as real_numbers


def whole(name: str, value: Any, least: int = 0) -> int:
    """A parameter that sets a shape."""
    if isinstance(value, jax.Array | np.ndarray) and value.dtype.kind in "iu" and not value.ndim:
        # A traced value raises JAX's own error, which tells `sweep` to loop over it.
        value = int(value)
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number from {least}, not {value}")
    return int(value)


def real(
    name: str, value: Any, low: float = -np.inf, high: float = np.inf, shape: tuple[int, ...] = ()
) -> Any:
    """A parameter that may be traced. One that is out of range then becomes NaN."""
    array = real_numbers(name, value).astype(float)
    if array.shape != shape:
        raise ValueError(f"{name} must be {f'{shape[0]} numbers' if shape else 'one number'}")
    if is_traced(array):
        return array + jnp.where((array >= low) & (array <= high), 0, jnp.nan)
    array = np.asarray(array)
    if not np.all((array >= low) & (array <= high) & np.isfinite(array)):
        limits = f" and at least {low:g}" if low > -np.inf else ""
        limits = f" and from {low:g} to {high:g}" if high < np.inf else limits
        raise ValueError(f"{name} must be finite{limits}, not {value}")
    return array


def poisson(rate: Float[Array, "..."], size: int) -> tuple[Float[Array, "... N"], ...]:
    """P(X = k) and P(X ≥ k) for k below `size`, with finite derivatives at rate 0."""
    counts = np.arange(size)
    log_factorials = np.cumsum(np.log(counts.clip(1)))
    safe = xp.where(rate == 0, 1, rate)[..., None]
    mass = xp.exp(counts * xp.log(safe) - safe - log_factorials)
    near_zero = (counts == 0) * (1 - rate[..., None]) + (counts == 1) * rate[..., None]
    mass = xp.where(rate[..., None] == 0, near_zero, mass)
    tail = 1 - matmul(mass, 1.0 * (counts[:, None] < counts))
    return mass, xp.where(tail < 0, 0, tail)
