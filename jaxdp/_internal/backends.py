"""Write array code once, and run it in NumPy unless it is given JAX arrays.

Building a model is a one-off job on shapes never seen before. Compiling it would take a thousand
times as long as doing it, but it must still trace when its parameters do.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp._internal.compilation import compiled


def on_host(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))


def either(numpy_function: Callable[..., Any], jax_function: Callable[..., Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (numpy_function if on_host(args) else jax_function)(*args, **kwargs)

    return call


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return either(getattr(np, name), getattr(jnp, name))


xp: Any = _Namespace()
stop_gradient = either(lambda tree: tree, jax.lax.stop_gradient)


def numpy_or_jit[T](function: Callable[..., T]) -> Callable[..., T]:
    """Run a function written with `xp` as it is on NumPy arrays, and compiled on JAX's."""
    jitted = compiled(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        if on_host(args, kwargs):
            with np.errstate(all="ignore"):
                return function(*args, **kwargs)
        # Inside a caller's `jit`, concrete inputs stay concrete, so errors can name the place.
        if not is_traced(args, kwargs):
            with jax.core.eval_context():
                return jitted(*args, **kwargs)
        return jitted(*args, **kwargs)

    return call


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def fetch[T](tree: T) -> T:
    """Arrays as NumPy's unless they are traced, so that what is done with them compiles nothing."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def shareable_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array on a boundary of 64 bytes, which JAX on CPU takes over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)


def to_device[T](tree: T) -> T:
    """Move NumPy arrays to the device. They stay concrete inside a caller's `jit`."""
    with jax.core.eval_context():
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)
