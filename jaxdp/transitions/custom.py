"""A user's own way to take expectations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import is_traced
from jaxdp._internal.functions import Traced
from jaxdp._internal.intervals import interval_of
from jaxdp.transitions.base import Transition
from jaxdp.transitions.program import Program


@pytree
class Custom(Transition):
    """A user's pytree that offers `expect` and nothing else.

    It holds the trace of `expect`, since compiled solves would not notice a changed global.
    """

    inner: Any
    # In the model's precision, and in JAX's default if that is higher.
    programs: tuple[Program, ...]
    size: tuple[int, int] = static()

    @classmethod
    def of(cls, inner: Any, traced: Traced, dtype: DTypeLike) -> Custom:
        """From a pytree, and its `trace_expect` in the model's dtype."""
        size, traces = traced.shapes.shape, [traced]
        if dtype != (full := jnp.result_type(float)):
            traces.append(trace_expect(with_floats(inner, full), size[0], full))
        programs = tuple(Program.of(x.jaxpr, x.shapes) for x in traces)
        return cls(inner, with_floats(programs, dtype), size)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        program = self.programs[-1 if values.dtype == jnp.result_type(float) else 0]
        return program(self.inner, values).astype(values.dtype)

    def roundings(self) -> int:
        return getattr(self.inner, "max_successors", self.size[0])


def trace_expect(transition: Any, num_states: int, dtype: DTypeLike) -> Traced:
    values = jax.ShapeDtypeStruct((num_states,), dtype)
    intervals = [*map(interval_of, jax.tree.leaves(transition)), None]
    return Traced(lambda own, values: own.expect(values), transition, values, intervals=intervals)


def with_floats[T](tree: T, dtype: DTypeLike) -> T:
    def cast(x: Any) -> Any:
        floating = jnp.issubdtype(jnp.result_type(x), np.floating)
        if not floating or (hasattr(x, "dtype") and x.dtype == dtype):
            return x
        return x.astype(dtype) if is_traced(x) else np.asarray(x, dtype)

    return jax.tree.map(cast, tree)
