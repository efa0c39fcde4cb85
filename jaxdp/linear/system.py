"""The linear equations of a policy's chain: (I - γ P) x = b, or their transpose."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import fused_reduce, pytree, static, take, total, transpose
from jaxdp._internal.backends import xp
from jaxdp.transitions import Transition

type Vector = Float[Any, " S"]  # JAX's, or NumPy's on the host

# What starting a sweep's kernels costs, in multiplications.
LAUNCH_WORK = 3000


@pytree
class System:
    """x = b + carry(x), where carry(x) = γ P x, and 0 in terminal states.

    If the chain can't end, constants decay at the slowest rate of all, γ, but in closed form. The
    system is then `centred`: iterations leave that direction out. At discount 1 they do not decay
    at all. With `anchors`, carry(x) is P x - x[anchors], and x is the gain plus a bias.
    """

    chain: Transition  # with one action
    discount: Float[Any, ""]
    gap: Float[Any, ""]  # 1 - discount, taken before the discount was rounded
    row_error: Float[Any, ""]  # of an expectation, relative to the largest |x|
    terminal: Bool[Array, " S"] | None = None
    anchors: Int[Array, " S"] | None = None
    centred: bool = static(default=False)
    transposed: bool = static(default=False)

    @property
    def size(self) -> int:
        return self.chain.shape[0]

    @property
    def work(self) -> int:
        """The time of one `carry`, in multiplications, which is the unit of every cost here."""
        return self.chain.work + LAUNCH_WORK

    @property
    def discounts(self) -> Vector:
        """The factor on each row of P."""
        factors = xp.broadcast_to(self.discount, (self.size,))
        return factors if self.terminal is None else xp.where(self.terminal, 0, factors)

    def transpose(self) -> System:
        return dataclasses.replace(self, transposed=not self.transposed)

    def for_many_sweeps(self) -> System:
        return dataclasses.replace(self, chain=self.chain.for_many_sweeps())

    def carry(self, x: Vector) -> Vector:
        if self.transposed:
            return transpose(self.transpose().carry, x)(x)
        carried = self.discount * self.chain.expect(x)[:, 0]
        if self.anchors is not None:
            carried -= take(x, self.anchors)
        return carried if self.terminal is None else xp.where(self.terminal, 0, carried)

    def carry_tangent(self, x: Vector) -> Vector:
        """The same as `carry`, in a form that JAX can transpose."""
        return jax.jvp(self.carry, (jnp.zeros_like(x),), (x,))[1]

    def centre(self, x: Vector) -> Vector:
        if not self.centred:
            return x
        return x - (total(x) / len(x) if self.transposed else x[0])

    def sweep(self, x: Vector) -> Vector:
        """`carry`, from one centred vector to another."""
        # The transpose keeps a sum of 0 by itself.
        return self.carry(x) if self.transposed else self.centre(self.carry(x))

    def norms(self, *vectors: Vector) -> tuple[Float[Array, ""], ...]:
        """In the norm in which `carry` contracts."""
        combine = jnp.add if self.transposed else jnp.maximum
        return fused_reduce(*((combine, abs(x), 0) for x in vectors))
