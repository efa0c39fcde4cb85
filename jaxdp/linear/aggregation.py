"""BiCGStab with a coarse correction: a two-level aggregation method, for long chains on a GPU.

Runs of neighbouring states are merged into a system small enough for a dense inverse, which takes
out the slow, smooth errors. It needs only products, and little more memory than they do.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdp._internal.arrays import dots, largest, matmul, on_cpu, unit_roundoff
from jaxdp.linear.base import DirectSolver
from jaxdp.linear.bicgstab import BiCGStab
from jaxdp.linear.system import System, Vector

_GROUPS, _AT_ONCE = 512, 16
_MOST_PRODUCTS = 4096


@dataclasses.dataclass(frozen=True)
class _Preconditioned:
    """What BiCGStab reads of a system."""

    sweep: Callable[[Vector], Vector]
    size: int
    work: int = 0


class Aggregation(DirectSolver):
    def suits(self, system: System) -> bool:
        return not on_cpu() or system.chain.is_split

    def cost(self, system: System) -> float:
        return 2.0 * _GROUPS * system.work

    def solve(self, system: System, target: Vector) -> Vector:
        system = dataclasses.replace(system, anchors=None, centred=False)
        size, length = system.size, -(-system.size // _GROUPS)
        count, groups = -(-size // length), lax.iota(np.int32, size) // length

        def image(x: Vector) -> Vector:
            return x - system.carry(x)

        def merged(x: Vector) -> Float[Array, " G"]:
            return jnp.pad(x, (0, count * length - size)).reshape(count, length).sum(1)

        def column(group: jnp.ndarray) -> Vector:
            return merged(image((groups == group).astype(target.dtype)))

        # Each device of a split chain would hold the whole of every column in a batch.
        at_once = None if system.chain.is_split else _AT_ONCE
        inverse = jnp.linalg.inv(lax.map(column, jnp.arange(count), batch_size=at_once).T)

        def precondition(residual: Vector) -> Vector:
            coarse = jnp.repeat(matmul(inverse, merged(residual)), length)[:size]
            return residual + system.carry(coarse)

        scale = largest(target) + jnp.finfo(target.dtype).tiny
        target = target / scale
        (initial,) = dots((target, target))
        changed = _Preconditioned(lambda x: x - image(precondition(x)), size, 2 * system.work)
        limits = (
            initial * unit_roundoff(target.dtype),
            jnp.array(float(_MOST_PRODUCTS * system.work)),
        )
        run = BiCGStab().solve(changed, target, *limits)  # type: ignore[arg-type]
        return jnp.where(100 * run.squared < initial, scale * precondition(run.solution), np.nan)
