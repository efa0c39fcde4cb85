"""Take in a user's own risk measure, and probe that the bound holds for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import numpy_or_jit, stop_gradient, to_device, xp
from jaxdp._internal.functions import Traced
from jaxdp.transitions.program import Program

_PROBES = 256


@pytree
class Own:
    """The trace of a measure at one width, since compiled solves would miss a changed global."""

    program: Program
    width: int = static()

    def __call__(self, values: Float[Array, " K"], chances: Float[Array, " K"]) -> Float[Array, ""]:
        return self.program(values, chances).astype(values.dtype)


def probed(
    measure: Any, width: int, spread: Any, dtype: DTypeLike, require: Callable[..., None]
) -> Own:
    """`spread` is about how far apart the values that it meets will be."""
    if not callable(measure):
        raise TypeError(
            "risk must be a measure from jaxdp.risk, or a function of values and probabilities, "
            f"not {type(measure).__name__}"
        )
    row = jax.ShapeDtypeStruct((width,), dtype)
    traced = Traced(lambda *x: jnp.asarray(measure(*x)), row, row).require_repeatable("the measure")
    if traced.shapes.shape:
        raise ValueError(f"the measure must return one number, not shape {traced.shapes.shape}")
    own = Own(Program.of(traced.jaxpr, traced.shapes), width)
    shifts, rises = _probe(*to_device((own, xp.asarray(spread, dtype))))
    require(shifts, "a measure must be finite, and rise by c if all its outcomes do")
    require(rises, "a measure must not fall when an outcome rises, or heed one that can't happen")
    return own


@numpy_or_jit
def _probe(own: Own, spread: Float[Array, ""]) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Rows have from one possible outcome to all, and values from close together to far apart."""
    own, spread = stop_gradient((own, spread))
    random, shape = np.random.default_rng(0), (_PROBES, own.width)
    weights = random.exponential(size=shape) ** 3
    weights *= weights >= weights.max(1, keepdims=True) * random.random((_PROBES, 1)) ** 6
    chances = jnp.asarray(weights / weights.sum(1, keepdims=True), spread.dtype)
    scales = spread * 10 ** random.uniform(-4, 0, (_PROBES, 1)).astype(spread.dtype)
    values = scales * random.uniform(-1, 1, shape).astype(spread.dtype)
    measured, slopes = jax.vmap(jax.value_and_grad(own))(values, chances)
    shifted, level = (jax.vmap(own)(x, chances) for x in (values + scales, 0 * values))
    margin = np.finfo(spread.dtype).eps ** 0.5
    shifts = abs(shifted - measured - scales[:, 0]) + abs(level) <= margin * spread
    heeded = jnp.where(chances > 0, -slopes, abs(slopes))
    return jnp.all(shifts & (abs(slopes.sum(1) - 1) <= margin)), jnp.all(heeded <= margin)
