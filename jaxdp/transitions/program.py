"""A user's function as a pytree: its operations are the structure, and its numbers the leaves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import is_traced, to_device
from jaxdp._internal.tracing import Operations, separate


@pytree
class Program:
    """A function of arrays, with the numbers that it read when it was traced."""

    numbers: tuple[Array, ...]
    operations: Operations = static()
    structure: Any = static()  # of the outputs

    @classmethod
    def of(cls, jaxpr: Any, outputs: Any) -> Program:
        """From a trace, and the pytree of its outputs."""
        operations, numbers = separate(jaxpr, nested=True)
        dtypes = (x.aval.dtype for x in operations.jaxpr.invars[: len(numbers)])
        numbers = list(map(_copy, numbers, dtypes))
        return cls(to_device(tuple(numbers)), operations, jax.tree.structure(outputs))

    @classmethod
    def trace(cls, function: Callable[..., Any], *arguments: Any) -> Program:
        return cls.of(*jax.make_jaxpr(function, return_shape=True)(*arguments))

    @classmethod
    def trace_each(cls, function: Callable[..., Any], indices: int = 1) -> Any:
        """A program for each array that a function of some indices returns, in the same pytree."""
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*np.zeros(indices, np.int32))
        programs = [cls.of(jaxpr.replace(outvars=[output]), 0) for output in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(shapes), programs)

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        result = self.operations.jaxpr.outvars[0].aval
        return jax.ShapeDtypeStruct(result.shape, result.dtype)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves((self.numbers, arguments))
        dtypes = (x.aval.dtype for x in self.operations.jaxpr.invars)
        results = self.operations(list(map(_cast, leaves, dtypes, strict=True)))
        return jax.tree.unflatten(self.structure, results)


def _cast(value: Any, dtype: Any) -> Any:
    return value if hasattr(value, "dtype") and value.dtype == dtype else jnp.asarray(value, dtype)


def _copy(value: Any, dtype: Any) -> Any:
    opaque = is_traced(value) or jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    return value if opaque else np.array(value, dtype)
